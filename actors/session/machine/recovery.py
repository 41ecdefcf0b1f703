"""The one recovery path: what a new claim does with the work that an earlier one left in flight."""

import hashlib

from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import OpenCall
from tercet.actors.session.machine.status import (
    UNKNOWN,
    fail_call,
    interrupt_step,
    settle,
    settle_open_work,
    stop,
)
from tercet.schema import events
from tercet.schema.calls import CUT_OFF
from tercet.schema.messages import Failure

MAX_FREE_RERUNS = 50
"""Of a durable call that gets no further, and so may be what kills the process."""
CONTINUE = (
    "Continue. Your last step was cut off by a restart. The outcome of any tool call marked as interrupted is unknown: "
    "it may have taken effect, so check before you repeat it."
)


def recover(change: Change, claim: commands.TakeClaim) -> None:
    state = change.state
    for call in state.calls:
        if call.status == "running":
            _recover_for_free(change, call, _runs_again(call, claim))
    if not state.in_flight:
        return
    attempt = state.recoveries + 1
    if attempt > claim.max_recoveries:
        settle_open_work(change, UNKNOWN, None)
        change.emit(events.RecoveryExhausted(state.recoveries))
        why = f"Gave up after {state.recoveries} recoveries in a row: send a new prompt, or resume, to try again"
        stop(change, Failure("recovery_exhausted", why), state.seq)
        return
    if state.summarising:
        change.emit(
            events.CompactionContinued(None, UNKNOWN, attempt)
            if state.compaction_requested
            else events.CompactionFailed(UNKNOWN)
        )
    abandoned = state.step.message_id if state.step else None
    if state.step:
        interrupt_step(change, state.step.message_id, UNKNOWN, None)
    for call in state.calls:
        if call.status != "running":
            continue
        if _runs_again(call, claim):
            change.emit(events.ToolRetried(call.id, attempt))
        elif state.stopping_through or state.direct:
            fail_call(change, call.id, CUT_OFF)
        else:
            abandoned = state.message.id if state.message else None
            fail_call(change, call.id, CUT_OFF)
    if abandoned is None:
        return
    # A step whose calls run in turns can be abandoned twice. It still gets one continue.
    already_continued = state.recovered_step == abandoned
    change.emit(events.StepRecovered(abandoned, attempt))
    if not already_continued:
        digest = hashlib.blake2b(f"{state.id}/{abandoned}".encode(), digest_size=12).hexdigest()
        change.emit(events.PromptAdmitted(f"msg_continue-{digest}", CONTINUE, "steer", synthetic=True))


def _runs_again(call: OpenCall, claim: commands.TakeClaim) -> bool:
    """A durable call's journal keeps its steps from running twice, and parks it if its code no longer fits."""
    return call.durable or (call.idempotent and call.id in claim.rerunnable and not call.is_stopping)


def _recover_for_free(change: Change, call: OpenCall, is_rerunnable: bool) -> None:
    """What repeats no effect cannot loop, and spends no budget."""
    if is_rerunnable and call.durable and not call.open_steps and call.pauses < MAX_FREE_RERUNS:
        change.emit(events.ToolPaused(call.id))
    elif call.asks_if_unknown and not is_rerunnable:
        settle(change, call.id, CUT_OFF)
