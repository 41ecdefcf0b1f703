// Markdown blocks as DOM nodes. HTML in the text stays text.
//
// Work is bounded for any input: nesting by `MAX_DEPTH`, and nodes by a budget, past which the rest is shown unformatted.

import { orient } from "./direction.js";
import { h } from "./dom.js";
import { inline, labelKey } from "./inline.js";
import { PIECE_CHARACTERS, asWritten, longText, pieces } from "./text.js";

const MAX_DEPTH = 8;
const MAX_COLUMNS = 64;
const MAX_NODES = 10_000;
const MAX_CHARACTERS = 100_000;

const FENCE = /^( {0,8})(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
const HEADING = /^ {0,3}(#{1,6})[ \t](.*)/s;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,8})([-*+]|\d{1,9}[.)])(?:[ \t]|$)/;
const TASK = /^\[([ xX])\] /;
const INDENT = /^(?: {4}| {0,3}\t)/;
const DEFINITION = /^ {0,3}\[([^[\]^][^[\]]{0,255})\]: *<?(https?:\/\/[^\s<>]{1,2048})>?(?: +["'(].{0,256}["')])? *$/;
const SHELLS = /^(|sh|bash|zsh|fish|shell|console|powershell|cmd|text)$/i;

/** A view of a text that may grow. Only its last blocks are built again, so earlier ones keep a selection. */
export function markdownView() {
  const node = h("div.markdown");
  let shown = "";
  let built = [];
  let defined = "";

  function update(text) {
    if (text === shown) return;
    const source = text.slice(0, MAX_CHARACTERS).replaceAll("\r\n", "\n").split("\n");
    const addresses = addressesIn(source);
    const definitions = [...addresses].join();
    if (!text.startsWith(shown) || definitions !== defined) {
      node.replaceChildren();
      built = [];
    }
    [shown, defined] = [text, definitions];
    // A half-written line may yet join the block before it, as `1` does when it becomes `1. item`.
    const stale = built.splice(-2);
    const { line = 0, left = MAX_NODES } = stale[0] ?? {};
    const fresh = blocks(source, { left, addresses }, 0, line);
    if (text.length > MAX_CHARACTERS)
      fresh.push({ line: source.length, left: 0, node: longText(text.slice(MAX_CHARACTERS)) });
    for (const [index, block] of fresh.entries()) {
      if (stale[index]?.node.isEqualNode(block.node)) block.node = stale[index].node;
      else if (stale[index]) stale[index].node.replaceWith(block.node);
      else node.append(block.node);
      built.push(block);
    }
    for (const block of stale.slice(fresh.length)) block.node.remove();
  }

  return { node, update };
}

/** Those of reference links, by label. A definition may come after its links, and the first of a label counts. */
function addressesIn(lines) {
  const found = lines.map((line) => DEFINITION.exec(line)).filter(Boolean);
  return new Map(found.reverse().map(([, label, address]) => [labelKey(label), address]));
}

/** Each block from line `at` on, with the line where it starts and the budget that was left there. */
function blocks(lines, budget, depth, at = 0) {
  const found = [];
  while (at < lines.length) {
    if (isBlank(lines[at]) || DEFINITION.test(lines[at])) {
      at++;
      continue;
    }
    const left = budget.left--;
    const build = left <= 0 || depth > MAX_DEPTH ? unformatted : builderOfBlock(lines, at, depth);
    const [node, next] = build(lines, at, budget, depth);
    found.push({ line: at, left, node });
    at = next;
  }
  return found;
}

/** Indented code cannot interrupt a paragraph. Inside a list, models indent further lists and fences as they like. */
function builderOfBlock(lines, at, depth) {
  const build = builderAt(lines, at);
  const isCode = INDENT.test(lines[at]) && build !== overlong && build !== fenced && !(depth && build);
  return isCode ? indented : (build ?? paragraph);
}

function builderAt(lines, at) {
  const line = lines[at];
  if (line.length > PIECE_CHARACTERS) return overlong;
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (/^ {0,3}[-*_]/.test(line) && /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""))) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return startsTable(line, lines[at + 1] ?? "") ? table : null;
}

const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => line.search(/[^ ]|$/);
const nested = (lines, budget, depth) => blocks(lines, budget, depth + 1).map((block) => block.node);

/** The first line from `at` on for which `goesOn` is false. */
function scan(lines, at, goesOn) {
  while (at < lines.length && goesOn(lines[at], at)) at++;
  return at;
}

function unformatted(lines, at) {
  return [longText(lines.slice(at).join("\n")), lines.length];
}

function overlong(lines, at) {
  return [longText(lines[at]), at + 1];
}

function paragraph(lines, at, budget) {
  let room = 2 * PIECE_CHARACTERS - lines[at].length;
  const end = scan(
    lines,
    at + 1,
    (line, index) => (room -= line.length) > 0 && !isBlank(line) && !DEFINITION.test(line) && !builderAt(lines, index),
  );
  const text = lines
    .slice(at, end)
    .map((line) => line.trim())
    .join("\n");
  return [orient(h("p", null, inline(text, budget)), true), end];
}

function rule(_, at) {
  return [h("hr"), at + 1];
}

/** The page has its own first two levels. */
function heading(lines, at, budget) {
  const [, marks, text] = HEADING.exec(lines[at]);
  const node = h(`h${Math.min(marks.length + 2, 6)}`, null, inline(text.trim().replace(/ #{1,6}$/, ""), budget));
  return [orient(node, true), at + 1];
}

function fenced(lines, at) {
  const [, indent, fence, info] = FENCE.exec(lines[at]);
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = scan(lines, at + 1, (line) => !closes(line));
  const text = lines
    .slice(at + 1, end)
    .map((line) => line.slice(Math.min(indent.length, indentOf(line))))
    .join("\n");
  return [codeBlock(text, /^[\w+#.-]{1,24}/.exec(info.trim())?.[0]), end + 1];
}

function indented(lines, at) {
  const end = scan(lines, at, (line) => isBlank(line) || INDENT.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(INDENT, ""));
  return [codeBlock(inner.join("\n").trimEnd()), end];
}

/** A command's words stand in the order in which a shell gets them. A program's comments read as sentences. */
function codeBlock(text, language = "") {
  const code = h("code", null, pieces(text, SHELLS.test(language) ? asWritten : undefined));
  return h("div.code", null, language && h("span.language", null, language), h("pre", null, code));
}

function quote(lines, at, budget, depth) {
  const end = scan(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [orient(h("blockquote", null, nested(inner, budget, depth))), end];
}

function list(lines, at, budget, depth) {
  const first = ITEM.exec(lines[at])[2];
  const node = /\d/.test(first) ? h("ol", { start: parseInt(first, 10) }) : h("ul");
  while (at < lines.length && builderAt(lines, at) === list) {
    const [prefix, indent, marker] = ITEM.exec(lines[at]);
    if (marker.at(-1) !== first.at(-1) || (node.firstChild && budget.left <= 0)) break;
    budget.left--;
    // Models indent by two under `1.` too, where the specification wants three.
    const belongs = (line) => isBlank(line) || line[0] === "\t" || indentOf(line) >= indent.length + 2;
    const end = scan(lines, at + 1, belongs);
    const rest = lines
      .slice(at + 1, end)
      .map((line) => line.slice(line[0] === "\t" ? 1 : Math.min(prefix.length, indentOf(line))));
    const text = lines[at].slice(prefix.length).replace(TASK, (_, state) => (state === " " ? "☐ " : "☑ "));
    node.append(h("li", null, nested([text, ...rest], budget, depth)));
    at = end;
  }
  return [orient(node), at];
}

function cells(line) {
  const bare = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return bare.split(/(?<!\\)\|/, MAX_COLUMNS + 1).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

const isRow = (line) => line.includes("|") && line.length <= PIECE_CHARACTERS;

function startsTable(line, next) {
  if (!line.includes("|") || !next.includes("-")) return false;
  const rules = cells(next);
  return (
    rules.length <= MAX_COLUMNS && rules.length === cells(line).length && rules.every((cell) => /^:?-+:?$/.test(cell))
  );
}

function table(lines, at, budget) {
  const aligns = cells(lines[at + 1]).map((cell) =>
    !cell.endsWith(":") ? "" : cell[0] === ":" ? ".center" : ".right",
  );
  const row = (tag, line) => {
    const texts = cells(line);
    budget.left -= aligns.length;
    return h(
      "tr",
      null,
      aligns.map((align, column) => orient(h(tag + align, null, inline(texts[column] ?? "", budget)), true)),
    );
  };
  const head = h("thead", null, row("th", lines[at]));
  const body = h("tbody");
  for (at += 2; isRow(lines[at] ?? "") && budget.left > 0; at++) body.append(row("td", lines[at]));
  return [orient(h("div.table", null, h("table", null, head, body))), at];
}
