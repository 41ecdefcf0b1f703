"""Every event type, and an event's record. They are the stored format: a field may be added, never changed."""

import zlib
from datetime import UTC, datetime
from typing import NamedTuple, TypeAlias

import orjson

from tercet.schema.event_types.base import EventData
from tercet.schema.event_types.calls import (
    AnswersWith,
    CallPlace,
    ChildEnded,
    ChildQueued,
    ChildSpent,
    ChildStarted,
    Leftover,
    PermissionAsked,
    PermissionReplied,
    SignalReceived,
    ToolCalled,
    ToolFailed,
    ToolParked,
    ToolPaused,
    ToolResumed,
    ToolRetried,
    ToolStarted,
    ToolStepEnded,
    ToolStepStarted,
    ToolStopping,
    ToolSucceeded,
    ToolWoken,
    WakeReason,
)
from tercet.schema.event_types.history import (
    CompactionContinued,
    CompactionEnded,
    CompactionFailed,
    CompactionRequested,
    CompactionSkipped,
    CompactionStarted,
    ContentWithheld,
    ContextUpdated,
    MessageCopied,
    OutputCopied,
    Reverted,
)
from tercet.schema.event_types.session import (
    Created,
    PromptAdmitted,
    PromptCancelled,
    PromptDue,
    PromptPromoted,
    ScheduleCreated,
    ScheduleDeleted,
    ScheduleFired,
    StatusChanged,
    StopRequested,
    Updated,
)
from tercet.schema.event_types.steps import (
    AnswerAccepted,
    CallEnded,
    ProbeEnded,
    ProbeStarted,
    RecoveryExhausted,
    RetryDue,
    RetryScheduled,
    StepDelayed,
    StepEnded,
    StepFailed,
    StepInterrupted,
    StepRecovered,
    StepStarted,
)
from tercet.schema.json import JsonObject
from tercet.schema.values import Event

PREFIX = "session."
TOOL_INTERRUPTED = "Tool execution interrupted"
STEP_UNKNOWN = "Provider Step outcome unknown after server restart"


EVENT_TYPES: dict[tuple[str, int], type[EventData]] = {
    (kind.tag, kind.version): kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, EventData) and kind is not EventData
}
WithOutput: TypeAlias = ToolSucceeded | ToolFailed | OutputCopied


class Record(NamedTuple):
    """An event as it is stored. Its data is encoded once, for the log and for every subscriber."""

    session_id: str
    seq: int
    id: str
    tag: str
    version: int
    time: str
    data: str

    def checksum(self) -> int:
        return zlib.crc32(" ".join(map(str, self)).encode())

    def event(self) -> Event:
        return Event(self.id, self.session_id, self.seq, PREFIX + self.tag, self.time, orjson.loads(self.data))

    def wire(self) -> JsonObject:
        """The event's wire form, for `orjson.dumps`."""
        return {
            "id": self.id,
            "session_id": self.session_id,
            "seq": self.seq,
            "type": PREFIX + self.tag,
            "time": self.time,
            "data": orjson.Fragment(self.data),
        }


def timestamp(time: datetime | None = None) -> str:
    """A time, or now, in RFC 3339. All timestamps have one length, so that they sort as text."""
    return (time or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="microseconds")[:-6] + "Z"
