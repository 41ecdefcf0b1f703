// The open session: where it stood when it was opened, carried on by its events.

import { needsPerson } from "./cards.js";
import { tagOf } from "./history.js";

export class Session {
  /** How many items have been put before those that it opened with. */
  prepended = 0;

  /** `overview` and `inputs` are the server's answers. `history` is the fold of the log's last stretch. */
  constructor(overview, inputs, history, backlog) {
    const { session, unanswered, compacting, stopping } = overview;
    Object.assign(this, { id: session.id, seq: session.seq, status: session.status });
    Object.assign(this, { overview, unanswered, compacting, stopping, history, backlog });
    /** Whether a rate limit holds its next request back. */
    this.isRateLimited = Boolean(session.rate_limited);
    /** Admitted and not yet promoted, by id. */
    this.inputs = new Map(inputs.map((input) => [input.id, { ...input, seq: 0 }]));
  }

  get items() {
    return this.history.items;
  }

  get busy() {
    return this.status === "running" || this.status === "waiting";
  }

  get resumable() {
    return !this.busy && (this.unanswered || [...this.inputs.values()].some((input) => !input.at));
  }

  get asking() {
    return [...this.history.calls.values()].filter((call) => call.request || (call.wait && needsPerson(call.wait)));
  }

  apply(event) {
    this.seq = event.seq;
    this.history.apply(event);
    FOLDS[tagOf(event)]?.(this, event.data ?? {});
  }

  /** `earlier` is the fold of the stretch before. */
  prepend({ items, endings }) {
    this.history.endings = new Map([...endings, ...this.history.endings]);
    this.history.items = [...items, ...this.items];
    this.prepended += items.length;
  }
}

const set = (changes) => (session) => Object.assign(session, changes);

const FOLDS = {
  status(session, { status, stopped, held_through = 0, resumed }) {
    session.status = status;
    if (!session.busy) session.isRateLimited = false;
    if (!stopped && !resumed) return;
    session.stopping = false;
    for (const input of session.inputs.values()) {
      input.held = !resumed && !input.at && (input.held || input.seq <= held_through);
    }
  },
  "stop.requested": set({ stopping: true }),
  "prompt.admitted"(session, data) {
    session.inputs.set(data.id, { ...data, seq: session.seq });
  },
  "prompt.due"(session, { id, held = false }) {
    Object.assign(session.inputs.get(id) ?? {}, { at: null, held, seq: session.seq });
  },
  "prompt.promoted"(session, { id }) {
    session.inputs.delete(id);
    session.unanswered = true;
  },
  "prompt.cancelled"(session, { id }) {
    session.inputs.delete(id);
  },
  "step.started": set({ isRateLimited: false }),
  "step.delayed": set({ isRateLimited: true }),
  "retry.scheduled"(session, { limited_seconds }) {
    session.isRateLimited ||= limited_seconds !== undefined;
  },
  "step.ended"(session, { final }) {
    if (final) session.unanswered = false;
  },
  "answer.accepted": set({ unanswered: false }),
  "call.ended": set({ unanswered: false }),
  "compaction.requested": set({ compacting: true }),
  "compaction.started": set({ compacting: true }),
  "compaction.skipped": set({ compacting: false }),
  "compaction.failed": set({ compacting: false }),
  "compaction.ended": set({ compacting: false }),
  reverted(session, { unanswered }) {
    session.unanswered = unanswered;
  },
};
