"""One step: build the request from the projected history, make it once, and turn its end into a report."""

import itertools
from collections.abc import Sequence
from functools import partial

import trio
from attrs import evolve

from tercet.actors.session import summary
from tercet.actors.session.binding import Binding, context_of, grants, toolbox_of
from tercet.actors.session.compaction import usable_tokens
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.history import History
from tercet.actors.session.live import LiveStep
from tercet.actors.session.machine.actions import refusal_to_mend
from tercet.actors.session.machine.commands import ModelAnswered, ModelFailed
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.preparation import Editor, Prepared
from tercet.actors.session.step_failures import FailedStep
from tercet.models.model import Answer, BuiltInModel, Call, Meter, ModelError, ModelRequest, window_of
from tercet.schema import events
from tercet.schema.calls import FINAL_ANSWER, JudgedCall, fingerprint, has_failed
from tercet.schema.errors import TercetError, sole_error
from tercet.schema.json import JsonObject, check_json, copy_json, valid_text
from tercet.schema.messages import PAUSED, Failure, Message, ReasoningPart, TextPart, ToolPart, kind_of_finish

MAX_CALLS = 256
TOO_MANY_CALLS = f"Not run, nor any later call: the limit is {MAX_CALLS} a step"
LAST_STEP = (
    "You have reached the step limit, and cannot call any more tools until the next prompt. "
    "Summarise what you have done and what remains."
)
ANSWER_NOW = f"Give your answer now, by calling {FINAL_ANSWER} with valid arguments. Plain text is not read."
TELL_AFTER_REPEATS, STOP_AFTER_REPEATS = 3, 6
POLL_SECONDS = 0.5
"""A model that takes this long to repeat a call is waiting for something."""
REPEATED = "You have made the same call {} times, and it has failed each time. Do something else, or say what is wrong."
REPEATING = Failure("repeating", "The model keeps making one call that fails: send a prompt that helps it, or resume")


async def prepare(binding: Binding, state: SessionState, record: summary.RecordReport) -> Prepared:
    """Reads the history and, if the model has refused it or it would not fit, makes it sendable."""
    await binding.read_history(state)
    toolbox = await toolbox_of(binding.services, binding.history, binding.bound, state)
    tools, window = await toolbox.specs(), window_of(binding.model)
    refusal = refusal_to_mend(state, binding.history.failures, binding.model.name) if state.retries else None
    if refusal or (window and binding.sizes(state, tools).total > usable_tokens(window)):
        return await Editor(binding, state, tools, record).prepared(refusal)
    return Prepared(state, tools)


async def take_step(
    binding: Binding, state: SessionState, record: summary.RecordReport, prepared: Prepared | None
) -> ModelAnswered | ModelFailed:
    """Runs the step that `state` has open.

    Under a budget it is `prepared` before it starts, so that its reservation is for what is really sent.
    """
    services, step, history = binding.services, state.step, binding.history
    assert step is not None
    hub, stall_seconds = services.hub, services.limits.stall_timeout_seconds
    live = hub.live[state.id] = LiveStep(
        step.message_id, step.started_seq, stall_seconds, partial(hub.streamed, state.id)
    )
    if prepared is None:
        prepared = await prepare(binding, state, record)
    else:
        prepared = evolve(prepared, state=state)
        await binding.read_history(state)
    state, tools = prepared.state, prepared.tools
    exchange = Exchange(binding, state, live, lambda: binding.sizes(state, tools).total)
    if state.parent_id:
        exchange.charge.estimate_now()  # Its parent's stop asks for the charge from another thread.
    charge = live.charge = exchange.charge
    if prepared.error:
        return await FailedStep(binding, prepared, live, exchange, prepared.error, record).report()
    repeats = _immediate_repeats(history) if state.steps > TELL_AFTER_REPEATS else 0
    if repeats >= STOP_AFTER_REPEATS:
        history.answered_at = None
        return ModelFailed(events.StepFailed(live.message_id, REPEATING, (), *charge.total(0)), None)
    try:
        answer = await exchange.run(_request(binding, prepared, live, charge.meter, repeats))
        _check_ending(binding, exchange, answer)
        parts, finish = await _judge(binding, state, answer), valid_text(answer.finish)
    except Exception as error:
        return await FailedStep(binding, prepared, live, exchange, sole_error(error), record).report()
    if binding.attempts:
        binding.attempts.reset()
    history.answered_at = trio.current_time() if state.steps >= TELL_AFTER_REPEATS else None
    usage, cost = charge.total(0)
    return ModelAnswered(
        step.message_id, parts, finish, usage, bool(tools), cost, binding.bound.agent._typed is not None
    )


