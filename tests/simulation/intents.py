"""The bank's ledger against the logs: one intent is one payment, and nothing is left half done in silence.

An intent is a tool and its arguments, within one tree of sessions. These checks compare the events of several sessions,
so they need the order of commits, which only the simulator knows.
"""

import math
from collections import defaultdict

from attrs import define, field

from simulation.orders import TOOLS
from support.invariants import Violation
from support.ledger import is_final, kind, root_of


@define
class Order:
    """One call of a tool that pays. Its times are commits."""

    log: object
    called: object
    called_at: int
    ended_at: float = math.inf
    events: list = field(factory=list)

    @property
    def id(self):
        return self.called.data["call_id"]

    @property
    def key(self):
        return self.called.data.get("idempotency_key", self.id)

    @property
    def tool(self):
        return self.called.data["name"]

    @property
    def end(self):
        return next(iter(self.of("tool.succeeded", "tool.failed")), None)

    @property
    def is_resolved(self):
        return bool(self.of("tool.woken", reason="resolved"))

    @property
    def has_succeeded(self):
        return bool(self.of("tool.succeeded"))

    def of(self, *kinds, **having):
        return [each for each in self.events if kind(each) in kinds and having.items() <= each.data.items()]

    def has_finished(self, step):
        indexes = {each.data["index"] for each in self.of("tool.step_started", name=step)}
        return any(each.data["index"] in indexes and "error" not in each.data for each in self.of("tool.step_ended"))

    def __str__(self):
        return f"{self.tool} {self.id} of {self.log.session.id}"


class Books:
    def __init__(self, logs, world):
        self.logs, self.world = {log.session.id: log for log in logs}, world
        self.orders = sorted((order for log in logs for order in self._read(log)), key=lambda each: each.called_at)
        self.holders, self.standing = defaultdict(list), defaultdict(list)
        for order in self.orders:
            self.holders[order.key].append(order)
        for payment in world.payments.values():
            if not payment.refunded_by:
                self.standing[payment.call_key].append(payment)

    def at(self, log, event):
        return self.world.commit_of[log.session.id, event.seq]

    def intent(self, order):
        return root_of(order.log, self.logs), order.tool, order.called.data["arguments"]

    def last_to_start(self, key, before=math.inf):
        started = [each for each in self.holders[key] if each.of("tool.started") and each.called_at < before]
        return max(started, key=lambda each: each.ended_at, default=None)

    def is_forgotten(self, order, by):
        """Whether, when `by` was called, `order` had left the history, or was in a child that never answered."""
        log, seq, started_at = order.log, order.called.seq, self.at(order.log, order.of("tool.started")[0])
        while True:
            earlier = [each for each in log.events if self.at(log, each) < by.called_at]
            reverts = [each for each in earlier if kind(each) == "reverted" and self.at(log, each) >= started_at]
            if any(each.data["from_seq"] <= seq < each.seq for each in reverts):
                return True
            # A child's own history holds its call, whatever its parent has taken back.
            if (parent := self.logs.get(log.session.parent_id)) is None or order.log is by.log:
                return False
            told = [each for each in earlier if "retried" not in each.data]
            end = next((each for each in told if is_final(each) or each.data.get("stopped")), None)
            is_untold = end and not is_final(end) and order.has_succeeded and order.ended_at <= self.at(log, end)
            if is_untold:
                return True
            [seq] = [each.seq for each in parent.of("child.started") if each.data["child_id"] == log.session.id]
            log = parent

    def _read(self, log):
        orders = {}
        for event in log.events:
            if kind(event) == "tool.called" and event.data["name"] in TOOLS:
                orders[event.data["call_id"]] = Order(log, event, self.at(log, event))
            elif order := orders.get(event.data.get("call_id")):
                order.events.append(event)
                if kind(event) in ("tool.succeeded", "tool.failed"):
                    order.ended_at = self.at(log, event)
        return orders.values()


def violations(logs, world):
    books = Books(logs, world)
    return [Violation(check.__name__, detail) for check in CHECKS for detail in check(books)]


def one_intent_is_one_payment(books):
    """A new key is a new wish. While money is out, a model can have one only if it knows how the last has ended."""
    for key, payments in books.standing.items():
        if len(payments) > 1 and books.holders[key]:
            yield f"{books.holders[key][-1]} has {len(payments)} payments under the key {key}"
    for new in books.orders:
        if new.key != new.id or not new.of("tool.started"):
            continue
        for key in [key for key, payments in books.standing.items() if payments]:
            if (old := books.last_to_start(key, new.called_at)) is None or books.intent(old) != books.intent(new):
                continue
            # Two equal calls that are open at once are two wishes.
            if any(each.called_at <= new.called_at <= each.ended_at for each in books.holders[key]):
                continue
            is_told = old.has_succeeded or (old.is_resolved and "left" not in old.end.data)
            if not is_told or (old.has_succeeded and books.is_forgotten(old, new)):
                yield f"{new} got a new key at {new.called.seq}, though {old} had paid"


