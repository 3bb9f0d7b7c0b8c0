// The settings dialog. A number field is named after its field in a request.

const dialog = document.getElementById("settings");
const form = document.getElementById("settings-form");
const numbers = [...form.querySelectorAll("input")];

document.getElementById("open-settings").addEventListener("click", () => dialog.showModal());

// `params` is from /props, where a float may have more digits than anybody typed.
export function showDefaults(params) {
  for (const input of numbers) {
    const value = params[input.name];
    if (typeof value !== "number") continue;
    if (input.name === "seed" || (input.name === "max_tokens" && value < 0)) continue;
    input.placeholder = Number.isInteger(value) ? value : Number(value.toPrecision(6));
  }
}

// If a field is invalid, opens the dialog at it and returns false.
export function checkSettings() {
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

// A chat request for `messages`, with the settings that differ from the server's.
export function requestFor(messages) {
  const system = form.elements.system.value;
  const changed = numbers.filter(({ value, placeholder }) => value && value !== placeholder);
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(changed.map((input) => [input.name, input.valueAsNumber])),
  };
}
