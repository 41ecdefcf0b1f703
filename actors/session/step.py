"""One step: build the request from the projected history, make it once, and turn its end into a report."""

import logging
from functools import partial

from attrs import astuple, evolve

from tercet.actors.session import compaction, summary
from tercet.actors.session.binding import Binding, context_of, grants
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.live import LiveStep, failure_of
from tercet.actors.session.machine.commands import ModelAnswered, ModelFailed
from tercet.actors.session.machine.state import SessionState
from tercet.models.model import Answer, Call, ModelError, ModelRequest, ToolSpec, window_of
from tercet.schema import events
from tercet.schema.calls import FINAL_ANSWER, JudgedCall
from tercet.schema.errors import TercetError, sole_error
from tercet.schema.json import JsonObject, check_json, copy_json, valid_text
from tercet.schema.messages import Failure, ReasoningPart, TextPart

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
logger = logging.getLogger("tercet.session")


class _TooLarge(ModelError):
    """Compaction cannot make the request fit."""


async def make_room(
    binding: Binding, state: SessionState, overflowed: bool, record: summary.Record
) -> tuple[SessionState, tuple[ToolSpec, ...], Exception | None]:
    """Reads the history and compacts it if need be. Returns the state after that, the tools, and why it cannot fit."""
    store, history = binding.services.store, binding.history
    await store.patiently(partial(history.refresh, store, state))
    tools = await binding.bound.toolbox.specs()
    if not overflowed and not window_of(binding.model):
        return state, tools, None
    made = await _compact_if_needed(binding, state, tools, overflowed, record)
    if isinstance(made, SessionState):
        await store.patiently(partial(history.refresh, store, state := made))
    return state, tools, made if isinstance(made, Exception) else _misfit(binding, state, tools)


async def take_step(
    binding: Binding,
    state: SessionState,
    overflowed: bool,
    record: summary.Record,
    made: tuple[tuple[ToolSpec, ...], Exception | None] | None,
) -> ModelAnswered | ModelFailed | None:
    """Runs the step that `state` has open. Returns `None` if the step was closed while it compacted.

    Under a budget, room is `made` before the step starts, so that its reservation is for what is really sent.
    """
    services, step, history = binding.services, state.step, binding.history
    assert step is not None
    hub, stall_seconds = services.hub, services.limits.stall_timeout_seconds
    live = hub.live[state.id] = LiveStep(
        step.message_id, step.started_seq, stall_seconds, partial(hub.streamed, state.id)
    )
    if made is None:
        state, tools, misfit = await make_room(binding, state, overflowed, record)
        if state.step != step:
            return None
    else:
        await services.store.patiently(partial(history.refresh, services.store, state))
        tools, misfit = made
    exchange, is_typed = Exchange(binding, state, live), binding.bound.agent._typed is not None
    if misfit:
        return _failure(binding, state, tools, live, exchange, misfit, overflowed)
    is_forced = is_typed and (step.last or state.misses > 0)
    request = ModelRequest(
        state.id,
        binding.system(),
        history.lent_messages.of(history.messages),
        history.lent_tools.of(tools),
        live,
        "none" if step.last and not is_typed else "auto",
        ANSWER_NOW if is_forced else LAST_STEP if step.last and tools else None,
        history.memo,
        forced_tool=FINAL_ANSWER if is_forced else None,
    )
    try:
        answer = await exchange.run(request)
        parts, finish = await _judge(binding, state, answer), valid_text(answer.finish)
    except Exception as error:
        return _failure(binding, state, tools, live, exchange, sole_error(error), overflowed)
    if binding.attempts:
        binding.attempts.reset()
    return ModelAnswered(step.message_id, parts, finish, exchange.usage, bool(tools), exchange.cost, is_typed)


async def _compact_if_needed(
    binding: Binding, state: SessionState, tools: tuple[ToolSpec, ...], overflowed: bool, record: summary.Record
) -> SessionState | Exception | None:
    """An error comes back only if the request cannot go ahead without the compaction."""
    sizes, window = binding.sizes(state, tools), window_of(binding.model)
    if not overflowed and window and sizes.total <= compaction.usable_tokens(window):
        return None
    made = await summary.compact(binding, state, sizes, "overflow" if overflowed else "size", record)
    if isinstance(made, Exception):
        return made if overflowed or (window and sizes.total > window) else None
    if made is None and overflowed:
        return _TooLarge("context_overflow", "The request overflows the model's window, and nothing can be compacted")
    return made


def _misfit(binding: Binding, state: SessionState, tools: tuple[ToolSpec, ...]) -> _TooLarge | None:
    window, total = window_of(binding.model), binding.sizes(state, tools).total
    if window is None or total <= window:
        return None
    return _TooLarge("context_overflow", f"The request needs about {total:,} tokens, and the window has {window:,}")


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
    judged = await binding.bound.toolbox.judge(valid_text(call.name[:256]), call.arguments, granted, context)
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
    overflowed: bool,
) -> ModelFailed:
    is_over_budget, is_models = isinstance(error, summary.OverBudget), isinstance(error, ModelError)
    failure = summary.NO_BUDGET if is_over_budget else failure_of(error, binding.services.locations.redactor)
    kind, message = astuple(failure)
    asked = (error.retry_after_seconds or 0) if isinstance(error, ModelError) else 0
    delay: float | None = None
    if not is_models:
        # The exception's text may quote the prompt.
        logger.debug("%s: %s raised", state.id, binding.model.name, exc_info=error, extra={"session_id": state.id})
    elif kind == "context_overflow":
        if overflowed or isinstance(error, _TooLarge) or state.retries > MAX_RETRIES:
            message = f"{message[:2000].rstrip('.')}. {binding.sizes(state, tools).largest()}"
        else:
            delay = 0
    elif kind in RETRIED and asked > MAX_RETRY_AFTER_SECONDS:
        message = f"{message[:2000]} (the provider asks to wait {asked:.0f} s: resume the session after that)"
    is_passing = is_models and kind in RETRIED and asked <= MAX_RETRY_AFTER_SECONDS
    if binding.attempts and delay is None and (is_models or error is exchange.model_error):
        failures, wait = binding.attempts.fail(binding.model, kind, asked, is_passing=is_passing)
        delay, asked = _backoff(binding, failures - 1, wait) if failures else 0, 0
    elif is_passing:
        delay = _backoff(binding, state.retries, asked)
    failure = Failure(kind, valid_text(message[:4000]))
    data = events.StepFailed(live.message_id, failure, live.partial().parts, exchange.usage, exchange.cost)
    return ModelFailed(data, delay, bool(asked and delay))


def _backoff(binding: Binding, retries: float, asked_seconds: float) -> float | None:
    if retries >= MAX_RETRIES:
        return None
    backoff: float = FIRST_RETRY_SECONDS * 2**retries * binding.services.jitter.uniform(1, 1.25)
    return round(max(backoff, asked_seconds + 0.001), 3)
