"""The history that a model sees, and the Context Epoch that it belongs to. Only what is new is read."""

import trio
from attrs import evolve

from tercet.actors.session.lending import Copies, copy_message, copy_spec
from tercet.actors.session.machine.fold import COMPACTION_PART, CONTEXT_PART, IMPORTED_PART
from tercet.actors.session.machine.folds.history import REVERTED_PART
from tercet.actors.session.machine.remedies import REFUSALS, Item
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.withholding import items_of, message_without
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.schema import events
from tercet.schema.messages import Message, TextPart, ToolPart, kind_of_finish

SUMMARY_HEADING = "A summary of the earlier conversation, which is no longer shown:\n\n"
TASK_HEADING = "\n\nWhat the user had asked for at that point, word for word:\n\n"


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        """The summary if there is one, then each later message that can be sent, as it is sent."""
        self.whole: list[Message] = []
        """The same with nothing withheld."""
        self.withheld: dict[str, int] = {}
        self.withheld_seq = 0
        self.failures: list[Message] = []
        """The latest steps that failed since the last answer."""
        self.repeated_at: float | None = None
        """When the model last answered, if its calls were failing."""
        self.tokens: list[int] = []
        """The estimated size of each message, as far as any has been needed."""
        self.guessed_tokens: list[int] = []
        """The part of each size that is for images and PDFs."""
        self.summary = self.task = self.baseline = ""
        self.message_copies, self.tool_copies = Copies(copy_message), Copies(copy_spec)
        self.memo: dict[str, object] = {}
        self._epoch: tuple[object, ...] | None = None
        self._read_through = 0
        self._prompt: tuple[str, int, events.PromptAdmitted] | None = None
        self._context: tuple[str, int, dict[str, str]] | None = None

    async def refresh(self, store: Store, state: SessionState, model: str, can_read: bool) -> None:
        """Reads on to the last message that has settled in `state`. Settled messages never change."""
        epoch = (*_epoch_of(state), state.withheld_seq and (state.withheld_seq, model, can_read))
        if self._epoch != epoch:
            self._epoch = None
            await self._start_over(store, state, model, can_read)
            self._epoch = epoch
        last_seq = state.settled_seq
        while self._read_through < last_seq:
            page, more = await store.messages_after(self._read_through, state)
            for message in page:
                if message.seq <= last_seq and message.role == "assistant":
                    self.failures = [*self.failures[-16:], message] if message.error else []
                if message.seq <= last_seq and _is_sent(message, state):
                    self._add(message, can_read)
            self._read_through = min(page[-1].seq, last_seq) if more else last_seq
            if more:
                await trio.lowlevel.checkpoint()

    async def context_values(self, store: Store, state: SessionState) -> dict[str, str] | None:
        """What the model was last told by each source, or `None` before the session's first step."""
        if not state.context_seq:
            return {} if state.message_seq else None
        if self._context is None or self._context[:2] != (state.log_id, state.context_seq):
            data = await store.read(queries.event_data, state.id, state.context_seq, events.ContextUpdated)
            self._context = (state.log_id, state.context_seq, data.values)
        return self._context[2]

    async def prompt_at(self, store: Store, state: SessionState, seq: int) -> events.PromptAdmitted:
        if self._prompt is None or self._prompt[:2] != (state.log_id, seq):
            data = await store.read(queries.event_data, state.id, seq, events.PromptAdmitted)
            self._prompt = (state.log_id, seq, evolve(data, text="", images=(), files=()))
        return self._prompt[2]

    @property
    def accepted_seq(self) -> int:
        """Of the last answer to a request that its provider accepted."""
        answers = (each for each in reversed(self.whole) if each.role == "assistant")
        return next((each.seq for each in answers if kind_of_finish(each.finish or "") != "content_filter"), 0)

    @property
    def task_seq(self) -> int:
        """The prompts after this are being worked on. Earlier ones have been answered, or refused and replaced."""
        prompt = next((each.seq for each in reversed(self.whole) if each.role == "user" and not each.synthetic), 0)
        answer = next((each.seq for each in reversed(self.whole) if each.role == "assistant" and each.seq < prompt), 0)
        refusals = [each.seq for each in self.failures if each.error and each.error.type in REFUSALS]
        return max([answer, *(seq for seq in refusals if seq < prompt)])

    def items(self) -> tuple[Item, ...]:
        return items_of(self.whole, self.accepted_seq, self.task_seq)

    def has_shown(self, text: str) -> bool:
        """Whether a result that the model still sees has this text."""
        calls = (part for message in self.messages for part in message.parts if isinstance(part, ToolPart))
        return any(text in (call.output or "") for call in calls)

    def _add(self, message: Message, can_read: bool) -> None:
        self.whole.append(message)
        self.messages.append(message_without(message, self.withheld, can_read=can_read) if self.withheld else message)

    async def _start_over(self, store: Store, state: SessionState, model: str, can_read: bool) -> None:
        self.messages, self.whole, self.tokens, self.guessed_tokens, self.failures = [], [], [], [], []
        self.summary, self.task, self.baseline, self._read_through = "", "", "", 0
        self.withheld, self.withheld_seq = {}, 0
        if state.withheld_seq:
            withheld = await store.read(queries.event_data, state.id, state.withheld_seq, events.ContentWithheld)
            if withheld.model == model:
                self.withheld, self.withheld_seq = withheld.pieces, state.withheld_seq
        if state.baseline_seq:
            context = await store.read(queries.event_data, state.id, state.baseline_seq, events.ContextUpdated)
            self.baseline = context.baseline or ""
        if state.compaction_seq:
            data = await store.read(queries.event_data, state.id, state.compaction_seq, events.CompactionEnded)
            self.summary, self.task, self._read_through = data.summary, data.task, data.through_seq
            part = TextPart(SUMMARY_HEADING + data.summary + (data.task and TASK_HEADING + data.task), COMPACTION_PART)
            self._add(Message(data.message_id, data.through_seq, "system", (part,)), can_read)


def _epoch_of(state: SessionState) -> tuple[str, int, int, int]:
    return state.log_id, state.compaction_seq, state.baseline_seq, state.revert_seq


def _is_sent(message: Message, state: SessionState) -> bool:
    if message.role == "system":
        # An update from before the baseline is already in it.
        [part] = message.parts
        kind = part.id if isinstance(part, TextPart) else None
        return kind in (IMPORTED_PART, REVERTED_PART) or (kind == CONTEXT_PART and message.seq > state.baseline_seq)
    # The user has seen the text of a step that they interrupted. A failed step's is kept, but not sent again.
    return message.error is None or (message.error.type == "interrupted" and bool(message.text.strip()))
