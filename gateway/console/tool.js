// A tool call: one line that opens on its arguments and output. Below it are its steps, its live output and any card.

import { sessionLink } from "./address.js";
import { leavesSandbox } from "./approval.js";
import { cardFor, needsPerson } from "./cards.js";
import { h, icon, keyed, setChildren, setText } from "./dom.js";
import { duration, excerpt, moment, number } from "./format.js";
import { mapView } from "./map.js";
import { attempt } from "./notices.js";
import { argumentList, asShown, attachmentViews, inOrder, isExact, longText, pieces, visible } from "./text.js";

const LIVE_LINES = 12;
const SHOWN_ENTRIES = 20;
const STATES = {
  waiting: ["clock", "Waiting"],
  pending: ["clock", "Pending"],
  running: ["spinner", "Running"],
  stopping: ["spinner", "Stopping"],
  succeeded: ["check", "Done"],
  failed: ["cross", "Failed"],
  rejected: ["cross", "Rejected"],
  interrupted: ["stop", "Interrupted"],
  unknown: ["alert", "Outcome unknown"],
  background: ["spinner", "In the background"],
  asking: ["shield", "Needs you"],
  ended: ["stop", "No longer running"],
};
const REPLIES = { once: "Allowed once", always: "Allowed from now on" };

export function toolView(call, { connection, session, background }) {
  const node = h("div.call");
  const summary = h("summary");
  const body = h("div.body");
  const details = h("details.tool", { ontoggle: fill }, summary, body);
  const live = h("pre.live", { ariaLabel: "Live output" });
  const entries = h("ol.entries");
  const showEntries = keyed(entries, (entry) => (entry.map ? mapView(entry, call, connection) : entryView(entry)));
  let shown = null;
  let filled;
  let asked;
  let card;

  function fill() {
    if (!details.open || filled === call.status) return;
    filled = call.status;
    const output = call.output !== undefined && outputView(call, connection, session.id);
    const reply = REPLIES[call.reply] && h("p.hint", null, `${REPLIES[call.reply]}${call.by ? ` by ${call.by}` : ""}.`);
    body.replaceChildren(
      ...[argumentList(call.arguments), output, ...attachmentViews(call.files ?? []), reply].filter(Boolean),
    );
  }

  /** A card stays as long as what it asks about, and so does what is typed into it. */
  function updateCard() {
    const asks = call.request ?? (call.wait && needsPerson(call.wait) ? call.wait : null);
    if (asks === asked) return;
    asked = asks;
    card?.end();
    card = asks && cardFor(needOf(call, session.id), connection);
  }

  function update() {
    const job = call.inBackground ? background.stateOf(call.id) : undefined;
    const [status, output] = [job?.status ?? call.status, job?.tail ?? call.live];
    live.hidden = !output;
    setText(
      live,
      asShown(output ?? "")
        .trimEnd()
        .split("\n")
        .slice(-LIVE_LINES)
        .join("\n"),
    );
    showEntries(call.entries?.slice(-SHOWN_ENTRIES) ?? []);
    if (shown === `${call.version} ${status}`) return;
    shown = `${call.version} ${status}`;
    node.dataset.status = status;
    const hadFocus = node.contains(document.activeElement);
    updateCard();
    if (call.request) return setChildren(node, [card.node]);
    const [symbol, state] = STATES[call.isStopping && status === "running" ? "stopping" : status];
    const label = call.edited ? `Edited · ${state}` : state;
    const seconds = job ? NaN : (Date.parse(call.endedAt) - Date.parse(call.startedAt)) / 1000;
    summary.replaceChildren(
      icon(symbol),
      h("strong", null, visible(call.name)),
      gistView(call.arguments),
      h("span.outcome", null, Number.isNaN(seconds) ? label : `${label} in ${duration(seconds)}`),
      icon("chevron"),
    );
    setChildren(node, [details, remarks(call, job), call.entries && entries, live, card?.node].filter(Boolean));
    if (hadFocus && !node.contains(document.activeElement)) summary.focus({ preventScroll: true });
    fill();
  }

  return { node, update };
}

/** Where a call ran, if that is not the usual place. */
function remarks(call, job) {
  const link = call.childId && h("a", { href: sessionLink(call.childId) }, "Open its session");
  const words = [
    (call.startedAt || call.hasOutput) && leavesSandbox(call.name, call.arguments) && "Run with no sandbox.",
    job && "Started in the background.",
    job?.lastWords,
  ].filter(Boolean);
  return words.length > 0 && h("p.hint.remarks", null, `${words.join(" ")} `, link);
}

function entryView(entry) {
  const node = h("li");
  let shown;

  function update() {
    const state = `${entry.status} ${entry.children?.length}`;
    if (state === shown) return;
    shown = state;
    node.title = STATES[entry.status][1];
    node.replaceChildren(...entryContent(entry));
  }

  return { node, update };
}

function entryContent({ title, status, note, until, children = [] }) {
  const links = children
    .slice(0, SHOWN_ENTRIES)
    .map(({ id, text }) => h("a", { href: sessionLink(id), dir: "auto" }, excerpt(text, 80)));
  const words = [title, until && `until ${moment(until)}`, note && `(${excerpt(note, 200)})`].filter(Boolean).join(" ");
  return [icon(STATES[status][0]), h("span", null, words, links)];
}

function needOf({ id, name: tool, arguments: values, request, wait }, session_id) {
  if (request) return { kind: "approval", approval: request };
  return { id: `${id}/${wait.seq}`, kind: wait.kind, wait: { ...wait, session_id, tool, arguments: values } };
}

function gistView(values) {
  const [[name, first] = []] = Object.entries(values);
  const text = first === undefined ? "" : excerpt(typeof first === "string" ? first : JSON.stringify(values), 160);
  return isExact(name) ? h("span.gist.in-order", null, inOrder(text)) : h("span.gist", { dir: "auto" }, visible(text));
}

function outputView(call, connection, sessionId) {
  const text = h("div.output", null, longText(asShown(call.output || "(no output)")));
  const more = h("button.quiet", { onclick: loadPage }, "Show the whole output");
  let offset = 0;
  let loading = false;

  async function loadPage() {
    if (loading) return;
    loading = true;
    const params = { session_id: sessionId, call_id: call.id, offset };
    const page = await attempt("load the output", connection.call("session.output", params));
    loading = false;
    if (!page) return;
    if (!offset) text.replaceChildren(h("div.plain"));
    text.firstChild.append(...pieces(asShown(page.text)));
    offset += [...page.text].length;
    more.textContent = `Show more (${number(offset)} of ${number(page.length)} characters)`;
    more.hidden = !page.more;
  }

  const label = call.hasOutput ? "output" : "error";
  return h("dl.arguments", null, h("div", null, h("dt", null, label), h("dd", null, text, call.cut && more)));
}
