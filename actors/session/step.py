"""One step: build the request from the projected history, make it once, and turn its end into a report."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from attrs import evolve

from tercet.actors.session import compaction
from tercet.actors.session.binding import Binding, grants
from tercet.actors.session.live import LiveStep
from tercet.actors.session.machine.commands import Compaction, ModelAnswered, ModelFailed
from tercet.actors.session.machine.state import SessionState
from tercet.models.model import Answer, Call, ModelError, ModelRequest, ToolSpec
from tercet.schema import events
from tercet.schema.calls import JudgedCall
from tercet.schema.errors import TercetError, sole_error
from tercet.schema.json import JsonObject, check_json, valid_text
from tercet.schema.messages import Failure, ReasoningPart, TextPart, Usage

MAX_RETRIES = 4
FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_AFTER_SECONDS = 60
MAX_CALLS = 256
TOO_MANY_CALLS = f"Not run, nor any later call: the limit is {MAX_CALLS} a step"
RETRIED = ("rate_limit", "server", "connection", "stall")
LAST_STEP = (
    "You have reached the step limit, and cannot call any more tools. Summarise what you have done and what remains."
)
logger = logging.getLogger("tercet.session")


class _TooLarge(ModelError):
    """Compaction cannot make the request fit."""


async def take_step(
    binding: Binding, state: SessionState, overflowed: bool, record: Callable[[Compaction], Awaitable[SessionState]]
) -> ModelAnswered | ModelFailed | None:
    """Runs the step that `state` has open. Returns `None` if the step was closed while it compacted."""
    services, step = binding.services, state.step
    assert step is not None
    store, hub = services.store, services.hub
    live = LiveStep(
        step.message_id, step.started_seq, services.limits.stall_timeout_seconds, partial(hub.streamed, state.id)
    )
    hub.live[state.id] = live
    await store.patiently(partial(binding.history.refresh, store, state))
    tools = await binding.bound.toolbox.specs()
    if overflowed or compaction.window_of(binding.model):
        made = await _compact_if_needed(binding, state, tools, overflowed)
        if isinstance(made, Compaction):
            state = await record(made)
            if state.step != step:
                return None
            await store.patiently(partial(binding.history.refresh, store, state))
        if error := made if isinstance(made, Exception) else _misfit(binding, state, tools):
            return _failure(binding, state, tools, live, error, overflowed)
    request = ModelRequest(
        state.id,
        binding.system(),
        tuple(binding.history.messages),
        tools,
        live,
        "none" if step.last else "auto",
        LAST_STEP if step.last and tools else None,
        binding.history.memo,
    )
    try:
        return await _judge(binding, state, step.message_id, await live.stream(binding.model, request))
    except Exception as error:
        return _failure(binding, state, tools, live, sole_error(error), overflowed)


async def _compact_if_needed(
    binding: Binding, state: SessionState, tools: tuple[ToolSpec, ...], overflowed: bool
) -> Compaction | Exception | None:
    """An error comes back only if the request cannot go ahead without the compaction."""
    sizes, window = binding.sizes(state, tools), compaction.window_of(binding.model)
    if not overflowed and window and sizes.total <= compaction.usable_tokens(window):
        return None
    try:
        made = await binding.compact(state, sizes, "overflow" if overflowed else "size")
    except Exception as error:
        logger.warning("%s: compaction failed with %s", state.id, type(error).__name__, extra={"session_id": state.id})
        return error if overflowed or (window and sizes.total > window) else None
    if made is None and overflowed:
        return _TooLarge("context_overflow", "The request overflows the model's window, and nothing can be compacted")
    return made


def _misfit(binding: Binding, state: SessionState, tools: tuple[ToolSpec, ...]) -> _TooLarge | None:
    window, total = compaction.window_of(binding.model), binding.sizes(state, tools).total
    if window is None or total <= window:
        return None
    return _TooLarge("context_overflow", f"The request needs about {total:,} tokens, and the window has {window:,}")


async def _judge(binding: Binding, state: SessionState, message_id: str, answer: Answer) -> ModelAnswered:
    parts: list[TextPart | ReasoningPart | JudgedCall] = []
    calls = 0
    for part in answer.parts:
        if not isinstance(part, Call):
            parts.append(_storable(part))
        elif (calls := calls + 1) <= MAX_CALLS + 1:
            call = await _judge_call(binding, state, part)
            parts.append(call if calls <= MAX_CALLS else evolve(call, action="fail", error=TOO_MANY_CALLS))
    return ModelAnswered(message_id, tuple(parts), valid_text(answer.finish), _sane(answer.usage))


async def _judge_call(binding: Binding, state: SessionState, call: Call) -> JudgedCall:
    granted = partial(grants, binding.services, state)
    judged = await binding.bound.toolbox.judge(valid_text(call.name[:256]), call.arguments, granted)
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
    return opaque


def _sane(usage: Usage | None) -> Usage | None:
    """Counts are summed for ever, and a sum that outgrew 64 bits could not be stored."""
    if usage is None:
        return None
    counts = (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
    return Usage(*[count if type(count) is int and 0 <= count < 2**32 else 0 for count in counts])


def _failure(
    binding: Binding,
    state: SessionState,
    tools: tuple[ToolSpec, ...],
    live: LiveStep,
    error: BaseException,
    overflowed: bool,
) -> ModelFailed:
    delay: float | None = None
    if not isinstance(error, ModelError):
        # The exception's text may quote the prompt.
        logger.debug("%s: %s raised", state.id, binding.model.name, exc_info=error, extra={"session_id": state.id})
        kind, message = "internal", f"{type(error).__name__}: {error}"
    else:
        kind, message = error.type, str(error)
        asked = error.retry_after_seconds or 0
        if kind == "context_overflow":
            if overflowed or isinstance(error, _TooLarge) or state.retries > MAX_RETRIES:
                message = f"{message[:2000].rstrip('.')}. {binding.sizes(state, tools).largest()}"
            else:
                delay = 0
        elif kind in RETRIED and asked > MAX_RETRY_AFTER_SECONDS:
            message = f"{message[:2000]} (the provider asks to wait {asked:.0f} s: resume the session after that)"
        elif kind in RETRIED and state.retries < MAX_RETRIES:
            backoff = FIRST_RETRY_SECONDS * 2**state.retries * binding.services.jitter.uniform(1, 1.25)
            delay = round(max(backoff, asked + 0.001), 3)
    failure = Failure(kind, valid_text(message[:4000]))
    return ModelFailed(events.StepFailed(live.message_id, failure, live.partial().parts), delay)
