// The card that asks whether a tool may run.

import { Card, parseJson } from "./card.js";
import { h } from "./dom.js";
import { disarm, noteMoves } from "./steady.js";
import { argumentList, diffView, inOrder, pieces } from "./text.js";

const REFRESH_MS = 2000;

const NO_SANDBOX = "It would run unconfined: it could read and change all that Tercet can, and reach the network.";
const RUNS_ON = "It would run in the background, for up to 24 hours. Stopping the session does not end it.";

export const leavesSandbox = (tool, { outside }) =>
  tool === "shell" && typeof outside === "string" && /\S/.test(outside);

export function approvalCard({ approval }, connection) {
  const { id, tool, arguments: values, resources, repeats, until, once_only: onceOnly } = approval;
  const card = new Card(connection, id, `Approve ${tool}`);
  const reply = (reply, more) => card.answer("answer", "permission.reply", { id, reply, ...more });
  const isOutside = leavesSandbox(tool, values);
  const words = `Allow {} to run${isOutside ? " outside the sandbox" : ""}?`;
  let described;

  function allow() {
    if (editor.hidden) return reply("once");
    const edited = parseJson(editor.value, "The arguments are");
    if (edited !== undefined) reply("once", { arguments: edited });
  }

  function reject(event) {
    event.preventDefault();
    reply("reject", { message: reason.value.trim() || undefined });
  }

  function showEditor(isShown) {
    editor.hidden = !isShown;
    shown.hidden = always.hidden = isShown;
    edit.textContent = isShown ? "Discard edits" : "Edit arguments";
    once.textContent = isShown ? "Allow as edited" : "Allow once";
  }

  function toggleEditor() {
    editor.value = "";
    editor.dispatchEvent(new Event("input"));
    showEditor(editor.hidden);
    editor.value = JSON.stringify(values, null, 2);
    if (!editor.hidden) editor.focus();
  }

  function describe({ covers = [], family = [], diff, replaces, old, problem }) {
    const exactly = covers.includes("*") ? ["every call of this tool"] : ["exactly ", ...listed(covers)];
    scope.replaceChildren("Always allow covers ", ...exactly, " in this directory, for this owner.");
    if (family.length) scope.append(" A * stands for any arguments.");
    if (family.length && !onceOnly && always.children.length < 2) {
      const onclick = () => reply("always", { family: true });
      always.append(h("button", { onclick }, h("span", null, "Always ", listed(family))));
    }
    warning.hidden = !problem;
    warning.textContent = problem ? `If it is allowed now, it will fail: ${problem}` : "";
    if (diff === undefined) return;
    const { old: _, new: __, content, ...others } = values;
    const note = `This replaces the whole file${old === undefined ? ", which is not shown here" : ""}.`;
    const changes = diff ? diffView(diff) : h("p.hint", null, "No line would change.");
    shown.replaceChildren(
      ...[argumentList(others), replaces && h("p.warning", null, note), changes, exact()].filter(Boolean),
    );
  }

  /** A file can change while its card is up. */
  async function refresh() {
    const preview = await connection.call("permission.preview", { id }).catch(() => null);
    if (preview && JSON.stringify(preview) !== described) {
      described = JSON.stringify(preview);
      describe(preview);
      for (const button of actions.querySelectorAll("button")) disarm(button);
      noteMoves();
    }
    if (!preview || preview.path) setTimeout(() => card.isOpen && card.node.isConnected && refresh(), REFRESH_MS);
  }

  const exact = () => h("details", null, h("summary.hint", null, "Show the exact arguments"), argumentList(values));
  const reason = card.field("input", {
    ariaLabel: "Reason for rejecting",
    placeholder: "Give a reason, or reject and stop",
  });
  const editor = card.field("textarea.editor", {
    rows: 8,
    dir: "ltr",
    ariaLabel: "Arguments, as JSON",
    spellcheck: false,
  });
  const warning = h("p.error", { role: "alert", hidden: true });
  const shown = h("div.shown", null, argumentList(values, isOutside ? { outside: "The model's reason" } : {}));
  const once = h("button.primary", { onclick: allow });
  const edit = h("button.quiet", { onclick: toggleEditor });
  const always = h("span.group", null, !onceOnly && h("button", { onclick: () => reply("always") }, "Always allow"));
  const rejection = h("form", { onsubmit: reject }, reason, h("button", null, "Reject"));
  const actions = h("div.actions", null, once, always, rejection);
  const scope = h("p.hint.scope", { hidden: Boolean(onceOnly) });
  showEditor(Boolean(editor.value));
  if (resources) describe({ covers: resources });
  if (connection.mayApprove) refresh();
  return card.fill(
    { symbol: "shield", words, tool, control: edit, until },
    isOutside && h("p.warning", null, NO_SANDBOX),
    tool === "shell" && values.background === true && h("p.hint", null, RUNS_ON),
    repeats && h("p.hint", null, "It repeats a call that may have taken effect, under the same idempotency key."),
    warning,
    shown,
    editor,
    actions,
    scope,
    h("p.hint.for-user", null, "This waits for someone who may approve it."),
  );
}

const listed = (names) =>
  names.flatMap((name, index) => [index ? ", " : "", h("code.exact", null, pieces(name, inOrder))]);
