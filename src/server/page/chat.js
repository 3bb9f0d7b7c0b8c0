// The conversation: sending, stopping, and telling the user what went wrong.
import { getJson, setApiKey, streamChat } from "./api.js";
import { element } from "./inline.js";
import { Reply } from "./reply.js";
import { checkSettings, requestFor, showDefaults } from "./settings.js";

const RETRY_MS = 1000;

const byId = (id) => document.getElementById(id);
const input = byId("message");

let messages = [];
let running = null; // the AbortController of the reply under way
let retryTimer = null;

function notify(text, isWaiting = false) {
  if (byId("notice").textContent !== text) byId("notice").textContent = text;
  byId("notice").classList.toggle("waiting", isWaiting);
}

function report({ status, details, message }) {
  if (status === 401) {
    notify(byId("key").value ? "The server refused that API key." : "The server needs an API key.");
    byId("key-form").hidden = false;
    byId("key").select();
  } else if (details?.type === "exceed_context_size_error") {
    notify(
      `The conversation has ${details.n_prompt_tokens} tokens, and the model's context holds ` +
        `${details.n_ctx}. Shorten your message or start a new chat.`,
    );
  } else {
    notify(message);
  }
}

// Reads the model's name and defaults, and tries again until the server is ready.
async function connect() {
  clearTimeout(retryTimer);
  try {
    const [props, models] = await Promise.all([getJson("props"), getJson("v1/models")]);
    showDefaults(props.default_generation_settings.params);
    byId("model").textContent = models.data[0].id;
    byId("key-form").hidden = true;
    notify("");
  } catch (error) {
    if (error.status !== 503 && error.status !== 0) return report(error);
    notify(`Waiting for the server: ${error.message}`, true);
    retryTimer = setTimeout(connect, RETRY_MS);
  }
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function setRunning(controller) {
  const hadFocus = byId("composer").contains(document.activeElement);
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (hadFocus) input.focus();
}

// Fills in the reply. Returns the words for an early end, or "".
async function receive(reply, request, signal) {
  try {
    for await (const chunk of streamChat(request, signal)) reply.add(chunk);
    return reply.finishReason === "length" ? "Reached the token limit or the context's end." : "";
  } catch (error) {
    if (signal.aborted) return "Stopped.";
    report(error);
    return "Cut short by an error.";
  }
}

async function send() {
  const text = input.value;
  if (running || !text.trim() || !checkSettings()) return;
  const conversation = messages;
  const message = { role: "user", content: text };
  const question = element("article", { className: "question", ariaLabel: "You", dir: "auto" });
  const reply = new Reply();
  question.append(text);
  byId("turns").append(question, reply.node);
  notify("");
  setInput("");
  byId("scroller").scrollTop = byId("scroller").scrollHeight;

  setRunning(new AbortController());
  const ending = await receive(reply, requestFor([...conversation, message]), running.signal);
  setRunning(null);
  if (conversation !== messages) return; // a new chat began
  reply.finish(ending);
  if (reply.isEmpty && !reply.finishReason) {
    // Nothing came of it, so the text goes back to be sent again.
    question.remove();
    reply.node.remove();
    setInput(input.value ? `${text}\n\n${input.value}` : text);
  } else {
    const reasoning = reply.reasoning ? { reasoning_content: reply.reasoning } : {};
    messages.push(message, { role: "assistant", content: reply.content, ...reasoning });
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});

input.addEventListener("input", fitInput);
input.addEventListener("keydown", (event) => {
  // An input method's Enter picks a word. Safari marks that one only by its key code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing) return;
  event.preventDefault();
  send();
});

byId("stop").addEventListener("click", () => running?.abort());

byId("new-chat").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
  if (byId("key-form").hidden) notify("");
  input.focus();
});

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(byId("key").value.trim());
  input.focus();
  connect();
});

connect();
