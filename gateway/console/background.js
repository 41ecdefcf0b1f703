// The calls and commands that the open session has under way in the background. The log does not tell of every end.

import { sessionLink } from "./address.js";
import { byId, h, keyed, setText } from "./dom.js";
import { poll } from "./poll.js";
import { inOrder } from "./text.js";

const REFRESH_MS = 1500;

/** Event: `change`. */
export class Background extends EventTarget {
  #connection;
  #needs;
  #session = null;
  /** By the id of the call that started each. `null` until the server has answered. */
  #jobs = null;
  /** Counts the events that may have started a job, and how many of them `#jobs` takes in. */
  #starts = 0;
  #knownStarts = 0;
  #refresh;
  #show = keyed(
    byId("jobs"),
    (job) => this.#row(job),
    (job) => job.call_id,
  );

  /** `needs` are those of the open session's tree. */
  constructor(connection, follower, needs) {
    super();
    this.#connection = connection;
    this.#needs = needs;
    this.#refresh = poll(connection, REFRESH_MS, () => this.#load());
    follower.addEventListener("news", ({ detail: { type, data } }) => {
      if (type !== "session.tool.succeeded") return;
      if (!follower.session.history.step?.parts.some((part) => part.id === data.call_id && part.inBackground)) return;
      this.#starts++;
      this.#refresh();
    });
  }

  /** `{status, tail?, lastWords?}` of what a call has started. */
  stateOf(callId) {
    const [ending, job] = [this.#session.history.endings.get(callId), this.#jobs?.get(callId)];
    if (ending) return ending;
    if (job) return { status: this.#asks(job) ? "asking" : "background", tail: job.tail };
    return { status: this.#isCurrent ? "ended" : "background" };
  }

  render(session) {
    if (session !== this.#session) {
      [this.#session, this.#jobs] = [session, null];
      this.#refresh();
    }
    byId("jobs-section").hidden = !this.#jobs?.size;
    this.#show([...(this.#jobs?.values() ?? [])]);
  }

  get #isCurrent() {
    return this.#jobs !== null && this.#knownStarts === this.#starts;
  }

  #asks({ child_id }) {
    return Boolean(child_id) && this.#needs.includes(child_id);
  }

  async #load() {
    const [session, starts] = [this.#session, this.#starts];
    if (!session || (this.#isCurrent && !this.#jobs.size)) return;
    const { jobs } = await this.#connection.call("session.background", { session_id: session.id });
    if (session !== this.#session) return;
    [this.#jobs, this.#knownStarts] = [new Map(jobs.map((job) => [job.call_id, job])), starts];
    this.dispatchEvent(new Event("change"));
  }

  #row({ tool, child_id, command }) {
    const name = child_id
      ? h("a.name", { href: sessionLink(child_id) }, tool)
      : h("code.name.in-order", { title: command }, inOrder(command));
    const state = h("span.status.note");
    const update = (job) => {
      setText(state, this.#asks(job) ? "Needs you" : "Running");
      state.dataset.status = this.#asks(job) ? "waiting" : "running";
    };
    return { node: h("li.actor", null, name, state), update };
  }
}
