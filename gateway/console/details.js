// A session's facts and usage, and what can be done to it as a whole.

import { sessionLink } from "./address.js";
import { byId, h, keyed, setText } from "./dom.js";
import { moment, number } from "./format.js";
import { attempt, showProblem } from "./notices.js";

export function detailsView(connection) {
  const showFacts = facts(byId("facts"));
  const showUsage = facts(byId("usage"));
  let session;

  byId("rename").onclick = async () => {
    const session_id = session.id;
    byId("new-title").value = session.title ?? "";
    if (!(await confirmed(byId("rename-dialog")))) return;
    attempt("rename", connection.call("session.update", { session_id, title: byId("new-title").value }));
  };

  byId("delete").onclick = async () => {
    const session_id = session.id;
    if (!(await confirmed(byId("delete-dialog")))) return;
    if (await attempt("delete", connection.call("session.delete", { session_id }))) location.replace(sessionLink(null));
  };

  byId("compact").onclick = async ({ currentTarget: button }) => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = true;
    const outcome = await attempt("compact", connection.call("session.compact", { session_id: session.id }));
    button.ariaDisabled = null;
    if (outcome?.error) showProblem(`Could not compact. ${outcome.error.message}`);
    else if (outcome && !outcome.message_id) showProblem("There is nothing to compact yet.");
  };

  return (shown) => {
    session = shown;
    byId("details").hidden = !session;
    if (!session) return;
    const { usage, counts } = session;
    showFacts({
      Agent: session.agent,
      Model: session.model,
      Workspace: session.workspace,
      Directory: session.directory,
      Created: moment(session.createdAt),
      ID: session.id,
    });
    showUsage({
      "Input tokens": usage.input_tokens,
      "Read from cache": usage.cache_read_tokens || undefined,
      "Written to cache": usage.cache_write_tokens || undefined,
      "Output tokens": usage.output_tokens,
      Cost: session.cost ? String(Number(session.cost.toPrecision(6))) : undefined,
      Steps: counts.steps,
      "Tool calls": counts.calls,
      Retries: counts.retries,
      Recoveries: counts.recoveries,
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

function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
