// The part of a log that is not on the page yet. It is read backwards, a stretch at a time.

import { History, canStart } from "./history.js";

const PAGE_EVENTS = 400;
const ENOUGH_ITEMS = 100;
const ENOUGH_PAGES = 3;

export class Backlog {
  #connection;
  #sessionId;
  /** Where the next page ends, or `undefined` once the log's start has been read. */
  #beforeSeq;
  /** Events that were read, and that belong to a step which starts on an earlier page. */
  #rest = [];
  #admissions = [];
  /** The first event that has been folded. */
  firstSeq;

  constructor(connection, sessionId, beforeSeq) {
    this.#connection = connection;
    this.#sessionId = sessionId;
    this.#beforeSeq = this.firstSeq = beforeSeq;
  }

  get isEmpty() {
    return this.#beforeSeq === undefined;
  }

  /** The fold of the next stretch. A failure takes nothing out of the backlog. */
  async read() {
    for (let pages = 1; ; pages++) {
      const params = { session_id: this.#sessionId, before_seq: this.#beforeSeq, limit: PAGE_EVENTS };
      const { events, admissions = [], before_seq } = await this.#connection.call("session.history", params);
      this.#rest = [...events, ...this.#rest];
      this.#admissions.push(...admissions);
      this.#beforeSeq = before_seq;
      const starts = this.#rest.filter(canStart).length;
      if (this.isEmpty || starts >= ENOUGH_ITEMS || (starts && pages >= ENOUGH_PAGES)) return this.#fold();
    }
  }

  #fold() {
    const history = new History();
    const events = this.#rest.splice(this.isEmpty ? 0 : this.#rest.findIndex(canStart));
    const admitted = this.#rest.filter(({ type }) => type === "session.prompt.admitted");
    for (const event of [...this.#admissions.splice(0), ...admitted, ...events]) history.apply(event);
    this.firstSeq = events[0]?.seq ?? this.firstSeq;
    return history;
  }
}
