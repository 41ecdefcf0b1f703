"""The history that a model sees, and the Context Epoch that it belongs to. Only what is new is read."""

import trio
from attrs import evolve

from tercet.actors.session.lending import Lent, copy_message, copy_spec
from tercet.actors.session.machine.fold import COMPACTION_PART, CONTEXT_PART, IMPORTED_PART
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.schema import events
from tercet.schema.messages import Message, TextPart

SUMMARY_HEADING = "A summary of the earlier conversation, which is no longer shown:\n\n"


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        """The summary if there is one, then each later message that can be sent."""
        self.tokens: list[int] = []
        """The estimated size of each message, as far as any has been needed."""
        self.summary = ""
        self.baseline = ""
        self.lent_messages, self.lent_tools = Lent(copy_message), Lent(copy_spec)
        self.memo: dict[str, object] = {}
        self._epoch: tuple[str, int, int, int] | None = None
        self._read_through = 0
        self._prompt: tuple[str, int, events.PromptAdmitted] | None = None
        self._context: tuple[str, int, dict[str, str]] | None = None

    async def refresh(self, store: Store, state: SessionState) -> None:
        """Reads on to the last message that has settled in `state`. Settled messages never change."""
        if self._epoch != _epoch_of(state):
            await self._start_over(store, state)
        last_seq = state.settled_seq
        while self._read_through < last_seq:
            page, more = await store.messages_after(self._read_through, state)
            self.messages += [message for message in page if message.seq <= last_seq and _is_sent(message, state)]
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

    async def _start_over(self, store: Store, state: SessionState) -> None:
        self._epoch, self.messages, self.tokens = None, [], []
        self.summary, self.baseline, self._read_through = "", "", 0
        if state.baseline_seq:
            context = await store.read(queries.event_data, state.id, state.baseline_seq, events.ContextUpdated)
            self.baseline = context.baseline or ""
        if state.compaction_seq:
            data = await store.read(queries.event_data, state.id, state.compaction_seq, events.CompactionEnded)
            self.summary, self._read_through = data.summary, data.through_seq
            part = TextPart(SUMMARY_HEADING + data.summary, COMPACTION_PART)
            self.messages.append(Message(data.message_id, data.through_seq, "system", (part,)))
        self._epoch = _epoch_of(state)


def _epoch_of(state: SessionState) -> tuple[str, int, int, int]:
    return state.log_id, state.compaction_seq, state.baseline_seq, state.revert_seq


def _is_sent(message: Message, state: SessionState) -> bool:
    if message.role == "system":
        # An update from before the baseline is already in it.
        [part] = message.parts
        kind = part.id if isinstance(part, TextPart) else None
        return kind == IMPORTED_PART or (kind == CONTEXT_PART and message.seq > state.baseline_seq)
    # The user has seen the text of a step that they interrupted. A failed step's is kept, but not sent again.
    return message.error is None or (message.error.type == "interrupted" and bool(message.text.strip()))
