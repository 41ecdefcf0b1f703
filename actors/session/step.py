"""One step: build the request from the projected history, make it once, and turn its end into a report."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial

from attrs import astuple, evolve

from tercet.actors.session import summary
from tercet.actors.session.binding import Binding, context_of, grants
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.live import LiveStep, failure_of
from tercet.actors.session.machine.commands import ModelAnswered, ModelFailed
from tercet.actors.session.machine.folds.calls import fingerprint
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.refusals import is_worth_a_search
from tercet.actors.session.room import Room
from tercet.models.model import Answer, BuiltInModel, Call, ModelError, ModelRequest, ToolSpec
from tercet.schema import events
from tercet.schema.calls import FINAL_ANSWER, JudgedCall, has_failed
from tercet.schema.errors import TercetError, sole_error
from tercet.schema.json import JsonObject, check_json, copy_json, valid_text
from tercet.schema.messages import PAUSED, Failure, Message, ReasoningPart, TextPart, ToolPart, kind_of_finish

MAX_RETRIES = 4
FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_AFTER_SECONDS = 60
MAX_CALLS = 256
TOO_MANY_CALLS = f"Not run, nor any later call: the limit is {MAX_CALLS} a step"
RETRIED = ("rate_limit", "server", "connection", "stall")
LAST_STEP = (
    "You have reached the step limit, and cannot call any more tools. Summarise what you have done and what remains."
)
ANSWER_NOW = f"Give your answer now, by calling {FINAL_ANSWER} with valid arguments. Plain text is not read."
TELL_AFTER_REPEATS, STOP_AFTER_REPEATS = 3, 6
REPEATED = "You have made the same call {} times, and it has failed each time. Do something else, or say what is wrong."
REPEATING = Failure("repeating", "The model keeps making one call that fails: send a prompt that helps it, or resume")
NO_TOOLS = "These tools are not available, because the model's provider refuses their definitions: {}."
logger = logging.getLogger("tercet.session")


async def take_step(
    binding: Binding, state: SessionState, refusal: Failure | None, record: summary.RecordReport, room: Room | None
) -> ModelAnswered | ModelFailed:
    """Runs the step that `state` has open.

    Under a budget, `room` is made before the step starts, so that its reservation is for what is really sent.
    """
    services, step, history = binding.services, state.step, binding.history
    assert step is not None
    hub, stall_seconds = services.hub, services.limits.stall_timeout_seconds
    live = hub.live[state.id] = LiveStep(
        step.message_id, step.started_seq, stall_seconds, partial(hub.streamed, state.id)
    )
    if room is None:
        room = await Room(binding, state, record).make(refusal)
        state = room.state
    else:
        await binding.read_history(state)
    exchange, is_typed, tools = Exchange(binding, state, live), binding.bound.agent._typed is not None, room.tools
    repeats = _failing_repeats(history.messages)
    if room.error:
        return _failure(binding, state, tools, live, exchange, room.error)
    if repeats >= STOP_AFTER_REPEATS and not any(failure.type == REPEATING.type for failure in history.failures):
        return ModelFailed(events.StepFailed(live.message_id, REPEATING, (), exchange.usage), None)
    reminder = LAST_STEP if step.last and tools else REPEATED.format(repeats) if repeats >= TELL_AFTER_REPEATS else None
    if history.withheld and (lacking := [name.split("/")[1] for name in history.withheld if name.startswith("tool/")]):
        reminder = f"{NO_TOOLS.format(', '.join(lacking))} {reminder or ''}".rstrip()
    is_forced = is_typed and (step.last or state.misses > 0)
    request = ModelRequest(
        state.id,
        binding.system(),
        history.lent_messages.of(history.messages),
        history.lent_tools.of(tools),
        live,
        "none" if step.last and not is_typed else "auto",
        ANSWER_NOW if is_forced else reminder,
        history.memo,
        forced_tool=FINAL_ANSWER if is_forced else None,
    )
    try:
        answer = await exchange.run(request)
        _check_ending(binding, exchange, answer)
        parts, finish = await _judge(binding, state, answer), valid_text(answer.finish)
    except Exception as error:
        return _failure(binding, state, tools, live, exchange, sole_error(error))
    if binding.attempts:
        binding.attempts.reset()
    return ModelAnswered(step.message_id, parts, finish, exchange.usage, bool(tools), exchange.cost, is_typed)


def _failing_repeats(messages: Sequence[Message]) -> int:
    """In how many steps, since a call last succeeded or a user spoke, the model has made its latest call."""
    steps: list[set[str]] = []
    for message in itertools.islice(reversed(messages), 4 * STOP_AFTER_REPEATS):
        calls = [part for part in message.parts if isinstance(part, ToolPart) and part.name != FINAL_ANSWER]
        if calls and all(call.status == "failed" or has_failed(call.output or "") for call in calls):
            steps.append({fingerprint(call.name, [call.arguments, call.output]) for call in calls})
        elif message.role != "system" and not message.synthetic:
            break
    return max(sum(call in step for step in steps) for call in steps[0]) if steps else 0


def _check_ending(binding: Binding, exchange: Exchange, answer: Answer) -> None:
    """An answer with no call ends the work, so it must be known to be whole. A user's model is trusted with text."""
    if answer.finish in ("stop", PAUSED) or any(isinstance(part, Call) for part in answer.parts):
        return
    if kind_of_finish(answer.finish) == "content_filter" and _is_filtered_again(binding.history.messages, answer):
        exchange.model_error = ModelError(
            "invalid_request", f"the content filter of {binding.model.name} refused again"
        )
        raise exchange.model_error
    if answer.finish == "tool_calls" or kind_of_finish(answer.finish) == "unknown":
        has_text = any(isinstance(part, TextPart) and part.text.strip() for part in answer.parts)
        if not has_text or isinstance(binding.model, BuiltInModel) or answer.finish == "error":
            why = f"{binding.model.name} ended its answer with {answer.finish!r:.100}, and made no call"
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
    toolbox = await binding.toolbox(state)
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


