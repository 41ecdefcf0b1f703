"""The rules of a parked call: how one is parked, and all that can wake it.

A parked call holds no task and no claim. Waking makes it `ready`, and the next drain runs it as it would any other.
"""

from attrs import evolve

from tercet.actors.session.machine import commands, offers, remembered, sends
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import OpenCall, OpenWait, SessionState
from tercet.actors.session.machine.status import end_wait, leftover_of, settle, stop_or_ask_owner, update_status
from tercet.schema import events, times
from tercet.schema.calls import Parking, fingerprint, with_steps
from tercet.schema.errors import Conflict, Forbidden, InvalidParams, LimitExceeded

MAX_KEPT_SIGNALS = 1000
NOT_APPROVED = "Nobody approved this call in time, so it was not run. Go on without it, or say what you need"


def park(change: Change, parking: Parking) -> None:
    """What it would wait for may have come while it was on its way here."""
    state, data = change.state, parking.data
    if state.call(data.call_id).is_stopping and data.kind != "code":
        change.emit(events.ToolPaused(data.call_id))
        return
    change.emit(data if data.seconds is None else evolve(data, until=times.after(change.now, data.seconds)))
    for child in parking.children[: data.concurrency]:
        change.emit(child)
    for child in parking.children[data.concurrency :]:
        change.emit(events.ChildQueued(child.call_id, child.child_id, child.text, child.arguments))
    if data.kind == "signal" and (kept := next((each for each in state.signals if each.name == data.name), None)):
        change.emit(events.ToolWoken(data.call_id, "signal", kept.seq))
    elif data.interruptible:
        yield_to_steers(change)


def take_signal(change: Change, news: commands.TakeSignal) -> None:
    """The log gets what it would if the call were parked, woken and run again, unless another call was quicker."""
    is_kept = any(kept.name == news.parking.data.name for kept in change.state.signals)
    if is_kept and not change.state.call(news.call_id).is_stopping:
        park(change, news.parking)
        change.emit(events.ToolResumed(news.call_id))


def go_on(change: Change) -> None:
    update_status(change)
    change.wake = True


# Approvals


def answer_permission(change: Change, command: commands.AnswerPermission) -> SessionState:
    state = change.state
    call, wait = awaiting_approval(state, command.id)
    part = state.part(call.id)
    data = events.PermissionReplied(command.id, call.id, command.answer, command.message, command.by)
    if command.answer == "always":
        if wait.once_only:
            raise InvalidParams(f"{part.name} must be approved each time: reply 'once' or 'reject'")
        change.grant = remembered.grant(state, part.name, command.covers or wait.resources)
    if command.arguments is not None and fingerprint("", command.arguments) != fingerprint("", part.arguments):
        data = evolve(data, arguments=command.arguments, fingerprint=command.fingerprint)
        if offer := offers.find(change, part.name, command.arguments, command.fingerprint, instead_of=call):
            steps = offer.steps if call.durable else None
            data = evolve(data, idempotency_key=offer.key, repeats=offer.place.call_id, continues=steps)
    change.emit(data)
    if command.answer == "reject":
        reason = f"Permission rejected: {command.message}" if command.message else "Permission rejected"
        change.emit(events.ToolFailed(call.id, reason))
        if not (command.message or change.state.direct):
            stop_or_ask_owner(change, None)
            return state
    go_on(change)
    return state


def awaiting_approval(state: SessionState, id: str) -> tuple[OpenCall, OpenWait]:
    for call, wait in state.parked():
        if (wait.kind, wait.name) == ("approval", id):
            return call, wait
    raise Conflict(f"{id} has already been answered or withdrawn")


# Calls whose outcome is unknown, or whose code does not fit


def resolve_call(change: Change, command: commands.ResolveCall) -> None:
    id, result = command.call_id, command.result
    call = next((call for call in change.state.calls if call.id == id and call.needs_person), None)
    if call is None or call.wait is None:
        raise Conflict(f"{id} is not waiting as unknown or for code: it has been settled already, or never was")
    if result is None:
        change.emit(events.ToolWoken(id, "accepted" if call.wait.kind == "code" else "retry", by=command.for_user))
    else:
        change.emit(events.ToolWoken(id, "resolved", by=command.for_user))
        if result.failed and (left := leftover_of(call)):
            result = evolve(result, text=with_steps(result.text, left.succeeded), left=left)
        settle(change, id, result)
    go_on(change)


def code_fits(change: Change, command: commands.CodeFits) -> None:
    for call, wait in change.state.parked():
        if (call.id, wait.kind, wait.seq) == (command.call_id, "code", command.seq):
            change.emit(events.ToolWoken(call.id, "fits"))
            go_on(change)


# Signals, steers and timeouts


def signal(change: Change, command: commands.Signal) -> bool:
    state, data = change.state, command.data
    if data.signal_id and (earlier := change.known.signal_uses.get((state.id, data.signal_id))):
        if earlier[1] != fingerprint(data.name, data.value):
            raise Conflict(f"id {data.signal_id!r} is already used with another name or value: choose a new id")
        return all(kept.seq != earlier[0] for kept in state.signals)
    takers = [
        call
        for call, wait in state.parked()
        if (wait.kind, wait.name) == ("signal", data.name)
        and (wait.from_user or command.for_user is None)
        and command.call_id in (None, call.id)
    ]
    if not takers and command.call_id:
        raise Conflict(f"{command.call_id} is not waiting for {data.name!r}: it may have been answered, or have ended")
    if not takers and command.for_user is not None:
        raise Forbidden(f"nothing in {state.id} waits for a user to send {data.name!r}")
    if not takers and data.name in state.late_signals:
        raise Conflict(
            f"the last call that waited for {data.name!r} has ended without it, and this may be its late answer. "
            "If it is for a later call, send it again once that call waits"
        )
    if not takers and len(state.signals) >= MAX_KEPT_SIGNALS:
        raise LimitExceeded(
            f"{state.id} keeps {MAX_KEPT_SIGNALS:,} signals that nothing has waited for: check their names"
        )
    change.emit(data)
    if takers:
        change.emit(events.ToolWoken(takers[0].id, "signal", state.seq))
        go_on(change)
    return bool(takers)


def yield_to_steers(change: Change) -> None:
    state = change.state
    yielding = [call for call in state.calls if call.wait and call.wait.interruptible]
    if yielding and any(each.delivery == "steer" and not (each.held or each.synthetic) for each in state.pending):
        for call in yielding:
            end_wait(change, call, "prompt")


def time_up(change: Change, message: sends.TimeUp) -> None:
    for call, wait in change.state.parked():
        if call.id == message.call_id and wait.until and wait.until <= change.now:
            if wait.kind == "approval":
                change.emit(events.PermissionReplied(wait.name or "", call.id, "reject", NOT_APPROVED))
                change.emit(events.ToolFailed(call.id, f"Permission rejected: {NOT_APPROVED}"))
            else:
                end_wait(change, call, "time")
            go_on(change)
