// Prompts that the server has not acknowledged. Each is sent under one id until it is admitted or refused.

import { recall, remember } from "./storage.js";

const RETRY_MS = 1000;

export function newId(prefix) {
  const random = [...crypto.getRandomValues(new Uint8Array(7))].map((byte) => byte.toString(16).padStart(2, "0"));
  return `${prefix}_${Date.now().toString(36)}${random.join("")}`;
}

/** Events: `change`, and `admitted` with the session's id as `detail`. */
export class Outbox extends EventTarget {
  /**
   * Each is `{id, sessionId, text, delivery, images?, files?, create?, refusal?, delay?}`. `create` has the parameters of a session to
   * make, and `delay` is why the server could not take it yet.
   */
  entries = recall("outbox") ?? [];
  #connection;
  #sending = false;

  constructor(connection) {
    super();
    this.#connection = connection;
    connection.whenOpen(() => this.#flush());
    addEventListener("beforeunload", (event) => this.entries.length && event.preventDefault());
  }

  of(sessionId) {
    return this.entries.filter((entry) => entry.sessionId === sessionId);
  }

  add(entry) {
    this.#store([...this.entries, { ...entry, id: newId("msg") }]);
    this.#flush();
  }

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
        const noted = { ...entry, [error.transient ? "delay" : "refusal"]: error.message };
        this.#store(this.entries.map((kept) => (kept === entry ? noted : kept)));
      }
    }
    return delayed.size > 0;
  }

  async #send({ id, sessionId, text, delivery, create, images, files }) {
    if (create) await this.#connection.call("session.create", { id: sessionId, ...create });
    try {
      await this.#connection.call("session.prompt", { session_id: sessionId, id, text, delivery, images, files });
    } catch (error) {
      // A first prompt that is refused leaves no empty session.
      const made =
        create && !error.transient && (await this.#connection.call("session.get", { session_id: sessionId }));
      if (made?.seq === 1) await this.#connection.call("session.delete", { session_id: sessionId });
      throw error;
    }
    this.dispatchEvent(new CustomEvent("admitted", { detail: sessionId }));
    this.remove(id);
  }

  #store(entries) {
    this.entries = entries;
    remember("outbox", entries);
    this.dispatchEvent(new Event("change"));
  }
}
