"""What one subscriber has been sent of the live output of a session that runs on another node.

That output and the log come by different ways. Each piece carries the length of the log when it was sent, by which it
is put back in its place.
"""

from collections import deque

import orjson

from tercet.actors.session.live import LiveText
from tercet.schema import events
from tercet.schema.events import Record
from tercet.schema.updates import Delta, Progress

MAX_PROGRESS_PIECES = 256
_CALL_ENDS = (events.ToolSucceeded.tag, events.ToolFailed.tag)
_STEPS_KEPT = (events.StepEnded.tag, events.StepInterrupted.tag)


class RelayedOutput:
    def __init__(self, after: int) -> None:
        self.node, self.live = "", LiveText("", 0)
        self._lengths = dict.fromkeys(self.live.chunks, 0)
        self._progress: deque[tuple[int, Progress]] = deque(maxlen=MAX_PROGRESS_PIECES)
        self._stale_text_before = self._stale_progress_before = after

    def add_text(self, seq: int, started_seq: int, delta: Delta) -> bool:
        """Returns false if text before it is missing."""
        if seq < self._stale_text_before or started_seq < self.live.started_seq:
            return True
        if started_seq > self.live.started_seq:
            self.live, self._lengths = LiveText(delta.message_id, started_seq), dict.fromkeys(self._lengths, 0)
        if (known := self._lengths[delta.kind] - delta.offset) >= 0 and (fresh := delta.text[known:]):
            self.live.chunks[delta.kind].append(fresh)
            self._lengths[delta.kind] += len(fresh)
        return known >= 0

    def add_progress(self, seq: int, progress: Progress) -> None:
        self._progress.append((seq, progress))

    def progress_before(self, seq: int) -> list[Progress]:
        """Leaves out what the end of a call has overtaken."""
        due = []
        while self._progress and self._progress[0][0] < seq:
            due.append(self._progress.popleft())
        return [progress for sent_at, progress in due if sent_at >= self._stale_progress_before]

    def reach(self, record: Record) -> None:
        """A step's end often overtakes the last of its text, which is then taken from the event."""
        if record.tag in _CALL_ENDS:
            self._stale_progress_before = record.seq
        elif record.tag in _STEPS_KEPT and (step := orjson.loads(record.data))["message_id"] == self.live.message_id:
            for kind, chunks in self.live.chunks.items():
                whole = "".join(part["text"] for part in step.get("parts", ()) if part["type"] == kind)
                if whole.startswith("".join(chunks)):
                    delta = Delta(record.session_id, self.live.message_id, kind, 0, whole)
                    self.add_text(record.seq, self.live.started_seq, delta)
