// A stacked bar for each day, above a table that is its legend and gives the figures of the day that is pointed at.

import { h, setText } from "./dom.js";
import { count } from "./format.js";
import { visible } from "./text.js";

const MAX_SERIES = 6;
const dayNames = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });
const dayName = (day) => dayNames.format(new Date(day));
const sumOf = (values) => values.reduce((sum, value) => sum + value, 0);

/** Each of `points` is `{day, name?, value}`. `noun` says what the names are of. */
export function stackedChart({ days, points, format, noun }) {
  const series = seriesOf(days, points, noun);
  const totals = days.map((_, index) => sumOf(series.map(({ values }) => values[index])));
  const top = roundedUp(Math.max(...totals));
  const bars = days.map((_, index) =>
    h(
      "div.day",
      { onpointermove: () => choose(index), onpointerdown: () => choose(index) },
      series.map(({ values }, order) => values[index] > 0 && segment(order, values[index] / top)),
    ),
  );
  const range = { ariaValueMin: 0, ariaValueMax: days.length - 1 };
  const plot = h("div.plot", { role: "slider", ariaLabel: "Day of the chart", tabIndex: 0, onkeydown, ...range }, bars);
  const [chosenName, chosenTotal, chosenValues] = [h("th"), h("td"), series.map(() => h("td"))];
  let chosen;

  function choose(index) {
    bars[chosen]?.classList.remove("chosen");
    chosen = Math.max(0, Math.min(index, days.length - 1));
    bars[chosen].classList.add("chosen");
    plot.ariaValueNow = chosen;
    plot.ariaValueText = `${dayName(days[chosen])}: ${format(totals[chosen])}`;
    setText(chosenName, dayName(days[chosen]));
    setText(chosenTotal, format(totals[chosen]));
    for (const [order, { values }] of series.entries()) setText(chosenValues[order], format(values[chosen]));
  }

  function onkeydown(event) {
    const index = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: days.length }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    choose(index);
  }

  function row({ label, isName, total }, order) {
    const name = h(isName ? "bdi" : "em", { title: label }, visible(label));
    const head = h("th", { scope: "row" }, h(`span.swatch.series-${order}`), name);
    return h("tr", null, head, chosenValues[order], h("td", null, format(total)));
  }

  const labels = (selector, texts) =>
    h(
      selector,
      { ariaHidden: true },
      texts.map((text) => h("span", null, text)),
    );
  const legend = h(
    "table.legend",
    null,
    h("thead", null, h("tr", null, h("th", null, noun), chosenName, h("th", null, `${days.length} days`))),
    h("tbody", null, series.map(row)),
    h("tfoot", null, h("tr", null, h("th", null, "All"), chosenTotal, h("td", null, format(sumOf(totals))))),
  );
  const dates = labels("div.dates", [days[0], days[(days.length - 1) >> 1], days.at(-1)].map(dayName));
  choose(totals.findLastIndex(Boolean));
  return h("div", null, h("div.chart", null, labels("div.scale", [top, top / 2, 0].map(format)), plot, dates), legend);
}

/** The largest first. The smallest are joined, where there are more than colours. */
function seriesOf(days, points, noun) {
  const places = new Map(days.map((day, index) => [day, index]));
  const totals = new Map();
  for (const { name, value } of points) if (value) totals.set(name, (totals.get(name) ?? 0) + value);
  const names = [...totals.keys()].sort((one, other) => totals.get(other) - totals.get(one));
  const apart = names.length > MAX_SERIES ? names.slice(0, MAX_SERIES - 1) : names;
  const blank = (label, isName) => ({ label, isName, total: 0, values: days.map(() => 0) });
  const series = new Map(apart.map((name) => [name, blank(name ?? `No ${noun}`, name !== undefined)]));
  const others = blank(count(names.length - apart.length, `other ${noun}`), false);
  for (const { day, name, value } of points) {
    const each = series.get(name) ?? others;
    each.values[places.get(day)] += value;
    each.total += value;
  }
  return others.total ? [...series.values(), others] : [...series.values()];
}

/** To a figure whose half is round too. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((factor) => factor * power >= value && factor * power !== 1) ?? 10);
}

function segment(order, share) {
  const node = h(`span.series-${order}`);
  node.style.height = `${100 * share}%`;
  return node;
}
