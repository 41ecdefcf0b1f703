// Keeps one `Session` up to date: subscribes to it, and goes on from its cursor after each reconnection.

import { poll } from "./poll.js";
import { Session } from "./session.js";

const RETRY_MS = 2000;

/** Events: `change`, and `news` with each event that arrives after the session has loaded as `detail`. */
export class Follower extends EventTarget {
  session = null;
  /** `loading`, `ready` or `missing`. */
  state = "loading";
  #connection;
  #subscribed = null;
  #check;

  constructor(connection) {
    super();
    this.#connection = connection;
    connection.addEventListener("state", () => (this.#subscribed = null));
    this.#on("event", (event) => {
      if (!this.session.apply(event) || this.state !== "ready") return;
      this.dispatchEvent(new CustomEvent("news", { detail: event }));
    });
    this.#on("delta", (delta) => this.session.stream(delta));
    this.#on("progress", (progress) => this.session.progress(progress));
    this.#on("synced", ({ seq }) => seq <= this.session.seq && (this.state = "ready"));
    this.#on("ended", () => {
      this.#subscribed = null;
      this.#check();
    });
    this.#check = poll(connection, RETRY_MS, () => this.#subscribe(), RETRY_MS);
  }

  follow(id) {
    this.#reset(id, "loading");
    this.#check();
  }

  #reset(id, state) {
    this.session = id ? new Session(id) : null;
    this.state = state;
    this.dispatchEvent(new Event("change"));
  }

  #on(method, handle) {
    this.#connection.addEventListener(method, ({ detail }) => {
      if (detail.session_id !== this.session?.id) return;
      handle(detail);
      this.dispatchEvent(new Event("change"));
    });
  }

  async #subscribe() {
    const session = this.session;
    if (this.#subscribed && this.#subscribed !== session) {
      await this.#connection.call("session.unsubscribe", { session_id: this.#subscribed.id });
      this.#subscribed = null;
    }
    if (!session || this.#subscribed) return;
    const { id, seq, createdAt } = session;
    const head = await this.#head(id);
    if (session !== this.session) return;
    if (!head) return (seq || this.state !== "missing") && this.#reset(id, "missing");
    // The id was deleted and used again, or the server now has another store.
    if (seq && (head.seq < seq || head.created_at !== createdAt)) return this.follow(id);
    await this.#connection.call("session.subscribe", { session_id: id, after: session.seq, progress: true });
    this.#subscribed = session;
  }

  async #head(id) {
    try {
      return await this.#connection.call("session.get", { session_id: id });
    } catch (error) {
      if (error.type === "not_found") return null;
      throw error;
    }
  }
}
