// Everything that needs a person, in all sessions, and the page that lists it beside what is always allowed.

import { isNeedsPage, sessionLink } from "./address.js";
import { approvalCard } from "./approval.js";
import { byId, h, keyed, setText } from "./dom.js";
import { attempt } from "./notices.js";
import { poll } from "./poll.js";
import { doubtCard, needsPerson, questionCard } from "./questions.js";
import { inOrder, pieces } from "./text.js";

const REFRESH_MS = 1500;
const HIDDEN_MS = 5000;
const OF_EACH_KIND = 200;
const SHOWN_CARDS = 30;

/** Event: `change`. */
export class Needs extends EventTarget {
  /** Approvals first, and each kind oldest first. */
  waits = [];
  /** Those that the waits are of, by id. */
  sessions = new Map();
  isWhole = true;
  #connection;
  #titles;
  #grants = [];
  #showCards = keyed(
    byId("needs-list"),
    (wait) => this.#card(wait),
    (wait) => `${wait.call_id} ${wait.kind} ${wait.name}`,
  );
  #showGrants = keyed(
    byId("grants"),
    (grant) => this.#grant(grant),
    (grant) => grant.id,
  );

  constructor(connection, titles) {
    super();
    this.#connection = connection;
    this.#titles = titles;
    this.refresh = poll(connection, REFRESH_MS, () => this.#load(), HIDDEN_MS);
    addEventListener("hashchange", () => isNeedsPage() && this.refresh());
    byId("needs-list").addEventListener(
      "click",
      ({ target }) => target.closest("button") && setTimeout(this.refresh, 100),
    );
  }

  get count() {
    return this.waits.length ? `${this.waits.length}${this.isWhole ? "" : "+"}` : "";
  }

  render() {
    setText(byId("needs-count"), this.count);
    byId("needs-count").hidden = !this.count;
    byId("needs-link").ariaCurrent = isNeedsPage() ? "page" : null;
    byId("needs").hidden = !isNeedsPage();
    const hadFocus = byId("needs-list").contains(document.activeElement);
    this.#showCards(isNeedsPage() ? this.waits.slice(0, SHOWN_CARDS) : []);
    if (hadFocus && document.activeElement === document.body)
      (byId("needs-list").querySelector(".approval") ?? byId("scroller")).focus();
    this.#showGrants(this.#grants);
    const more = this.waits.length > SHOWN_CARDS ? "More will show as you answer these." : "";
    setText(byId("no-needs"), this.waits.length ? more : "Nothing needs you now.");
    setText(
      byId("no-grants"),
      this.#grants.length ? "" : "Nothing yet. What you always allow is listed here, to take back.",
    );
  }

  async #load() {
    const call = (method, params) => this.#connection.call(method, { limit: OF_EACH_KIND, ...params });
    const [asked, ...others] = await Promise.all([
      call("permission.list"),
      call("wait.list", { kind: "unknown" }),
      call("wait.list", { kind: "signal" }),
    ]);
    const approvals = asked.requests.map((request) => ({ ...request, kind: "approval", name: request.id }));
    const waits = [...approvals, ...others.flatMap((page) => page.waits).filter(needsPerson)];
    const get = (id) => this.#connection.call("session.get", { session_id: id }).catch(() => ({ id }));
    const ids = [...new Set(waits.map((wait) => wait.session_id))];
    const sessions = await Promise.all(ids.map((id) => this.sessions.get(id) ?? get(id)));
    if (isNeedsPage()) this.#grants = (await call("grant.list", { limit: 1000 }).catch(() => ({ grants: [] }))).grants;
    Object.assign(this, {
      waits,
      sessions: new Map(sessions.map((each) => [each.id, each])),
      isWhole: !asked.cursor && !others[0].cursor,
    });
    this.dispatchEvent(new Event("change"));
  }

  #card(wait) {
    const link = h("a", { href: sessionLink(wait.session_id), dir: "auto" });
    const session = this.sessions.get(wait.session_id);
    const card = { approval: approvalCard, signal: questionCard, unknown: doubtCard }[wait.kind](
      wait,
      this.#connection,
    );
    const about = [session.owner, session.parent_id && `subagent ${session.agent}`].filter(Boolean).join(" · ");
    const node = h("li", null, h("p.from", null, link, h("span.hint", null, about)), card);
    return { node, update: () => setText(link, this.#titles.of(session)) };
  }

  #grant({ id, tool, resource, location, owner, family }) {
    const what =
      resource === "*"
        ? "every call"
        : [family ? "any of " : "exactly ", h("code.exact", null, pieces(resource, inOrder))];
    const where = `in ${location}${owner ? `, for ${owner}` : ""}`;
    const onclick = async () =>
      (await attempt("take it back", this.#connection.call("grant.revoke", { id }))) && this.refresh();
    const text = h("span", null, h("strong", null, `${tool}: `), what, h("span.hint", null, ` ${where}`));
    return { node: h("li", null, text, h("button.quiet", { onclick }, "Take back")) };
  }
}
