"""The guarantees of calls with no model, maps and background calls. `support.invariants` applies them with the rest."""

from collections import Counter
from itertools import pairwise

from support.ledger import kind


def a_call_asks_no_model(log, ledger):
    """It is the call that its input asked for, and its end is that input's outcome."""
    inputs, asked = {event.data["id"]: event.data for event in log.of("prompt.admitted")}, None
    for event in log.events:
        data = event.data
        match kind(event):
            case "prompt.promoted":
                if asked:
                    yield f"{data['id']} was promoted at {event.seq}, and the call {asked['id']} had no outcome"
                asked = inputs.get(data["id"]) if "tool" in inputs.get(data["id"], {}) else None
            case "step.started" if data.get("direct", False) != bool(asked):
                yield f"the step at {event.seq} {'asks a model for a call' if asked else 'asks no model for a prompt'}"
            case "tool.called" if asked and (data["name"], data["arguments"]) != (asked["tool"], asked["arguments"]):
                yield f"the call at {event.seq} is not the one that {asked['id']} asked for"
            case _ if kind(event) == "call.ended" or data.get("stopped"):
                asked = None


def a_map_keeps_its_window(log, ledger):
    """Unless it is stopped, it wakes its call only once each item has had its child."""
    maps = {}
    for event in log.events:
        data, open_map = event.data, maps.get(event.data.get("call_id"))
        match kind(event):
            case "tool.parked" if data["kind"] == "child":
                maps[data["call_id"]] = Counter(window=data.get("concurrency", 0), left=data.get("total", 0))
            case "child.started" if open_map:
                open_map.update(running=1, left=-1)
                if open_map["running"] > open_map["window"] > 0:
                    yield f"the child at {event.seq} is one more than the window of {open_map['window']}"
            case "child.ended" if open_map:
                open_map.update(running=-1)
            case "tool.woken" if open_map:
                del maps[data["call_id"]]
                is_stopped = any(each.data["call_id"] == data["call_id"] for each in log.of("tool.stopping"))
                if data["reason"] == "children" and (open_map["running"] or (open_map["left"] > 0 and not is_stopped)):
                    yield f"{data['call_id']} was woken at {event.seq}, before all of its items were done"
    children, completed = log.session.children, [each.data["outcome"]["status"] for each in log.of("child.ended")]
    counts = (children.queued + children.running, children.completed, children.completed + children.failed)
    if counts != (0, completed.count("completed"), len(log.of("child.started"))):
        yield f"it counts {children}, which its log does not bear out"


def retries_are_bounded_and_safe(log, ledger):
    retried = [event for event in log.events if event.data.get("retried")]
    if len(retried) > log.events[0].data.get("retries", 0):
        yield f"it tried again {len(retried)} times"
    tools = {event.data["call_id"]: event.data["name"] for event in log.of("tool.called")}
    for event in retried:
        is_unknown = kind(event) == "call.ended" and event.data["error"]["type"] == "unknown"
        if is_unknown and tools[event.data["call_id"]] not in ledger.idempotent_tools:
            yield f"it repeated a call at {event.seq} whose effect may have happened"


def a_background_call_runs_once_and_is_told(log, ledger):
    under_way, unread = {}, {}
    for event, following in pairwise([*log.events, None]):
        data = event.data
        if kind(event) == "child.started" and data.get("background"):
            if (data["tool"], data["arguments"]) in [*under_way.values(), *unread.values()]:
                yield f"the background call at {event.seq} repeats one whose result the model has not had"
            under_way[data["child_id"]] = data["tool"], data["arguments"]
        elif kind(event) == "child.ended" and (call := under_way.pop(data["child_id"], None)):
            if following and following.data.get("synthetic") and data["call_id"] in following.data["text"]:
                unread[following.data["id"]] = call
            else:
                yield f"the model was not told of the end at {event.seq}"
        elif kind(event) in ("prompt.promoted", "prompt.cancelled"):
            unread.pop(data["id"], None)
    for child_id in under_way:
        yield f"it never heard of {child_id}, which it had started in the background"


CHECKS = (
    a_call_asks_no_model,
    a_map_keeps_its_window,
    retries_are_bounded_and_safe,
    a_background_call_runs_once_and_is_told,
)
