// Markdown within a block: code, emphasis and links. One pass, with bounded look-ahead and nesting.

import { h } from "./dom.js";
import { asWritten } from "./text.js";

const MAX_OPENERS = 16;
const TOKEN =
  /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|\n|<https?:\/\/[^\s<>]{1,2048}>|\bhttps?:\/\/[^\s<>[\]`"]{1,2048}/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]{0,256}\)){0,2048})(?: +"[^"\n]{0,256}")?\)/y;
const REFERENCE = /\[([^[\]\n]{0,256})\]/y;
const WORD = /[\p{L}\p{N}]/u;

/** The key under which a reference link's address is found. */
export const labelKey = (label) => label.trim().replace(/\s+/g, " ").toLowerCase();

/**
 * The nodes for `text`. Each token spends one of `budget.left`; without any, the rest stays as it was written.
 * `budget.addresses` has those of reference links.
 */
export function inline(text, budget) {
  const line = { text, addresses: budget.addresses, out: [], openers: [], at: 0, unclosed: new Set() };
  while (budget.left > 0) {
    TOKEN.lastIndex = line.at;
    const match = TOKEN.exec(text);
    if (!match) break;
    budget.left--;
    line.out.push(text.slice(line.at, match.index));
    line.at = TOKEN.lastIndex;
    take(line, match[0]);
  }
  return [...line.out, text.slice(line.at)];
}

function take(line, token) {
  const { out } = line;
  if (token[0] === "\\") out.push(token[1]);
  else if (token[0] === "`") code(line, token);
  else if ("*_~".includes(token[0])) emphasis(line, token);
  else if (token.endsWith("[")) open(line, token);
  else if (token === "]") closeLink(line);
  else if (token === "\n") out.push(h("br"));
  else if (token[0] === "<") out.push(link(token.slice(1, -1), [token.slice(1, -1)]));
  else bareLink(line, token);
}

function code(line, fence) {
  const runs = /`+/g;
  runs.lastIndex = line.at;
  for (let run; !line.unclosed.has(fence.length) && (run = runs.exec(line.text));) {
    if (run[0] !== fence) continue;
    const body = line.text.slice(line.at, run.index);
    const padded = body.startsWith(" ") && body.endsWith(" ") && body.trim();
    line.out.push(h("code", null, asWritten(padded ? body.slice(1, -1) : body)));
    line.at = runs.lastIndex;
    return;
  }
  line.unclosed.add(fence.length);
  line.out.push(fence);
}

/** An opener stands in the output as text, until a closer claims it. */
function open({ out, openers, at }, token) {
  if (openers.push({ token, at, index: out.push(token) - 1 }) > MAX_OPENERS) openers.shift();
}

function emphasis(line, token) {
  const { text, out, openers, at } = line;
  const [mark] = token;
  if (token.length > 3 || (mark === "~" && token.length !== 2)) return out.push(token);
  const before = text[at - token.length - 1] ?? " ";
  const after = text[at] ?? " ";
  const closes = /\S/.test(before) && !(WORD.test(after) && (mark === "_" || "([".includes(before)));
  const opens = /\S/.test(after) && !(mark === "_" && WORD.test(before));
  while (closes && token) {
    const found = openers.findLastIndex((opener) => opener.token[0] === mark);
    const opener = openers[found];
    if (!opener || (opens && WORD.test(after) && opener.token.length + token.length === 3)) break;
    const width = Math.min(opener.token.length, token.length, 2);
    out.push(h(mark === "~" ? "del" : width === 2 ? "strong" : "em", null, out.splice(opener.index + 1)));
    out[opener.index] = opener.token = opener.token.slice(width);
    openers.length = opener.token ? found + 1 : found;
    token = token.slice(width);
  }
  if (token && opens) open(line, token);
  else out.push(token);
}

/** An image becomes a link: loading it would tell its host whatever the model put in the address. */
function closeLink(line) {
  const { out, openers } = line;
  const found = openers.findLastIndex((opener) => opener.token.endsWith("["));
  if (found < 0) return out.push("]");
  const [address, end] = targetOf(line, openers[found]);
  if (address === undefined) {
    openers.splice(found, 1);
    return out.push("]");
  }
  const [opener] = openers.splice(found);
  const label = out.splice(opener.index).slice(1);
  out.push(link(address, opener.token === "![" ? ["Image: ", ...label] : label));
  line.at = end;
}

/** A link's address, and where the link ends: `[a](address)`, `[a][label]`, `[label][]` or `[label]`. */
function targetOf({ text, at, addresses }, opener) {
  DESTINATION.lastIndex = REFERENCE.lastIndex = at;
  const destination = DESTINATION.exec(text);
  if (destination) return [destination[1], DESTINATION.lastIndex];
  if (!addresses?.size) return [];
  const reference = REFERENCE.exec(text);
  const named = reference && addresses.get(labelKey(reference[1] || text.slice(opener.at, at - 1)));
  return named ? [named, REFERENCE.lastIndex] : [addresses.get(labelKey(text.slice(opener.at, at - 1))), at];
}

function bareLink(line, token) {
  let end = token.length;
  const closers = token.includes("(") ? ".,:;!?'*_~" : ".,:;!?'*_~)";
  while (closers.includes(token[end - 1])) end--;
  line.at -= token.length - end;
  line.out.push(link(token.slice(0, end), [token.slice(0, end)]));
}

function link(address, label) {
  const url = /^https?:\/\//i.test(address) && URL.canParse(address) ? new URL(address) : null;
  if (!url || url.username || url.password) return h("span", null, label);
  const node = h(
    "a",
    { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer nofollow" },
    label,
  );
  for (const inner of node.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  const claimed = /^(?:https?:\/\/|(?=www\.))([^\s/?#]+)/i.exec(node.textContent)?.[1].toLowerCase();
  if (claimed && claimed !== url.host) node.append(` (${url.host})`);
  return node;
}
