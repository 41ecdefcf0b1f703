"""Tercet's guarantees, as checks of each session's log against a ledger kept outside the store.

They use only what the public interface returns, and none of the runtime's code, so they judge a simulated run, a
killed process and a cluster alike. Apply them once the faults have stopped and the sessions have had time to settle.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from attrs import frozen

from support import history_invariants, money_invariants, plan_invariants, waiting_invariants
from support.ledger import is_doubtful, is_final, kind, of_session, root_of

STEP_ENDS = ("step.ended", "step.failed", "step.interrupted")
CALL_ENDS = ("tool.succeeded", "tool.failed")
STARTS = ("step.started", "tool.started", "tool.retried", "tool.resumed", "tool.step_started", "child.started")
STALE_MARK = "stale_write"
"""The error type of a write that a test makes under an epoch that has passed."""


@frozen
class Violation:
    check: str
    detail: str

    def __str__(self):
        return f"{self.check}: {self.detail}"


def violations(logs, ledger):
    """Every broken guarantee. `logs` has a `Log` for each session."""
    known = {log.session.id: log for log in logs}
    lost = {receipt.session_id for receipt in ledger.receipts} - known.keys()
    found = [Violation("inputs_are_kept", f"{session_id} is gone") for session_id in sorted(lost)]
    checks = dict.fromkeys(CHECKS + waiting_invariants.CHECKS + plan_invariants.CHECKS, (ledger,))
    checks |= dict.fromkeys(
        TREE_CHECKS + waiting_invariants.TREE_CHECKS + money_invariants.CHECKS + history_invariants.CHECKS,
        (known, ledger),
    )
    for log in logs:
        for check, given in checks.items():
            found += [Violation(check.__name__, f"{log.session.id}: {detail}") for detail in check(log, *given)]
    return found


def sequences_have_no_gaps(log, ledger):
    sequence = [event.seq for event in log.events]
    if sequence != list(range(1, log.session.seq + 1)):
        yield f"it is at {log.session.seq}, and its log has {sequence}"


def inputs_are_kept(log, ledger):
    admitted = {(event.data["id"], event.seq) for event in log.of("prompt.admitted")}
    for receipt in ledger.receipts:
        if receipt.session_id == log.session.id and (receipt.id, receipt.admitted_seq) not in admitted:
            yield f"{receipt.id} was acknowledged at {receipt.admitted_seq}, and is not there"
    fates = Counter(event.data["id"] for event in log.of("prompt.promoted", "prompt.cancelled"))
    fates.update(pending.id for pending in log.inputs)
    for id, count in Counter(id for id, _ in sorted(admitted)).items():
        if count != 1 or fates[id] != 1:
            yield f"{id} was admitted {count} times, and promoted, cancelled or left pending {fates[id]} times"
    promoted = [event.data["id"] for event in log.of("prompt.promoted")]
    stood = history_invariants.standing(log).values()
    kept = [event.data["id"] for event in stood if kind(event) == "prompt.promoted"]
    copied = {event.data["message"]["id"] for event in log.of("message.copied")}
    if kept != [message.id for message in log.messages if message.role == "user" and message.id not in copied]:
        yield "its user messages are not its promoted inputs"
    for id in ledger.cancelled.intersection(promoted):
        yield f"{id} was promoted although it was cancelled"


def inputs_take_turns(log, ledger):
    pending, answered = {}, True
    for event in log.events:
        data = event.data
        match kind(event):
            case "prompt.admitted" if "at" not in data:
                pending[data["id"]] = data["delivery"]
            case "prompt.due":
                pending[data["id"]] = pending.pop(data["id"], "queue")
            case "prompt.cancelled":
                pending.pop(data["id"], None)
            case "prompt.promoted" if data["id"] in pending:
                steers = [id for id, delivery in pending.items() if delivery == "steer"]
                if data["id"] != (steers or list(pending))[0] or not (steers or answered):
                    yield f"{data['id']} was promoted out of turn at {event.seq}"
                del pending[data["id"]]
                answered = False
            case "step.started" if "steer" in pending.values():
                yield f"the step at {event.seq} left a steer behind"
            case _ if is_final(event) or data.get("stopped"):
                answered = True


def no_call_runs_twice(log, ledger):
    starts = Counter(event.data["call_id"] for event in log.of("tool.started"))
    retries = Counter(event.data["call_id"] for event in log.of("tool.retried"))
    by_hand = Counter(event.data["call_id"] for event in log.of("tool.woken") if event.data["reason"] == "retry")
    for call_id, count in starts.items():
        if count > 1:
            yield f"{call_id} was started {count} times"
    for call_id, runs in _runs(log, ledger).items():
        allowed = starts[call_id] + (retries[call_id] if runs[0].tool in ledger.idempotent_tools else 0)
        if len(runs) > allowed + by_hand[call_id]:
            yield f"{runs[0].tool} ran {len(runs)} times for {call_id}, and the log accounts for {allowed}"


def doubt_is_recorded(log, ledger):
    """A call that was cut off after it ran says that its outcome is unknown, and one that never started does not.

    No tool here chooses to fail, so a second attempt that breaks leaves the doubt as it was.
    """
    runs, started = _runs(log, ledger), {event.data["call_id"] for event in log.of("tool.started")}
    again = {event.data["call_id"] for event in log.of("tool.called") if event.data.get("repeats")}
    again |= {event.data["call_id"] for event in log.of("tool.retried")}
    stepped, resolved = {run.call_id for run in of_session(log, ledger.steps)}, _resolved(log)
    for event in log.of("tool.failed"):
        call_id, unknown = event.data["call_id"], event.data.get("unknown", False)
        if call_id in resolved:
            continue
        if not unknown and call_id in stepped and "These steps had succeeded" not in event.data["error"]:
            yield f"{call_id} took a step, and the log says at {event.seq} that it did nothing"
        if unknown and (call_id not in started or not is_doubtful(event.data["error"])):
            yield f"{call_id} is wrongly called unknown at {event.seq}"
        if not unknown and call_id in runs and (call_id in again or is_doubtful(event.data["error"])):
            yield f"{call_id} ran, and the log says at {event.seq} that it did not"


def repeats_keep_their_key(log, logs, ledger):
    """A call that was unknown or unfinished passes its key to the first identical call of its tree that starts.

    So may one that a revert took back, or whose session never answered its parent. Any other call has its own key.
    """
    tree = [each for each in logs.values() if root_of(each, logs) == root_of(log, logs)]
    calls = {id: (each, call) for each in tree for id, call in _calls(each).items()}
    taken_elsewhere = {call["key"] for each, call in calls.values() if each is not log and call["repeats"]}
    runs, offered, held = _runs(log, ledger), {}, {}
    for event in log.events:
        data = event.data
        call = calls.get(data.get("call_id"), (None, None))[1]
        match kind(event):
            case "tool.called":
                key, asked = data.get("idempotency_key", data["call_id"]), (data["name"], data["arguments"])
                free = [key for key, same in offered.items() if asked in same and key not in held.values()]
                # A call in the background leaves the key to its child's.
                if (
                    data.keys().isdisjoint({"repeats", "background"})
                    and call["may_run"]
                    and set(free) - taken_elsewhere
                ):
                    yield f"{data['call_id']} has its own key at {event.seq}, and {free[0]} was on offer"
                if key in held.values():
                    yield f"{data['call_id']} has the key of another open call at {event.seq}"
                held[data["call_id"]] = key
            case "permission.replied" if "arguments" in data:
                held[data["call_id"]] = call["key"]
            case "tool.started":
                offered.pop(call["key"], None)
            case "tool.succeeded" | "tool.failed":
                held.pop(data["call_id"], None)
                if data.get("unknown") or "left" in data:
                    offered[call["key"]] = call["same"]
    for id, call in _calls(log).items():
        source_log, source = calls.get(call["repeats"], (None, None))
        if source and not (source["key"] == call["key"] and call["same"][-1] in source["same"]):
            yield f"{id} repeats {call['repeats']}, and has other arguments or another key"
        elif source and not (source["is_offered"] or source_log is not log or any(e.of("reverted") for e in tree)):
            yield f"{id} repeats {call['repeats']}, whose key was not on offer"
        for run in runs.get(id, ()):
            if run.key != (call["key"] if call["repeats"] else id):
                yield f"{id} ran with the key {run.key}"


def _calls(log):
    calls = {}
    for event in log.of("tool.called", "permission.replied", "permission.asked", "tool.started", "tool.failed"):
        data = event.data
        call = calls.setdefault(data["call_id"], {"name": data.get("name"), "same": [], "may_run": False})
        if kind(event) in ("tool.called", "permission.replied") and "arguments" in data:
            call["same"].append((call["name"], data["arguments"]))
            call.update(key=data.get("idempotency_key", data["call_id"]), repeats=data.get("repeats"))
        call["may_run"] |= kind(event) in ("permission.asked", "tool.started")
        call["is_offered"] = bool(data.get("unknown") or "left" in data)
    return calls


def the_bank_pays_once(log, ledger):
    """A service that honours keys acts on each once. It never acts on a call again while the last is in doubt."""
    asked = {event.data["call_id"]: event.data for event in log.of("tool.called")}
    called_at = {event.data["call_id"]: event.seq for event in log.of("tool.called")}
    started_at = {event.data["call_id"]: event.seq for event in log.of("tool.started")}
    doubted_at = {event.data["call_id"]: event.seq for event in log.of("tool.failed") if event.data.get("unknown")}
    keys, latest = {call_id: runs[0].key for call_id, runs in _runs(log, ledger).items()}, {}
    for call_id in sorted(started_at, key=started_at.get):
        in_doubt = latest.setdefault(repr((asked[call_id]["name"], asked[call_id]["arguments"])), {})
        # Two equal calls of one step are two wishes: neither repeats the other.
        known = {key: id for key, id in in_doubt.items() if doubted_at[id] < called_at[call_id]}
        is_lent = any(asked[id].get("repeats") in known.values() for id in asked if id != call_id)
        # The key of a success that was taken back pays nothing new.
        is_paid = any(each.data["call_id"] == asked[call_id].get("repeats") for each in log.of("tool.succeeded"))
        if call_id in keys and known and keys[call_id] not in known and not (is_lent or is_paid):
            yield f"{call_id}, called at {called_at[call_id]}, was paid again while {min(known.values())} was in doubt"
        in_doubt.pop(key := asked[call_id].get("idempotency_key", call_id), None)
        if call_id in doubted_at:
            in_doubt[key] = call_id


def calls_run_in_order_and_only_from_whole_answers(log, ledger):
    open_calls, finish = {}, None
    for event in log.events:
        data = event.data
        if kind(event) == "step.ended":
            finish = data["finish"]
        elif kind(event) == "tool.called" and data["name"] != "final_answer":
            open_calls[data["call_id"]] = data["name"] in ledger.sequential_tools
        elif kind(event) in CALL_ENDS:
            open_calls.pop(data["call_id"], None)
        elif kind(event) == "tool.started" and data["call_id"] in open_calls:
            up_to_it = list(open_calls.values())[: list(open_calls).index(data["call_id"]) + 1]
            if finish not in ("stop", "tool_calls") or (len(up_to_it) > 1 and any(up_to_it)):
                yield f"{data['call_id']} started at {event.seq}, out of turn or after the finish {finish}"


def every_request_is_in_the_log(log, ledger):
    logged = len(log.of("step.started", "compaction.started", "probe.started"))
    if ledger.model_requests[log.session.id] > logged:
        yield f"its model got {ledger.model_requests[log.session.id]} requests, and the log has {logged}"
    if log.session.usage.input_tokens != sum(each.data.get("usage", {}).get("input_tokens", 0) for each in log.events):
        yield "its usage is not the sum of its events'"


def no_stale_write_commits(log, ledger):
    for earlier, later in pairwise(log.of("step.started")):
        if later.data["epoch"] < earlier.data["epoch"]:
            yield f"the step at {later.seq} has an older epoch than the one at {earlier.seq}"
    for event in log.of("status"):
        if event.data.get("error", {}).get("type") == STALE_MARK:
            yield f"a write from a past epoch was committed at {event.seq}"
    runs = _runs(log, ledger)
    without_effect = ledger.durable_tools | ledger.paying_tools | {"final_answer"}
    unchecked = {event.data["call_id"] for event in log.of("tool.called") if event.data["name"] in without_effect}
    unchecked |= {event.data["call_id"] for event in log.of("tool.called") if event.data.get("background")}
    for event in log.of("tool.succeeded"):
        if event.data["call_id"] in unchecked | _resolved(log):
            continue
        latest = max(runs.get(event.data["call_id"], ()), key=lambda run: run.epoch, default=None)
        if latest is None or not event.data["output"].startswith(latest.result):
            yield f"the result at {event.seq} is not that of its call's latest run"


def requests_hold_no_open_call(log, ledger):
    if log.session.id in ledger.unsettled_requests:
        yield "its model was sent a call with no result"
    unsettled = set()
    for event in log.events:
        id = event.data.get("call_id") or event.data.get("message_id")
        if kind(event) == "step.started" and unsettled:
            yield f"the step at {event.seq} started while {min(unsettled)} was open"
        if kind(event) in ("step.started", "tool.called"):
            unsettled.add(id)
        elif kind(event) in STEP_ENDS + CALL_ENDS:
            if id not in unsettled:
                yield f"{id} was settled again at {event.seq}"
            unsettled.discard(id)


def no_unapproved_call_runs(log, ledger):
    asked = {event.data["call_id"] for event in log.of("permission.asked")}
    approvals = [event for event in log.of("permission.replied") if event.data["reply"] in ("once", "always")]
    approved_at = {event.data["call_id"]: event.seq for event in approvals}
    started_at = {event.data["call_id"]: event.seq for event in log.of("tool.started")}
    for call_id, (run, *_) in _runs(log, ledger).items():
        if call_id in asked:
            in_time = approved_at.get(call_id, log.session.seq) < started_at.get(call_id, 0)
            if not (in_time and call_id in ledger.approved_calls):
                yield f"{run.tool} ran for {call_id} without its approval"
        elif run.tool in ledger.guarded_tools and (log.session.owner, run.tool) not in ledger.granted_tools:
            yield f"{run.tool} ran for {call_id} without asking"
    for id, count in Counter(event.data["id"] for event in log.of("permission.replied")).items():
        if count > 1:
            yield f"{id} has {count} replies"


def stops_are_not_undone(log, ledger):
    """After an interrupt or a failure, nothing runs until a newer prompt or a resume asks for it."""
    stops = [event for event in log.of("status") if "stopped" in event.data]
    covered = [stop.data.get("held_through", 0) for stop in stops]
    # A stop that waits for another node has nothing left to do once the only input is cancelled.
    unheld = [one for one in log.events if not (kind(one) == "prompt.admitted" and {"held", "at"} & one.data.keys())]
    pairs = pairwise(unheld)
    covered += [one.seq for one, two in pairs if kind(one) == "prompt.cancelled" and two.data == {"status": "idle"}]
    for session_id, seq in ledger.interrupts:
        if session_id == log.session.id and not any(through >= seq for through in covered):
            yield f"an interrupt after {seq} was acknowledged, and no stop covers it"
    resumes = sum(("resumed" in event.data) - ("retried" in event.data) for event in log.of("status"))
    if resumes > ledger.resumes[log.session.id]:
        yield "it resumed by itself"
    asked_at = held_through = 0
    for event in log.events:
        data = event.data
        is_input = kind(event) in ("prompt.admitted", "prompt.due") and not (data.get("held") or "at" in data)
        if data.get("resumed") or is_input:
            asked_at = event.seq
        elif data.get("stopped"):
            held_through = data.get("held_through", 0)
        elif kind(event) in STARTS and asked_at <= held_through:
            yield f"work started at {event.seq}, and nobody had asked for it"


def a_stop_starts_nothing(log, ledger):
    """While calls outlast a stop, only those go on: uninterruptible ones, compensations, and what a person retries."""
    is_stopping, stopped_calls = False, set()
    for event in log.events:
        data = event.data
        match kind(event):
            case "stop.requested":
                is_stopping = True
            case "status" if data.get("stopped"):
                is_stopping = False
            case "tool.stopping":
                stopped_calls.add(data["call_id"])
            case "tool.woken" if data["reason"] == "retry":
                stopped_calls.discard(data["call_id"])
            case "step.started" | "tool.started" | "compaction.started" | "prompt.promoted" if is_stopping:
                yield f"work started at {event.seq}, during a stop"
            case "tool.step_started" | "child.started" if data["call_id"] in stopped_calls:
                if not data.get("compensates"):
                    yield f"{data['call_id']} went on at {event.seq}, after it was stopped"


def recovery_stays_in_budget(log, ledger):
    synthetic = {event.data["id"] for event in log.of("prompt.admitted") if event.data.get("synthetic")}
    # The events of one recovery share a transaction, and so a time.
    in_a_row = set()
    for event in log.events:
        if _is_recovery(event) and event.time not in in_a_row:
            in_a_row.add(event.time)
            if len(in_a_row) == ledger.max_recoveries + 1:
                yield f"the recovery at {event.seq} is past the bound of {ledger.max_recoveries}"
        elif kind(event) == "recovery.exhausted" and len(in_a_row) < ledger.max_recoveries:
            yield f"it gave up at {event.seq}, after only {len(in_a_row)} recoveries"
        elif is_final(event) or _asks_anew(event, synthetic):
            in_a_row = set()


def only_crashes_add_continues(log, ledger):
    """One continue for each abandoned step, and no more recoveries than crashes: so a handover adds nothing."""
    recoveries = {event.time for event in log.events if _is_recovery(event) or kind(event) == "recovery.exhausted"}
    if len(recoveries) > ledger.crashes:
        yield f"it was recovered {len(recoveries)} times after {ledger.crashes} crashes"
    abandoned = {event.data["message_id"] for event in log.of("step.recovered")}
    continues = [event for event in log.of("prompt.admitted") if event.data["id"].startswith("msg_continue-")]
    if len(continues) != len(abandoned):
        yield f"it has {len(continues)} continues for {len(abandoned)} abandoned steps"


def steps_stay_in_allowance(log, ledger):
    synthetic = {event.data["id"] for event in log.of("prompt.admitted") if event.data.get("synthetic")}
    steps_with_calls = 0
    for event in log.events:
        if _asks_anew(event, synthetic) or event.data.get("retried") or event.data.get("direct"):
            steps_with_calls = 0
        elif kind(event) == "step.ended" and not (event.data.get("final") or event.data.get("at_limit")):
            steps_with_calls += 1
            if steps_with_calls == ledger.max_steps:
                yield f"the step that ended at {event.seq} was the last allowed, and was not final"


def outcomes_never_change(log, ledger):
    for session_id, input_id, told in ledger.outcomes:
        if session_id == log.session.id and told.status != "held":
            stored = _outcome(log, input_id)
            if (told.status, told.message_id) != stored:
                yield f"a waiter was told {told} for {input_id}, and the log says {stored}"


def subscribers_see_the_log(log, ledger):
    for session_id, seen in ledger.subscriptions:
        if session_id == log.session.id and tuple(seen) != log.events:
            yield f"a subscriber saw {[event.seq for event in seen]} of {len(log.events)} events"


def sessions_settle(log, ledger):
    if log.session.status not in ("idle", "failed"):
        yield f"it is still {log.session.status}"
        return
    if len(log.of("step.started", "tool.called")) > len(log.of(*STEP_ENDS, *CALL_ENDS)):
        yield "it is at rest with a step or a call open"
    if (latest := [kind(event) for event in log.events if kind(event).startswith("compaction.")][-1:]) and latest[
        0
    ] in ("compaction.requested", "compaction.started", "compaction.continued"):
        yield "it is at rest with a compaction open"
    for pending in log.inputs:
        if not pending.held:
            yield f"it is at rest, and {pending.id} still asks to run"
    for event in log.of("prompt.promoted")[-1:]:
        if _outcome(log, event.data["id"]) is None:
            yield f"it is at rest, and {event.data['id']} has no outcome"


def _asks_anew(event, synthetic):
    return event.data.get("regenerates") or (kind(event) == "prompt.promoted" and event.data["id"] not in synthetic)


def _is_recovery(event):
    return kind(event) in ("step.recovered", "tool.retried", "compaction.continued") and "attempt" in event.data


def _resolved(log):
    """The unknown calls that a person settled."""
    return {event.data["call_id"] for event in log.of("tool.woken") if event.data["reason"] == "resolved"}


def _runs(log, ledger):
    runs = defaultdict(list)
    for effect in ledger.effects:
        if effect.session_id == log.session.id:
            runs[effect.call_id].append(effect)
    return dict(runs)


def _outcome(log, input_id):
    """The status and message of the first final answer or stop after an input's promotion."""
    promoted = False
    for event in log.events:
        data = event.data
        if kind(event) == "prompt.cancelled" and data["id"] == input_id:
            return "cancelled", None
        promoted = promoted or (kind(event) == "prompt.promoted" and data["id"] == input_id)
        if promoted and (is_final(event) or data.get("stopped")):
            return data.get("stopped", "failed" if "error" in data else "completed"), data.get("message_id")
    return None


