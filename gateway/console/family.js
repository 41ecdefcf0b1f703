// A session's subagents, as a tree.

import { sessionLink } from "./address.js";
import { setOriented } from "./direction.js";
import { byId, h, keyed, setText } from "./dom.js";
import { statusName } from "./format.js";
import { poll } from "./poll.js";

const REFRESH_MS = 2000;
const MAX_SESSIONS = 100;

export function familyView(connection, titles, needs) {
  let session = null;
  const show = list(byId("family"));
  const refresh = poll(connection, REFRESH_MS, async () => {
    const asked = session;
    if (!asked || byId("inspector").hidden) return;
    const budget = { left: MAX_SESSIONS };
    const children = await childrenOf(asked.overview.session, budget);
    if (asked !== session) return;
    show(children);
    byId("family-cut").hidden = budget.left > 0;
    byId("family-section").hidden = !children.length;
  });

  async function childrenOf(parent, budget) {
    if (budget.left <= 0) return [];
    const { sessions } = await connection.call("session.list", { parent: parent.id, limit: budget.left });
    budget.left -= sessions.length;
    // Release 0.2 did not count children, so no count means none only below a session that has one.
    for (const child of sessions.reverse())
      child.below = parent.children && !child.children ? [] : await childrenOf(child, budget);
    return sessions;
  }

  function list(parent) {
    return keyed(parent, row, (child) => child.id);
  }

  function row({ id }) {
    const [name, state, below] = [h("a.name", { href: sessionLink(id), dir: "auto" }), h("span.status.note"), h("ul")];
    const showBelow = list(below);
    const update = (child) => {
      setOriented(name, (name.title = `${child.agent}: ${titles.of(child)}`));
      setText(state, statusName(child.status, needs.includes(id), child.rate_limited));
      state.dataset.status = child.rate_limited ? "waiting" : child.status;
      showBelow(child.below);
    };
    return { node: h("li", null, h("div.actor", null, name, state), below), update };
  }

  byId("inspector-toggle").addEventListener("click", () => setTimeout(refresh));

  return (shown) => {
    if (shown === session) return;
    session = shown;
    byId("family-section").hidden = true;
    refresh();
  };
}
