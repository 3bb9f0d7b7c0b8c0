// Reads Markdown's blocks into a tree, a line at a time, by CommonMark's rules and GitHub's tables.
// The time is linear in the text: mind that when changing a pattern.

const MAX_DEPTH = 24; // of quotes and lists; deeper markers stay text

const QUOTE = /^ {0,3}>[ \t]?/;
const ITEM = /^ {0,3}(?:([-+*])|(\d{1,9})([.)]))(?=[ \t]|$)/;
const FENCE = /^( {0,3})(`{3,}(?!`)(?=[^`]*$)|~{3,})[ \t]*(\S*)/;
const FENCE_END = /^ {0,3}(`{3,}|~{3,})[ \t]*$/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^ {0,3}(=+|-+)[ \t]*$/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,999}[ \t]*$/;

const isBlank = (line) => !/[^ \t]/.test(line);

// Removes up to `limit` columns of indentation, and says how many there were.
function unindent(line, limit) {
  let columns = 0;
  let at = 0;
  for (; columns < limit && (line[at] === " " || line[at] === "\t"); at++) {
    columns += line[at] === " " ? 1 : 4 - (columns % 4);
  }
  const spare = Math.max(columns - limit, 0);
  return { columns: columns - spare, rest: " ".repeat(spare) + line.slice(at) };
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(cell) {
  if (cell.endsWith(":")) return cell.startsWith(":") ? "center" : "right";
  return cell.startsWith(":") ? "left" : "";
}

class Parser {
  root = { children: [] };
  open = [this.root]; // the root, then the quotes and list items around the last line
  depth = 1; // how many of those the current line is in
  leaf = null; // the paragraph, code or table that may take another line
  blankFrom = Infinity; // the last line was blank for the containers from this one on
  lineNumber = 0;

  read(line) {
    let rest = this.continueContainers(line);
    const isInside = this.depth === this.open.length;
    if (isInside && this.leaf?.fence) {
      this.continueFence(rest);
    } else if (isBlank(rest)) {
      this.readBlank(rest, isInside);
      return;
    } else if (!(isInside && this.convertParagraph(rest))) {
      rest = this.openContainers(rest);
      if (!isBlank(rest) && !this.openMarkedLeaf(rest)) this.readText(rest);
    }
    this.blankFrom = Infinity;
  }

  continueContainers(line) {
    for (this.depth = 1; this.depth < this.open.length; this.depth++) {
      const container = this.open[this.depth];
      if (container.type === "quote") {
        if (!QUOTE.test(line)) break;
        line = line.replace(QUOTE, "");
      } else {
        const { columns, rest } = unindent(line, container.indent);
        if (isBlank(line) ? !container.children.length : columns < container.indent) break;
        line = rest;
      }
    }
    return line;
  }

  continueFence(line) {
    if (FENCE_END.exec(line)?.[1].startsWith(this.leaf.fence)) this.leaf = null;
    else this.leaf.lines.push(unindent(line, this.leaf.indent).rest);
  }

  readBlank(line, isInside) {
    if (isInside && this.leaf?.type === "code") this.leaf.lines.push(unindent(line, 4).rest);
    else this.leaf = null;
    this.open.length = this.depth;
    this.blankFrom = this.open.findLastIndex((container) => container.type !== "item");
  }

  // An underline makes a heading of the paragraph, and a row of dashes a table of its last line.
  convertParagraph(line) {
    const paragraph = this.leaf;
    if (paragraph?.type !== "paragraph") return false;
    const underline = UNDERLINE.exec(line);
    if (underline) {
      Object.assign(paragraph, { type: "heading", level: underline[1][0] === "=" ? 1 : 2 });
      this.leaf = null;
      return true;
    }
    if (!line.includes("|") || ITEM.test(line)) return false;
    const dashes = cellsOf(line);
    if (!dashes.length || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return false;
    const head = cellsOf(paragraph.lines.at(-1));
    if (head.length !== dashes.length) return false;

    const table = { type: "table", head, alignments: dashes.map(alignmentOf), rows: [] };
    paragraph.lines.pop();
    this.leaf = paragraph.lines.length ? this.add(table) : Object.assign(paragraph, table);
    return true;
  }

  openContainers(line) {
    while (this.depth <= MAX_DEPTH && !RULE.test(line)) {
      const item = ITEM.exec(line);
      if (QUOTE.test(line)) {
        this.enter(this.add({ type: "quote", children: [] }));
        line = line.replace(QUOTE, "");
      } else if (item && this.mayStartItem(item, line)) {
        line = this.openItem(item, line.slice(item[0].length));
      } else {
        break;
      }
    }
    return line;
  }

  // "1984. A year" in the middle of a paragraph starts no list.
  mayStartItem([marker, , number], line) {
    if (this.leaf?.type !== "paragraph" || this.depth < this.open.length) return true;
    return Number(number ?? 1) === 1 && !isBlank(line.slice(marker.length));
  }

  openItem([marker, bullet, number, delimiter], line) {
    const blanked = " ".repeat(marker.length) + line;
    const gap = unindent(blanked, marker.length + 5).columns - marker.length;
    const indent = marker.length + (gap === 5 || isBlank(line) ? 1 : gap);
    const kind = bullet ?? delimiter;
    let list = this.open[this.depth - 1].children.at(-1);
    if (list?.kind === kind) list.isLoose ||= this.followsBlank();
    else list = this.add({ type: "list", kind, start: number, children: [] });
    const item = { type: "item", list, indent, children: [] };
    list.children.push(item);
    this.enter(item);
    return unindent(blanked, indent).rest;
  }

  openMarkedLeaf(line) {
    const fence = FENCE.exec(line);
    const heading = HEADING.exec(line);
    if (fence) {
      const [, { length: indent }, marks, language] = fence;
      this.leaf = this.add({ type: "code", fence: marks, indent, language, lines: [] });
    } else if (heading) {
      const text = line.slice(heading[0].length).trim().replace(/(?:^|[ \t])#+$/, "");
      this.add({ type: "heading", level: heading[1].length, lines: [text] });
    } else if (RULE.test(line)) {
      this.add({ type: "rule" });
    } else {
      return false;
    }
    return true;
  }

  readText(line) {
    const type = this.leaf?.type;
    const isInside = this.depth === this.open.length;
    const { columns, rest } = unindent(line, 4);
    if (type === "paragraph") {
      this.leaf.lines.push(line.trim()); // also without its containers' markers
    } else if (columns === 4) {
      if (type !== "code" || !isInside) this.leaf = this.add({ type: "code", lines: [] });
      this.leaf.lines.push(rest);
    } else if (type === "table" && isInside) {
      this.leaf.rows.push(cellsOf(line));
    } else {
      this.leaf = this.add({ type: "paragraph", lines: [line.trim()] });
    }
  }

  followsBlank() {
    return this.depth - 1 >= this.blankFrom;
  }

  // Closes what the line is no longer in, and appends the block to the innermost that it is in.
  add(block) {
    this.open.length = this.depth;
    this.leaf = null;
    const { list, children } = this.open.at(-1);
    if (list && children.length) list.isLoose ||= this.followsBlank();
    children.push(Object.assign(block, { firstLine: this.lineNumber }));
    return block;
  }

  enter(container) {
    this.open.length = this.depth++;
    this.open.push(container);
    this.leaf = null;
  }
}

// The outermost blocks, each with its `source`. With `isGrowing`, a last paragraph, heading or
// table is marked as such.
export function parseBlocks(text, isGrowing) {
  const lines = text.split(/\r\n?|\n/);
  // A last line of nothing but markers could still become anything, so it waits.
  const endsInMarkers = isGrowing && !/[^-+*_=`~#>|:\s]/.test(lines.at(-1));
  if (endsInMarkers || lines.at(-1) === "") lines.pop();

  const parser = new Parser();
  for (const line of lines) {
    parser.read(line);
    parser.lineNumber++;
  }
  if (isGrowing) (parser.leaf ?? parser.open.at(-1).children.at(-1) ?? {}).isGrowing = true;

  const blocks = parser.root.children;
  blocks.forEach((block, i) => {
    block.source = lines.slice(block.firstLine, blocks[i + 1]?.firstLine).join("\n");
  });
  return blocks;
}
