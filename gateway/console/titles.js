// What to call a session: its title, or else the start of its first prompt.

import { toolCalledBy } from "./copies.js";
import { excerpt } from "./format.js";

export const TITLE_CHARACTERS = 200;
const MAX_KNOWN = 5000;

/** Event: `change`, when one that was asked for has come. */
export class Titles extends EventTarget {
  #connection;
  #known = new Map();

  constructor(connection) {
    super();
    this.#connection = connection;
  }

  /** Its id, until more is known. A session with no prompt yet is asked about again once it has changed. */
  of({ id, title, seq = 0 }) {
    if (title?.trim()) return title;
    const known = this.#known.get(id);
    if (!known || (!known.text && known.seq < seq)) this.#load(id, seq);
    return known?.text || id;
  }

  /** Its first prompt may have changed. */
  forget(id) {
    this.#known.delete(id);
  }

  async #load(id, seq) {
    if (this.#known.size > MAX_KNOWN) this.#known.clear();
    this.#known.set(id, { seq });
    try {
      const { messages } = await this.#connection.call("session.messages", { session_id: id, limit: 2 });
      const text = messages.find((message) => message.role === "user")?.parts.find((part) => part.text)?.text;
      const tool = text && toolCalledBy(text);
      if (text) this.#known.set(id, { text: tool ? `Call of ${tool}` : excerpt(text, TITLE_CHARACTERS) });
      this.dispatchEvent(new Event("change"));
    } catch (error) {
      if (error.transient) this.#known.delete(id);
    }
  }
}
