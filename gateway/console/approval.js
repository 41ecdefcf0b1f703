// The card that asks whether a tool may run.

import { h, icon } from "./dom.js";
import { attempt, showProblem } from "./notices.js";
import { argumentList, diffView, inOrder, pieces, visible } from "./text.js";

export function approvalCard({ id, tool, arguments: values, resources, repeats, once_only: onceOnly }, connection) {
  let replying = false;

  async function reply(event, reply, more) {
    event.preventDefault();
    if (replying) return;
    replying = true;
    replying = Boolean(await attempt("answer", connection.call("permission.reply", { id, reply, ...more })));
  }

  function allow(event) {
    if (editor.hidden) return reply(event, "once");
    try {
      return reply(event, "once", { arguments: JSON.parse(editor.value, exactNumbers) });
    } catch (error) {
      return showProblem(`The arguments are not valid JSON. ${error.message}`);
    }
  }

  function toggleEditor() {
    editor.hidden = !editor.hidden;
    editor.value = JSON.stringify(values, null, 2);
    shown.hidden = always.hidden = !editor.hidden;
    edit.textContent = editor.hidden ? "Edit arguments" : "Discard edits";
    once.textContent = editor.hidden ? "Allow once" : "Allow as edited";
    if (!editor.hidden) editor.focus();
  }

  function describe({ covers = [], family = [], diff, replaces, old }) {
    const exactly = covers.includes("*") ? ["every call of this tool"] : ["exactly ", ...listed(covers)];
    scope.replaceChildren("Always allow covers ", ...exactly, " in this directory, for this owner.");
    if (family.length) {
      const onclick = (event) => reply(event, "always", { family: true });
      always.append(h("button", { onclick }, h("span", null, "Always ", listed(family))));
      scope.append(" A * stands for any arguments.");
    }
    if (!diff) return;
    const { old: _, new: __, content, ...others } = values;
    const note = `This replaces the whole file${old === undefined ? ", which is not shown here" : ""}.`;
    const exact = h("details", null, h("summary.hint", null, "Show the exact arguments"), argumentList(values));
    shown.replaceChildren(
      ...[argumentList(others), replaces && h("p.warning", null, note), diffView(diff), exact].filter(Boolean),
    );
  }

  const reason = h("input", {
    ariaLabel: "Reason for rejecting",
    placeholder: "Give a reason, or reject and stop",
    autocomplete: "off",
    dir: "auto",
  });
  const reject = (event) => reply(event, "reject", { message: reason.value.trim() || undefined });
  const shown = h("div.shown", null, argumentList(values));
  const editor = h("textarea.editor", { hidden: true, rows: 8, ariaLabel: "Arguments, as JSON", spellcheck: false });
  const once = h("button.primary", { onclick: allow }, "Allow once");
  const edit = h("button.quiet", { onclick: toggleEditor }, "Edit arguments");
  const always = h(
    "span.group",
    null,
    !onceOnly && h("button", { onclick: (event) => reply(event, "always") }, "Always allow"),
  );
  const scope = h("p.hint.scope", { hidden: Boolean(onceOnly) });
  if (resources) describe({ covers: resources });
  connection.call("permission.preview", { id }).then(describe, () => {});
  return h(
    "div.approval",
    { role: "group", ariaLabel: `Approve ${tool}`, tabIndex: -1 },
    h("p.question", null, icon("shield"), h("span", null, "Allow ", h("code", null, visible(tool)), " to run?"), edit),
    repeats && h("p.hint", null, "It repeats a call whose outcome is unknown, under the same idempotency key."),
    shown,
    editor,
    h("div.actions", null, once, always, h("form", null, reason, h("button", { onclick: reject }, "Reject"))),
    scope,
    h("p.hint.for-user", null, "This waits for someone who may approve it."),
  );
}

const listed = (names) =>
  names.flatMap((name, index) => [index ? ", " : "", h("code.exact", null, pieces(name, inOrder))]);

/** An id of more than 53 bits must not be rounded by an edit of another argument. */
const exactNumbers = (_, value, context) =>
  typeof value === "number" && context && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
