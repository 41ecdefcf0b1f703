"""The guarantees of budgets and typed answers. `support.invariants` applies them with the rest."""

from support.ledger import kind, of_session


def budgets_hold(log, logs, ledger):
    """What the provider billed for a tree passes its root's budget only by what inputs were underestimated."""
    if (budget := ledger.budgets.get(log.session.id)) is None:
        return
    bills = [bill for each in _tree(log, logs) for bill in of_session(each, ledger.bills)]
    billed = {
        "cost": sum(bill.cost - bill.cost_of_error for bill in bills),
        "tokens": sum(bill.tokens - bill.error for bill in bills),
        "steps": len(bills),
    }
    for name, amount in billed.items():
        if (limit := getattr(budget, name)) is not None and amount > limit:
            yield f"its tree was billed {amount} in {name}, beyond the errors of estimates, and its limit is {limit}"


def cost_covers_the_bill(log, logs, ledger):
    """A request whose usage was lost is charged by its estimate, which may err. Every other is charged as billed."""
    bills = of_session(log, ledger.bills)
    if log.session.cost < (least := sum(bill.cost - bill.cost_of_error for bill in bills)):
        yield f"its cost is {log.session.cost}, and it was billed at least {least}"
    ends = log.of(
        "step.ended", "step.failed", "compaction.continued", "compaction.failed", "compaction.ended", "probe.ended"
    )
    is_known = len(log.of("step.started", "compaction.started", "probe.started")) == sum(
        "usage" in event.data for event in ends
    )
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
            case "tool.called":
                names[data["call_id"]] = data["name"]
            case "tool.failed":
                has_failure |= names[data["call_id"]] != "final_answer"
            case "answer.accepted":
                misses = 0
                if has_failure or type(data["value"]) is not int:
                    yield f"the answer at {event.seq} is not valid, or was given beside a call that failed"


def _tree(log, logs):
    children = [each for each in logs.values() if each.session.parent_id == log.session.id]
    return [log, *(below for child in children for below in _tree(child, logs))]


CHECKS = (budgets_hold, cost_covers_the_bill, typed_answers_are_sound)
