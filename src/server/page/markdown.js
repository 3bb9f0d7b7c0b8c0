// Shows Markdown that may still be growing. The text only ever reaches the page as text nodes.
import { parseBlocks } from "./blocks.js";
import { appendInline, element } from "./inline.js";

const sources = new WeakMap(); // of the outermost nodes that show a finished block

function withText(parent, block) {
  return appendInline(parent, block.lines.join("\n").trim(), block.isGrowing);
}

function buildCode({ lines, fence, language = "" }) {
  const end = fence ? lines.length : lines.findLastIndex((line) => line.trim()) + 1;
  return element("div", { className: "code" }, [
    element("div", { className: "code-bar" }, [
      element("span", {}, [language]),
      element("button", { type: "button", className: "copy-code" }, ["Copy"]),
    ]),
    element("pre", {}, [element("code", {}, [lines.slice(0, end).join("\n")])]),
  ]);
}

function buildList({ start, isLoose, children }) {
  const list = element(start ? "ol" : "ul");
  if (start && Number(start) !== 1) list.start = Number(start);
  for (const item of children) {
    const node = list.appendChild(element("li"));
    for (const block of item.children) {
      if (block.type === "paragraph" && !isLoose) withText(node, block);
      else node.append(build(block));
    }
  }
  return list;
}

// A row keeps the cells that it has, so that none is lost and none is made up.
function buildTable({ head, rows, alignments, isGrowing }) {
  const buildRow = (tag, cells) => {
    const row = element("tr");
    cells.forEach((text, i) => {
      const isLast = cells === rows.at(-1) && i === cells.length - 1;
      const cell = row.appendChild(appendInline(element(tag), text, isGrowing && isLast));
      if (alignments[i]) cell.style.textAlign = alignments[i];
    });
    return row;
  };
  const table = element("table", {}, [element("thead", {}, [buildRow("th", head)])]);
  if (rows.length) table.append(element("tbody", {}, rows.map((row) => buildRow("td", row))));
  return element("div", { className: "table" }, [table]);
}

const builders = {
  paragraph: (block) => withText(element("p"), block),
  heading: (block) => withText(element(`h${block.level}`), block),
  quote: (block) => element("blockquote", {}, block.children.map(build)),
  rule: () => element("hr"),
  code: buildCode,
  list: buildList,
  table: buildTable,
};
const build = (block) => builders[block.type](block);

// Makes `old` look like `fresh` and returns whichever stays. Keeping nodes keeps the reader's
// selection and scrolling, and a button under the pointer.
function patch(old, fresh) {
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
    return fresh;
  } else if (!(old instanceof HTMLButtonElement)) {
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    freshes.forEach((child, i) => (olds[i] ? patch(olds[i], child) : old.append(child)));
    olds.slice(freshes.length).forEach((child) => child.remove());
  }
  return old;
}

// Brings `parent` up to date with `text`, building only the blocks that changed.
export function showMarkdown(parent, text, isGrowing = false) {
  const blocks = parseBlocks(text, isGrowing);
  const nodes = [...parent.children];
  blocks.forEach((block, i) => {
    if (sources.get(nodes[i]) === block.source) return;
    const node = nodes[i] ? patch(nodes[i], build(block)) : parent.appendChild(build(block));
    sources.set(node, i < blocks.length - 1 ? block.source : null);
  });
  nodes.slice(blocks.length).forEach((node) => node.remove());
}
