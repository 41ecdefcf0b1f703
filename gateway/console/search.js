// The matches of what is typed into Search. They are asked for again at intervals, so that they stay true.

import { byId, h } from "./dom.js";
import { inline } from "./inline.js";
import { poll } from "./poll.js";

const PAGE_MATCHES = 50;
const REQUESTS_PER_PAGE = 10;
const TYPING_MS = 250;
const REFRESH_MS = 3000;
const BLOCK_MARKS = /(^…?|\s)(?:#{1,6}|>+|`{3,}\w*|\|?(?: ?:?-{3,}:? ?\|?)+|\||[-*] \[[ xX]\])(?=\s|$)/g;

/** Event: `change`. */
export class Search extends EventTarget {
  #connection;
  #pages = 1;
  #result = null;

  constructor(connection) {
    super();
    this.#connection = connection;
    this.refresh = poll(connection, REFRESH_MS, () => this.#load());
    let typing;
    const restart = () => {
      this.#pages = 1;
      clearTimeout(typing);
      typing = setTimeout(this.refresh, TYPING_MS);
      this.dispatchEvent(new Event("change"));
    };
    byId("search").addEventListener("input", restart);
    byId("filter").addEventListener("change", restart);
  }

  get text() {
    return byId("search").value.trim();
  }

  get #query() {
    return `${byId("filter").value} ${this.text}`;
  }

  /** `{rows, hasMore}` or `{error}`, once the server has answered what is typed now. */
  get result() {
    return this.#result?.query === this.#query ? this.#result : null;
  }

  showMore() {
    this.#pages++;
    this.refresh();
  }

  async #load() {
    const query = this.#query;
    if (!this.text) return;
    const found = await this.#find(this.text, byId("filter").value).catch((error) => ({ error }));
    this.#result = { query, ...found };
    this.dispatchEvent(new Event("change"));
  }

  async #find(text, status) {
    const sessions = new Map();
    const isListed = (session) => session && (!status || session.status === status);
    const named = /^ses_[\w.:-]{1,120}$/.test(text) && (await this.#session(text));
    const rows = isListed(named) ? [{ session: named }] : [];
    let page = {};
    for (let left = this.#pages * REQUESTS_PER_PAGE; left && rows.length < this.#pages * PAGE_MATCHES; left--) {
      page = await this.#connection.call("session.search", { text, cursor: page.cursor, limit: PAGE_MATCHES });
      for (const { session_id: id } of page.matches) if (!sessions.has(id)) sessions.set(id, this.#session(id));
      await Promise.all(sessions.values());
      for (const { session_id, message_id, snippet } of page.matches) {
        const session = await sessions.get(session_id);
        if (isListed(session)) rows.push({ session, messageId: message_id, snippet: message_id && plain(snippet) });
      }
      if (!page.cursor) break;
    }
    // A title is shown with each of its session's other matches.
    const withMessages = new Set(rows.filter((row) => row.messageId).map((row) => row.session.id));
    const shown = rows.filter((row) => row.messageId || !withMessages.has(row.session.id));
    return { rows: shown, hasMore: Boolean(page.cursor) };
  }

  #session(session_id) {
    const orNone = (error) => (error.type === "not_found" ? null : Promise.reject(error));
    return this.#connection.call("session.get", { session_id }).catch(orNone);
  }
}

/** A snippet is one line, and may begin or end inside a piece of Markdown. */
function plain(snippet) {
  const text = h("p", null, inline(snippet.replace(BLOCK_MARKS, "$1"), { left: 200 })).textContent;
  return text
    .replace(/\*\*|`|~~|\]\(\S*/g, "")
    .replace(/\s+/g, " ")
    .trim();
}
