// The fold: what a session's events and deltas add up to. It touches neither the page nor the network.
//
// `items` is the transcript. An item is a `prompt`, a `step` with `parts` (text, reasoning or tool), or a `marker`.

import { count, duration } from "./format.js";
import { needsPerson } from "./questions.js";

const PREFIX = "session.";
const LIVE_CHARACTERS = 20_000;
const FAILED_COMMAND = /(^|\n)\[(Exit status|Ended by signal) \d+\.\]$/;
const INTERRUPTED = "Tool execution interrupted";

export class Session {
  seq = 0;
  status = "idle";
  items = [];
  /** Admitted and not yet promoted, by id. */
  inputs = new Map();
  /** Calls that have not settled, by id. */
  calls = new Map();
  usage = { input_tokens: 0, output_tokens: 0, cache_read_tokens: 0, cache_write_tokens: 0 };
  cost = 0;
  /** What the open request is charged if its usage stays unknown. */
  reserved = null;
  counts = { steps: 0, calls: 0, retries: 0, recoveries: 0 };
  unanswered = false;
  /** The latest step, open or not. */
  step = null;
  schedules = new Map();
  /** What its children have used of its budget. */
  charged = { cost: 0, tokens: 0, steps: 0 };
  requests = 0;
  compacting = false;

  constructor(id) {
    this.id = id;
  }

  get busy() {
    return this.status === "running" || this.status === "waiting";
  }

  get resumable() {
    return !this.busy && (this.unanswered || [...this.inputs.values()].some((input) => !input.at));
  }

  get asking() {
    return [...this.calls.values()].filter((call) => call.request || (call.wait && needsPerson(call.wait)));
  }

  /** Live output is not stored. Its end is kept for as long as the page is. */
  progress({ call_id, text }) {
    const call = this.calls.get(call_id);
    if (call) call.live = ((call.live ?? "") + text).slice(-LIVE_CHARACTERS);
  }

  /** Takes only the next event of the log, so a repeat or a stray from an old subscription changes nothing. */
  apply(event) {
    if (event.seq !== this.seq + 1) return false;
    this.seq = event.seq;
    FOLDS[event.type.slice(PREFIX.length)]?.(this, event.data ?? {}, event.time);
    return true;
  }

  /** Adds what is new in a delta. After a gap, the text waits for the step's end. */
  stream({ message_id, kind, offset, text }) {
    const step = this.step;
    if (!step?.open || step.id !== message_id) return;
    const part = step.parts.find((part) => part.type === kind) ?? { type: kind, text: "", points: 0 };
    const fresh = offset > part.points ? [] : [...text].slice(part.points - offset);
    if (!fresh.length) return;
    if (!part.points) step.parts.splice(kind === "reasoning" ? 0 : step.parts.length, 0, part);
    part.text += fresh.join("");
    part.points += fresh.length;
  }
}

