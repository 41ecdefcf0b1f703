// The fold: what a stretch of a log adds up to. It touches neither the page nor the network.
//
// `items` is the transcript. An item is a `prompt`, a `step` with `parts` (text, reasoning or tool), or a `marker`.

import { eventsOfCopy } from "./copies.js";
import { count, duration } from "./format.js";
import { endingIn, startsInBackground } from "./jobs.js";

const PREFIX = "session.";
const LIVE_CHARACTERS = 20_000;
const FAILED_COMMAND = /(^|\n)\[(Exit status|Ended by signal) \d+\.\]$/;
const INTERRUPTED = "Tool execution interrupted";
const STARTS = new Set(["created", "prompt.promoted", "step.started", "message.copied"]);

export const tagOf = (event) => event.type.slice(PREFIX.length);
/** No call is open at such an event, so a fold can begin there. */
export const canStart = (event) => STARTS.has(tagOf(event));

export class History {
  items = [];
  /** The data of prompts' admissions, by id, until they are promoted. */
  admitted = new Map();
  /** Calls that have not settled, by id. */
  calls = new Map();
  /** How calls and commands in the background have ended, by the id of the call that started each. */
  endings = new Map();
  /** The latest step, open or not. */
  step = null;
  /** When the next request may start, if it has been put off. */
  delayedUntil;
  isChild = false;
  seq = 0;

  apply(event) {
    this.seq = event.seq;
    FOLDS[tagOf(event)]?.(this, event.data ?? {}, event.time, event);
  }

