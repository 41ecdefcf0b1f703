// The operator's page of usage: a chart by day, split by model or by owner, above the owners' limits.

import { isUsagePage } from "./address.js";
import { written } from "./budget.js";
import { stackedChart } from "./chart.js";
import { byId, setText } from "./dom.js";
import { number } from "./format.js";
import { ownersView } from "./owners.js";
import { readPages } from "./poll.js";

const DAY_MS = 86_400_000;
const MAX_ROWS = 100_000;
const MEASURES = {
  cost: { of: (row) => Number(row.cost), total: (sum) => `A cost of ${sum}` },
  tokens: { of: ({ usage }) => usage.input_tokens + usage.output_tokens, total: (sum) => `${sum} tokens` },
  steps: { of: (row) => row.steps, total: (sum) => `${sum} steps` },
};

/** It reads when it is opened and when it is asked to, since a period can have many rows. */
export function usagePage(connection, repaint) {
  const [measure, split, period, ownerField] = ["measure", "split", "days", "owner"].map((id) => byId(`usage-${id}`));
  const showOwners = ownersView(connection, (name) => {
    ownerField.value = name;
    ownerField.focus();
    load();
  });
  /** `{days, owner, rows, isCut}`. */
  let found = null;
  let latest;
  let isShown = false;
  let hasChosenMeasure = false;

  async function load() {
    const owner = ownerField.value.trim() || undefined;
    const days = lastDays(Number(period.value));
    const asked = (latest = Symbol());
    showOwners(owner);
    setText(byId("usage-note"), "Reading…");
    try {
      const params = { owner, since: days[0], until: days.at(-1) };
      const { usage: rows, cursor } = await readPages(connection, "usage.list", params, "usage", MAX_ROWS);
      if (asked !== latest) return;
      found = { days, owner, rows, isCut: Boolean(cursor) };
      if (!hasChosenMeasure) measure.value = rows.some(MEASURES.cost.of) ? "cost" : "tokens";
      draw();
    } catch (error) {
      if (!error.type) throw error;
      if (asked !== latest) return;
      found = null;
      for (const id of ["usage-chart", "usage-total"]) byId(id).replaceChildren();
      setText(byId("usage-note"), `Could not read the usage. ${error.message}`);
    }
  }

  function draw() {
    if (!found) return;
    const { days, owner, rows } = found;
    const { of, total } = MEASURES[measure.value];
    const format = (value) => written(measure.value, value);
    const points = rows.map((row) => ({ day: row.day, name: row[split.value], value: of(row) }));
    const sum = points.reduce((sum, { value }) => sum + value, 0);
    setText(byId("usage-total"), `${total(format(sum))} in ${days.length} days${owner ? `, for ${owner}` : ""}`);
    setText(byId("usage-note"), note(sum));
    const chart = sum ? [stackedChart({ days, points, format, noun: split.value })] : [];
    byId("usage-chart").replaceChildren(...chart);
  }

  function note(sum) {
    const { rows, isCut } = found;
    if (!rows.length) return "Nothing was used in these days.";
    if (isCut) {
      const rest = `${rows.at(-1).day} is counted in part, and later days are not. Choose fewer days, or one owner.`;
      return `Only the first ${number(MAX_ROWS)} rows were read: ${rest}`;
    }
    return !sum && measure.value === "cost" ? "The models that were used have no prices." : "Days are in UTC.";
  }

  measure.onchange = () => {
    hasChosenMeasure = true;
    draw();
  };
  split.onchange = draw;
  period.onchange = load;
  ownerField.oninput = () => ownerField.value || load();
  byId("usage-form").onsubmit = (event) => {
    event.preventDefault();
    load();
  };
  connection.whenOpen(() => {
    isShown = false;
    repaint();
  });

  return () => {
    const isOperator = Boolean(connection.server) && !connection.server.user;
    byId("usage-page").hidden = !isUsagePage();
    byId("usage-link").ariaCurrent = isUsagePage() ? "page" : null;
    byId("usage-refusal").hidden = !connection.server?.user;
    if (isUsagePage() && isOperator && !isShown) load();
    isShown = isUsagePage() && isOperator;
  };
}

function lastDays(length) {
  const day = (_, index) => new Date(Date.now() - (length - 1 - index) * DAY_MS).toISOString().slice(0, 10);
  return Array.from({ length }, day);
}