const FOLDS = {
  created(session, { title, agent, model, directory, workspace, owner, budget, share, parent_id, forked_from }, time) {
    Object.assign(session, {
      title,
      agent,
      model,
      directory,
      workspace,
      owner,
      budget: budget ?? share,
      createdAt: time,
    });
    if (parent_id) mark(session, "lines", "A subagent's task, from", { link: parent_id });
    if (forked_from) mark(session, "lines", "Forked from", { link: forked_from });
  },
  updated(session, { title, agent, model, budget }) {
    session.budget = budget ?? session.budget;
    session.title = title ?? session.title;
    if (agent && agent !== session.agent) mark(session, "lines", `Agent changed to ${agent}`);
    if (model && model !== session.model) mark(session, "lines", `Model changed to ${model}`);
    session.agent = agent ?? session.agent;
    session.model = model ?? session.model;
  },
  status(session, { status, stopped, error, held_through = 0, resumed }) {
    session.status = status;
    if (stopped === "failed") mark(session, "alert", "Failed", { tone: "bad", note: error?.message });
    if (status === "waiting" && error)
      mark(session, "alert", "Waiting for its agent", { tone: "warn", note: error.message });
    if (stopped === "interrupted") mark(session, "stop", "Stopped");
    if (resumed) mark(session, "play", "Resumed");
    if (!stopped && !resumed) return;
    for (const input of session.inputs.values()) {
      input.held = !resumed && !input.at && (input.held || input.seq <= held_through);
    }
  },
  "prompt.admitted"(session, data, time) {
    session.inputs.set(data.id, { ...data, type: "prompt", seq: session.seq, time });
  },
  "prompt.due"(session, { id, held = false }) {
    Object.assign(session.inputs.get(id) ?? {}, { at: null, held, seq: session.seq });
  },
  "prompt.promoted"(session, { id }) {
    const input = session.inputs.get(id);
    session.inputs.delete(id);
    session.unanswered = true;
    if (input?.synthetic) mark(session, "play", "Tercet asked the model to continue", { id, detail: input.text });
    else if (input) session.items.push(input);
  },
  "prompt.cancelled"(session, { id }) {
    session.inputs.delete(id);
  },
  "step.started"(session, { message_id, model, reserved }) {
    session.reserved = reserved;
    for (const id of session.calls.keys()) settle(session, id, { status: "interrupted", output: INTERRUPTED });
    session.step = { type: "step", id: message_id, open: true, parts: [] };
    session.items.push(session.step);
    session.model = model;
    session.counts.steps++;
    session.requests++;
  },
  "step.ended"(session, data) {
    closeStep(session, data);
    if (data.final) session.unanswered = false;
    const isEmpty = data.final && !data.parts?.some((part) => part.type === "text" && part.text.trim());
    if (data.at_limit) mark(session, "alert", "The agent reached its limit of steps");
    else if (isEmpty && data.finish === "stop") mark(session, "alert", "The model ended its turn without any text");
    if (data.finish === "length") mark(session, "alert", "The answer reached the model's length limit");
    if (data.finish === "content_filter") mark(session, "alert", "The provider's content filter ended the answer");
  },
  "answer.accepted"(session) {
    session.unanswered = false;
  },
  "step.failed": closeStep,
  "step.interrupted": closeStep,
  "step.recovered"(session, { attempt }) {
    session.counts.recoveries++;
    const note = session.step?.error
      ? "The model's answer was cut off before it was stored."
      : "A tool was cut off, so its outcome is unknown. It was not run again.";
    mark(session, "again", `Recovered after a crash${attempt > 1 ? `, attempt ${attempt}` : ""}`, {
      tone: "good",
      note,
    });
  },
  "retry.scheduled"(session, { attempt, delay_seconds, error }) {
    session.counts.retries++;
    mark(session, "clock", `Retry ${attempt} after ${duration(delay_seconds)}`, { tone: "warn", note: error.message });
  },
  "tool.called"(session, data) {
    const call = { type: "tool", id: data.call_id, name: data.name, arguments: data.arguments, status: "pending" };
    session.calls.set(call.id, Object.assign(call, { durable: data.durable }));
    session.step?.parts.splice(data.position, 0, call);
    session.counts.calls++;
  },
  "tool.started"(session, { call_id }, time) {
    changeCall(session, call_id, { status: "running", startedAt: time });
  },
  "tool.succeeded"(session, { call_id, output, cut, files }, time) {
    const status = FAILED_COMMAND.test(output.slice(-40)) ? "failed" : "succeeded";
    settle(session, call_id, { status, output, cut, files, live: null, endedAt: time });
  },
  "tool.failed"(session, { call_id, error, detail, cut, unknown }) {
    const rejected = session.calls.get(call_id)?.reply === "reject";
    const status = rejected ? "rejected" : unknown ? "unknown" : error === INTERRUPTED ? "interrupted" : "failed";
    settle(session, call_id, { status, output: detail ?? error, cut });
  },
  "tool.retried"(session, { call_id }, time) {
    session.counts.recoveries++;
    changeCall(session, call_id, { startedAt: time });
    const note = session.calls.get(call_id)?.durable
      ? "Its finished steps were not run again."
      : `${session.calls.get(call_id)?.name} is idempotent, so it was run again with the same key.`;
    mark(session, "again", "Recovered after a crash", { tone: "good", note });
  },
  "tool.step_started"(session, { call_id, index, name }) {
    addEntry(session, call_id, { index, title: name, status: "running" });
  },
  "tool.step_ended"(session, { call_id, index, error, unknown }) {
    const entry = session.calls.get(call_id)?.entries?.findLast((each) => each.index === index);
    Object.assign(entry ?? {}, { status: unknown ? "unknown" : error ? "failed" : "succeeded", note: error?.message });
    changeCall(session, call_id, {});
  },
  "tool.parked"(session, wait) {
    const titles = {
      time: "Sleeps",
      signal: `Waits for “${wait.name}”`,
      child: `Waits for ${wait.name}`,
      unknown: "Put to a person",
    };
    addEntry(session, wait.call_id, { title: titles[wait.kind], until: wait.until, status: "waiting", children: [] });
    changeCall(session, wait.call_id, { status: "waiting", wait });
  },
  "tool.woken"(session, { call_id, reason }) {
    const call = session.calls.get(call_id);
    const note = { time: call?.wait?.kind === "signal" && "timed out", prompt: "ended by a prompt" }[reason];
    Object.assign(call?.entries?.at(-1) ?? {}, {
      status: reason === "withdrawn" ? "interrupted" : "succeeded",
      note,
      until: null,
    });
    changeCall(session, call_id, { status: "running", wait: null });
  },
  "child.started"(session, { call_id, child_id, text }) {
    session.hasChildren = true;
    session.calls.get(call_id)?.entries?.at(-1).children?.push({ id: child_id, text });
    changeCall(session, call_id, {});
  },
  "child.ended": addCharge,
  "child.spent": addCharge,
  "schedule.created"(session, schedule) {
    session.schedules.set(schedule.schedule_id, schedule);
  },
  "schedule.fired"(session, { schedule_id, next_at }) {
    Object.assign(session.schedules.get(schedule_id) ?? {}, { next_at });
  },
  "schedule.deleted"(session, { schedule_id }) {
    session.schedules.delete(schedule_id);
  },
  "permission.asked"(session, request) {
    changeCall(session, request.call_id, { status: "asking", request });
  },
  "permission.replied"(session, { call_id, reply, arguments: corrected }) {
    const edits = corrected && { arguments: corrected, edited: true };
    changeCall(session, call_id, { status: "pending", request: null, reply, ...edits });
  },
  "context.updated"(session, { baseline, text }) {
    if (baseline) mark(session, "lines", "System context", { detail: baseline });
    if (text) mark(session, "lines", "Context updated", { detail: text });
  },
  "compaction.requested"(session) {
    session.compacting = true;
  },
  "compaction.started"(session, { reserved }) {
    Object.assign(session, { reserved, compacting: true, requests: session.requests + 1 });
  },
  "compaction.skipped"(session) {
    session.compacting = false;
  },
  "probe.started"(session, { reserved }) {
    Object.assign(session, { reserved, requests: session.requests + 1 });
  },
  "probe.ended": addUsage,
  "compaction.continued": addUsage,
  "compaction.failed"(session, { error, ...bill }) {
    addUsage(session, bill);
    session.compacting = false;
    if (error.type !== "interrupted") mark(session, "alert", "Not compacted", { tone: "warn", note: error.message });
  },
  "compaction.ended"(session, { summary, ...bill }) {
    addUsage(session, bill);
    session.compacting = false;
    const note = "From here on, the model sees a summary in place of older messages.";
    mark(session, "fold", "History compacted", { note, detail: summary });
  },
  "content.withheld"(session, { reason }) {
    mark(session, "fold", "Something is withheld from the model", { note: reason });
  },
  "message.copied"(session, { message }, time) {
    const { id, role, parts, files, error, synthetic } = message;
    const text = parts
      .filter((part) => part.type === "text")
      .map((part) => part.text)
      .join("");
    if (role === "system" || synthetic) return mark(session, "lines", "System message", { detail: text });
    session.unanswered = role === "user";
    if (role === "user") {
      const images = parts.filter((part) => part.type === "image");
      return session.items.push({ type: "prompt", id, text, images, files, time });
    }
    const shown = parts.map((part) => (part.type === "tool" ? { ...part, output: part.output ?? part.error } : part));
    session.items.push({ type: "step", id, open: false, error, parts: shown });
  },
  reverted(session, { before, unanswered = false }) {
    const index = session.items.findLastIndex((item) => item.id === before);
    if (index >= 0) session.items.length = index;
    session.unanswered = unanswered;
    if (session.items.at(-1)?.title !== "Reverted") mark(session, "again", "Reverted");
  },
  "recovery.exhausted"(session, { attempts }) {
    mark(session, "again", `Recovery stopped after ${count(attempts, "attempt")}`);
  },
};

