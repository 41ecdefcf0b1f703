// Right-to-left text. It sets a block's direction, and the commands, paths and code in it stay as they were written.

import { h } from "./dom.js";

const RTL = "\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc";
export const RTL_WORD = new RegExp(`([${RTL}]+)`);
const WORD = /[\p{L}\p{M}]+/gu;
const ASCII_RUN = /[!-~]+(?: +[!-~]+)*/g;
/** Names of products and commands are frequent in right-to-left text, and the reverse is rare. */
const LEAST_RTL_SHARE = 0.3;

function isRightToLeft(text) {
  if (!RTL_WORD.test(text)) return false;
  const words = text.match(WORD) ?? [];
  const share = words.filter((word) => RTL_WORD.test(word)).length / words.length;
  return share >= LEAST_RTL_SHARE || RTL_WORD.test(words[0]);
}

/** Gives a block the direction of its words outside code. `isolates` is for one that holds text, and no blocks. */
export function orient(node, isolates = false) {
  if (!RTL_WORD.test(node.textContent)) return Object.assign(node, { dir: "ltr" });
  node.normalize();
  const texts = [];
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) if (!walker.currentNode.parentNode.closest("code, .code")) texts.push(walker.currentNode);
  node.dir = isRightToLeft(texts.map((text) => text.data).join(" ")) ? "rtl" : "ltr";
  if (isolates && node.dir === "rtl") for (const text of texts) text.replaceWith(...withIsolatedRuns(text.data));
  return node;
}

/** Nodes for plain text, each of whose lines has its own direction. */
export function oriented(text) {
  if (!RTL_WORD.test(text)) return [text];
  return text.split(/(?<=\n)/).flatMap((line) => (isRightToLeft(line) ? withIsolatedRuns(line) : [line]));
}

/** As `setText`, for a title or a snippet. */
export function setOriented(node, text) {
  if (node.textContent === text) return;
  node.dir = isRightToLeft(text) ? "rtl" : "ltr";
  node.replaceChildren(...oriented(text));
}

/** Left to itself, a browser shows `./install.sh --force` among Hebrew words as `install.sh --force/.`. */
function withIsolatedRuns(text) {
  const nodes = [];
  let at = 0;
  for (const { 0: run, index } of text.matchAll(ASCII_RUN)) {
    if (!/[A-Za-z]/.test(run)) continue;
    const [start, end] = withoutProse(run, /\S/.test(text[index - 1] ?? ""));
    nodes.push(text.slice(at, index + start), h("bdi", { dir: "ltr" }, run.slice(start, end)));
    at = index + end;
  }
  return [...nodes, text.slice(at)];
}

/** Where a run starts and ends, without the punctuation that belongs to the sentence around it. */
function withoutProse(run, followsWord) {
  const lead = followsWord ? /^(?:[^\w\s]+ +|-)?/ : run.includes(")") ? /^/ : /^\(?/;
  const tail = run.includes("(") ? /(?: \(|(?<=[^\s.])[.,:;!?])?$/ : /\)?(?:(?<=[^\s.])[.,:;!?])?$/;
  return [lead.exec(run)[0].length, run.search(tail)];
}
