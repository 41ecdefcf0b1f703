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
    const children = await childrenOf(asked.id, budget);
    if (asked !== session) return;
    show(children);
    byId("family-cut").hidden = budget.left > 0;
    byId("family-section").hidden = !children.length;
  });

  async function childrenOf(parent, budget) {
    if (budget.left <= 0) return [];
    const { sessions } = await connection.call("session.list", { parent, limit: budget.left });
    budget.left -= sessions.length;
    for (const child of sessions.reverse()) child.children = await childrenOf(child.id, budget);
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
      setText(state, statusName(child.status, needs.includes(id)));
      state.dataset.status = child.status;
      showBelow(child.children);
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