  /** Live output is not stored. Its end is kept for as long as the page is. */
  progress({ call_id, text }) {
    const call = this.calls.get(call_id);
    if (call) call.live = ((call.live ?? "") + text).slice(-LIVE_CHARACTERS);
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
  created(history, { parent_id, forked_from }) {
    history.isChild = Boolean(parent_id);
    if (parent_id) mark(history, "lines", "A subagent's task, from", { link: parent_id });
    if (forked_from) mark(history, "lines", "Forked from", { link: forked_from });
  },
  updated(history, { agent, model, model_pinned }) {
    if (agent) mark(history, "lines", `Agent set to ${agent}`);
    if (model_pinned) mark(history, "lines", `Model set to ${model}`);
  },
  status(history, { status, stopped, error, resumed }) {
    if (stopped === "failed") mark(history, "alert", "Failed", { tone: "bad", note: error?.message });
    if (status === "waiting" && error)
      mark(history, "alert", "Waiting for its agent", { tone: "warn", note: error.message });
    if (stopped === "interrupted") mark(history, "stop", "Stopped");
    if (resumed) mark(history, "play", "Resumed");
  },
  "stop.requested"(history) {
    if (history.items.at(-1)?.title === "Stopping") return;
    mark(history, "stop", "Stopping", { note: "A call must end, undo its steps or be settled first." });
  },
  "prompt.admitted"(history, data, time) {
    const ending = endingIn(data);
    history.admitted.set(data.id, { ...data, time, ending });
    if (ending) history.endings.set(ending.callId, ending);
  },
  "prompt.promoted"(history, { id }) {
    const prompt = history.admitted.get(id);
    history.admitted.delete(id);
    if (prompt.tool) markDirectCall(history, prompt);
    else if (prompt.ending) mark(history, "lines", prompt.ending.title, { id, detail: prompt.text });
    else if (prompt.synthetic) mark(history, "play", "Tercet asked the model to continue", { id, detail: prompt.text });
    else add(history, { ...prompt, type: "prompt" });
  },
  "prompt.cancelled"(history, { id }) {
    history.admitted.delete(id);
  },
  "step.started"(history, { message_id }) {
    for (const id of history.calls.keys()) settle(history, id, { status: "interrupted", output: INTERRUPTED });
    history.step = add(history, { type: "step", id: message_id, open: true, parts: [] });
  },
  "step.ended"(history, data) {
    closeStep(history, data);
    const isEmpty = data.final && !data.parts?.some((part) => part.type === "text" && part.text.trim());
    if (data.at_limit) mark(history, "alert", "The agent reached its limit of steps");
    else if (isEmpty && data.finish === "stop") mark(history, "alert", "The model ended its turn without any text");
    if (data.finish === "length") mark(history, "alert", "The answer reached the model's length limit");
    if (data.finish === "content_filter") mark(history, "alert", "The provider's content filter ended the answer");
  },
  "step.failed": closeStep,
  "step.interrupted": closeStep,
  "step.recovered"(history, { attempt }) {
    const note = history.step?.error
      ? "The model's answer was cut off before it was stored."
      : "A tool was cut off, so its outcome is unknown. It was not run again.";
    mark(history, "again", `Recovered after a crash${attempt > 1 ? `, attempt ${attempt}` : ""}`, {
      tone: "good",
      note,
    });
  },
  "recovery.exhausted"(history, { attempts }) {
    mark(history, "again", `Recovery stopped after ${count(attempts, "attempt")}`);
  },
  "retry.scheduled"(history, { attempt, delay_seconds, error, until, limited_seconds }) {
    history.delayedUntil = until;
    if (limited_seconds !== undefined) return markRateLimit(history, error.message);
    mark(history, "clock", `Retry ${attempt} after ${duration(delay_seconds)}`, { tone: "warn", note: error.message });
  },
  "step.delayed"(history, { until }) {
    history.delayedUntil = until;
    markRateLimit(history);
  },
  "retry.due"(history) {
    history.delayedUntil = undefined;
  },
  "tool.called"(history, data) {
    const call = { type: "tool", id: data.call_id, name: data.name, arguments: data.arguments, status: "pending" };
    history.calls.set(call.id, call);
    history.step?.parts.splice(data.position, 0, call);
  },
  "tool.started"(history, { call_id }, time) {
    changeCall(history, call_id, { status: "running", startedAt: time });
  },
  "tool.succeeded"(history, { call_id, output, cut, files }, time) {
    const status = FAILED_COMMAND.test(output.slice(-40)) ? "failed" : "succeeded";
    const inBackground = startsInBackground(history.calls.get(call_id), output);
    settle(history, call_id, { status, output, cut, files, inBackground, live: null, hasOutput: true, endedAt: time });
  },
  "tool.failed"(history, { call_id, error, detail, cut, unknown }, _, event) {
    reachMap(history, call_id, event);
    const rejected = history.calls.get(call_id)?.reply === "reject";
    const ended = error.startsWith(INTERRUPTED) ? "interrupted" : "failed";
    settle(history, call_id, {
      status: rejected ? "rejected" : unknown ? "unknown" : ended,
      output: detail ?? error,
      cut,
    });
  },
  "tool.stopping"(history, { call_id }) {
    changeCall(history, call_id, { isStopping: true });
  },
  "tool.retried"(history, { call_id }, time) {
    const call = changeCall(history, call_id, { startedAt: time });
    const note = call.entries
      ? "Its finished steps were not run again."
      : `${call.name} is safe to repeat, so it was run again with the same key.`;
    mark(history, "again", "Recovered after a crash", { tone: "good", note });
  },
  "tool.step_started"(history, { call_id, index, name }) {
    addEntry(history, call_id, { index, title: name, status: "running" });
  },
  "tool.step_ended"(history, { call_id, index, error, unknown }) {
    const entry = changeCall(history, call_id).entries?.findLast((each) => each.index === index);
    Object.assign(entry ?? {}, { status: unknown ? "unknown" : error ? "failed" : "succeeded", note: error?.message });
  },
  "tool.parked"(history, wait, _, event) {
    const titles = {
      time: "Sleeps",
      signal: `Waits for “${wait.name}”`,
      child: `Waits for ${wait.name}`,
      unknown: "Put to a person",
      code: "Waits for code that fits",
    };
    const title = titles[wait.kind] ?? "Waits";
    // A copy's items are counted in the log that it was copied from.
    const place = { sessionId: event.session_id, after: event.sourceSeq ?? event.seq };
    const items = wait.total > 1 ? { map: { ...wait, ...place, through: place.after } } : { children: [] };
    addEntry(history, wait.call_id, { title, until: wait.until, status: "waiting", ...items });
    changeCall(history, wait.call_id, { status: "waiting", wait: { ...wait, seq: history.seq } });
  },
  "tool.woken"(history, { call_id, reason }, _, event) {
    reachMap(history, call_id, event);
    const wasForSignal = history.calls.get(call_id)?.wait?.kind === "signal";
    const notes = { time: wasForSignal && "timed out", prompt: "ended by a prompt", accepted: "new code accepted" };
    const { entries } = changeCall(history, call_id, { status: "running", wait: null });
    Object.assign(entries?.findLast((each) => each.status === "waiting") ?? {}, {
      status: reason === "withdrawn" ? "interrupted" : "succeeded",
      note: notes[reason],
      until: null,
    });
  },
  "child.started"(history, { call_id, child_id, text, background }) {
    if (background) changeCall(history, call_id, { childId: child_id });
    else changeCall(history, call_id).entries?.at(-1).children?.push({ id: child_id, text });
  },
  "child.ended"(history, { call_id }, _, event) {
    reachMap(history, call_id, event);
  },
  "permission.asked"(history, request) {
    changeCall(history, request.call_id, { status: "asking", request });
  },
  "permission.replied"(history, { call_id, reply, by, arguments: corrected }) {
    const edits = corrected && { arguments: corrected, edited: true };
    changeCall(history, call_id, { status: "pending", request: null, reply, by, ...edits });
  },
  "context.updated"(history, { baseline, text }) {
    if (baseline) mark(history, "lines", "System context", { detail: baseline });
    if (text) mark(history, "lines", "Context updated", { detail: text });
  },
  "compaction.failed"(history, { error }) {
    if (error.type !== "interrupted") mark(history, "alert", "Not compacted", { tone: "warn", note: error.message });
  },
  "compaction.ended"(history, { summary }) {
    const note = "From here on, the model sees a summary in place of older messages.";
    mark(history, "fold", "History compacted", { note, detail: summary });
  },
  "content.withheld"(history, { reason }) {
    mark(history, "fold", "Something is withheld from the model", { note: reason });
  },
  "message.copied"(history, copy, time) {
    const { role, parts } = copy.message;
    if (role === "system") mark(history, "lines", "System message", { detail: parts[0].text });
    for (const event of eventsOfCopy(copy, time)) history.apply({ ...event, sourceSeq: event.seq, seq: history.seq });
  },
  "output.copied"(history, { call_id }) {
    Object.assign(history.step?.parts.find((part) => part.id === call_id) ?? {}, { cut: true });
  },
  reverted(history, { before, from_seq, regenerates, notice }) {
    // A step starts before the event that makes it a message.
    while (history.items.at(-1)?.seq >= from_seq) history.items.pop();
    const started = history.items.findLastIndex((item) => item.id === before);
    if (started >= 0) history.items.length = started;
    if (history.items.at(-1)?.isRevert && !history.items.at(-1).detail) history.items.pop();
    const note = notice && "What its calls did has not been undone, and the model is told so.";
    mark(history, "again", regenerates ? "Regenerated" : "Reverted", { note, detail: notice, isRevert: true });
  },
};

function add(history, item) {
  history.items.push(Object.assign(item, { seq: history.seq }));
  return item;
}

function mark(history, icon, title, more) {
  add(history, { type: "marker", icon, title, ...more });
}

function markDirectCall(history, { id, synthetic, schedule_id }) {
  const caller = schedule_id ? "a schedule" : history.isChild ? "its parent" : "the application";
  const title = synthetic ? "Tried again" : `Called by ${caller}`;
  mark(history, synthetic ? "again" : "play", title, { id, note: "No model was asked." });
}

/** Refusals in a row make one mark. Each leaves a step with nothing in it. */
function markRateLimit(history, words) {
  const last = history.items.findLast((item) => item.type !== "step" || item.parts.length);
  if (last?.isRateLimit && (last.detail || !words)) return;
  if (last?.isRateLimit) history.items.splice(history.items.lastIndexOf(last), 1);
  mark(history, "clock", "Held back by the model's rate limit", { detail: words, isRateLimit: true });
}

/** The fold does not count a map's items, since it is not given them all. It notes how far they are to be counted. */
function reachMap(history, callId, { sourceSeq, seq, session_id }) {
  const { map, status } = history.calls.get(callId)?.entries?.at(-1) ?? {};
  if (map && status === "waiting" && map.sessionId === session_id) map.through = sourceSeq ?? seq;
}

/** The stored parts take over the streamed ones' objects, so that the page keeps their nodes. */
function closeStep({ step }, { parts = [], error }) {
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

function changeCall(history, id, changes) {
  return Object.assign(history.calls.get(id) ?? {}, changes, { version: history.seq });
}

/** A step that runs again takes the place of its earlier attempt. */
function addEntry(history, id, entry) {
  const call = changeCall(history, id);
  call.entries ??= [];
  if (entry.index <= call.lastIndex) call.entries = call.entries.filter((each) => each.index !== entry.index);
  else if (entry.index !== undefined) call.lastIndex = entry.index;
  call.entries.push(entry);
}

function settle(history, id, changes) {
  changeCall(history, id, { ...changes, request: null, wait: null, isStopping: false });
  history.calls.delete(id);
}
