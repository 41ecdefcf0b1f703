// The card that asks whether a tool may run.

import { h, icon } from "./dom.js";
import { attempt } from "./notices.js";
import { argumentList, pieces, visible } from "./text.js";

export function approvalCard({ id, tool, arguments: values, resources = [], repeats, once_only: onceOnly }, connection) {
  let replying = false;

  async function reply(event, reply, message) {
    event.preventDefault();
    // The second click of a double click would land on the card that takes this one's place.
    if (replying || event.detail > 1) return;
    replying = true;
    replying = Boolean(await attempt("answer", connection.call("permission.reply", { id, reply, message })));
  }

  const reason = h("input", {
    ariaLabel: "Reason for rejecting",
    placeholder: "Give a reason, or reject and stop",
    autocomplete: "off",
  });
  const reject = (event) => reply(event, "reject", reason.value.trim() || undefined);
  const named = resources.filter((resource) => resource !== "*");
  const scope = named.length
    ? named.flatMap((name, index) => [index && ", ", h("code.exact", null, pieces(name, visible))])
    : "every call of this tool";
  return h(
    "div.approval",
    { role: "group", ariaLabel: `Approve ${tool}`, tabIndex: -1 },
    h("p.question", null, icon("shield"), h("span", null, "Allow ", h("code", null, visible(tool)), " to run?")),
    repeats && h("p.hint", null, "It repeats a call whose outcome is unknown, under the same idempotency key."),
    argumentList(values),
    h(
      "div.actions",
      null,
      h("button.primary", { onclick: (event) => reply(event, "once") }, "Allow once"),
      !onceOnly && h("button", { onclick: (event) => reply(event, "always") }, "Always allow"),
      h("form", null, reason, h("button", { onclick: reject }, "Reject")),
    ),
    !onceOnly && h("p.hint.scope", null, "Always allow covers ", scope, " in this directory, for this owner."),
    h("p.hint.for-user", null, "This waits for someone who may approve it."),
  );
}
