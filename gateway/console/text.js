// Text shown as it is: in pages when it is long, and character for character when a decision rests on it.

import { RTL_WORD, oriented } from "./direction.js";
import { h } from "./dom.js";
import { count } from "./format.js";

export const PIECE_CHARACTERS = 4000;
const PAGE_CHARACTERS = 60_000;
const MAX_MARKS = 50;
const MAX_DIFF_ROWS = 5000;
const IMAGE_TYPE = /^image\/(png|jpeg|gif|webp)$/;
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/;
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)/g;
const UNSEEN = /(?![\n\t ])([\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])\1{0,9999}/gu;

/**
 * Nodes for `text` in boxes of bounded size, which end at a line's end or a space where they can.
 * A browser needs quadratic time to lay out some unbroken texts: half a minute for 200,000 characters.
 */
export function pieces(text, render = (piece) => [piece]) {
  if (text.length <= PIECE_CHARACTERS) return render(text);
  const nodes = [];
  for (let at = 0; at < text.length;) {
    let piece = wholeCharacters(text.slice(at, at + PIECE_CHARACTERS));
    if (at + piece.length < text.length)
      piece = piece.slice(0, piece.lastIndexOf("\n") + 1 || piece.lastIndexOf(" ") + 1 || undefined);
    nodes.push(h("span.piece", null, render(piece)));
    at += piece.length;
  }
  return nodes;
}

/** Without the half of a surrogate pair that a cut may leave at the end. */
const wholeCharacters = (text) => text.replace(/(?<!^)[\ud800-\udbff]$/, "");

/** What a person wrote, or is to read as sentences. */
export const prose = (text) => longText(text, oriented);

export function longText(text, render) {
  const body = h("span");
  const more = h("button.quiet.more", { onclick: showPage });
  let shown = 0;

  function showPage() {
    const page = wholeCharacters(text.slice(shown, shown + PAGE_CHARACTERS));
    body.append(...pieces(page, render));
    shown += page.length;
    if (shown >= text.length) more.remove();
    else more.textContent = `Show more (${count(text.length - shown, "character")} left)`;
  }

  const node = h("div.plain", { dir: "auto" }, body, more);
  showPage();
  return node;
}

/** Nodes for `text` in which each invisible, control or direction character is written as its code point. */
export function visible(text) {
  const nodes = [""];
  let at = 0;
  for (const { 0: run, 1: character, index } of text.matchAll(UNSEEN)) {
    const times = run.length / character.length;
    const name = `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}${times > 1 ? `×${times}` : ""}`;
    nodes[nodes.length - 1] += text.slice(at, index);
    if (nodes.length < 2 * MAX_MARKS) nodes.push(h("mark", { title: "An invisible character" }, name), "");
    else nodes[nodes.length - 1] += `⟨${name}⟩`;
    at = index + run.length;
  }
  return [...nodes, text.slice(at)];
}

/** As `visible`. A word of a right-to-left script reads rightly, and stays where the tool gets it. */
export function inOrder(text) {
  const isolate = (part, index) => (index % 2 ? h("bdi", null, part) : part);
  return visible(text).flatMap((node) => (typeof node === "string" ? node.split(RTL_WORD).map(isolate) : node));
}

/** Code in an answer: as `inOrder` where a browser would reorder it, and otherwise untouched. */
export const asWritten = (text) => (RTL_WORD.test(text) || REORDERING.test(text) ? inOrder(text) : [text]);

/** Whether the order of an argument's words is what a tool acts on. */
export const isExact = (name) => ["command", "path", "pattern"].includes(name);

/** What a terminal would be left showing: no colours, and of a line that was drawn over, its last state. */
export function asShown(text) {
  const drawn = (line) => line.split("\r").reduce((under, over) => over + under.slice(over.length));
  return /[\r\x1b]/.test(text) ? text.replace(ESCAPES, "").split("\n").map(drawn).join("\n") : text;
}

export function diffView(diff) {
  const tones = { "+": "added", "-": "removed", "@": "place" };
  const lines = diff.split("\n");
  const row = (line) => h(`span.line.${tones[line[0]] ?? "kept"}`, null, pieces(line || " ", inOrder));
  if (lines.length > MAX_DIFF_ROWS) return h("pre.exact.diff", null, pieces(diff, inOrder));
  return h("pre.exact.diff", { tabIndex: 0, ariaLabel: "Changes" }, lines.map(row));
}

export function attachmentViews(files) {
  return files.map(({ media_type: type, data, name }) => {
    if (IMAGE_TYPE.test(type)) return h("img.picture", { src: `data:${type};base64,${data}`, alt: "Attached image" });
    const save = () => {
      const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
      const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
      h("a", { href, download: name || "file" }).click();
      URL.revokeObjectURL(href);
    };
    return h(
      "button.file",
      { onclick: save, title: "Save this file" },
      h("span.name", null, `Attached: ${name || type}`),
    );
  });
}

const visibleProse = (text) => visible(text).flatMap((node) => (typeof node === "string" ? oriented(node) : node));

function typeName(value) {
  if (value === null) return "null";
  if (JSON.isRawJSON?.(value)) return "number";
  return Array.isArray(value) ? "array" : typeof value;
}

/** Every argument, whole. A long value scrolls, so its label says how much there is. `labels` explain some names. */
export function argumentList(values, labels = {}) {
  const rows = Object.entries(values).map(([name, value]) => {
    const isText = typeof value === "string" && value !== "";
    const text = isText ? value : JSON.stringify(value, null, 2);
    const isProse = isText && RTL_WORD.test(text) && !isExact(name);
    const lines = text.split("\n").length;
    const size = [lines > 1 && count(lines, "line"), text.length > 200 && count([...text].length, "character")];
    const label = Object.hasOwn(labels, name) && labels[name];
    const note = [label, !isText && typeName(value), ...size].filter(Boolean).join(" · ");
    return h(
      "div",
      null,
      h("dt", null, pieces(name, visible), note && h("small", null, note)),
      h(
        "dd",
        null,
        isProse ? h("pre.prose", null, pieces(text, visibleProse)) : h("pre.exact", null, pieces(text, inOrder)),
      ),
    );
  });
  return rows.length ? h("dl.arguments", null, rows) : h("p.hint", null, "No arguments");
}
