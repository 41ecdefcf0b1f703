// The list of sessions, or of a search's matches. It is one tab stop, and the arrow keys move within it.

import { sessionLink } from "./address.js";
import { setOriented } from "./direction.js";
import { byId, h, keyed, paced, setText } from "./dom.js";
import { ago, statusName } from "./format.js";
import { poll, readPages } from "./poll.js";
import { Search } from "./search.js";
import { steadyRows } from "./steady.js";

const PAGE_SESSIONS = 50;
const REFRESH_MS = 1500;
const RESTING_POINTER_MS = 3000;

/** A row is `{session, messageId?, snippet?}`. */
const linkOf = ({ session, messageId }) => sessionLink(session.id, messageId);

export class Sidebar {
  #connection;
  #outbox;
  #titles;
  #needs;
  #search;
  #list = byId("sessions");
  #repaint = paced(() => this.#render());
  #arrange = steadyRows(this.#list, this.#repaint, { key: linkOf, restMs: RESTING_POINTER_MS });
  #show = keyed(this.#list, (row) => this.#rowView(row), linkOf);
  /** `{status, rows, hasMore}` or `{status, error}`. */
  #recent = null;
  #wanted = PAGE_SESSIONS;
  #currentId = null;

  constructor(connection, outbox, titles, needs) {
    this.#connection = connection;
    this.#outbox = outbox;
    this.#titles = titles;
    this.#needs = needs;
    this.#search = new Search(connection);
    this.refresh = poll(connection, REFRESH_MS, () => this.#load());
    for (const source of [outbox, titles, needs, this.#search]) source.addEventListener("change", this.#repaint);
    connection.addEventListener("state", this.#repaint);
    byId("search").addEventListener("keydown", (event) => {
      if (!["ArrowDown", "Enter"].includes(event.key) || event.isComposing) return;
      event.preventDefault();
      this.#list.querySelector("a")?.focus();
    });
    byId("filter").addEventListener("change", () => {
      this.#wanted = PAGE_SESSIONS;
      this.refresh();
    });
    byId("older").onclick = () => {
      this.#list.lastChild?.firstChild.focus();
      if (this.#search.text) return this.#search.showMore();
      this.#wanted += PAGE_SESSIONS;
      this.refresh();
    };
    this.#list.addEventListener("keydown", (event) => this.#move(event));
  }

  select(id) {
    this.#currentId = id;
    this.#render();
    this.refresh();
    this.#search.refresh();
  }

  /** Reads every page in view again, so that older sessions' statuses are live too. */
  async #load() {
    const status = byId("filter").value;
    const params = { status: status || undefined };
    this.#recent = await readPages(this.#connection, "session.recent", params, "sessions", this.#wanted).then(
      ({ sessions, cursor }) => ({ status, rows: sessions.map((session) => ({ session })), hasMore: Boolean(cursor) }),
      (error) => ({ ...this.#recent, error }),
    );
    this.#render();
  }

  /** Those that are unsent or need a person come first. */
  #sessions(status) {
    if (this.#recent?.status !== status) return { error: this.#recent?.error };
    const unsent = this.#outbox.entries.filter((entry) => entry.create);
    const needing = (this.#needs.list ?? []).map(({ session, root }) => root ?? session);
    const sessions = [
      ...unsent.map(({ sessionId, create }) => ({ id: sessionId, title: create.title })),
      ...needing.filter((session) => !status || session.status === status),
      ...this.#recent.rows.map((row) => row.session),
    ];
    const latest = new Map();
    for (const each of sessions) if (!(latest.get(each.id)?.seq > each.seq)) latest.set(each.id, each);
    return { ...this.#recent, rows: [...latest.values()].map((session) => ({ session })) };
  }

  #render() {
    const [status, { text }] = [byId("filter").value, this.#search];
    const { rows, hasMore, error } = (text ? this.#search.result : this.#sessions(status)) ?? {};
    this.#show(this.#arrange(rows ?? [], `${status} ${text}`));
    byId("older").hidden = !hasMore;
    setText(byId("older"), text ? "Show more matches" : "Show older sessions");
    setText(byId("list-name"), text ? "Matches" : "Sessions");
    setText(byId("no-sessions"), this.#note(text, status, rows, hasMore, error));
    const links = [...this.#list.querySelectorAll("a")];
    const stop =
      links.find((link) => link === document.activeElement) ?? links.find((link) => link.ariaCurrent) ?? links[0];
    for (const link of links) link.tabIndex = link === stop ? 0 : -1;
  }

  #note(text, status, rows, hasMore, error) {
    if (rows?.length) return "";
    const cause = this.#connection.state === "offline" ? "The server cannot be reached." : error?.message;
    if (cause) return `Could not ${text ? "search" : "list the sessions"}. ${cause}`;
    if (!rows) return text ? "Searching…" : "";
    if (!text) return status ? `No ${status} sessions.` : "No sessions yet.";
    if (hasMore) return `None of the newest matches is in a session that is ${status}.`;
    return `Nothing${status && ` in ${status} sessions`} has all of these whole words.`;
  }

  #rowView(first) {
    const [name, snippet] = [h("span.name", { dir: "auto" }), h("span.snippet", { dir: "auto" })];
    const [state, time] = [h("span.status"), h("span")];
    const link = h("a", { href: linkOf(first) }, name, snippet, h("span.meta", null, state, time));
    const node = h("li", null, link);
    const update = (row) => {
      const { id, status, updated_at, parent_id, rate_limited } = row.session;
      const isNeeding = this.#needs.includes(id);
      setOriented(name, (link.title = `${parent_id ? "↳ " : ""}${this.#titles.of(row.session)}`));
      setOriented(snippet, row.snippet ?? "");
      snippet.hidden = !row.snippet;
      setText(state, statusName(status, isNeeding, rate_limited) ?? "Unsent");
      setText(time, updated_at ? ago(updated_at) : "");
      state.dataset.status = isNeeding || rate_limited ? "waiting" : (status ?? "idle");
      const isCurrent = row.messageId ? location.hash === linkOf(row) : id === this.#currentId;
      link.ariaCurrent = isCurrent ? "page" : null;
      node.inert = Boolean(row.isGone);
    };
    return { node, update };
  }

  #move(event) {
    const row = event.target.closest("li");
    const { firstChild, lastChild } = this.#list;
    const next = { ArrowDown: row.nextSibling, ArrowUp: row.previousSibling, Home: firstChild, End: lastChild }[
      event.key
    ];
    if (!next) return;
    event.preventDefault();
    next.firstChild.focus();
    this.#render();
  }
}
