// Going back to a prompt: to edit it, to have it answered anew, or to branch there.

import { addressedSession } from "./address.js";
import { attachmentsOf } from "./attachments.js";
import { byId, setText } from "./dom.js";
import { count, excerpt } from "./format.js";
import { attempt, confirmed } from "./notices.js";

const MAX_NAMED = 3;

/** `open(id)` shows a session at once. */
export function redoActions(connection, outbox, composer, open) {
  const box = byId("redo-text");
  const checkText = () => box.setCustomValidity(box.value.trim() ? "" : "A prompt cannot be blank.");
  box.addEventListener("input", checkText);

  /** Returns whether it was sent. `earlier` is an attempt that the server did not take. */
  async function edit(session, prompt, earlier) {
    const changesFiles = itemsAfter(session, prompt)
      .flatMap((item) => item.parts ?? [])
      .some(({ name }) => name === "write" || name === "edit");
    box.value = (earlier ?? prompt).text;
    checkText();
    byId("redo-choice").hidden = !changesFiles;
    byId("redo-files").checked = changesFiles;
    setText(byId("redo-held"), heldNote(session, "with this prompt"));
    if (!(await confirmed(byId("redo-dialog")))) return false;
    outbox.add({
      sessionId: session.id,
      text: box.value,
      delivery: "steer",
      attachments: earlier?.attachments ?? attachmentsOf(prompt),
      replaces: prompt.id,
      restores: byId("redo-files").checked,
    });
    composer.focus();
    return true;
  }

  /** The last answer is written again without a question. */
  async function regenerate(session, prompt) {
    const later = itemsAfter(session, prompt).filter((item) => item.type === "prompt").length;
    const held = heldNote(session, "as well");
    setText(byId("regenerate-later"), later ? `${count(later, "later turn")} will leave the conversation.` : "");
    setText(byId("regenerate-held"), held);
    if ((later || held) && !(await confirmed(byId("regenerate-dialog")))) return;
    composer.focus();
    attempt("regenerate", connection.call("session.regenerate", { session_id: session.id, message_id: prompt.id }));
  }

  async function fork(session, prompt) {
    const made = await attempt("fork", connection.call("session.fork", { session_id: session.id, before: prompt?.id }));
    if (!made) return;
    open(made.id);
    if (prompt) composer.insert(prompt.text, attachmentsOf(prompt));
  }

  /** Gives an unsent prompt back to its writer, whole. One whose session was never made goes to a new one. */
  async function takeBack(session, entry) {
    const replaced = entry.replaces && session?.items.find((item) => item.id === entry.replaces);
    if (replaced && (await edit(session, replaced, entry))) return outbox.remove(entry.id);
    if (addressedSession() !== entry.sessionId) return;
    outbox.remove(entry.id);
    if (entry.create && !session && !outbox.of(entry.sessionId).length) open(null);
    composer.insert(entry.text, entry.attachments);
  }

  return { edit, regenerate, fork, takeBack };
}

const itemsAfter = (session, prompt) => session.items.slice(session.items.indexOf(prompt) + 1);

function heldNote(session, how) {
  const held = [...session.inputs.values()].filter((input) => !input.at);
  if (!held.length) return "";
  const named = held.slice(0, MAX_NAMED).map(({ text }) => `“${excerpt(text, 60)}”`);
  const list = `${named.join(", ")}${held.length > MAX_NAMED ? ", …" : ""}`;
  return `${count(held.length, "held prompt")} will go to the model ${how}: ${list}. A steer goes first, unless you cancel it.`;
}
