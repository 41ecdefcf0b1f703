// A session's facts and usage, and what can be done to it as a whole.

import { sessionLink } from "./address.js";
import { byId, h, keyed, setText } from "./dom.js";
import { amount, excerpt, moment, number } from "./format.js";
import { attempt, confirmed, showProblem } from "./notices.js";

export function detailsView(connection, actions) {
  const showFacts = facts(byId("facts"));
  const showUsage = facts(byId("usage"));
  const showLimits = keyed(byId("budget"), limitRow, ([name]) => name);
  const showSchedules = keyed(byId("schedules"), scheduleRow);
  let session;
  let budget = {};

  function scheduleRow(schedule) {
    const { schedule_id: id, cron, timezone, text } = schedule;
    const next = h("span.hint");
    const onclick = () =>
      attempt("end the schedule", connection.call("schedule.delete", { session_id: session.id, id }));
    const words = h(
      "span",
      null,
      h("div", { dir: "auto" }, excerpt(text, 80)),
      h("div", null, h("code", null, cron), ` ${timezone}`),
      next,
    );
    const node = h(
      "li",
      null,
      words,
      h("button.quiet.for-operator", { onclick, ariaLabel: `End the schedule ${id}` }, "End"),
    );
    return { node, update: () => setText(next, ` Next: ${moment(schedule.next_at)}`) };
  }

  byId("fork").onclick = () => actions.fork(session);

  byId("rename").onclick = async () => {
    const session_id = session.id;
    byId("new-title").value = session.title ?? "";
    if (!(await confirmed(byId("rename-dialog")))) return;
    attempt("rename", connection.call("session.update", { session_id, title: byId("new-title").value.trim() }));
  };

  byId("change-budget").onclick = async () => {
    const session_id = session.id;
    const fields = ["cost", "tokens", "steps"].map((name) => [name, byId(`budget-${name}`)]);
    for (const [name, field] of fields) field.value = budget[name] ?? "";
    if (!(await confirmed(byId("budget-dialog")))) return;
    const given = fields
      .filter(([, { value }]) => value)
      .map(([name, { value }]) => [name, name === "cost" ? value : +value]);
    attempt("change the budget", connection.call("session.update", { session_id, budget: Object.fromEntries(given) }));
  };

  byId("delete").onclick = async () => {
    const session_id = session.id;
    setText(byId("delete-name"), byId("title").textContent);
    if (!(await confirmed(byId("delete-dialog")))) return;
    if (await attempt("delete", connection.call("session.delete", { session_id }))) location.replace(sessionLink(null));
  };

  byId("compact").onclick = async ({ currentTarget: button }) => {
    if (button.ariaDisabled) return;
    const outcome = await attempt("compact", connection.call("session.compact", { session_id: session.id }));
    if (outcome?.error) showProblem(`Could not compact. ${outcome.error.message}`);
    else if (outcome && !outcome.message_id) showProblem("There is nothing to compact yet.");
  };

  return (shown, agentsBudgets) => {
    session = shown;
    byId("details").hidden = !session;
    if (!session) return;
    const { usage, counts, charged } = session;
    byId("compact").ariaDisabled = session.compacting || null;
    setText(byId("compact"), session.compacting ? "Compacting…" : "Compact");
    const cost = session.cost + charged.cost;
    const used = {
      cost,
      tokens: usage.input_tokens + usage.output_tokens + charged.tokens,
      steps: session.requests + charged.steps,
    };
    budget = session.budget ?? agentsBudgets?.[session.agent] ?? {};
    const limits = Object.entries(budget);
    byId("change-budget").hidden = !limits.length;
    showLimits(limits.map(([name, limit]) => [name, used[name], Number(limit)]));
    showSchedules([...session.schedules.values()]);
    byId("schedules-section").hidden = !session.schedules.size;
    showFacts({
      Agent: session.agent,
      Model: session.model,
      Owner: session.owner,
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
      Cost: cost ? amount(cost) : undefined,
      Steps: counts.steps,
      "Tool calls": counts.calls,
      Retries: counts.retries,
      Recoveries: counts.recoveries,
    });
  };
}

function limitRow() {
  const [label, meter] = [h("span"), h("meter", { low: 0.7, high: 0.9, optimum: 0 })];
  const update = ([name, used, limit]) => {
    const write = name === "cost" ? amount : number;
    setText(label, `Budget of ${name}: ${write(used)} of ${write(limit)}`);
    meter.value = limit ? used / limit : 1;
  };
  return { node: h("label", null, label, meter), update };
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
