// One reply of the model on the page: its reasoning, its answer and its speed.
import { showMarkdown } from "./markdown.js";

const template = document.getElementById("reply");
const scroller = document.getElementById("scroller");

async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers keep that call from a page that came over plain HTTP from another machine.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

export class Reply {
  node = template.content.firstElementChild.cloneNode(true);
  content = "";
  reasoning = "";
  finishReason = null;
  #timings = null;
  #isGrowing = true;
  #timer = null;
  #nextDrawMs = 0;

  constructor() {
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".copy-reply")) copy(target, this.content);
      if (target.matches(".copy-code")) copy(target, target.parentNode.nextSibling.textContent);
    });
    this.#part("details").addEventListener("toggle", () => this.#showReasoning());
  }

  get isEmpty() {
    return !this.content && !this.reasoning;
  }

  add(chunk) {
    const choice = chunk.choices[0];
    this.content += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.finishReason ??= choice?.finish_reason;
    this.#timings = chunk.timings ?? this.#timings;
    this.#timer ??= setTimeout(() => this.#draw(), this.#nextDrawMs - performance.now());
  }

  // `ending` says why the reply is not whole, or is empty.
  finish(ending) {
    clearTimeout(this.#timer);
    this.#isGrowing = false;
    this.#part(".ending").textContent = ending;
    this.#part(".copy-reply").hidden = !this.content;
    this.#draw();
    this.node.ariaBusy = "false";
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #showReasoning() {
    const isThinking = this.#isGrowing && !this.content;
    const details = this.#part("details");
    details.hidden = !this.reasoning.trim();
    this.#part("summary").textContent = isThinking ? "Thinking…" : "Reasoning";
    if (details.open) showMarkdown(this.#part(".reasoning"), this.reasoning, isThinking);
  }

  #showSpeed() {
    if (!this.#timings) return;
    const { predicted_n: count, predicted_per_second: rate } = this.#timings;
    this.#part(".speed").textContent =
      count > 1 ? `${count} tokens · ${rate.toFixed(1)} tokens/s` : "";
  }

  // Drawing gets at most a fifth of the time, so that the page responds however long the reply is.
  #draw() {
    const startMs = performance.now();
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    this.#showReasoning();
    showMarkdown(this.#part(".answer"), this.content, this.#isGrowing);
    this.#showSpeed();
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
    this.#timer = null;
    this.#nextDrawMs = startMs + Math.max(40, 5 * (performance.now() - startMs));
  }
}
