// The page that lists what needs a person in all sessions, and what is always allowed.

import { isNeedsPage } from "./address.js";
import { byId, h, keyed, setText } from "./dom.js";
import { number } from "./format.js";
import { needCards } from "./needs.js";
import { attempt } from "./notices.js";
import { poll, readPages } from "./poll.js";
import { steadyRows } from "./steady.js";
import { inOrder, pieces } from "./text.js";

const REFRESH_MS = 3000;
const PAGE_GRANTS = 100;

export function needsPage(needs, context) {
  const { connection, repaint } = context;
  const showCards = needCards(byId("needs-list"), context);
  const arrangeGrants = steadyRows(byId("grants"), repaint);
  const showGrants = keyed(byId("grants"), grantView, (grant) => grant.id);
  let granted = null;
  let wanted = PAGE_GRANTS;

  const refreshGrants = poll(connection, REFRESH_MS, async () => {
    if (!isNeedsPage() || !connection.mayApprove) return;
    granted = await readPages(connection, "grant.list", {}, "grants", wanted);
    repaint();
  });

  function grantView({ id, tool, resource, location, owner, family }) {
    const what =
      resource === "*"
        ? "every call"
        : [family ? "any of " : "exactly ", h("code.exact", null, pieces(resource, inOrder))];
    const where = `in ${location}${owner ? `, for ${owner}` : ""}`;
    const onclick = async () =>
      (await attempt("take it back", connection.call("grant.revoke", { id }))) && refreshGrants();
    const text = h("span", null, h("strong", null, `${tool}: `), what, h("span.hint", null, ` ${where}`));
    const node = h("li", null, text, h("button.quiet", { onclick }, "Take back"));
    return { node, update: ({ isGone }) => (node.inert = Boolean(isGone)) };
  }

  function summary() {
    if (connection.state !== "open") return "What needs you is not known while the server cannot be reached.";
    if (needs.error) return `This list is not up to date. ${needs.error.message}`;
    return needs.list?.length === 0 ? "Nothing needs you now." : "";
  }

  byId("more-needs").onclick = () => needs.showMore();
  byId("more-grants").onclick = () => {
    wanted += PAGE_GRANTS;
    refreshGrants();
  };
  byId("needs-list").addEventListener("answer", refreshGrants);
  addEventListener("hashchange", () => isNeedsPage() && (needs.refresh(), refreshGrants()));

  return () => {
    setText(byId("needs-count"), number(needs.count));
    byId("needs-count").hidden = !needs.count;
    byId("needs-link").ariaCurrent = isNeedsPage() ? "page" : null;
    byId("needs").hidden = !isNeedsPage();
    showCards(isNeedsPage() ? needs.list : null);
    setText(byId("no-needs"), summary());
    byId("more-needs").hidden = !needs.hasMore;
    showGrants(arrangeGrants(granted?.grants ?? []));
    byId("no-grants").hidden = granted?.grants.length !== 0;
    byId("more-grants").hidden = !granted?.cursor;
  };
}
