// The session list. It is one tab stop, and the arrow keys move within it.

import { sessionLink } from "./address.js";
import { byId, h, keyed, paced, setText } from "./dom.js";
import { ago, statusName } from "./format.js";
import { attempt } from "./notices.js";
import { poll } from "./poll.js";

const PAGE_SESSIONS = 50;
const MAX_REQUEST_SESSIONS = 1000;
const MAX_MATCHES = 200;
const TYPING_MS = 250;
const REFRESH_MS = 1500;

export class Sidebar {
  #connection;
  #outbox;
  #list = byId("sessions");
  #show = keyed(
    this.#list,
    (session) => this.#row(session),
    (session) => session.id,
  );
  #sessions = [];
  #wanted = PAGE_SESSIONS;
  #currentId = null;
  #hasOlder = false;

  #titles;
  #needs;
  /** The matches of a search, or `null`. */
  #found = null;
  #typing;

  constructor(connection, outbox, titles, needs) {
    this.#titles = titles;
    this.#needs = needs;
    this.#connection = connection;
    this.#outbox = outbox;
    this.refresh = poll(connection, REFRESH_MS, () => this.#load());
    const render = paced(() => this.#render());
    outbox.addEventListener("change", () => this.#render());
    for (const source of [titles, needs]) source.addEventListener("change", render);
    byId("search").oninput = () => {
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => this.#search(), TYPING_MS);
    };
    byId("search").onkeydown = ({ key }) =>
      ["ArrowDown", "Enter"].includes(key) && this.#list.querySelector("a")?.focus();
    byId("filter").onchange = () => {
      this.#wanted = PAGE_SESSIONS;
      this.refresh();
    };
    byId("older").onclick = () => {
      this.#wanted = this.#sessions.length + PAGE_SESSIONS;
      this.#list.lastChild?.firstChild.focus();
      this.refresh();
    };
    this.#list.onkeydown = (event) => this.#move(event);
  }

  select(id) {
    this.#currentId = id;
    this.#render();
  }

  /** Reads every page in view again, so that older sessions' statuses are live too. */
  async #load() {
    const status = byId("filter").value || undefined;
    const sessions = [];
    let cursor;
    do {
      const limit = Math.min(this.#wanted - sessions.length, MAX_REQUEST_SESSIONS);
      const page = await this.#connection.call("session.list", { cursor, limit, status });
      sessions.push(...page.sessions);
      cursor = page.cursor;
    } while (cursor && sessions.length < this.#wanted);
    this.#sessions = sessions;
    this.#hasOlder = Boolean(cursor);
    this.#render();
  }

  async #search() {
    const text = byId("search").value.trim();
    const byItsId =
      /^ses_[\w.:-]+$/.test(text) &&
      (await this.#connection.call("session.get", { session_id: text }).catch(() => null));
    const page =
      text && (await attempt("search", this.#connection.call("session.search", { text, limit: MAX_MATCHES })));
    if (text !== byId("search").value.trim()) return;
    const matches = (page?.matches ?? []).map(({ session_id, title, snippet }) => ({ id: session_id, title, snippet }));
    this.#found = text ? [byItsId, ...matches].filter(Boolean) : null;
    this.#render();
  }

  #render() {
    const unsent = this.#outbox.entries.filter((entry) => entry.create);
    const sessions = new Map(
      unsent.map(({ sessionId, create }) => [sessionId, { id: sessionId, title: create.title }]),
    );
    const status = byId("filter").value;
    const needing = !status || status === "waiting" ? [...this.#needs.sessions.values()].slice(0, PAGE_SESSIONS) : [];
    if (this.#found) sessions.clear();
    for (const session of this.#found ?? [...needing, ...this.#sessions])
      if (!this.#found || !sessions.has(session.id)) sessions.set(session.id, session);
    this.#show([...sessions.values()]);
    byId("older").hidden = !this.#hasOlder || Boolean(this.#found);
    const none = status ? `No ${status} sessions.` : "No sessions yet.";
    setText(byId("no-sessions"), this.#found ? "Nothing has all of these whole words." : none);
    byId("no-sessions").hidden = sessions.size > 0;
    const links = [...this.#list.querySelectorAll("a")];
    const stop =
      links.find((link) => link === document.activeElement) ?? links.find((link) => link.ariaCurrent) ?? links[0];
    for (const link of links) link.tabIndex = link === stop ? 0 : -1;
  }

  #row({ id }) {
    const [name, state, time] = [h("span.name", { dir: "auto" }), h("span.status", { dir: "auto" }), h("span")];
    const link = h("a", { href: sessionLink(id) }, name, h("span.meta", null, state, time));
    const update = (session) => {
      const { status, updated_at, snippet } = session;
      const isNeeding = this.#needs.sessions.has(id);
      setText(name, (link.title = `${session.parent_id ? "↳ " : ""}${this.#titles.of(session)}`));
      setText(state, snippet ?? statusName(status, isNeeding) ?? "Unsent");
      state.className = snippet ? "snippet" : "status";
      setText(time, updated_at ? ago(updated_at) : "");
      state.dataset.status = isNeeding ? "waiting" : (status ?? "idle");
      link.ariaCurrent = id === this.#currentId ? "page" : null;
    };
    return { node: h("li", null, link), update };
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
