"""Makes a request one that its model takes: by cutting unread results, compacting, or leaving out what is refused.

Each round is in the log. A step's retries bound the rounds, and the next prompt goes on from there.
"""

import logging
import re
from collections.abc import Sequence

from tercet.actors.session import compaction, summary
from tercet.actors.session.binding import Binding
from tercet.actors.session.machine.commands import Compacting, Stale
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.pieces import Piece, pieces_of, tools_without
from tercet.actors.session.refusals import OF_CONTENT, REFUSALS, Search
from tercet.models.model import ModelError, ToolSpec, window_of
from tercet.schema import events
from tercet.schema.errors import TercetError
from tercet.schema.messages import Failure

LEAST_RESULT_BYTES = 1000
LONG_RESULT_BYTES = 8000
_OF_SIZE = re.compile(r"token|length|context|large|long", re.IGNORECASE)
logger = logging.getLogger("tercet.models")


class Misfit(ModelError):
    """Nothing more can be done to the request."""


class Room:
    """After `make`, `state` is the session's, `tools` are those to offer, and `error` is why the step cannot go on."""

    tools: tuple[ToolSpec, ...]
    _offered: tuple[ToolSpec, ...]

    def __init__(self, binding: Binding, state: SessionState, record: summary.RecordReport) -> None:
        self._binding, self._history, self._record, self.state = binding, binding.history, record, state
        self.error: Exception | None = None

    async def make(self, refusal: Failure | None) -> "Room":
        """`refusal` is what the last step failed with, if that is to be mended."""
        await self._binding.read_history(self.state)
        self._offered = await (await self._binding.toolbox(self.state)).specs()
        self.tools = tools_without(self._offered, self._history.withheld)
        window = window_of(self._binding.model)
        try:
            if refusal:
                await self._mend(refusal)
            elif window and self._sizes().total > compaction.usable_tokens(window):
                await self._fit(window)
        except TercetError:
            raise
        except Exception as error:
            self.error = error
        is_stuck = isinstance(self.error, Misfit) or (self.error is None and window and self._sizes().total > window)
        if is_stuck and await self._renew_context():
            self.error = None
        if self.error is None and window and (total := self._sizes().total) > window:
            why = f"The request needs about {total:,} tokens, and the window has {window:,}"
            self.error = Misfit("context_overflow", why)
        return self

    async def _fit(self, window: int) -> None:
        sizes = self._sizes()
        if sum(piece.size for piece in self._unread("result")) > (room := sizes.bytes_for_results(window)):
            await self._cut_results(room * 2 // 3)
        if self._sizes().total > compaction.usable_tokens(window):
            try:
                await self._compact("size")
            except Exception as error:
                if isinstance(error, TercetError) or self._sizes().total > window:
                    raise

    async def _mend(self, refusal: Failure) -> None:
        if refusal.type == "context_overflow" and await self._shrink():
            return
        if refusal.type == "context_overflow" and not self._unread("file"):
            raise Misfit("context_overflow", "The request overflows the model's window, and nothing can be compacted")
        search = Search(self._binding, self.state, self.tools, self._record)
        try:
            verdict = await search.run()
        finally:
            self.state = search.state
        # A server may count the limit of output against its window, and a probe's is low.
        is_again = sum(failure.type in REFUSALS for failure in self._history.failures) > 1
        if verdict.is_passing and not (is_again and _OF_SIZE.search(refusal.message) and await self._shrink()):
            return
        piece, why = verdict.piece, refusal.message
        if piece and piece.kind == "tool":
            tools = [each for each in self._pieces() if each.kind == "tool"]
            await self._leave_out_tools(tools[tools.index(piece) :] if verdict.is_size else [piece], why)
        elif verdict.is_passing or (verdict.is_size and await self._shrink()):
            pass
        elif piece is None or verdict.is_size or self._is_latest_prompt(piece):
            raise Misfit("invalid_request" if refusal.type == "invalid_request" else "context_overflow", why)
        else:
            may_be_too_long = piece.kind == "result" and piece.size > LONG_RESULT_BYTES and not OF_CONTENT.search(why)
            await self._withhold({piece.name: piece.size // 3 * may_be_too_long}, why)

    async def _leave_out_tools(self, tools: Sequence[Piece], why: str) -> None:
        await self._withhold({each.name: 0 for each in tools}, why)
        for each in tools:
            name, model = each.name.split("/")[1], self._binding.model.name
            logger.warning("%s: the tool %s is left out, because %s refuses it", self.state.id, name, model)

    async def _renew_context(self) -> bool:
        """The baseline may be what is at fault, and its source may have been mended since."""
        is_old = self.state.context_seq > self.state.baseline_seq
        if is_old and (data := await self._binding.observe_context(self.state, rebase=True)):
            await self._go_on_from(await self._record(Compacting(data)))
            return True
        return False

    async def _shrink(self) -> bool:
        """Takes from whatever is largest: files, unread results or the older history. Returns whether it could."""
        pieces = self._pieces()
        total, files = sum(piece.size for piece in pieces), [piece for piece in pieces if piece.kind == "file"]
        if 2 * sum(piece.size for piece in files) > total and len(files) > bool(self._unread("file")):
            older, left = list[str](), sum(piece.size for piece in files) / 2
            for piece in files[: len(files) - bool(self._unread("file"))]:
                older += [piece.name] * (left > 0)
                left -= piece.size
            return await self._withhold(dict.fromkeys(older, 0), "the request was too large")
        unread = sum(piece.size for piece in self._unread("result"))
        is_most = 2 * unread > total - sum(piece.size for piece in files)
        return (
            (is_most and await self._cut_results(unread // 3))
            or await self._compact("overflow")
            or await self._cut_results(unread // 3)
        )

    async def _cut_results(self, most_bytes: int) -> bool:
        """What the short ones leave is shared equally."""
        results, cuts = sorted(self._unread("result"), key=lambda piece: piece.size), {}
        for index, piece in enumerate(results):
            share = max(most_bytes // (len(results) - index), LEAST_RESULT_BYTES // len(results), 200)
            most_bytes -= min(share, piece.size)
            if piece.size > share + 200:
                cuts[piece.name] = share
        return await self._withhold(cuts, "it does not fit the model's window")

    async def _withhold(self, more: dict[str, int], reason: str) -> bool:
        if more:
            present = {piece.name for piece in pieces_of(self._history.whole, self._offered, {})}
            kept = {name: size for name, size in self._history.withheld.items() if name in present}
            data = events.ContentWithheld(self._binding.model.name, kept | more, reason)
            await self._go_on_from(await self._record(Compacting(data)))
            self.tools = tools_without(self._offered, self._history.withheld)
        return bool(more)

    async def _compact(self, cause: compaction.Cause) -> bool:
        made = await summary.compact(self._binding, self.state, self._sizes(), cause, self._record)
        if isinstance(made, Exception):
            raise made
        if made is not None:
            await self._go_on_from(made)
        return made is not None

    async def _go_on_from(self, state: SessionState) -> None:
        if state.step != self.state.step:
            raise Stale
        self.state = state
        await self._binding.read_history(state)

    def _sizes(self) -> compaction.Sizes:
        return self._binding.sizes(self.state, self.tools)

    def _pieces(self) -> list[Piece]:
        return pieces_of(self._history.whole, self.tools, self._history.withheld)

    def _unread(self, kind: str) -> Sequence[Piece]:
        answered = max((each.seq for each in self._history.whole if each.role == "assistant"), default=1)
        return [piece for piece in self._pieces() if piece.kind == kind and piece.seq >= answered]

    def _is_latest_prompt(self, piece: Piece) -> bool:
        """Its sender should hear of the refusal, and not get an answer to nothing."""
        prompts = [message for message in self._history.whole if message.role == "user" and not message.synthetic]
        return piece.kind == "text" and bool(prompts) and piece.seq == prompts[-1].seq
