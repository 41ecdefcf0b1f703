// The live supervision tree. It is one tab stop, and the arrow keys move within it.

import { sessionLink } from "./address.js";
import { byId, h, keyed, setText } from "./dom.js";
import { count, number } from "./format.js";
import { poll } from "./poll.js";

const REFRESH_MS = 1000;
const STATES = { running: "up", starting: "waiting", restarting: "waiting", stopped: "failed", idle: "idle" };

/** Returns a function that refreshes it now. */
export function showTree(connection) {
  const show = actorList(byId("tree"));
  byId("tree").onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    links()[links().indexOf(event.target) + step]?.focus();
    keepOneStop();
  };
  return poll(connection, REFRESH_MS, async () => {
    if (!byId("tree").offsetParent) return;
    show([await connection.call("server.actors")]);
    keepOneStop();
  });
}

const links = () => [...byId("tree").querySelectorAll("a")];

function keepOneStop() {
  const stop = links().find((link) => link === document.activeElement) ?? links()[0];
  for (const link of links()) link.tabIndex = link === stop ? 0 : -1;
}

const actorList = (list) => keyed(list, actorView, (actor) => actor.name);

function actorView({ name }) {
  const label = name.startsWith("ses_") ? h("a.name", { href: sessionLink(name) }, name) : h("span.name", null, name);
  const [dot, note, children, unlisted] = [h("span.status"), h("span.note"), h("ul"), h("p.hint")];
  const showChildren = actorList(children);

  function update({ state, restarts, mailbox_depth, child_count = 0, children = [] }) {
    const notes = [restarts && count(restarts, "restart"), mailbox_depth && `${number(mailbox_depth)} queued`];
    dot.dataset.status = STATES[state];
    setText(note, [state, ...notes].filter(Boolean).join(" · "));
    setText(unlisted, child_count > children.length ? `and ${number(child_count - children.length)} more` : "");
    showChildren(children);
  }

  return { node: h("li", null, h("div.actor", null, dot, label, note), children, unlisted), update };
}
