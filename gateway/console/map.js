// A map as a progress bar, with its failures and its cost. The server counts, a stretch of the log at a time.

import { sessionLink } from "./address.js";
import { oriented } from "./direction.js";
import { h, icon, setText } from "./dom.js";
import { amount, count, excerpt, number } from "./format.js";

const LISTED_FAILURES = 20;
const REST_MS = 200;
const RETRY_MS = 2000;
const SHARES = ["completed", "failed", "running"];

/** `entry.map` has the wait's event, and the stretch of a log that its items end in. */
export function mapView(entry, call, connection) {
  const { map } = entry;
  const tally = { through: map.after, completed: 0, failed: 0, cost: 0, tokens: 0 };
  const shares = SHARES.map((name) => h(`span.${name}`));
  const title = `${count(map.total, "item")} for ${map.name}`;
  const range = { ariaValueMin: 0, ariaValueMax: map.total };
  const track = h("div.track", { role: "progressbar", ariaLabel: title, ...range }, shares);
  const [symbol, counts, spending, failed, failures] = [h("span"), h("span"), h("span"), h("span"), h("ul")];
  const details = h("details", null, h("summary", null, failed, icon("chevron")), failures);
  const body = h("div.map", null, h("p", null, h("span", null, title), spending), track, counts, details);
  const node = h("li", null, symbol, body);
  let isCounting = false;
  /** Why the items cannot be counted. */
  let problem;

  async function catchUp() {
    isCounting = true;
    do {
      const rest = await countMore().then(() => (tally.through < map.through ? 0 : REST_MS), noteFailure);
      paint();
      await new Promise((resolve) => setTimeout(resolve, rest));
    } while (isBehind() && node.isConnected);
    isCounting = false;
  }

  async function countMore() {
    const stretch = { after: tally.through, through: map.through };
    const more = await connection.call("session.tally", { session_id: map.sessionId, call_id: call.id, ...stretch });
    if (more.through === tally.through) problem = "Its items are no longer in the log.";
    tally.through = more.through;
    tally.completed += more.completed;
    tally.failed += more.failed;
    tally.cost += Number(more.spent.cost ?? 0);
    tally.tokens += more.spent.tokens ?? 0;
    failures.append(...(more.failures ?? []).slice(0, LISTED_FAILURES - failures.children.length).map(failureView));
  }

  function noteFailure(error) {
    if (!error.type) throw error;
    if (!error.transient) problem = `Its items cannot be counted. ${error.message}`;
    return RETRY_MS;
  }

  const isBehind = () => !problem && tally.through < map.through;

  function paint() {
    const isOpen = entry.status === "waiting" && call.status === "waiting";
    const left = map.total - tally.completed - tally.failed;
    const running = isOpen ? Math.min(left, map.concurrency) : 0;
    const rest = isOpen ? "queued" : isBehind() ? "being counted" : "not finished";
    const others = [
      [tally.failed, "failed"],
      [running, "running"],
      [left - running, rest],
    ].filter(([items]) => items > 0);
    const words = [`${number(tally.completed)} done`, ...others.map(([items, state]) => `${number(items)} ${state}`)];
    const spent = [tally.tokens && count(tally.tokens, "token"), tally.cost && `cost ${amount(tally.cost)}`];
    setText(counts, (track.ariaValueText = problem ?? words.join(" · ")));
    setText(spending, spent.filter(Boolean).join(" · "));
    const listed = count(failures.children.length, "failure");
    setText(failed, tally.failed > failures.children.length ? `The first ${listed}` : listed);
    details.hidden = !tally.failed;
    track.ariaValueNow = map.total - left;
    for (const [index, items] of [tally.completed, tally.failed, running].entries())
      shares[index].style.width = items ? `max(3px, ${(100 * items) / map.total}%)` : 0;
    const name = isOpen ? "spinner" : tally.failed ? "alert" : left ? "stop" : "check";
    if (!symbol.querySelector(`.icon-${name}`)) symbol.replaceChildren(icon(name));
  }

  function update() {
    paint();
    if (isBehind() && !isCounting) catchUp();
  }

  return { node, update };
}

function failureView({ session_id, error }) {
  const link = h("a", { href: sessionLink(session_id), dir: "auto" }, oriented(excerpt(error.message, 200)));
  return h("li", null, link);
}
