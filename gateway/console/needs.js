// What needs a person, as the server lists it, and the cards for it.

import { sessionLink } from "./address.js";
import { cardFor } from "./cards.js";
import { setOriented } from "./direction.js";
import { byId, h, keyed, setText } from "./dom.js";
import { ago } from "./format.js";
import { poll, readPages } from "./poll.js";
import { steadyRows } from "./steady.js";

const REFRESH_MS = 1500;
const HIDDEN_MS = 5000;
const PAGE_NEEDS = 30;

/** Event: `change`. */
export class Needs extends EventTarget {
  /** `null` until the server has answered. */
  list = null;
  count = 0;
  hasMore = false;
  /** Why the list is not up to date. */
  error = null;
  #connection;
  #scope;
  #wanted = PAGE_NEEDS;

  /** `scope` has the parameters of `need.list`. With `null`, nothing is asked. */
  constructor(connection, scope) {
    super();
    this.#connection = connection;
    this.#scope = scope;
    this.refresh = poll(connection, REFRESH_MS, () => this.#load(), HIDDEN_MS);
  }

  /** Whether a session, or a subagent of it, is listed. */
  includes(id) {
    return Boolean(this.list?.some(({ session, root }) => [session.id, session.parent_id, root?.id].includes(id)));
  }

  narrowTo(sessionId) {
    if (sessionId === this.#scope?.session_id) return;
    this.#scope = sessionId ? { session_id: sessionId } : null;
    this.#wanted = PAGE_NEEDS;
    Object.assign(this, { list: null, count: 0, hasMore: false });
    this.refresh();
  }

  showMore() {
    this.#wanted += PAGE_NEEDS;
    this.refresh();
  }

  async #load() {
    const scope = this.#scope;
    if (!scope) return;
    const found = await readPages(this.#connection, "need.list", scope, "needs", this.#wanted).then(
      ({ needs, count, cursor }) => ({ list: needs, count, hasMore: Boolean(cursor), error: null }),
      (error) => ({ error }),
    );
    if (scope === this.#scope) Object.assign(this, found).dispatchEvent(new Event("change"));
  }
}

/** Returns a function that shows needs in `list`, or none for `null`. Those of the session `here` name no session. */
export function needCards(list, { connection, titles, repaint }) {
  const arrange = steadyRows(list, repaint);
  const show = keyed(list, cardView, (need) => need.id);
  let cards = new Map();
  let shownHere;

  function cardView(need) {
    const card = cardFor(need, connection);
    const [link, about] = [h("a", { href: sessionLink(need.session.id), dir: "auto" }), h("span.hint")];
    const parent = need.root && h("a", { href: sessionLink(need.root.id), dir: "auto" });
    const from = h("p.from", { hidden: need.session.id === shownHere }, parent, parent && "›", link, about);
    const node = h("li", null, from, card.node);
    cards.set(need.id, card);

    function update({ session, root, approval, isGone }) {
      if (isGone && card.node.parentNode) {
        const gap = h("p.gone", null, "This is no longer waiting.");
        gap.style.height = `${card.node.getBoundingClientRect().height}px`;
        card.node.replaceWith(gap);
      }
      if (!isGone && !card.node.parentNode) node.lastChild.replaceWith(card.node);
      setOriented(link, root ? `${session.agent}: ${titles.of(session)}` : titles.of(session));
      if (root) setOriented(parent, titles.of(root));
      setText(about, [session.owner, approval?.asked_at && ago(approval.asked_at)].filter(Boolean).join(" · "));
    }

    return { node, update };
  }

  return (needs, here) => {
    const hadFocus = list.contains(document.activeElement);
    const isSameList = needs && here === shownHere;
    const ids = new Set(needs?.map((need) => need.id));
    for (const [id, card] of cards) if (isSameList && !ids.has(id)) card.end();
    shownHere = here;
    const rows = arrange(needs ?? [], needs ? here : Symbol());
    show(rows);
    cards = new Map(rows.map(({ id }) => [id, cards.get(id)]));
    if (hadFocus && !list.contains(document.activeElement))
      (list.querySelector(".approval") ?? byId("scroller")).focus();
  };
}
