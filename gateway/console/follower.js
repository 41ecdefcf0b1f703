// Keeps one `Session` up to date: opens it at its end, subscribes, and goes on from its cursor after each reconnection.

import { Backlog } from "./backlog.js";
import { History, tagOf } from "./history.js";
import { poll } from "./poll.js";
import { Session } from "./session.js";

const RETRY_MS = 2000;

/** Events: `change`, and `news` with each event that arrives after the session has opened as `detail`. */
export class Follower extends EventTarget {
  id = null;
  session = null;
  /** Why it cannot be opened: an `RpcError`. */
  error = null;
  #connection;
  #subscribed = null;
  /** An event has come that needs a part of the log which is not here. */
  #isLost = false;
  #reading = null;
  #check;

  constructor(connection) {
    super();
    this.#connection = connection;
    connection.addEventListener("state", () => (this.#subscribed = null));
    this.#on("event", (event) => this.#take(event));
    this.#on("delta", (delta) => this.session.history.stream(delta));
    this.#on("progress", (progress) => this.session.history.progress(progress));
    this.#on("ended", () => {
      this.#subscribed = null;
      this.#check();
    });
    this.#check = poll(connection, RETRY_MS, () => this.#sync(), RETRY_MS);
  }

  get isMissing() {
    return this.error?.type === "not_found";
  }

  follow(id) {
    this.#change({ id, session: null, error: null });
    this.#check();
  }

  /** Puts the stretch before the first item into the session. */
  readEarlier() {
    const { session } = this;
    const read = async () => {
      session.prepend(await session.backlog.read());
      this.#change();
    };
    if (this.#reading?.session !== session) {
      const done = read().finally(() => this.#reading?.done === done && (this.#reading = null));
      this.#reading = { session, done };
    }
    return this.#reading.done;
  }

  #change(changes) {
    Object.assign(this, changes).dispatchEvent(new Event("change"));
  }

  #on(method, handle) {
    this.#connection.addEventListener(method, ({ detail }) => {
      if (detail.session_id !== this.session?.id) return;
      handle(detail);
      this.#change();
    });
  }

  /** Takes only the next event of the log, so a repeat or a stray from an old subscription changes nothing. */
  #take(event) {
    const { seq, history, backlog } = this.session;
    if (event.seq !== seq + 1 || this.#isLost) return;
    this.#isLost = tagOf(event) === "reverted" && !backlog.isEmpty && event.data.from_seq <= backlog.firstSeq;
    if (tagOf(event) === "prompt.promoted" && !history.admitted.has(event.data.id)) this.#fetchPrompt(event);
    if (!this.#isLost) {
      this.session.apply(event);
      this.dispatchEvent(new CustomEvent("news", { detail: event }));
    }
    this.#check();
  }

  /** Of a prompt that was admitted before the part of the log that is here, only the text is known at first. */
  async #fetchPrompt({ seq, time, data: { id } }) {
    const { session } = this;
    session.history.admitted.set(id, { id, time, text: session.inputs.get(id)?.text ?? "" });
    try {
      const params = { session_id: session.id, before_seq: seq + 1, limit: 1 };
      const { admissions, events } = await this.#connection.call("session.history", params);
      const whole = new History();
      for (const event of [...admissions, ...events]) whole.apply(event);
      const index = session.items.findLastIndex((item) => item.id === id);
      if (index >= 0) session.items[index] = whole.items[0];
      this.#change();
    } catch {
      this.#isLost ||= session === this.session;
    }
  }

  async #sync() {
    const { id } = this;
    try {
      if (id) await this.#update(id);
    } catch (error) {
      if (id === this.id && !error.transient) this.#change({ session: null, error });
      if (!error.type) throw error;
    }
    const { session } = this;
    if (this.#subscribed && this.#subscribed !== session) {
      await this.#connection.call("session.unsubscribe", { session_id: this.#subscribed.id });
      this.#subscribed = null;
    }
    if (!session || this.#subscribed) return;
    await this.#connection.call("session.subscribe", { session_id: session.id, after: session.seq, progress: true });
    this.#subscribed = session;
  }

  async #update(id) {
    const call = (method) => this.#connection.call(method, { session_id: id });
    const known = this.session;
    const isFollowed = known && known === this.#subscribed && !this.#isLost;
    if (isFollowed && known.overview.session.seq >= known.seq) return;
    const seenSeq = known?.seq;
    const overview = await call("session.overview");
    const { seq, created_at } = overview.session;
    // Otherwise the id was deleted and used again, or the server now has another store.
    const isSame = known && seq >= seenSeq && created_at === known.overview.session.created_at;
    if (isSame && !this.#isLost) {
      known.overview = overview;
      return this.#change();
    }
    const backlog = new Backlog(this.#connection, id, seq + 1);
    const [{ inputs }, history] = await Promise.all([call("input.list"), backlog.read()]);
    if (id !== this.id) return;
    this.#isLost = false;
    this.#change({ session: new Session(overview, inputs, history, backlog), error: null });
  }
}
