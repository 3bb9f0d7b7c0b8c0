// Turns the text of one Markdown block into nodes: emphasis, code, links and line breaks.
// HTML in it stays text, and an image becomes a link. No pattern may search the same text over and
// over, or a long reply would hang the page.

const MAX_DEPTH = 24; // of emphasis

const TOKEN = new RegExp(
  [
    /\\[!-/:-@[-`{-~\n]/, // an escape
    /`+|\*+|_+|~~+|!?\[|\]|\n/,
    /<(?:https?:\/\/|mailto:)[^\s<>]+>/,
    /\bhttps?:\/\/[^\s<>[\]`*"]+/,
    /&(?:#\d{1,7}|#x[\da-f]{1,6}|amp|lt|gt|quot|apos|nbsp);/,
  ].map((pattern) => pattern.source).join("|"),
  "gi",
);
const TARGET = /\( ?(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\)){0,2000}))(?: +"([^"]*)")? ?\)/y;
const UNFINISHED_TARGET = /\([^\s()]*$/y;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Null unless it leads to the web or to mail.
function linkTo(target, title) {
  if (!/^(?:https?:\/\/|mailto:)/i.test(target)) return null;
  const link = element("a", { href: target, target: "_blank", rel: "noopener noreferrer" });
  if (title) link.title = title;
  return link;
}

function decodeEntity(entity) {
  const name = entity.slice(1, -1);
  if (name[0] !== "#") return ENTITIES[name] ?? entity;
  const code = Number("0" + name.slice(1));
  return code && code <= 0x10ffff ? String.fromCodePoint(code) : "\ufffd";
}

// Without the punctuation of the sentence around it.
function trimAddress(address) {
  const punctuation = address.includes("(") ? ".,:;!?'_~" : ".,:;!?'_~)";
  let end = address.length;
  while (punctuation.includes(address[end - 1])) end--;
  return address.slice(0, end);
}

// A run of *, _ or ~. Pairing moves its marks from `count` to the tags that it closes and opens.
function delimiterRun(marks, before = " ", after = " ") {
  const rank = (c) => (/\s/.test(c) ? 0 : /[\p{P}\p{S}]/u.test(c) ? 1 : 2);
  const leansRight = rank(after) === 2 || (rank(after) === 1 && rank(before) < 2);
  const leansLeft = rank(before) === 2 || (rank(before) === 1 && rank(after) < 2);
  const isInWord = marks[0] === "_" && rank(before) === 2 && rank(after) === 2;
  const { 0: mark, length } = marks;
  const [canOpen, canClose] = [leansRight && !isInWord, leansLeft && !isInWord];
  return { mark, length, count: length, canOpen, canClose, closes: 0, opens: [] };
}

function canPair(opener, closer) {
  if (opener.mark !== closer.mark) return false;
  if (opener.mark === "~") return opener.count > 1 && closer.count > 1;
  const isAmbiguous = opener.canClose || closer.canOpen;
  return !isAmbiguous || (opener.length + closer.length) % 3 !== 0 || closer.length % 3 === 0;
}

function openTag(run, count) {
  run.count -= count;
  run.opens.push(run.mark === "~" ? "s" : count === 2 ? "strong" : "em");
}

// CommonMark's pairing of emphasis. Returns the runs that are left open.
function pairRuns(runs) {
  const openers = [];
  const searched = new Map(); // for each kind of closer, the last run known not to open it
  runs.forEach((run, index) => {
    const kind = run.mark + run.canOpen + (run.length % 3);
    while (run.canClose && run.count >= (run.mark === "~" ? 2 : 1)) {
      const isNew = (at) => openers[at]?.index > (searched.get(kind) ?? -1);
      let at = openers.length - 1;
      while (isNew(at) && !canPair(openers[at], run)) at--;
      if (!isNew(at)) {
        searched.set(kind, index - 1);
        break;
      }
      const count = Math.min(openers[at].count, run.count, 2);
      openTag(openers[at], count);
      run.count -= count;
      run.closes++;
      openers.length = openers[at].count ? at + 1 : at;
    }
    if (run.canOpen && run.count) openers.push(Object.assign(run, { index }));
  });
  return openers;
}

// Appends tokens, which are strings, nodes and paired runs.
function assemble(parent, tokens) {
  const open = [parent];
  let text = "";
  const append = (node) => {
    if (text) open.at(-1).append(text);
    if (node) open.at(-1).append(node);
    text = "";
    return node;
  };
  for (const token of tokens) {
    if (typeof token === "string") {
      text += token;
    } else if (token instanceof Node) {
      append(token);
    } else {
      if (token.closes) append();
      open.length -= token.closes;
      text += token.mark.repeat(token.count);
      for (const tag of token.opens.reverse()) {
        open.push(open.length > MAX_DEPTH ? open.at(-1) : append(element(tag)));
      }
    }
  }
  append();
  return parent;
}

class Scanner {
  at = 0;
  tokens = [];
  runs = [];
  brackets = []; // that may still start a link
  unclosedTicks = new Set(); // runs of backticks that the rest of the text doesn't have

  constructor(text, isGrowing) {
    Object.assign(this, { text, isGrowing });
  }

  match(pattern) {
    pattern.lastIndex = this.at;
    return pattern.exec(this.text);
  }

  scan() {
    for (let found; (found = this.match(TOKEN)); ) {
      this.tokens.push(this.text.slice(this.at, found.index));
      this.at = found.index + found[0].length;
      const token = this.read(found[0], found.index);
      this.tokens.push(token);
    }
    this.tokens.push(this.text.slice(this.at));
  }

  read(source, start) {
    switch (source[0]) {
      case "\\":
        return source[1] === "\n" ? element("br") : source[1];
      case "\n":
        return element("br");
      case "&":
        return decodeEntity(source);
      case "`":
        return this.readCode(source);
      case "*":
      case "_":
      case "~":
        this.runs.push(delimiterRun(source, this.text[start - 1], this.text[this.at]));
        return this.runs.at(-1);
      case "!":
      case "[":
        this.brackets.push({ token: this.tokens.length, run: this.runs.length });
        return source;
      case "]":
        return this.readLink();
      case "<":
        return this.readAddress(source.slice(1, -1));
      default: {
        const address = trimAddress(source);
        this.at = start + address.length;
        return this.brackets.length ? address : this.readAddress(address);
      }
    }
  }

  readAddress(address) {
    const link = linkTo(address);
    return link ? assemble(link, [address]) : address;
  }

  readCode(ticks) {
    if (this.unclosedTicks.has(ticks)) return ticks;
    const pattern = /`+/g;
    let closer = this.match(pattern);
    while (closer && closer[0] !== ticks) closer = pattern.exec(this.text);
    if (!closer && !this.isGrowing) {
      this.unclosedTicks.add(ticks);
      return ticks;
    }
    const code = this.text.slice(this.at, closer?.index).replaceAll("\n", " ");
    const isPadded = code[0] === " " && code.at(-1) === " " && code.trim();
    this.at = closer ? pattern.lastIndex : this.text.length;
    return element("code", {}, [isPadded ? code.slice(1, -1) : code]);
  }

  readLink() {
    const bracket = this.brackets.pop();
    if (!bracket) return "]";
    const target = this.match(TARGET);
    const link = target && linkTo(target[1] ?? target[2], target[3]);
    if (link) {
      this.at += target[0].length;
      this.brackets.length = 0; // links don't nest
      pairRuns(this.runs.splice(bracket.run));
      assemble(link, this.tokens.splice(bracket.token).slice(1));
      if (!link.hasChildNodes()) link.append(link.href);
      return link;
    }
    if (!this.isGrowing || !this.match(UNFINISHED_TARGET)) return "]";
    this.at = this.text.length;
    this.tokens[bracket.token] = "";
    return "";
  }
}

// With `isGrowing`, what has been opened is shown as though the text closed it.
export function appendInline(parent, text, isGrowing) {
  const scanner = new Scanner(isGrowing ? text.replace(/[*_~]{1,3}$/, "") : text, isGrowing);
  scanner.scan();
  const unclosed = pairRuns(scanner.runs);
  if (isGrowing) {
    for (const run of unclosed.filter((run) => !run.canClose)) {
      while (run.count) openTag(run, Math.min(run.count, 2));
    }
  }
  return assemble(parent, scanner.tokens);
}