def _request(binding: Binding, prepared: Prepared, live: LiveStep, meter: Meter, repeats: int) -> ModelRequest:
    state, history = prepared.state, binding.history
    is_last, is_typed = bool(state.step and state.step.last), binding.bound.agent._typed is not None
    must_answer = is_typed and (is_last or state.misses > 0)
    if must_answer:
        reminder = ANSWER_NOW
    elif is_last and prepared.tools:
        reminder = LAST_STEP
    elif repeats >= TELL_AFTER_REPEATS:
        reminder = REPEATED.format(repeats)
    else:
        reminder = None
    return ModelRequest(
        state.id,
        binding.system(),
        history.message_copies.of(history.messages),
        history.tool_copies.of(prepared.tools),
        live,
        "none" if is_last and not is_typed else "auto",
        reminder,
        history.memo,
        forced_tool=FINAL_ANSWER if must_answer else None,
        _meter=meter,
    )


def _immediate_repeats(history: History) -> int:
    """In how many steps in a row the model has made its latest call, with no success, pause or word from a user."""
    if history.answered_at is None or trio.current_time() - history.answered_at >= POLL_SECONDS:
        history.waited_seq = history.messages[-1].seq
    steps: list[set[str]] = []
    for message in itertools.islice(reversed(history.messages), 4 * STOP_AFTER_REPEATS):
        if message.seq < history.waited_seq:
            break
        calls = [part for part in message.parts if isinstance(part, ToolPart) and part.name != FINAL_ANSWER]
        if calls and all(call.status == "failed" or has_failed(call.output or "") for call in calls):
            steps.append({fingerprint(call.name, [call.arguments, call.output]) for call in calls})
        elif message.role != "system" and not message.synthetic:
            break
    if not steps:
        return 0
    return max(next((count for count, step in enumerate(steps) if call not in step), len(steps)) for call in steps[0])


def _check_ending(binding: Binding, exchange: Exchange, answer: Answer) -> None:
    """An answer with no call ends the work, so it must be known to be whole."""
    if answer.finish in ("stop", PAUSED) or any(isinstance(part, Call) for part in answer.parts):
        return
    kind, name = kind_of_finish(answer.finish), binding.model.name
    if kind == "content_filter" and _is_filtered_again(binding.history.messages, answer):
        exchange.model_error = ModelError("invalid_request", f"the content filter of {name} refused again")
        raise exchange.model_error
    may_be_cut = answer.finish == "tool_calls" or kind == "unknown"
    has_text = any(isinstance(part, TextPart) and part.text.strip() for part in answer.parts)
    is_users_own_word = has_text and not isinstance(binding.model, BuiltInModel) and answer.finish != "error"
    if may_be_cut and not is_users_own_word:
        why = f"{name} ended its answer with {answer.finish!r:.100}, and made no call"
        exchange.model_error = ModelError("server", why)
        raise exchange.model_error


def _is_filtered_again(messages: Sequence[Message], answer: Answer) -> bool:
    """Twice in a row, and at once: what is refused is then likely in the history."""
    last = next((message for message in reversed(messages) if message.role == "assistant"), None)
    is_brief = sum(len(part.text) for part in answer.parts if isinstance(part, TextPart)) < 500
    return is_brief and last is not None and kind_of_finish(last.finish or "") == "content_filter"


async def _judge(
    binding: Binding, state: SessionState, answer: Answer
) -> tuple[TextPart | ReasoningPart | JudgedCall, ...]:
    parts: list[TextPart | ReasoningPart | JudgedCall] = []
    calls = 0
    for part in answer.parts:
        if not isinstance(part, Call):
            parts.append(_storable(part))
        elif (calls := calls + 1) <= MAX_CALLS + 1:
            call = await _judge_call(binding, state, part)
            parts.append(call if calls <= MAX_CALLS else evolve(call, action="fail", error=TOO_MANY_CALLS))
    return tuple(parts)


async def _judge_call(binding: Binding, state: SessionState, call: Call) -> JudgedCall:
    granted = partial(grants, binding.services, state)
    context = partial(context_of, binding.services, binding.history, state)
    toolbox = await toolbox_of(binding.services, binding.history, binding.bound, state)
    judged = await toolbox.judge(valid_text(call.name[:256]), call.arguments, granted, context)
    return judged if call.opaque is None else evolve(judged, opaque=_storable_opaque(call.opaque))


def _storable(part: TextPart | ReasoningPart) -> TextPart | ReasoningPart:
    if not isinstance(part, TextPart | ReasoningPart):
        raise TypeError(f"an Answer's parts must be TextPart, ReasoningPart or Call, not {type(part).__name__}")
    if part.opaque is None and part.text.isascii():
        return part
    return evolve(part, text=valid_text(part.text), opaque=_storable_opaque(part.opaque))


def _storable_opaque(opaque: JsonObject | None) -> JsonObject | None:
    try:
        if opaque is not None:
            check_json(opaque, "opaque")
    except TercetError:
        return None
    return opaque and dict(copy_json(opaque))
