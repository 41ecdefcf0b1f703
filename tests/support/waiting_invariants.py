"""The guarantees of steps, waits, timers and children. `support.invariants` applies them with the rest."""

from collections import Counter, defaultdict

from support.ledger import is_final, kind, of_session


def no_step_runs_twice(log, ledger):
    starts = Counter((event.data["call_id"], event.data["name"]) for event in log.of("tool.step_started"))
    runs, owners = defaultdict(list), {}
    for run in of_session(log, ledger.steps):
        runs[run.call_id, run.name].append(run)
        if owners.setdefault((run.call_id, run.key), run.name) != run.name:
            yield f"two steps of {run.call_id} had the key {run.key}"
    for (call_id, name), found in runs.items():
        allowed = starts[call_id, name] if "idempotent" in name else min(starts[call_id, name], 1)
        if len(found) > allowed or len({run.key for run in found}) > 1:
            yield f"{name} of {call_id} ran with the keys {[run.key for run in found]}, and may run {allowed} times"
    names = {(event.data["call_id"], event.data["index"]): event.data["name"] for event in log.of("tool.step_started")}
    paying = {event.data["call_id"] for event in log.of("tool.called") if event.data["name"] in ledger.paying_tools}
    for event in log.of("tool.step_ended"):
        if event.data["call_id"] in paying:
            continue
        found = runs[event.data["call_id"], names[event.data["call_id"], event.data["index"]]]
        if "error" not in event.data and event.data["result"] != max((run.epoch for run in found), default=None):
            yield f"the result at {event.seq} is not that of its step's latest run"


def reruns_see_the_same(log, ledger):
    first = {}
    for sight in of_session(log, ledger.sights):
        if (earlier := first.setdefault((sight.call_id, sight.place), sight.value)) != sight.value:
            yield f"{sight.call_id} got {earlier} at its place {sight.place}, and later {sight.value}"


def each_signal_is_consumed_once(log, ledger):
    received = Counter(event.data.get("signal_id") for event in log.of("signal.received"))
    for session_id, id in ledger.signals:
        if session_id == log.session.id and received[id] != 1:
            yield f"the signal {id} was acknowledged, and is there {received[id]} times"
    # A repeat that takes over a call's steps takes over its answers too.
    firsts = {}
    for data in (event.data for event in log.of("tool.called")):
        firsts[data["call_id"]] = firsts.get(data.get("continues", {}).get("call_id"), data["call_id"])
    sights = {(firsts.get(each.call_id), each.place, each.value) for each in of_session(log, ledger.sights)}
    taken = Counter(value for _, _, value in sights)
    for id in received:
        if taken[repr(id)] > 1:
            yield f"the signal {id} reached {taken[repr(id)]} waits"
    kept, waiting, unanswered, late, addressees = {}, {}, defaultdict(set), set(), {}
    for event in log.events:
        data = event.data
        match kind(event):
            case "signal.received":
                kept[event.seq], addressees[event.seq] = data["name"], ledger.addressees.get(data.get("signal_id"))
                if addressees[event.seq] and waiting.get(addressees[event.seq]) != data["name"]:
                    yield f"the signal at {event.seq} was taken, though its call did not wait for it"
                if data["name"] in late and data["name"] not in waiting.values():
                    yield f"the signal at {event.seq} was kept, though it may be a late answer"
            case "tool.parked" if data["kind"] == "signal":
                waiting[data["call_id"]] = data["name"]
                unanswered[data["call_id"]].discard(data["name"])
                late.discard(data["name"])
            case "tool.woken" if name := waiting.get(data["call_id"]):
                if data["reason"] == "signal":
                    taker = addressees.get(data["signal_seq"]) or _first(waiting, name)
                    if (_first(kept, name), taker) != (data["signal_seq"], data["call_id"]):
                        yield f"the wait that ended at {event.seq} or its signal was not the oldest, nor the one named"
                    kept.pop(data["signal_seq"], None)
                elif name in kept.values():
                    yield f"the wait that ended at {event.seq} missed a signal"
                del waiting[data["call_id"]]
                unanswered[data["call_id"]].update(filter(None, [data.get("unanswered")]))
            case "tool.succeeded" | "tool.failed":
                kept = {seq: name for seq, name in kept.items() if name not in unanswered[data["call_id"]]}
                late |= unanswered[data["call_id"]]


def every_wait_ends(log, ledger):
    """The clients answer all that needs a person, so a call that is still parked is one that nothing can end."""
    parked = {}
    for event in log.of("tool.parked", "permission.asked", "tool.woken", "permission.replied"):
        if kind(event) in ("tool.parked", "permission.asked"):
            parked[event.data["call_id"]] = event
        elif parked.pop(event.data["call_id"], None) is None:
            yield f"{event.data['call_id']} was woken at {event.seq}, and was not parked"
    for call_id, event in parked.items():
        yield f"{call_id} has been parked since {event.seq}: {event.data}"