def tools_know_whom_they_serve(log, ledger):
    admitted = {event.data["id"]: event.data for event in log.of("prompt.admitted")}
    latest, of_call, before = {}, {}, {}
    for event in log.events:
        before[event.seq] = latest
        if kind(event) == "reverted":
            latest = before[event.data["from_seq"]]
        elif kind(event) == "prompt.promoted" and not (prompt := admitted.get(event.data["id"], {})).get("synthetic"):
            latest = prompt.get("metadata", {})
        elif kind(event) == "tool.called":
            of_call[event.data["call_id"]] = latest
    for context in ledger.contexts:
        own, seen = of_call.get(context.call_id), (context.owner, context.metadata, context.prompt_metadata)
        if own is not None and seen != (log.session.owner, (log.session.metadata or {}) | own, own):
            yield f"{context.call_id} was given {seen}, after a prompt with {own}"


CHECKS = (
    sequences_have_no_gaps,
    inputs_are_kept,
    inputs_take_turns,
    no_call_runs_twice,
    doubt_is_recorded,
    the_bank_pays_once,
    calls_run_in_order_and_only_from_whole_answers,
    every_request_is_in_the_log,
    no_stale_write_commits,
    requests_hold_no_open_call,
    no_unapproved_call_runs,
    tools_know_whom_they_serve,
    stops_are_not_undone,
    a_stop_starts_nothing,
    recovery_stays_in_budget,
    only_crashes_add_continues,
    steps_stay_in_allowance,
    outcomes_never_change,
    subscribers_see_the_log,
    sessions_settle,
)
TREE_CHECKS = (repeats_keep_their_key,)
