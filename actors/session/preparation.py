"""Makes a request one that its model can take, by cutting results, compacting, or withholding what was refused.

`machine/remedies.py` decides what a refusal calls for. This carries it out, and puts each change in the log.
"""

from attrs import frozen

from tercet.actors.session import compaction, summary
from tercet.actors.session.binding import Binding
from tercet.actors.session.machine import remedies
from tercet.actors.session.machine.commands import Compacting, Stale
from tercet.actors.session.machine.state import SessionState
from tercet.models.model import ModelError, ToolSpec, window_of
from tercet.schema import events
from tercet.schema.errors import TercetError
from tercet.schema.messages import Failure

SMALL_REQUEST_TOKENS = 1500


class Unsendable(ModelError):
    """Nothing more can be done to the request."""


@frozen
class Prepared:
    """The session's state afterwards, the tools to offer and, if the step cannot go on, why."""

    state: SessionState
    tools: tuple[ToolSpec, ...]
    error: Exception | None = None


class Editor:
    """Changes what a model is sent of the history. `state` follows its commits."""

    def __init__(
        self, binding: Binding, state: SessionState, tools: tuple[ToolSpec, ...], record: summary.RecordReport
    ) -> None:
        self.state, self._binding, self._tools, self._record = state, binding, tools, record
        self._history, self._window = binding.history, window_of(binding.model)

    async def prepared(self, refusal: Failure | None) -> Prepared:
        """`refusal` is what the last step failed with, if that is to be remedied."""
        try:
            await self._make_sendable(refusal)
        except TercetError:
            raise
        except Exception as error:
            return Prepared(self.state, self._tools, error)
        return Prepared(self.state, self._tools)

    async def _make_sendable(self, refusal: Failure | None) -> None:
        if refusal:
            await self._apply(self.remedy_for(refusal, max(self.state.retries - 1, 0)), refusal)
        elif self._window:
            await self._fit(self._window)
        if self._cannot_fit():
            await self.renew_context()
        if self._cannot_fit():
            why = f"The request needs about {self._sizes().sure:,} tokens, and the window has {self._window:,}"
            raise Unsendable("context_overflow", why)

    def remedy_for(self, refusal: Failure, attempts: int) -> remedies.Remedy:
        sizes = self._sizes()
        can_compact = sizes.is_worth_compacting(self._window, "overflow", sizes.split(self._window, "overflow"))
        if refusal.type != "context_overflow":
            # A summary cannot be undone, so a guess gets one, and only if size is likely or nothing else has helped.
            has_compacted = self.state.compaction_seq > self._history.accepted_seq
            is_likely = sum(sizes.each) > SMALL_REQUEST_TOKENS or self._history.task_seq > self._history.accepted_seq
            can_compact = can_compact and is_likely and not has_compacted
        refused = remedies.Refused(refusal, self._history.items(), self._history.withheld, attempts, can_compact)
        return remedies.remedy_for(refused)

    async def withhold(self, withheld: remedies.Withheld, reason: str) -> None:
        """Replaces what is withheld."""
        if withheld != self._history.withheld:
            present = {item.name for item in self._history.items()}
            kept = {name: size for name, size in withheld.items() if name in present}
            await self._commit(events.ContentWithheld(self._binding.model.name, kept, reason))

    async def renew_context(self) -> bool:
        """The baseline may be what is at fault, and its source may have been mended since. Returns whether it was."""
        if self.state.context_seq <= self.state.baseline_seq:
            return False
        renewed = await self._binding.observe_context(self.state, rebase=True)
        if renewed is not None:
            await self._commit(renewed)
        return renewed is not None

    async def _apply(self, remedy: remedies.Remedy, refusal: Failure) -> None:
        await self.withhold(remedy.withheld, refusal.message)
        if remedy.action == "compact":
            await self._compact("overflow")

    async def _fit(self, window: int) -> None:
        items, withheld = self._history.items(), self._history.withheld
        results = sum(remedies.shown_size(each, withheld) for each in items if each.is_new and each.kind == "result")
        if results > (most_bytes := self._sizes().bytes_for_results(window)):
            shorter = remedies.cut_results(items, withheld, most_bytes * 2 // 3)
            await self.withhold(withheld | shorter, "it does not fit the model's window")
        if self._sizes().total <= compaction.usable_tokens(window):
            return
        try:
            await self._compact("size")
        except Exception as error:
            is_safety_stop = isinstance(error, ModelError) and error.type == "policy"
            if isinstance(error, TercetError) or is_safety_stop or self._cannot_fit():
                raise

    async def _compact(self, cause: compaction.Cause) -> None:
        made = await summary.compact(self._binding, self.state, self._sizes(), cause, self._record)
        if isinstance(made, Exception):
            raise made
        if made is not None:
            await self._go_on_from(made)

    async def _commit(self, data: events.EventData) -> None:
        await self._go_on_from(await self._record(Compacting(data)))

    async def _go_on_from(self, state: SessionState) -> None:
        if state.step != self.state.step:
            raise Stale
        self.state = state
        await self._binding.read_history(state)

    def _cannot_fit(self) -> bool:
        """What an image or a PDF takes is only a guess, so there the provider decides."""
        return self._window is not None and self._sizes().sure > self._window

    def _sizes(self) -> compaction.Sizes:
        return self._binding.sizes(self.state, self._tools)
