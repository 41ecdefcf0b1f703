// Prompts that the server has not acknowledged. Each is sent under one id until it is admitted or refused.

import { partsOf, withImageNames } from "./attachments.js";
import { dropFiles } from "./files.js";
import { count } from "./format.js";
import { newId } from "./ids.js";
import { showProblem } from "./notices.js";
import { keep, recall } from "./storage.js";
import { resume } from "./work.js";

const RETRY_MS = 1000;

/** Events: `change`, and `admitted` with the session's id as `detail`. */
export class Outbox extends EventTarget {
  /**
   * Each is `{id, sessionId, text, delivery, attachments}`, and may have:
   * `create`, the parameters of a session to make; `replaces`, the prompt that it is an edit of; `restores`, if files go
   * back too; `refusal`; and `delay`, which is why the server could not take it yet.
   */
  entries = recall("outbox") ?? [];
  #connection;
  #sending = false;

  constructor(connection) {
    super();
    this.#connection = connection;
    connection.whenOpen(() => this.#flush());
  }

  of(sessionId) {
    return this.entries.filter((entry) => entry.sessionId === sessionId);
  }

  add(entry) {
    this.#store([...this.entries, { ...entry, id: newId("msg") }]);
    this.#flush();
  }

  /** Its attachments are the caller's from here on. */
  remove(id) {
    this.#store(this.entries.filter((entry) => entry.id !== id));
  }

  async #flush() {
    if (this.#sending) return;
    this.#sending = true;
    while (await this.#sendEach()) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    this.#sending = false;
  }

  /** One at a time, so that none overtakes an earlier one of its session. Returns whether any must be sent again. */
  async #sendEach() {
    const delayed = new Set();
    const isDue = ({ refusal, sessionId }) => !refusal && !delayed.has(sessionId);
    for (let entry; this.#connection.state === "open" && (entry = this.entries.find(isDue));) {
      try {
        await this.#send(entry);
      } catch (error) {
        if (error.transient) delayed.add(entry.sessionId);
        if (error.type === "disconnected") continue;
        const reason = withImageNames(error.message, entry.attachments ?? []);
        const noted = { ...entry, [error.transient ? "delay" : "refusal"]: reason };
        this.#store(this.entries.map((kept) => (kept === entry ? noted : kept)));
      }
    }
    return delayed.size > 0;
  }

  async #send({ id, sessionId, text, delivery, attachments = [], create, replaces, restores }) {
    const prompt = { session_id: sessionId, id, text, delivery, ...(await partsOf(attachments)) };
    if (create) await this.#sendFirst(prompt, create);
    else if (restores) await this.#sendRestoring(prompt, replaces);
    else await this.#connection.call("session.prompt", { ...prompt, replaces });
    this.dispatchEvent(new CustomEvent("admitted", { detail: sessionId }));
    if (this.entries.some((entry) => entry.id === id)) dropFiles(attachments.map(({ key }) => key));
    this.remove(id);
  }

  /** A first prompt that is refused leaves no empty session. */
  async #sendFirst(prompt, create) {
    const { session_id } = prompt;
    await this.#connection.call("session.create", { id: session_id, ...create });
    try {
      await this.#connection.call("session.prompt", prompt);
    } catch (error) {
      const made = !error.transient && (await this.#connection.call("session.get", { session_id }));
      if (made?.seq === 1) await this.#connection.call("session.delete", { session_id });
      throw error;
    }
  }

  /** Only a revert puts files back. The prompt is held meanwhile, so that nothing goes back for one that is refused. */
  async #sendRestoring(prompt, before) {
    const { session_id, id } = prompt;
    const { duplicate } = await this.#connection.call("session.prompt", { ...prompt, resume: false });
    try {
      const { skipped } = await this.#connection.call("session.revert", { session_id, before, files: true });
      resume(this.#connection, session_id);
      const left = skipped.filter((each) => each.path).map((each) => `${each.path} (${each.reason})`);
      if (left.length) showProblem(`${count(left.length, "file")} not put back: ${left.slice(0, 5).join(", ")}.`);
    } catch (error) {
      if (duplicate && error.type === "not_found") return;
      if (!error.transient) await this.#connection.call("input.cancel", { session_id, id });
      throw error;
    }
  }

  #store(entries) {
    this.entries = entries;
    keep("outbox", entries.length ? entries : undefined, "your latest prompt");
    this.dispatchEvent(new Event("change"));
  }
}