def _failure(
    binding: Binding,
    state: SessionState,
    tools: tuple[ToolSpec, ...],
    live: LiveStep,
    exchange: Exchange,
    error: BaseException,
) -> ModelFailed:
    is_over_budget, is_models = isinstance(error, summary.OverBudget), isinstance(error, ModelError)
    failure = summary.NO_BUDGET if is_over_budget else failure_of(error, binding.services.locations.redactor)
    kind, message = astuple(failure)
    asked = (error.retry_after_seconds or 0) if isinstance(error, ModelError) else 0
    delay: float | None = None
    is_mendable = error is exchange.model_error or (kind == "context_overflow" and exchange.has_begun)
    is_mendable &= state.retries <= MAX_RETRIES
    if not is_models:
        # The exception's text may quote the prompt.
        logger.debug("%s: %s raised", state.id, binding.model.name, exc_info=error, extra={"session_id": state.id})
    elif kind == "context_overflow":
        if is_mendable:
            delay = 0
        else:
            message = f"{message[:2000].rstrip('.')}. {binding.sizes(state, tools).largest()}"
    elif kind in RETRIED and asked > MAX_RETRY_AFTER_SECONDS:
        message = f"{message[:2000]} (the provider asks to wait {asked:.0f} s: resume the session after that)"
    is_passing = is_models and kind in RETRIED and asked <= MAX_RETRY_AFTER_SECONDS
    is_passing &= not getattr(error, "_is_lasting", False)
    if binding.attempts and delay is None and (is_models or error is exchange.model_error):
        failures, wait = binding.attempts.fail(binding.model, kind, asked, is_passing=is_passing)
        delay, asked = _backoff(binding, failures - 1, wait) if failures else 0, 0
    elif is_passing:
        delay = _backoff(binding, state.retries, asked)
    if delay is None and is_mendable and kind == "invalid_request" and is_worth_a_search(binding, state, message):
        delay = 0
        if binding.attempts:
            binding.attempts.stay_with(binding.model)
    failure = Failure(kind, valid_text(message[:4000]))
    data = events.StepFailed(live.message_id, failure, live.partial().parts, exchange.usage, exchange.cost)
    return ModelFailed(data, delay, bool(asked and delay))


def _backoff(binding: Binding, retries: float, asked_seconds: float) -> float | None:
    if retries >= MAX_RETRIES:
        return None
    backoff: float = FIRST_RETRY_SECONDS * 2**retries * binding.services.jitter.uniform(1, 1.25)
    return round(max(backoff, asked_seconds + 0.001), 3)
