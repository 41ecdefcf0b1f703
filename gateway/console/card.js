// What all cards share: a frame, one answer at a time, and fields whose text is never dropped in silence.

import { h, icon } from "./dom.js";
import { moment } from "./format.js";
import { attempt, showProblem } from "./notices.js";
import { keep, recall } from "./storage.js";
import { visible } from "./text.js";

export class Card {
  #connection;
  #key;
  #fields = [];
  /** `open`, `sending` or `answered`. */
  #state = "open";
  #hasEnded = false;

  /** `key` tells it from every other card. */
  constructor(connection, key, label) {
    this.#connection = connection;
    this.#key = `typed:${key}`;
    this.node = h("div.approval", { role: "group", ariaLabel: label, tabIndex: -1 });
  }

  get isOpen() {
    return this.#state !== "answered" && !this.#hasEnded;
  }

  /** `words` are the heading's, and `tool` is shown among them at `{}`. */
  fill({ symbol, words, tool, control, until }, ...body) {
    const [before, after] = words.split("{}");
    const title = h("span", null, before, tool !== undefined && h("code", null, visible(tool)), after);
    const deadline = until && h("p.hint", null, `It waits until ${moment(until)}.`);
    this.node.append(h("p.question", null, icon(symbol), title, control), ...[...body, deadline].filter(Boolean));
    return this;
  }

  /** A field whose text outlasts a reload, or a look at another session. */
  field(selector, props) {
    const key = `${this.#key}:${this.#fields.length}`;
    const node = h(selector, { dir: "auto", autocomplete: "off", value: recall(key) ?? "", ...props });
    node.addEventListener("input", () => keep(key, node.value || undefined, "what you have typed"));
    this.#fields.push(key);
    return node;
  }

  /** `what` completes "Could not". */
  async answer(what, method, params) {
    if (this.#state !== "open") return;
    this.#state = "sending";
    const explain = (error) => {
      if (error.type === "conflict") error.message = `It has been answered already, or has ended. ${this.#typed()}`;
      throw error;
    };
    const result = await attempt(what, this.#connection.call(method, params).catch(explain));
    this.#state = result ? "answered" : "open";
    if (result || this.#hasEnded) this.#forget();
    this.node.dispatchEvent(new Event("answer", { bubbles: true }));
  }

  /** What it asked about is over. */
  end() {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    if (this.#state === "sending") return;
    if (this.#typed())
      showProblem(`“${this.node.ariaLabel}” was answered by someone else, or has ended. ${this.#typed()}`);
    this.#forget();
  }

  #typed() {
    const texts = this.#fields.map((key) => recall(key)).filter(Boolean);
    return texts.length ? `This was not sent: ${texts.join(" ")}` : "";
  }

  #forget() {
    for (const key of this.#fields) keep(key, undefined);
  }
}

/** JSON whose ids of more than 53 bits are not rounded. It shows why it is not valid, and then gives `undefined`. */
export function parseJson(text, what) {
  const exact = (_, value, context) =>
    typeof value === "number" && context && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
  try {
    return JSON.parse(text, exact);
  } catch (error) {
    showProblem(`${what} not valid JSON. ${error.message}`);
    return undefined;
  }
}
