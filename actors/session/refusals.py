"""No request is refused for ever: this finds the piece that a provider refuses, whatever words it refuses it in.

Short probes send a part of the request. They find the first piece whose addition gets it refused, and then send that
piece alone. If it is refused alone too, it is the cause. Otherwise the cause is size.
"""

import re
from collections.abc import Sequence

from attrs import evolve, frozen

from tercet.actors.session.binding import Binding
from tercet.actors.session.compaction import BYTES_PER_TOKEN
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.live import StallTimer, failure_of
from tercet.actors.session.machine.commands import Compacting, Stale, Summarise
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.pieces import Piece, message_without, pieces_of, tools_without
from tercet.actors.session.summary import OverBudget, RecordReport
from tercet.models.model import ModelError, ModelRequest, ToolSpec
from tercet.schema import events
from tercet.schema.errors import sole_error
from tercet.schema.messages import attachments_of, kind_of_finish

REFUSALS = ("invalid_request", "context_overflow")
PROBE_OUTPUT_TOKENS = 64
LARGE_TOKENS = 1500
OF_CONTENT = re.compile(r"filter|policy|inspect|moderat|safety|sensitive|flagged|inappropriate|blocked", re.IGNORECASE)
_OF_TOOLS = re.compile(r"schema|function|\btools?\b", re.IGNORECASE)


@frozen
class Verdict:
    """The piece that tips the request over: by itself or, with `is_size`, by adding to the rest. There may be none."""

    piece: Piece | None = None
    is_size: bool = False
    is_passing: bool = False
    """The whole request was taken this time."""


def is_worth_a_search(binding: Binding, state: SessionState, refusal: str) -> bool:
    """A small request that is refused once, for no stated cause, more likely has a wrong setting."""
    history = binding.history
    return (
        any(failure.type in REFUSALS for failure in history.failures)
        or bool(OF_CONTENT.search(refusal) or _OF_TOOLS.search(refusal))
        or any(map(attachments_of, history.messages))
        or sum(binding.sizes(state, ()).each) > LARGE_TOKENS
    )


class Search:
    """It takes at most four probes, and one more each time that the number of pieces doubles."""

    def __init__(
        self, binding: Binding, state: SessionState, tools: tuple[ToolSpec, ...], record: RecordReport
    ) -> None:
        self.state, self._binding, self._tools, self._record = state, binding, tools, record
        self._pieces = pieces_of(binding.history.whole, tools, binding.history.withheld)

    async def run(self) -> Verdict:
        """Raises whatever else a probe fails with."""
        pieces = self._pieces
        if not await self._is_taken(()):
            return Verdict()
        if await self._is_taken(pieces):
            return Verdict(is_passing=True)
        answers = [message.seq for message in self._binding.history.whole if message.role == "assistant"]
        taken, refused = 0, len(pieces)
        # What led to the last answer was taken then.
        count = sum(piece.seq < max(answers, default=1) for piece in pieces)
        while refused - taken > 1:
            count = count if taken < count < refused else (taken + refused) // 2
            taken, refused = (count, refused) if await self._is_taken(pieces[:count]) else (taken, count)
        if not pieces or (taken and await self._is_taken([pieces[taken]])):
            return Verdict(pieces[taken] if pieces else None, is_size=True)
        return Verdict(pieces[taken])

    async def _is_taken(self, sent: Sequence[Piece]) -> bool:
        binding, history, names = self._binding, self._binding.history, {piece.name for piece in sent}
        withheld = history.withheld | {piece.name: 0 for piece in self._pieces if piece.name not in names}
        # Notes in place of every other message would have a size of their own.
        seqs = {piece.seq for piece in sent} - {0} or {history.whole[-1].seq}
        messages = [message for message in history.whole if min(seqs) <= message.seq <= max(seqs)]
        tokens = (sum(piece.size for piece in sent if piece.kind != "file") + len(binding.system())) // BYTES_PER_TOKEN
        tokens = binding.sizes(self.state, self._tools).total if len(messages) > 1 else tokens + LARGE_TOKENS
        quote = evolve(binding.quote(tokens), output_tokens=PROBE_OUTPUT_TOKENS)
        self.state = await self._record(Summarise(binding.bound.agent.budget, quote, None, is_probe=True))
        if self.state.claim.owner is None:
            raise Stale
        if not self.state.summarising:
            raise OverBudget
        timer, error = StallTimer(binding.services.limits.stall_timeout_seconds), None
        exchange = Exchange(binding, self.state, timer)
        shown = [message_without(message, withheld, can_read=binding.bound.toolbox.can_read) for message in messages]
        request = ModelRequest(
            self.state.id,
            binding.system(),
            history.lent_messages.of(shown),
            history.lent_tools.of(tools_without(self._tools, withheld)),
            timer,
            _memo=history.memo,
            max_output_tokens=PROBE_OUTPUT_TOKENS,
        )
        try:
            is_filtered = kind_of_finish((await exchange.run(request)).finish) == "content_filter"
        except Exception as raised:
            error = sole_error(raised)
        failure = failure_of(error, binding.services.locations.redactor) if error else None
        self.state = await self._record(Compacting(events.ProbeEnded(exchange.usage, failure, exchange.cost)))
        if error and not (isinstance(error, ModelError) and error.type in REFUSALS and error is exchange.model_error):
            raise error
        return error is None and not is_filtered
