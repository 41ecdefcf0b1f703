"""The history that a model sees, and the Context Epoch that it belongs to. It grows by what each commit has done.

SQL is read only when the session's actor is new, or has missed a commit.
"""

import itertools
from functools import partial

import trio
from attrs import evolve

from tercet.actors.session.durable_calls import StoredJournal
from tercet.actors.session.lending import Copies, copy_message, copy_spec
from tercet.actors.session.machine.actions import REFUSALS
from tercet.actors.session.machine.commands import Stale
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.messages import (
    COMPACTION_PART,
    CONTEXT_PART,
    IMPORTED_PART,
    REVERTED_PART,
    user_message,
)
from tercet.actors.session.machine.remedies import Item
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.withholding import items_of, message_without
from tercet.actors.storage import queries
from tercet.actors.storage.store import Store
from tercet.schema import events
from tercet.schema.calls import call_text
from tercet.schema.messages import Message, TextPart, ToolPart, attachments_of, is_prompt, kind_of_finish, stands

MAX_KEPT_PROMPTS, MAX_KEPT_CHARACTERS = 8, 8192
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
        self._withheld_elsewhere: set[str] = set()
        """It outlasts this model's own withholding, which may only be a cut to fit its window."""
        self.file_bytes = 0
        """Of the images and files in `messages`."""
        self._files: dict[str, str] = {}
        self.failures: list[Message] = []
        """The latest steps that failed since the last answer."""
        self.answered_at: float | None = None
        """When the model last answered, once its turn is long enough to hold a loop."""
        self.waited_seq = 0
        """Of the latest message whose calls took their time, or may have. No loop reaches back beyond it."""
        self.tokens: list[int] = []
        """The estimated size of each message, as far as any has been needed."""
        self.guessed_tokens: list[int] = []
        """The part of each size that is for images and PDFs."""
        self.summary = self.task = self.baseline = ""
        self.message_copies, self.tool_copies = Copies(copy_message), Copies(copy_spec)
        self.memo: dict[str, object] = {}
        self.journals: dict[str, StoredJournal] = {}
        """Of the open durable calls."""
        self._followed, self._all_new_after = ("", 0), 0
        self._new: dict[int, Message] = {}
        """From the commits up to `_followed`: each message after `_all_new_after` that has not been taken in."""
        self._admitted: dict[str, events.PromptAdmitted] = {}
        self._epoch: tuple[object, ...] | None = None
        self._read_through = 0
        self._prompt: tuple[str, int, events.PromptAdmitted] | None = None
        self._context: tuple[str, int, dict[str, str]] | None = None

    def follow(self, change: Change) -> None:
        state = change.state
        is_whole = self._followed == (state.log_id, state.seq - len(change.events))
        self._followed = state.log_id, state.seq
        self._new.update(change.messages)
        for _, prompt in change.admitted:
            is_small = len(prompt.text) <= MAX_KEPT_CHARACTERS and not (prompt.images or prompt.files or prompt.at)
            if is_small and len(self._admitted) < MAX_KEPT_PROMPTS:
                self._admitted[prompt.id] = prompt
        for pending, _, promoted_seq in change.inputs:
            kept = self._admitted.pop(pending.id, None)
            if promoted_seq and kept:
                self._new[promoted_seq] = user_message(promoted_seq, kept)
            elif promoted_seq:
                is_whole = False
        if not is_whole or (change.has_extras and (change.extras.reverted or change.extras.copied)):
            self._new, self._admitted, self._all_new_after = {}, {}, state.seq

    async def refresh(self, store: Store, state: SessionState, model: str, can_read: bool) -> None:
        """Takes in the messages that have settled in `state`. Settled messages never change."""
        withheld = state.withheld_seq and (state.withheld_seq, model, can_read)
        epoch = (state.log_id, state.compaction_seq, state.baseline_seq, state.revert_seq, withheld)
        if self._epoch != epoch:
            self._epoch = None
            await store.patiently(partial(self._start_over, store, state, model, can_read))
            self._epoch = epoch
        last_seq = state.settled_seq
        while self._read_through < last_seq:
            is_followed = self._followed[0] == state.log_id and self._followed[1] >= state.seq
            if is_followed and self._all_new_after <= self._read_through:
                page, more = [self._new[seq] for seq in sorted(self._new) if seq > self._read_through], False
            else:
                page, more = await store.patiently(partial(_read_page, store, state, self._read_through))
            for message in page:
                if message.seq <= last_seq:
                    self._add(message, state, can_read)
            self._read_through = min(page[-1].seq, last_seq) if more else last_seq
            if more:
                await trio.lowlevel.checkpoint()
        self._all_new_after = max(self._all_new_after, last_seq)
        if self._followed[1] == last_seq:
            self._new.clear()
        else:
            self._new = {seq: message for seq, message in self._new.items() if seq > last_seq}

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
        """Of the last answer to a request that its provider accepted. An application's own call made no request."""
        for message, before in itertools.pairwise([*reversed(self.whole), None]):
            is_answer = message and message.role == "assistant" and not _is_direct_call(message, before)
            if message and is_answer and kind_of_finish(message.finish or "") != "content_filter":
                return message.seq
        return 0

    @property
    def task_seq(self) -> int:
        """The prompts after this are being worked on. Earlier ones have been answered, or refused and replaced."""
        prompt = next((each.seq for each in reversed(self.whole) if is_prompt(each)), 0)
        answer = next((each.seq for each in reversed(self.whole) if each.role == "assistant" and each.seq < prompt), 0)
        refusals = [each.seq for each in self.failures if each.error and each.error.type in REFUSALS]
        return max([answer, *(seq for seq in refusals if seq < prompt)])

    def items(self) -> tuple[Item, ...]:
        """What was withheld from another model is new: the request that was accepted did not hold it."""
        items = items_of(self.whole, self.accepted_seq, self.task_seq)
        return tuple([evolve(item, is_new=True) if item.name in self._withheld_elsewhere else item for item in items])

    def has_shown(self, text: str) -> bool:
        """Whether a result that the model still sees has this text."""
        calls = (part for message in self.messages for part in message.parts if isinstance(part, ToolPart))
        return any(text in (call.output or "") for call in calls)

    def _add(self, message: Message, state: SessionState, can_read: bool) -> None:
        if message.role == "assistant":
            self.failures = [*self.failures[-16:], message] if message.error else []
        if _is_sent(message, state):
            self._append(message, can_read)

    def _append(self, message: Message, can_read: bool) -> None:
        self.whole.append(message)
        self.messages.append(message_without(message, self.withheld, can_read=can_read) if self.withheld else message)
        if attachments := attachments_of(message):
            self.file_bytes += sum(len(each.data) for each in attachments_of(self.messages[-1]))
            for each in attachments:
                # An equal value, so that a file which is attached many times is held once.
                object.__setattr__(each, "data", self._files.setdefault(each.data, each.data))

    async def _start_over(self, store: Store, state: SessionState, model: str, can_read: bool) -> None:
        self.messages, self.whole, self.tokens, self.guessed_tokens, self.failures = [], [], [], [], []
        self.summary, self.task, self.baseline, self._read_through = "", "", "", 0
        self.withheld, self.withheld_seq, self.file_bytes, self._files = {}, 0, 0, {}
        if state.withheld_seq:
            withheld = await store.read(queries.event_data, state.id, state.withheld_seq, events.ContentWithheld)
            if withheld.model == model:
                self.withheld, self.withheld_seq = withheld.pieces, state.withheld_seq
            else:
                self._withheld_elsewhere.update(withheld.pieces)
        if state.baseline_seq:
            context = await store.read(queries.event_data, state.id, state.baseline_seq, events.ContextUpdated)
            self.baseline = context.baseline or ""
        if state.compaction_seq:
            data = await store.read(queries.event_data, state.id, state.compaction_seq, events.CompactionEnded)
            self.summary, self.task, self._read_through = data.summary, data.task, data.through_seq
            part = TextPart(SUMMARY_HEADING + data.summary + (data.task and TASK_HEADING + data.task), COMPACTION_PART)
            self._append(Message(data.message_id, data.through_seq, "system", (part,)), can_read)


async def _read_page(store: Store, state: SessionState, after: int) -> tuple[list[Message], bool]:
    """Raises `Stale` if the reader has lost its claim, because a revert may then have changed what it read."""
    page = await store.read(queries.messages, state.id, after, 256)
    if (await store.read(queries.head, state.id)).claim.epoch > state.claim.epoch:
        raise Stale(f"epoch {state.claim.epoch} of {state.id} has passed")
    return page


def _is_direct_call(message: Message, before: Message | None) -> bool:
    call = message.parts[0] if message.parts else None
    return isinstance(call, ToolPart) and before is not None and before.text == call_text(call.name)


def _is_sent(message: Message, state: SessionState) -> bool:
    if message.role == "system":
        # An update from before the baseline is already in it.
        [part] = message.parts
        kind = part.id if isinstance(part, TextPart) else None
        return kind in (IMPORTED_PART, REVERTED_PART) or (kind == CONTEXT_PART and message.seq > state.baseline_seq)
    return message.error is None or (stands(message.error.type) and bool(message.text.strip()))