def nothing_is_early(log, ledger):
    due, retries_due = {}, {event.time for event in log.of("retry.due")}
    for event in log.events:
        data = event.data
        key = data.get("call_id") or data.get("id") or "retry"
        match kind(event):
            case "tool.parked" | "retry.scheduled" | "step.delayed" | "prompt.admitted":
                due[key] = data.get("until") or data.get("at")
            case "tool.woken" | "retry.due" | "prompt.due":
                if (time := due.pop(key, None)) and data.get("reason", "time") == "time" and event.time < time:
                    yield f"what was due at {time} came at {event.time}, in {event.seq}"
            case "permission.asked":
                due[data["id"]] = data.get("until")
            case "permission.replied" if "in time" in data.get("message", ""):
                if event.time < (due[data["id"]] or "never"):
                    yield f"the request that was rejected at {event.seq} had until {due[data['id']]}"
            case "status" if data.get("stopped"):
                due.pop("retry", None)
            case "prompt.cancelled" | "updated" if event.time in retries_due:
                due.pop("retry", None)  # The step is no longer wanted, or is for another model.
            case "step.started" | "prompt.promoted" if due.get(key):
                yield f"the event at {event.seq} did not wait until {due[key]}"


def a_rate_limit_fails_nothing(log, ledger):
    """No run lasts the hour that it would take."""
    for event in log.of("status"):
        if event.data.get("error", {}).get("type") == "rate_limit":
            yield f"a rate limit ended the work at {event.seq}"
    if log.session.rate_limited and log.session.status in ("idle", "failed"):
        yield "it is at rest, and says that a rate limit holds it back"


def each_firing_is_admitted_once(log, ledger):
    next_at, pending, owed = {}, {}, None
    for event in log.events:
        data = event.data
        if (data.get("schedule_id") if kind(event) == "prompt.admitted" else None) != owed:
            yield f"the event at {event.seq} is not what the firing before it calls for"
        owed = None
        match kind(event):
            case "schedule.created":
                next_at[data["schedule_id"]] = data["next_at"]
            case "schedule.deleted":
                del next_at[data["schedule_id"]]
            case "schedule.fired":
                id = data["schedule_id"]
                if not next_at.get(id, "never") <= event.time < data["next_at"]:
                    yield f"the firing at {event.seq} was not due, or leaves another due"
                if data.get("skipped", False) != (id in pending.values()):
                    yield f"the firing at {event.seq} took no heed of the last one"
                next_at[id], owed = data["next_at"], None if data.get("skipped") else id
            case "prompt.admitted":
                pending[data["id"]] = data.get("schedule_id")
            case "prompt.promoted" | "prompt.cancelled":
                pending.pop(data["id"], None)


def no_child_is_orphaned(log, logs, ledger):
    """A child has a parent that started it, works only while that waits, and is heard of once."""
    session = log.session
    if (parent := logs.get(session.parent_id)) is None:
        if session.parent_id:
            yield f"its parent {session.parent_id} is gone"
        return
    started, ended = (
        [event.data for event in parent.of(type) if event.data["child_id"] == session.id]
        for type in ("child.started", "child.ended")
    )
    if len(started) != 1 or len(ended) > 1:
        yield f"its parent started it {len(started)} times, and heard of its end {len(ended)} times"
    elif (log.of("prompt.admitted")[0].data["text"], session.owner) != (started[0]["text"], parent.session.owner):
        yield "it has another task or owner than its parent gave"
    finals = [event.data["message_id"] for event in log.events if is_final(event) and "retried" not in event.data]
    for data in ended:
        if data["outcome"]["status"] == "completed" and [data["outcome"]["message_id"]] != finals[:1]:
            yield f"its parent was told {data['outcome']}, which is not its first answer"
    if not ended and not finals and not any(event.data.get("stopped") for event in log.of("status")):
        yield "its parent no longer waits for it, and it was never stopped"


def usage_follows_the_tree(log, logs, ledger):
    children = [each.session for each in logs.values() if each.session.parent_id == log.session.id]
    total = sum((child.total_usage for child in children), log.session.usage)
    if log.session.total_usage != total:
        yield f"its total is {log.session.total_usage}, and its tree has used {total}"


def _first(names, wanted):
    return next((key for key, name in names.items() if name == wanted), None)


CHECKS = (
    no_step_runs_twice,
    reruns_see_the_same,
    each_signal_is_consumed_once,
    every_wait_ends,
    nothing_is_early,
    a_rate_limit_fails_nothing,
    each_firing_is_admitted_once,
)
TREE_CHECKS = (no_child_is_orphaned, usage_follows_the_tree)
"""These also take every log, by session."""