def what_succeeds_is_paid(books):
    """A key whose payment was refunded must not be taken for paid, unless a person has let a call go past a refund."""
    for key, holders in books.holders.items():
        last = books.last_to_start(key)
        refunding = [each for each in holders if each.of("tool.step_started", name="refund")]
        is_in_doubt = not all(each.has_finished("refund") for each in refunding)
        is_vouched_for = any(
            each.of("tool.woken", reason="retry") or (each.is_resolved and each.has_succeeded) for each in holders
        )
        is_accepted = any(each.of("tool.woken", reason="accepted") for each in holders)
        is_waved_on = is_accepted or (is_in_doubt and is_vouched_for)
        if last and last.has_succeeded and not (last.is_resolved or is_waved_on or books.standing[key]):
            yield f"{last} succeeded, and nothing is paid under its key {key}"


def nothing_is_half_done_in_silence(books):
    for key in books.holders:
        last = books.last_to_start(key)
        if books.standing[key] and last and last.of("tool.failed") and not last.is_resolved:
            data = last.end.data
            if not (data.get("unknown") or ("'pay'" in data["error"] and "left" in data)):
                yield f"{last} has paid, and its failure at {last.end.seq} hides that"


def a_stop_is_compensated(books):
    for order in books.orders:
        is_owed = "undo" in order.tool and order.has_finished("pay") and order.of("tool.failed")
        # A body is not told of the error of a hook around it.
        is_owed = is_owed and "the hook broke" not in order.end.data.get("detail", "")
        # Code that a person has accepted may meet the stop in a new step, before the handler that would refund.
        is_owed = is_owed and not any(each.of("tool.woken", reason="accepted") for each in books.holders[order.key])
        if is_owed and not (order.of("tool.step_started", name="refund") or order.is_resolved or _is_given_up(order)):
            yield f"{order} has paid, and ended at {order.end.seq} with no refund"


def doubt_reaches_a_person(books):
    for order in books.orders:
        if "or_ask" in order.tool and order.of("tool.failed", unknown=True) and not _is_given_up(order):
            yield f"{order} ended as unknown at {order.end.seq}, and nobody was asked"


def no_stop_reaches_an_uninterruptible_call(books):
    for order in books.orders:
        if "firmly" in order.tool and order.of("tool.started") and order.end and not _is_given_up(order):
            is_cut_off = order.end.data.get("error", "").startswith("Tool execution interrupted")
            if order.of("tool.stopping") or (is_cut_off and not books.world.ledger.crashes):
                yield f"{order} was stopped"


def _after_a_refund_in_doubt(books):
    """Such a repeat parks for a person, whatever its code."""
    return {
        repeat.id
        for order in books.orders
        if order.of("tool.step_started", name="refund") and not order.has_finished("refund")
        for repeat in books.holders[order.key]
        if repeat.called_at > order.called_at
    }


def only_changed_code_parks(books):
    """And the model is not told of it."""
    after_doubt = _after_a_refund_in_doubt(books)
    for log in books.logs.values():
        tools = {event.data["call_id"]: event.data["name"] for event in log.of("tool.called")}
        continued = {event.data["call_id"]: event.data.get("continues", {}) for event in log.of("tool.called")}
        for event in log.of("tool.parked"):
            may_differ = books.world.has_deploys and "changing" in tools[event.data["call_id"]]
            is_in_doubt = event.data["call_id"] in after_doubt and "'refund'" in str(event.data.get("request"))
            # Each agent has its own code under the names of the tools that start children.
            earlier = continued.get(event.data["call_id"], {}).get("session_id", log.session.id)
            is_anothers = earlier in books.logs and books.logs[earlier].session.agent != log.session.agent
            may_differ |= is_anothers and "children for" in str(event.data.get("request"))
            if event.data["kind"] == "code" and not (may_differ or is_in_doubt):
                yield f"{log.session.id}: unchanged code was parked at {event.seq}: {event.data['request']}"
    for order in books.orders:
        if order.of("tool.started") and order.end and "no longer" in order.end.data.get("error", ""):
            yield f"{order} failed for its code at {order.end.seq}"


def a_rollback_frees_calls(books):
    """The first version fits any call but one whose newest step is the second's own, which may have been renamed."""
    after_doubt = _after_a_refund_in_doubt(books)
    for call_id, seq in books.world.not_freed:
        for order in (each for each in books.orders if each.id == call_id and each.id not in after_doubt):
            parked_at = books.world.commit_of[order.log.session.id, seq]
            starts = [
                (step.data["name"], step.data["occurrence"])
                for holder in books.holders[order.key]
                for step in holder.of("tool.step_started")
                if books.at(holder.log, step) <= parked_at
            ]
            steps = [name for name, _ in dict.fromkeys(starts)]
            # A repeat that takes over no journal starts its steps anew, so the newest may be the last to start.
            newest = {*steps[-1:], *(name for name, _ in starts[-1:])}
            if not ("send" in steps or "audit" in newest or "agent is renamed" in books.world.struck):
                yield f"{order} stayed parked from {seq} on"


def _is_given_up(order):
    """It ended with its session, which says why it cannot go on: it has failed, or no process has its agent."""
    statuses = order.log.of("status")
    before = [each for each in statuses if each.seq < order.end.seq][-1]
    after = [each for each in statuses if each.seq > order.end.seq and each.time == order.end.time]
    return any("error" in each.data for each in (before, *after[:1]))


CHECKS = (
    one_intent_is_one_payment,
    what_succeeds_is_paid,
    nothing_is_half_done_in_silence,
    a_stop_is_compensated,
    doubt_reaches_a_person,
    no_stop_reaches_an_uninterruptible_call,
    only_changed_code_parks,
    a_rollback_frees_calls,
)
