"""Outcomes. Each follows from the log alone, so it is the same afterwards, after a restart and on any node.

A promoted input's outcome is that of the first final answer or stop after its promotion. After a revert, a session's
latest outcome is empty.
"""

from typing import Literal, TypeAlias

import orjson

from tercet.schema import events
from tercet.schema.messages import Failure, kind_of_finish, text_of
from tercet.schema.values import Outcome, Reason

InputState: TypeAlias = Literal["later", "pending", "held", "promoted", "cancelled"]

# Stored with each event as `ending`, so that a wait need not read the others.
NO_ENDING, FINAL_ANSWER, STOPPED, WENT_IDLE = 0, 1, 2, 3
DECIDING = (FINAL_ANSWER, STOPPED)
RESTING = (STOPPED, WENT_IDLE)
COMPACTION_ENDS = (events.CompactionEnded, events.CompactionFailed, events.CompactionSkipped)
NOTHING_TO_DO = Outcome("completed")
_ALWAYS_FINAL = (events.AnswerAccepted, events.CallEnded, events.Reverted)


def ending(data: events.EventData) -> int:
    if type(data) is events.StatusChanged:
        return STOPPED if data.stopped else WENT_IDLE if data.status == "idle" else NO_ENDING
    is_final = data.final if type(data) is events.StepEnded else type(data) in _ALWAYS_FINAL
    return FINAL_ANSWER if is_final else NO_ENDING


def decided_by(data: events.EventData) -> Outcome | None:
    """The outcome that this event gives to the promoted inputs that have none yet."""
    if type(data) is events.StepEnded and data.final:
        return Outcome("completed", text_of(data.parts), data.message_id, None, _reason(data))
    if type(data) is events.StatusChanged and data.stopped:
        return Outcome(data.stopped, error=data.error)
    if type(data) is events.AnswerAccepted:
        text = orjson.dumps(data.value).decode()
        return Outcome("completed", text, data.message_id, None, "answer", orjson.loads(text))
    if type(data) is events.CallEnded:
        if data.error:
            return Outcome("failed", None, data.message_id, data.error)
        text = data.value if isinstance(data.value, str) else orjson.dumps(data.value).decode()
        return Outcome("completed", text, data.message_id, value=data.value)
    return NOTHING_TO_DO if type(data) is events.Reverted else None


def of_unpromoted(state: InputState, in_drain: bool, error: Failure | None) -> Outcome | None:
    """A drain takes held inputs too, so one is `held` only once no drain can."""
    if state == "cancelled":
        return Outcome("cancelled")
    return Outcome("held", error=error) if state == "held" and not in_drain else None


def of_compaction(data: events.EventData) -> Outcome:
    if isinstance(data, events.CompactionFailed):
        return Outcome("interrupted") if data.error.type == "interrupted" else Outcome("failed", error=data.error)
    return (
        Outcome("completed", data.summary, data.message_id)
        if isinstance(data, events.CompactionEnded)
        else NOTHING_TO_DO
    )


def _reason(data: events.StepEnded) -> Reason:
    finish = kind_of_finish(data.finish)
    if finish == "content_filter":
        return finish
    if finish == "length" or data.cut_in_a_row:
        return "length"
    return "step_limit" if data.at_limit else "answer"