function mark(session, icon, title, more) {
  session.items.push({ type: "marker", icon, title, ...more });
}

/** The stored parts take over the streamed ones' objects, so that the page keeps their nodes. */
function closeStep(session, { parts = [], error, ...bill }) {
  const { step } = session;
  addUsage(session, bill);
  if (!step) return;
  const streamed = step.parts;
  step.parts = parts
    .filter((part) => part.id !== "recovery:execution")
    .map(({ type, text }) => {
      const index = streamed.findIndex((part) => part.type === type);
      return Object.assign(index < 0 ? {} : streamed.splice(index, 1)[0], { type, text });
    });
  Object.assign(step, { open: false, error });
}

function changeCall(session, id, changes) {
  const call = session.calls.get(id) ?? {};
  Object.assign(call, changes, { version: session.seq });
}

function addEntry(session, id, entry) {
  const earlier = session.calls.get(id)?.entries ?? [];
  changeCall(session, id, {
    entries: [...earlier.filter((each) => each.index === undefined || each.index !== entry.index), entry],
  });
}

function addCharge({ charged }, { charge }) {
  for (const key of Object.keys(charged)) charged[key] += Number(charge?.[key] ?? 0);
}

function settle(session, id, changes) {
  changeCall(session, id, { ...changes, request: null, wait: null });
  session.calls.delete(id);
}

function addUsage(session, { usage, cost }) {
  for (const key of Object.keys(session.usage)) session.usage[key] += usage?.[key] ?? 0;
  session.cost += Number((usage ? cost : session.reserved?.cost) ?? 0);
  session.reserved = null;
}
