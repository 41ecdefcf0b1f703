// A session's budget: its meters, and the dialog that changes it.

import { byId, h, keyed, setText } from "./dom.js";
import { amount, number } from "./format.js";
import { attempt, confirmed } from "./notices.js";

const LIMITS = ["cost", "tokens", "steps"];

export const written = (name, value) => (name === "cost" ? amount : number)(value ?? 0);

/** Returns a function that shows an overview's meters in `parent`. */
export function budgetMeters(parent) {
  const show = keyed(parent, meterView, ([name]) => name);
  return ({ budget = {}, spent }) => show(Object.entries(budget).map(([name, limit]) => [name, spent[name], +limit]));
}

function meterView() {
  const [label, meter] = [h("span"), h("meter", { low: 0.7, high: 0.9, optimum: 0 })];
  const update = ([name, used = 0, limit]) => {
    setText(label, `Budget of ${name}: ${written(name, used)} of ${written(name, limit)}`);
    meter.value = limit ? used / limit : 1;
  };
  return { node: h("label", null, label, meter), update };
}

/** Returns whether it was changed. */
export async function changeBudget(connection, session_id) {
  const overview = await attempt("read the budget", connection.call("session.overview", { session_id }));
  if (!overview) return false;
  fillBudget("budget", overview.budget);
  for (const name of LIMITS) setText(byId(`spent-${name}`), `${written(name, overview.spent[name])} used`);
  if (!(await confirmed(byId("budget-dialog")))) return false;
  const budget = typedBudget("budget");
  return Boolean(await attempt("change the budget", connection.call("session.update", { session_id, budget })));
}

/** `form` starts the ids of a dialog's fields. */
export function fillBudget(form, budget) {
  for (const name of LIMITS) byId(`${form}-${name}`).value = budget?.[name] ?? "";
}

export function typedBudget(form) {
  const given = LIMITS.map((name) => [name, byId(`${form}-${name}`).value]).filter(([, value]) => value);
  return Object.fromEntries(given.map(([name, value]) => [name, name === "cost" ? value : +value]));
}
