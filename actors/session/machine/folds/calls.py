"""The fold of tool calls: their starts and ends, their steps, and their waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import evolve

from tercet.actors.session.machine import messages, offers, sends
from tercet.actors.session.machine.state import (
    KeptSignal,
    OpenCall,
    OpenWait,
    SessionState,
)
from tercet.schema import events
from tercet.schema.calls import fingerprint
from tercet.schema.messages import Message
from tercet.schema.values import Children

if TYPE_CHECKING:
    from tercet.actors.session.machine.fold import Change

MAX_LATE_SIGNALS = 64


def supersede(change: Change) -> None:
    """Only a foreign log leaves work open behind a newer step. It is settled, and never reopened."""
    for call in change.state.calls:
        if call.wait:
            _unpark(change, call, "withdrawn")
        _settle(change, events.ToolFailed(call.id, events.TOOL_INTERRUPTED))
        # No event of the call's says this, so the message is stored whole.
        del change.message_ends[change.state.message_seq]


def call_in(state: SessionState, call_id: str, *allowed: str) -> OpenCall:
    if (call := state.call(call_id)).status not in allowed:
        why = "approval" if call.wait and call.wait.kind == "approval" else "something"
        found = {"ready": "has not started", "parked": f"is waiting for {why}", "running": "has started"}
        raise LookupError(f"{call_id} {found[call.status]}")
    return call


def set_call(state: SessionState, call: OpenCall) -> None:
    state.calls = tuple([call if other.id == call.id else other for other in state.calls])


# Starts and ends


def _called(change: Change, state: SessionState, data: events.ToolCalled) -> None:
    change.set_message(messages.with_call(_open_message(state), data))
    call = OpenCall(
        data.call_id,
        "ready",
        data.idempotency_key or data.call_id,
        idempotent=data.idempotent,
        repeats=data.repeats,
        sequential=data.sequential,
        durable=data.durable,
        asks_if_unknown=data.asks_if_unknown,
        answers_with=data.answers_with,
        continues=data.continues,
        fingerprints=(data.fingerprint,) if data.fingerprint else (),
        uninterruptible=data.uninterruptible,
        background=data.background,
    )
    state.calls += (call,)


def _started(change: Change, state: SessionState, data: events.ToolStarted) -> None:
    call = call_in(state, data.call_id, "ready")
    set_call(state, call.running())
    change.set_message(messages.with_start(_open_message(state), call.id))
    # Only now is the offer spent: a repeat that is rejected must leave it for the next.
    if call.repeats:
        change.extras.offers.append(offers.Spent(call.idempotency_key))


def _succeeded(change: Change, state: SessionState, data: events.ToolSucceeded) -> None:
    call_in(state, data.call_id, "running", "ready" if state.call(data.call_id).has_run else "running")
    _settle(change, data)


def _failed(change: Change, state: SessionState, data: events.ToolFailed) -> None:
    call = call_in(state, data.call_id, "ready", "running")
    if data.unknown or data.left:
        state.may_have_offers = True
        change.extras.offers += offers.of_failed(state, call, data, change.now)
    elif data.undone:
        # A revert above this session may have offered its key while it was at work.
        change.extras.offers.append(offers.Spent(call.idempotency_key))
    _settle(change, data)


def _stopping(change: Change, state: SessionState, data: events.ToolStopping) -> None:
    set_call(state, evolve(call := state.call(data.call_id), is_stopping=True))
    stop_children(change, call)


def _retried(change: Change, state: SessionState, data: events.ToolRetried) -> None:
    set_call(state, evolve(call_in(state, data.call_id, "running"), open_steps=0))
    state.recoveries = data.attempt


def _settle(change: Change, end: events.ToolSucceeded | events.ToolFailed) -> None:
    state = change.state
    settled = change.settled = state.call(end.call_id)
    state.calls = tuple([call for call in state.calls if call is not settled])
    change.set_message(messages.with_result(_open_message(state), end, settled.corrected))
    if late := settled.unanswered_signals:
        state.late_signals = (*_without(state.late_signals, *late), *late)[-MAX_LATE_SIGNALS:]
        for kept in state.signals:
            if kept.name in late:
                _consume(change, kept)


def _without(names: tuple[str, ...], *gone: str | None) -> tuple[str, ...]:
    return tuple([name for name in names if name not in gone])


def _consume(change: Change, signal: KeptSignal) -> None:
    state = change.state
    state.signals = tuple([kept for kept in state.signals if kept.seq != signal.seq])
    state.signals_from = state.signals[0].seq if state.signals else 0
    change.extras.consumed.append(signal.seq)


def _open_message(state: SessionState) -> Message:
    if state.message is None:
        raise LookupError("a call must follow the end of its step")
    return state.message


# Durable calls


def _step_started(change: Change, state: SessionState, data: events.ToolStepStarted) -> None:
    call = call_in(state, data.call_id, "running")
    if data.index > call.entries:
        raise LookupError(f"{call.id} has no step or wait before {data.index}")
    entries = max(call.entries, data.index + 1)
    set_call(state, evolve(call, entries=entries, open_steps=call.open_steps + 1, has_acted=True, pauses=0))


def _step_ended(change: Change, state: SessionState, data: events.ToolStepEnded) -> None:
    call = call_in(state, data.call_id, "running")
    if data.index >= call.entries:
        raise LookupError(f"step {data.index} of {call.id} has not started")
    set_call(state, evolve(call, open_steps=max(call.open_steps - 1, 0)))


def _paused(change: Change, state: SessionState, data: events.ToolPaused) -> None:
    call = call_in(state, data.call_id, "running")
    set_call(state, evolve(call, status="ready", has_run=True, open_steps=0, pauses=call.pauses + 1))


def _resumed(change: Change, state: SessionState, data: events.ToolResumed) -> None:
    if not (call := call_in(state, data.call_id, "ready")).has_run:
        raise LookupError(f"{call.id} has not started")
    set_call(state, call.running())


# Waits


def _asked(change: Change, state: SessionState, data: events.PermissionAsked) -> None:
    wait = OpenWait("approval", data.id, until=data.until, resources=data.resources, once_only=data.once_only)
    _park(change, call_in(state, data.call_id, "ready"), wait)
    change.extras.asked.append((state.seq, data.id, change.now))


def _replied(change: Change, state: SessionState, data: events.PermissionReplied) -> None:
    call = state.call(data.call_id)
    if call.wait is None or (call.wait.kind, call.wait.name) != ("approval", data.id):
        raise LookupError(f"{data.call_id} is not waiting for {data.id}")
    if data.arguments is not None:
        call = evolve(
            call,
            corrected=data.arguments,
            idempotency_key=data.idempotency_key or call.id,
            repeats=data.repeats,
            continues=data.continues,
            fingerprints=(*call.fingerprints, data.fingerprint) if data.fingerprint else call.fingerprints,
        )
    _unpark(change, call, data.reply)


def _parked(change: Change, state: SessionState, data: events.ToolParked) -> None:
    call = call_in(state, data.call_id, "running")
    entries, has_acted = call.entries + (data.kind not in ("unknown", "code")), call.has_acted or data.kind == "unknown"
    call = evolve(call, has_run=True, has_acted=has_acted, entries=entries, open_steps=0, pauses=0)
    if data.kind == "signal":
        call = evolve(call, unanswered_signals=_without(call.unanswered_signals, data.name))
        state.late_signals = _without(state.late_signals, data.name)
    wait = OpenWait(data.kind, data.name, state.seq, data.until, data.interruptible, data.from_user, left=data.left)
    _park(change, call, evolve(wait, is_counted=True) if data.total else wait)


def _woken(change: Change, state: SessionState, data: events.ToolWoken) -> None:
    call = call_in(state, data.call_id, "parked")
    if call.wait is None or call.wait.kind == "approval":
        raise LookupError(f"{call.id} is waiting for approval")
    if data.reason == "signal":
        if (consumed := KeptSignal(data.signal_seq, call.wait.name or "")) not in state.signals:
            raise LookupError(f"event {data.signal_seq} is no signal that {call.id} can consume")
        _consume(change, consumed)
    if data.unanswered:
        call = evolve(call, unanswered_signals=(*call.unanswered_signals, data.unanswered)[-MAX_LATE_SIGNALS:])
    if data.reason == "retry":
        call = evolve(call, repeats=call.id, is_stopping=False)
    _unpark(change, call, data.reason)


def _signal_received(change: Change, state: SessionState, data: events.SignalReceived) -> None:
    state.signals += (KeptSignal(state.seq, data.name),)
    state.signals_from = state.signals[0].seq
    change.extras.signals.append((state.seq, data.signal_id, data.name, fingerprint(data.name, data.value)))


def _park(change: Change, call: OpenCall, wait: OpenWait) -> None:
    set_call(change.state, evolve(call, status="parked", wait=wait))
    change.extras.waits[call.id] = (change.state.seq, change.now, wait.kind)
    if wait.until:
        change.set_timer(f"call/{call.id}", wait.until, sends.TimeUp(call.id))


def _unpark(change: Change, call: OpenCall, reason: str) -> None:
    """Whatever ends a wait also withdraws all else that could have."""
    state, wait = change.state, call.wait
    assert wait is not None
    set_call(state, evolve(call, status="ready", wait=None))
    change.extras.waits[call.id] = None
    if wait.until:
        change.clear_timer(f"call/{call.id}")
    stop_children(change, call)
    if wait.is_counted:
        count_children(state, queued=-wait.queued, running=-len(wait.children), failed=len(wait.children))
    if wait.kind == "approval" and wait.name:
        change.extras.replied.append((wait.name, reason))


def count_children(state: SessionState, queued: int = 0, running: int = 0, completed: int = 0, failed: int = 0) -> None:
    old = state.children
    state.children = Children(
        old.queued + queued, old.running + running, old.completed + completed, old.failed + failed
    )


def stop_children(change: Change, call: OpenCall) -> None:
    for child_id in call.wait.children if call.wait else ():
        change.send(child_id, sends.FROM_PARENT, sends.StopChild(change.state.log_id, change.state.id))


FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], None]] = {
    events.ToolCalled: _called,
    events.ToolStarted: _started,
    events.ToolSucceeded: _succeeded,
    events.ToolFailed: _failed,
    events.ToolStopping: _stopping,
    events.ToolRetried: _retried,
    events.ToolStepStarted: _step_started,
    events.ToolStepEnded: _step_ended,
    events.ToolPaused: _paused,
    events.ToolResumed: _resumed,
    events.PermissionAsked: _asked,
    events.PermissionReplied: _replied,
    events.ToolParked: _parked,
    events.ToolWoken: _woken,
    events.SignalReceived: _signal_received,
}
