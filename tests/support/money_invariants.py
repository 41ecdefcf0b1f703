"""The guarantees of budgets and typed answers. `support.invariants` applies them with the rest."""

from decimal import Decimal

from attrs import evolve

from support.ledger import kind, of_session
from tercet.actors.session.drain import REMINDER_TOKENS

ENDS = (
    "step.ended",
    "step.failed",
    "step.interrupted",
    "compaction.continued",
    "compaction.failed",
    "compaction.ended",
)


def budgets_hold(log, logs, ledger):
    """What the provider billed for a tree and its forks passes its budget only by the errors of estimates."""
    if budget := ledger.budgets.get(log.session.id):
        yield from _excess("its tree", _tree(log, logs, with_forks=True), budget, ledger)


def owners_caps_hold(log, logs, ledger):
    owned = [each for each in logs.values() if each.session.owner == log.session.owner]
    if (cap := ledger.caps.get(log.session.owner)) and log is owned[0]:
        yield from _excess("its owner", owned, cap, ledger)


def _excess(who, logs, budget, ledger):
    for log in logs:
        for event in log.of("step.started", "compaction.started"):
            if "reserved" not in event.data and not event.data.get("direct"):
                yield f"in {who}, the request of {log.session.id} at {event.seq} reserved nothing"
    bills = [bill for each in logs for bill in _bills(each, ledger)]
    billed = {
        "cost": sum(bill.cost - bill.cost_of_error for bill in bills),
        "tokens": sum(bill.tokens - bill.error for bill in bills),
        "steps": len(bills),
    }
    for name, amount in billed.items():
        if (limit := getattr(budget, name)) is not None and amount > limit:
            yield f"{who} was billed {amount} in {name}, beyond the errors of estimates, and its limit is {limit}"


def cost_covers_the_bill(log, logs, ledger):
    """A request whose usage was lost is charged by its estimate, which may err. Every other is charged as billed."""
    bills = list(_bills(log, ledger))
    if log.session.cost < (least := sum(bill.cost - bill.cost_of_error for bill in bills)):
        yield f"its cost is {log.session.cost}, and it was billed at least {least}"
    for bill, end in _estimated(log, ledger).items():
        if (charged := end["usage"]["input_tokens"]) + REMINDER_TOKENS + bill.error < bill.input_tokens:
            yield f"its request at {bill.started_seq} was charged {charged} of {bill.input_tokens} tokens of input"
    reported = [
        event for event in log.of(*ENDS) if not event.data.get("usage", {"estimated_tokens": 1}).get("estimated_tokens")
    ]
    is_known = len(log.of("step.started", "compaction.started")) == len(reported)
    if bills and is_known and log.session.cost != (exact := sum(bill.cost for bill in bills)):
        yield f"its cost is {log.session.cost}, and it was billed {exact}"
    if log.session.total_cost != (total := sum(each.session.cost for each in _tree(log, logs))):
        yield f"its total cost is {log.session.total_cost}, and that of its tree is {total}"


def typed_answers_are_sound(log, logs, ledger):
    names, has_failure, misses = {}, False, 0
    for event in log.events:
        data = event.data
        match kind(event):
            case "step.started":
                has_failure = False
                if misses >= 3:
                    yield f"the step at {event.seq} follows three misses"
            case "step.ended":
                misses += data.get("missed", False)
            case "prompt.promoted" | "status" if "continue" not in data.get("id", "") and (
                "id" in data or "stopped" in data
            ):
                misses = 0
            case "reverted" if data.get("regenerates"):
                misses = 0
            case "tool.called":
                names[data["call_id"]] = data["name"]
            case "tool.failed":
                has_failure |= names[data["call_id"]] != "final_answer"
            case "answer.accepted":
                misses = 0
                if has_failure or type(data["value"]) is not int:
                    yield f"the answer at {event.seq} is not valid, or was given beside a call that failed"


def _estimated(log, ledger):
    """The bills of the requests that were stopped or broke off, each with the event that charged it."""

    def end_of(bill):
        family = next((kind(each) for each in log.events if each.seq == bill.started_seq), "").removesuffix("started")
        return next((end.data for end in ends if end.seq > bill.started_seq and kind(end).startswith(family)), {})

    ends = log.of(*ENDS)
    firsts = {bill: end_of(bill) for bill in of_session(log, ledger.bills)}
    return {bill: end for bill, end in firsts.items() if end.get("usage", {}).get("estimated_tokens")}


def _bills(log, ledger):
    """Output that was billed and never arrived is an error of the estimate. A crash has none: it pays in full."""
    estimated = _estimated(log, ledger)
    for bill in of_session(log, ledger.bills):
        if end := estimated.get(bill):
            error = bill.tokens - end["usage"]["input_tokens"] - end["usage"]["output_tokens"]
            cost_of_error = bill.cost - Decimal(end.get("cost", 0))
            bill = evolve(bill, error=max(error, bill.error), cost_of_error=max(cost_of_error, bill.cost_of_error))
        yield bill


def _tree(log, logs, with_forks=False):
    def source(session):
        return session.parent_id or (with_forks and session.forked_from)

    children = [each for each in logs.values() if source(each.session) == log.session.id]
    return [log, *(below for child in children for below in _tree(child, logs, with_forks))]


CHECKS = (budgets_hold, owners_caps_hold, cost_covers_the_bill, typed_answers_are_sound)
