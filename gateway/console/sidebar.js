// The session list. It is one tab stop, and the arrow keys move within it.

import { sessionLink } from "./address.js";
import { byId, h, keyed, setText } from "./dom.js";
import { ago, statusName } from "./format.js";
import { poll } from "./poll.js";

const PAGE_SESSIONS = 50;
const MAX_REQUEST_SESSIONS = 1000;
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

  constructor(connection, outbox) {
    this.#connection = connection;
    this.#outbox = outbox;
    this.refresh = poll(connection, REFRESH_MS, () => this.#load());
    outbox.addEventListener("change", () => this.#render());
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
    byId("older").hidden = !cursor;
    setText(byId("no-sessions"), status ? `No ${status} sessions.` : "No sessions yet.");
    this.#render();
  }

  #render() {
    const unsent = this.#outbox.entries.filter((entry) => entry.create);
    const sessions = new Map(
      unsent.map(({ sessionId, create }) => [sessionId, { id: sessionId, title: create.title }]),
    );
    for (const session of this.#sessions) sessions.set(session.id, session);
    this.#show([...sessions.values()]);
    byId("no-sessions").hidden = sessions.size > 0;
    const links = [...this.#list.querySelectorAll("a")];
    const stop =
      links.find((link) => link === document.activeElement) ?? links.find((link) => link.ariaCurrent) ?? links[0];
    for (const link of links) link.tabIndex = link === stop ? 0 : -1;
  }

  #row({ id }) {
    const [name, state, time] = [h("span.name", { dir: "auto" }), h("span.status"), h("span")];
    const link = h("a", { href: sessionLink(id) }, name, h("span.meta", null, state, time));
    const update = ({ title, status, waiting_for, updated_at }) => {
      setText(name, title || id);
      setText(state, statusName(status, waiting_for?.includes("approval")) ?? "Unsent");
      setText(time, updated_at ? ago(updated_at) : "");
      state.dataset.status = status ?? "idle";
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
