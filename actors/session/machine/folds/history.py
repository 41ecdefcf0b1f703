"""The fold of what is done to the history as a whole: messages that are copied in, and reverts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tercet.actors.session.machine import offers
from tercet.actors.session.machine.state import SessionState
from tercet.schema import events
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.messages import Message, TextPart, ToolPart

if TYPE_CHECKING:
    from tercet.actors.session.machine.fold import Change


def leaves_unanswered(message: Message) -> bool:
    """Whether a history that ends in this message, which is no system message, is owed a step."""
    calls = [part for part in message.parts if isinstance(part, ToolPart)]
    if message.role == "user" or message.error:
        return True
    return bool(calls) and not any(call.name == FINAL_ANSWER and call.status == "succeeded" for call in calls)


def _copied(change: Change, state: SessionState, data: events.MessageCopied) -> None:
    message = data.message
    if state.at_work or any(
        isinstance(part, ToolPart) and part.status in ("pending", "running") for part in message.parts
    ):
        raise LookupError("only a settled message can be copied, and only to a session at rest")
    if message.role != "system":
        state.unanswered = leaves_unanswered(message)
    elif [type(part) for part in message.parts] != [TextPart]:
        raise LookupError("a system message is one text")
    change.extras.copied.append((state.seq, message.id))


def _reverted(change: Change, state: SessionState, data: events.Reverted) -> None:
    kept = (data.message_seq, data.context_seq, data.baseline_seq, data.compaction_seq, data.metadata_seq)
    if state.at_work or state.step or state.calls or not max(kept) < data.from_seq < state.seq:
        raise LookupError("only a session at rest can be reverted, and only to an earlier message")
    state.message_seq, state.context_seq, state.baseline_seq, state.compaction_seq, state.metadata_seq = kept
    state.unanswered, state.revert_seq = data.unanswered, state.seq
    if data.clears_title:
        state.title, state.awaits_title = None, True
    change.extras.reverted.append(range(data.from_seq, state.seq))
    change.decide(data)
    state.may_have_offers = True
    change.extras.offers.append(offers.Dropped(range(data.from_seq, state.seq), "reverted"))
    if data.regenerates:
        state.steps = state.recoveries = state.misses = 0
    change.add_message()


FOLDS: dict[type[events.EventData], Callable[[Change, SessionState, Any], None]] = {
    events.MessageCopied: _copied,
    events.OutputCopied: lambda change, state, data: None,
    events.Reverted: _reverted,
}
