// A session's facts and usage, and what can be done to it as a whole.

import { sessionLink } from "./address.js";
import { budgetMeters, changeBudget } from "./budget.js";
import { byId, h, keyed, setText } from "./dom.js";
import { amount, moment, number } from "./format.js";
import { attempt, confirmed, showProblem } from "./notices.js";

export function detailsView(connection, actions) {
  const showFacts = facts(byId("facts"));
  const showUsage = facts(byId("usage"));
  const showMeters = budgetMeters(byId("budget"));
  let session;

  byId("fork").onclick = () => actions.fork(session);
  byId("change-budget").onclick = () => changeBudget(connection, session.id);

  byId("rename").onclick = async () => {
    const session_id = session.id;
    byId("new-title").value = session.overview.session.title ?? "";
    if (!(await confirmed(byId("rename-dialog")))) return;
    const title = byId("new-title").value.trim();
    attempt(`rename it to “${title}”`, connection.call("session.update", { session_id, title }));
  };

  byId("delete").onclick = async () => {
    const session_id = session.id;
    setText(byId("delete-name"), byId("title").textContent);
    if (!(await confirmed(byId("delete-dialog")))) return;
    const isDeleted = await attempt("delete", connection.call("session.delete", { session_id }));
    if (isDeleted && (session?.id ?? session_id) === session_id) location.replace(sessionLink(null));
  };

  byId("compact").onclick = async ({ currentTarget: button }) => {
    if (button.ariaDisabled) return;
    const outcome = await attempt("compact", connection.call("session.compact", { session_id: session.id }));
    if (outcome?.error) showProblem(`Could not compact. ${outcome.error.message}`);
    else if (outcome && !outcome.message_id) showProblem("There is nothing to compact yet.");
  };

  return (shown) => {
    session = shown;
    byId("details").hidden = !session;
    if (!session) return;
    const { session: head, spent, budget = {} } = session.overview;
    const usage = head.total_usage;
    byId("compact").ariaDisabled = session.compacting || null;
    setText(byId("compact"), session.compacting ? "Compacting…" : "Compact");
    setText(byId("change-budget"), Object.keys(budget).length ? "Change the budget" : "Set a budget");
    showMeters(session.overview);
    showFacts({
      Agent: head.agent,
      Model: head.model,
      Owner: head.owner,
      Workspace: head.workspace,
      Directory: head.directory,
      Created: moment(head.created_at),
      ID: head.id,
    });
    showUsage({
      "Input tokens": usage.input_tokens,
      "Read from cache": usage.cache_read_tokens || undefined,
      "Written to cache": usage.cache_write_tokens || undefined,
      "Output tokens": usage.output_tokens,
      "Charged for cut-off requests":
        Math.max(0, (spent.tokens ?? 0) - usage.input_tokens - usage.output_tokens) || undefined,
      Cost: Number(spent.cost ?? 0) ? amount(spent.cost) : undefined,
      Steps: spent.steps ?? 0,
    });
  };
}

function facts(list) {
  const row = ([name]) => {
    const value = h("dd");
    const update = ([, fact]) => {
      value.title = typeof fact === "number" ? number(fact) : fact;
      setText(value, name === "Directory" ? fact.replace(/^.+\//s, "…/") : value.title);
    };
    return { node: h("div", null, h("dt", null, name), value), update };
  };
  const show = keyed(list, row, ([name]) => name);
  return (values) => show(Object.entries(values).filter(([, value]) => value !== undefined));
}
