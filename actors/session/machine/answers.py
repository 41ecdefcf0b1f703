"""The rules of a model's answer: which of its calls run, and whether it ends the work.

An agent with an `output` ends only through a valid call of `final_answer`. The rules settle that call themselves, once
every other call of its step has succeeded, so it takes no further request.
"""

from attrs import evolve

from tercet.actors.session.machine import commands, offers
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.status import stop
from tercet.schema import events, times
from tercet.schema.calls import FINAL_ANSWER, JudgedCall
from tercet.schema.ids import CallId, PermissionId
from tercet.schema.messages import PAUSED, Failure, ToolPart, kind_of_finish

MAX_MISSES = 3
ACCEPTED = "The answer is accepted."
OVERTAKEN = "Not accepted: another call of this step failed. Take its error into account, and answer again"
SECOND_ANSWER = "Not accepted: an earlier call of this step has given the answer"
MAX_CUT_IN_A_ROW = 3
CALL_PAST_ALLOWANCE = "Not run: the step limit was reached"
NOBODY_APPROVES = (
    "Permission rejected: this call needs an approval, and nobody is there to give one. "
    "Go on without it, or say what you need"
)
CALL_OF_PARTIAL_ANSWER = {
    "length": "Not run: your answer was cut off at the limit of output tokens. Call it again, and write less at a time",
    "content_filter": "Not run: the provider refused or filtered this answer",
    "unknown": "Not run: your answer ended for an unknown reason, and may not be whole. Call it again",
}


def record(change: Change, report: commands.ModelAnswered) -> None:
    state = change.state
    said = tuple([part for part in report.parts if not isinstance(part, JudgedCall)])
    calls = [(position, part) for position, part in enumerate(report.parts) if isinstance(part, JudgedCall)]
    finish = kind_of_finish(report.finish) if calls else "stop"
    cut_in_a_row = state.cut_in_a_row + 1 if finish in ("length", "unknown") else 0
    at_limit = bool(state.step and state.step.last and (calls or report.had_tools or report.finish == PAUSED))
    is_over = (
        not (calls or report.finish == PAUSED)
        or at_limit
        or finish == "content_filter"
        or cut_in_a_row >= MAX_CUT_IN_A_ROW
    )
    only_answers = report.wants_value and all(call.name == FINAL_ANSWER for _, call in calls)
    if not_run := CALL_PAST_ALLOWANCE if at_limit and not only_answers else CALL_OF_PARTIAL_ANSWER.get(finish):
        calls = [(position, evolve(call, action="fail", error=not_run, answers_with=None)) for position, call in calls]
    missed = report.wants_value and _is_miss([call for _, call in calls], is_over)
    ending = (is_over and not report.wants_value, at_limit, cut_in_a_row, report.cost, missed)
    change.emit(events.StepEnded(report.message_id, report.finish, said, report.usage, *ending))
    for position, call in calls:
        _record_call(change, call, position)
    if missed and (why := _why_to_give_up(change, report, at_limit)):
        stop(change, Failure("invalid_output", f"The model gave no valid answer: {why}"), state.claim.claimed_seq)


def record_direct(change: Change, report: commands.CallJudged) -> None:
    """The log gets a step in which the model seems to have made the call, so that the history stays sendable."""
    state = change.state
    if (pending := state.next_call()) is None or (pending.id, state.agent) != (report.input_id, report.agent):
        return
    remember_setup(change, report.setup)
    change.emit(events.PromptPromoted(pending.id))
    change.emit(events.StepStarted(report.message_id, state.model, state.claim.epoch, direct=True))
    change.emit(events.StepEnded(report.message_id, "tool_calls"))
    _record_call(change, evolve(report.call, background=False), 0)


def remember_setup(change: Change, setup: dict[str, str]) -> None:
    if setup.keys() - (known := change.state.setup or {}):
        change.emit(events.Updated(setup=known | setup))


def settle_typed(change: Change) -> None:
    """For a step whose only open calls are valid answers. One that was given beside a failure may be false."""
    state = change.state
    assert state.message is not None
    message, (first, *others) = state.message, state.calls
    has_failure = any(
        isinstance(part, ToolPart) and part.status == "failed" and part.name != FINAL_ANSWER for part in message.parts
    )
    for call in state.calls if has_failure else others:
        change.emit(events.ToolFailed(call.id, OVERTAKEN if has_failure else SECOND_ANSWER))
    if not has_failure:
        arguments = state.part(first.id).arguments
        change.emit(events.ToolStarted(first.id))
        change.emit(events.ToolSucceeded(first.id, ACCEPTED))
        value = arguments.get("value") if first.answers_with == "value" else arguments
        change.emit(events.AnswerAccepted(message.id, value))


def _is_miss(calls: list[JudgedCall], is_over: bool) -> bool:
    has_tried = any(call.name == FINAL_ANSWER for call in calls)
    return (is_over or has_tried) and not any(call.answers_with for call in calls)


def _why_to_give_up(change: Change, report: commands.ModelAnswered, at_limit: bool) -> str | None:
    if kind_of_finish(report.finish) == "content_filter":
        return "the provider refused or filtered it"
    if not at_limit and change.state.misses < MAX_MISSES:
        return None
    errors = [part.error for part in report.parts if isinstance(part, JudgedCall) and part.name == FINAL_ANSWER]
    last = next(filter(None, errors), None) or f"It did not call {FINAL_ANSWER}, or was cut off"
    return f"{'it reached the step limit' if at_limit else f'it missed {MAX_MISSES} times'}. {last:.2000}"


def _record_call(change: Change, call: JudgedCall, position: int) -> None:
    id, name, arguments = call.id, call.name, call.arguments
    if call.background and call.action != "fail":
        # Approval, keys and recovery are those of the call in its child.
        handed_on = events.ToolCalled(id, name, arguments, position, opaque=call.opaque, sequential=call.sequential)
        change.emit(evolve(handed_on, fingerprint=call.fingerprint, background=True))
        return
    may_repeat = call.action != "fail" and (change.state.may_have_offers or change.state.parent_id)
    offer = offers.find(change, name, arguments, call.fingerprint) if may_repeat else None
    repeats = offer.place.call_id if offer else None
    called = events.ToolCalled(
        id,
        name,
        arguments,
        position,
        idempotent=call.idempotent,
        idempotency_key=offer.key if offer else None,
        opaque=call.opaque,
        repeats=repeats,
        sequential=call.sequential,
        durable=call.durable,
        asks_if_unknown=call.asks_if_unknown,
        answers_with=call.answers_with,
        continues=offer.steps if offer and call.durable else None,
        fingerprint=call.fingerprint,
        uninterruptible=call.uninterruptible,
        builtin=call.builtin,
    )
    change.emit(called)
    if call.action == "fail":
        change.emit(events.ToolFailed(id, call.error))
    elif call.action == "ask" and call.approval_timeout == 0:
        change.emit(events.ToolFailed(id, NOBODY_APPROVES))
    elif call.action == "ask":
        request_id = PermissionId.prefix + id.removeprefix(CallId.prefix)
        until = times.after(change.now, call.approval_timeout) if call.approval_timeout else None
        asked = events.PermissionAsked(request_id, id, name, arguments, call.resources, repeats, call.once_only, until)
        change.emit(asked)
        if call.shown:
            change.extras.file_changes.append((change.state.seq, id, call.shown))
