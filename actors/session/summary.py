"""Writes the rolling summary of a compaction. Each request is in the log before it is sent, and its usage after."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from attrs import evolve

from tercet.actors.session.binding import Binding
from tercet.actors.session.compaction import BYTES_PER_TOKEN, MIN_SUMMARY_TOKENS, Cause, Sizes, render, tokens_of
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.live import StallTimer, failure_of
from tercet.actors.session.machine.commands import Compacting, Stale, Summarise
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.slots import is_worth_waiting
from tercet.models.model import Answer, ModelError, ModelRequest, window_of
from tercet.schema import events
from tercet.schema.ids import MessageId
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure, Message, TextPart, kind_of_finish
from tercet.schema.money import Quote

RecordReport: TypeAlias = Callable[[Compacting | Summarise], Awaitable[SessionState]]

MAX_SUMMARY_REQUESTS = 24
INSTRUCTIONS = (
    "You write the summary from which an assistant will carry on a conversation that it can no longer see. Keep the "
    "user's goals and constraints, decisions, names, paths and figures, what has been done, including every action "
    "with a side effect and any whose outcome is unknown, and what remains. Answer with the summary alone."
)
NO_BUDGET = Failure("budget_exhausted", "The budget has no room for a summary: raise it, and resume the session")
logger = logging.getLogger("tercet.session")


class OverBudget(Exception):
    """The rules refused a request for a summary."""


async def compact(
    binding: Binding, state: SessionState, sizes: Sizes, cause: Cause, record: RecordReport
) -> SessionState | Exception | None:
    """Summarises the older history. Returns the state after that, the error, or `None` for too little gain."""
    window, history = window_of(binding.model), binding.history
    count = sizes.split(window, cause)
    if not sizes.is_worth_compacting(window, cause, count):
        return None
    # If they are the summary alone, it is shortened.
    older = history.messages[bool(history.summary) : count] or history.messages[:1]
    # An unknown window may be small, which only an overflow shows. The requests are halved then.
    request_tokens = window // 2 if window else max(sizes.total // 2, 4000)
    task = sizes.task(window, count)
    most_tokens = max(sizes.summary_tokens(window, count) - len(task.encode()) // BYTES_PER_TOKEN, MIN_SUMMARY_TOKENS)
    draft = _Draft("" if count == 1 else history.summary, older, request_tokens, most_tokens)
    services, name = binding.services, binding.model.name
    before: events.CompactionContinued | None = None
    for requests_left in range(MAX_SUMMARY_REQUESTS, 0, -1):
        prompt = draft.prompt(requests_left)
        quote = binding.quote(tokens_of(prompt) + len(INSTRUCTIONS) // BYTES_PER_TOKEN)
        started = await _start_request(binding, quote, before, record)
        if started.claim.owner is None:
            raise Stale
        if not started.summarising:
            return OverBudget()
        timer, failure = StallTimer(services.limits.stall_timeout_seconds), None
        exchange = Exchange(binding, started, timer, partial(int, quote.input_tokens))
        services.hub.summaries[state.id, started.requests] = exchange.charge
        try:
            meter = exchange.charge.meter
            request = ModelRequest(
                state.id, INSTRUCTIONS, (prompt,), (), timer, "none", None, history.memo, _meter=meter
            )
            draft.take(_text_of(await exchange.run(request, is_summary=True), name, state.id))
        except Exception as error:
            failure = failure_of(error, services.locations.redactor)
            # A step waits out a rate limit itself. With no step, the next request waits for the line to open.
            is_limited = error is exchange.model_error and isinstance(error, ModelError) and is_worth_waiting(error)
            waits = is_limited and cause == "demand" and requests_left > 1
            if not (waits or (failure.type == "context_overflow" and draft.halve())):
                logger.warning("%s: compaction failed (%s)", state.id, failure.type, extra={"session_id": state.id})
                await record(Compacting(events.CompactionFailed(failure, *exchange.charge.total(0))))
                return error
        usage, cost = exchange.charge.total(0)
        if not draft.rest:
            ended = events.CompactionEnded(MessageId.create(), draft.summary, older[-1].seq, usage, cost, task)
            return await record(Compacting(ended, await binding.observe_context(state, rebase=True)))
        before = events.CompactionContinued(usage, failure, cost=cost)
    too_small = ModelError(
        "context_overflow", f"{binding.model.name} could not summarise the history: its window is too small"
    )
    failure = failure_of(too_small, services.locations.redactor)
    await record(Compacting(events.CompactionFailed(failure, usage, cost)))
    return too_small


async def _start_request(
    binding: Binding, quote: Quote, after: events.CompactionContinued | None, record: RecordReport
) -> SessionState:
    with binding.services.placement.account_lines.place() as place:
        while True:
            state = await record(Summarise(evolve(quote, may_wait=place.may_wait), after))
            if state.crowded_account is None or state.claim.owner is None:
                return state
            after = None
            await place.wait(state.crowded_account)


class _Draft:
    """The summary so far, and the messages that are still to be folded into it."""

    def __init__(self, summary: str, older: list[Message], request_tokens: int, most_tokens: int) -> None:
        self.summary, self.rest = summary, [render(message) for message in older]
        self._budget, self._most_bytes = max(request_tokens, 256) * BYTES_PER_TOKEN, most_tokens * BYTES_PER_TOKEN
        self._taken = 0

    def prompt(self, requests_left: int) -> Message:
        so_far = _clip(self.summary, self._budget // 3)
        excerpt, self._taken = _excerpt(self.rest, self._budget - len(so_far.encode()), requests_left)
        return _prompt(so_far, excerpt, self._summary_bytes)

    def take(self, text: str) -> None:
        self.summary, self.rest = _clip(text, self._summary_bytes), self.rest[self._taken :]

    def halve(self) -> bool:
        """Makes the next request smaller, if it can be."""
        self._budget //= 2
        return self._budget >= 512

    @property
    def _summary_bytes(self) -> int:
        return min(self._budget // 3, self._most_bytes)


def _text_of(answer: Answer, model: str, session_id: str) -> str:
    text = valid_text("".join(part.text for part in answer.parts if isinstance(part, TextPart))).strip()
    if not text:
        raise ModelError("server", f"{model} answered with an empty summary")
    if kind_of_finish(answer.finish) == "content_filter":
        raise ModelError("invalid_request", f"the content filter of {model} stopped the summary")
    if kind_of_finish(answer.finish) == "length":
        # Refusing it would leave a session with a low output limit unable ever to compact.
        logger.warning(
            "%s: a summary was cut off: raise max_output_tokens", session_id, extra={"session_id": session_id}
        )
        return f"{text}\n[The summary was cut off here, at the model's limit of output tokens.]"
    return text


def _excerpt(rest: list[str], room: int, requests_left: int) -> tuple[str, int]:
    """The next messages that fit `room`. If the requests left would not get through the rest, it clips them harder."""
    sizes = [len(text.encode()) for text in rest]
    stretch = max(room, 2 * sum(min(size, room) for size in sizes) // max(requests_left - 4, 2))
    taken = size = 0
    while taken < len(rest) and (taken == 0 or size + min(sizes[taken], room) <= stretch):
        size += min(sizes[taken], room)
        taken += 1
    share = room if size <= room else max(room // taken, 80)
    return _clip("\n\n".join(_clip(text, share) for text in rest[:taken]), room), taken


def _prompt(summary: str, excerpt: str, summary_bytes: int) -> Message:
    earlier = f"<summary-so-far>\n{summary}\n</summary-so-far>\n\n" if summary else ""
    prompt = (
        f"{earlier}<conversation>\n{excerpt}\n</conversation>\n\n"
        f"Write one summary of all of the above, in at most {summary_bytes // 8} words."
    )
    return Message(MessageId.create(), 0, "user", (TextPart(prompt),), synthetic=True)


def _clip(text: str, max_bytes: int) -> str:
    raw = text.encode()
    if len(raw) <= max_bytes:
        return text
    half = max(max_bytes // 2 - 4, 1)
    return f"{raw[:half].decode(errors='ignore')}\n[…]\n{raw[-half:].decode(errors='ignore')}"
