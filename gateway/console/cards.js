// The card for each kind of need. A need is as `need.list` gives it: `{id, kind, session, approval?, wait?}`.

import { approvalCard } from "./approval.js";
import { changeBudget } from "./budget.js";
import { Card, parseJson } from "./card.js";
import { h } from "./dom.js";
import { newId } from "./ids.js";
import { argumentList, prose } from "./text.js";
import { resume } from "./work.js";

const CARDS = {
  approval: approvalCard,
  signal: questionCard,
  unknown: doubtCard,
  code: codeCard,
  budget: budgetCard,
  cut_off: cutOffCard,
};

export const cardFor = (need, connection) => CARDS[need.kind](need, connection);

/** A wait for a signal that shows nothing and is not for a user is a program's to end. */
export const needsPerson = ({ kind, from_user, request }) =>
  kind === "signal" ? Boolean(from_user || request !== undefined) : kind in CARDS;

function questionCard({ id: key, wait }, connection) {
  const { session_id, call_id, tool, name, request, until, from_user, arguments: values } = wait;
  const card = new Card(connection, key, `Answer ${tool}`);
  const answer = card.field("input", { ariaLabel: "Answer", placeholder: "Your answer", required: true });
  const asJson = h("input", { type: "checkbox" });
  const id = newId("sig");

  function onsubmit(event) {
    event.preventDefault();
    const value = asJson.checked ? parseJson(answer.value, "The answer is") : answer.value;
    if (value !== undefined) card.answer("answer", "session.signal", { session_id, call_id, name, value, id });
  }

  const json = h("label.hint", null, asJson, " JSON");
  const form = h("form", { onsubmit }, answer, json, h("button.primary", null, "Answer"));
  return card.fill(
    { symbol: "lines", words: "{} has a question", tool, until },
    typeof request === "string" ? prose(request) : argumentList(request === undefined ? values : { request }),
    h(from_user ? "div.answering" : "div.answering.for-operator", null, form),
  );
}

function doubtCard(need, connection) {
  return settlingCard(need, connection, {
    words: "{} was cut off. Did it take effect?",
    answers: [
      ["It happened", "output", "A person confirms that this took effect."],
      ["It did not", "error", "A person confirms that this took no effect."],
      ["Run it again", "retry"],
    ],
    hint: "Running it again uses the same idempotency key.",
  });
}

function codeCard(need, connection) {
  return settlingCard(need, connection, {
    words: "{} no longer fits the code that is deployed",
    answers: [
      ["Accept the new code", "retry"],
      ["End it as done", "output", "A person ended this call, and confirms that it is done."],
      ["End it as failed", "error", "A person ended this call, since its code has changed."],
    ],
    hint: "Under the new code, a step that was renamed runs again. Code that fits, such as a rollback, frees it too.",
  });
}

/** Each of `answers` is a button's name, the parameter of `session.resolve_call`, and its usual text. */
function settlingCard({ id: key, wait }, connection, { words, answers, hint }) {
  const { session_id, call_id, tool, request, arguments: values } = wait;
  const card = new Card(connection, key, `Settle ${tool}`);
  const detail = card.field("input", { ariaLabel: "What you found", placeholder: "What you found, for the model" });
  const buttons = answers.map(([name, parameter, usual], index) => {
    const answer = () => ({ session_id, call_id, [parameter]: usual ? detail.value.trim() || usual : true });
    const onclick = () => card.answer("settle it", "session.resolve_call", answer());
    return h(index ? "button" : "button.primary", { onclick }, name);
  });
  return card.fill(
    { symbol: "alert", words, tool },
    request && prose(String(request)),
    argumentList(values),
    h("div.answering.for-approver", null, detail),
    h("div.actions", null, buttons),
    h("p.hint.scope", null, hint),
    h("p.hint.for-user", null, "This waits for someone who may settle it."),
  );
}

function budgetCard({ id, session }, connection) {
  const card = new Card(connection, id, "Raise the budget");
  const onclick = async () => (await changeBudget(connection, session.id)) && resume(connection, session.id);
  return card.fill(
    { symbol: "alert", words: "This session has stopped at its budget" },
    prose(session.error?.message ?? ""),
    h("div.actions", null, h("button.primary", { onclick }, "Raise it and resume"), dismissal(card, id, session)),
  );
}

function cutOffCard({ id, session, wait: { tool, arguments: values } }, connection) {
  const card = new Card(connection, id, `Check ${tool}`);
  return card.fill(
    { symbol: "alert", words: "{} was cut off, and its outcome is unknown", tool },
    argumentList(values),
    h("p.hint", null, "The model was told so, and went on. Check whether it took effect."),
    h("div.actions", null, dismissal(card, id, session)),
  );
}

function dismissal(card, id, session) {
  const onclick = () => card.answer("dismiss it", "need.dismiss", { session_id: session.id, id });
  return h("button", { onclick }, "Take off the list");
}
