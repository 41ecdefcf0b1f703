// The cards for a tool's question, and for a call whose outcome is unknown.

import { h, icon } from "./dom.js";
import { moment } from "./format.js";
import { attempt, showProblem } from "./notices.js";
import { newId } from "./outbox.js";
import { argumentList, longText, visible } from "./text.js";

/** A wait that shows nothing and is not for a user is a program's to end. */
export const needsPerson = ({ kind, from_user, request }) =>
  kind === "approval" || kind === "unknown" || (kind === "signal" && Boolean(from_user || request !== undefined));

export function questionCard({ session_id, tool, name, request, until, from_user, arguments: values }, connection) {
  const id = newId("sig");
  const answer = h("input", {
    ariaLabel: "Answer",
    placeholder: "Your answer",
    required: true,
    dir: "auto",
    autocomplete: "off",
  });
  const asJson = h("input", { type: "checkbox" });

  function onsubmit(event) {
    event.preventDefault();
    try {
      const value = asJson.checked ? JSON.parse(answer.value) : answer.value;
      attempt("answer", connection.call("session.signal", { session_id, name, value, id }));
    } catch (error) {
      showProblem(`The answer is not valid JSON. ${error.message}`);
    }
  }

  const asked =
    typeof request === "string" ? longText(request) : argumentList(request === undefined ? values : { request });
  const form = h(
    "form",
    { onsubmit },
    answer,
    h("label.hint", null, asJson, " JSON"),
    h("button.primary", null, "Answer"),
  );
  return card(`Answer ${tool}`, "lines", tool, " has a question", [
    asked,
    h(from_user ? "div.answering" : "div.answering.for-operator", null, form),
    until && h("p.hint", null, `It waits until ${moment(until)}.`),
  ]);
}

export function doubtCard({ session_id, call_id, tool, request, arguments: values }, connection) {
  const detail = h("input", { ariaLabel: "What you found", placeholder: "What you found, for the model", dir: "auto" });
  const button = (selector, name, answer) =>
    h(
      selector,
      {
        onclick: () =>
          attempt("settle it", connection.call("session.resolve_call", { session_id, call_id, ...answer() })),
      },
      name,
    );
  const actions = [
    button("button.primary", "It happened", () => ({
      output: detail.value.trim() || "A person confirms that this took effect.",
    })),
    button("button", "It did not", () => ({
      error: detail.value.trim() || "A person confirms that this took no effect.",
    })),
    button("button", "Run it again", () => ({ retry: true })),
  ];
  return card(`Settle ${tool}`, "alert", tool, " was cut off. Did it take effect?", [
    request && h("p.hint", null, String(request).slice(0, 2000)),
    argumentList(values),
    h("div.actions", null, actions, h("form", { onsubmit: (event) => event.preventDefault() }, detail)),
    h("p.hint.scope", null, "Running it again uses the same idempotency key."),
    h("p.hint.for-user", null, "This waits for someone who may settle it."),
  ]);
}

function card(label, symbol, tool, words, body) {
  const heading = h("p.question", null, icon(symbol), h("span", null, h("code", null, visible(tool)), words));
  return h("div.approval", { role: "group", ariaLabel: label, tabIndex: -1 }, heading, body);
}
