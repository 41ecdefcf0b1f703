// Going back to a prompt: to edit it, to have it answered anew, or to branch there.

import { sessionLink } from "./address.js";
import { byId } from "./dom.js";
import { count } from "./format.js";
import { attempt, confirmed, showProblem } from "./notices.js";

export function redoActions(connection, outbox, composer) {
  /** An answer with no call, and nothing after it, is replaced without a question. */
  async function redo(session, prompt, edits) {
    const later = session.items.slice(session.items.indexOf(prompt) + 1);
    const calls = later.flatMap((item) => item.parts ?? []).filter((part) => part.type === "tool");
    byId("redo-text").value = prompt.text;
    byId("redo-choice").hidden = !calls.some(({ name }) => name === "write" || name === "edit");
    byId("redo-files").checked = !byId("redo-choice").hidden;
    const asks = edits || calls.length || later.some((item) => item.type === "prompt");
    if (asks && !(await confirmed(byId("redo-dialog")))) return;
    const text = byId("redo-text").value;
    const params = { session_id: session.id, before: prompt.id, files: byId("redo-files").checked };
    const result = await attempt("go back", connection.call("session.revert", params));
    if (!result) return text !== prompt.text && composer.insert(text);
    outbox.add({ sessionId: session.id, text, delivery: "steer", images: prompt.images, files: prompt.files });
    composer.focus();
    const left = result.skipped.filter((each) => each.path).map((each) => `${each.path} (${each.reason})`);
    if (left.length) showProblem(`${count(left.length, "file")} not put back: ${left.slice(0, 5).join(", ")}.`);
  }

  async function fork(session, prompt) {
    const made = await attempt("fork", connection.call("session.fork", { session_id: session.id, before: prompt?.id }));
    if (!made) return;
    if (prompt) addEventListener("hashchange", () => composer.insert(prompt.text, prompt), { once: true });
    location.hash = sessionLink(made.id);
  }

  return { redo, fork };
}
