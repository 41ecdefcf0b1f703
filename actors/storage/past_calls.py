"""The calls that a stretch of a log has started, and how each ended. Reverts and offers go by them."""

from typing import Literal

from attrs import Factory, define, evolve

from tercet.actors.storage import log
from tercet.actors.storage.engines.database import Sql
from tercet.schema import events
from tercet.schema.calls import FINAL_ANSWER, fingerprint
from tercet.schema.json import JsonObject
from tercet.schema.messages import ToolPart

_CALL_EVENTS = (
    events.ToolCalled,
    events.PermissionReplied,
    events.ToolStarted,
    events.ToolStepStarted,
    events.ToolParked,
    events.ToolSucceeded,
    events.ToolFailed,
    events.ChildStarted,
    events.MessageCopied,
)


@define
class PastCall:
    """Of a built-in tool's arguments only `path` is kept, because the others may hold whole files."""

    seq: int
    data: events.ToolCalled
    is_copy: bool = False
    arguments: JsonObject = Factory(dict)
    key: str = ""
    fingerprints: set[str] = Factory(set)
    children: list[str] = Factory(list)
    end: Literal["succeeded", "unknown", "partial", "failed"] | None = None
    has_steps: bool = False
    is_undone: bool = False
    has_parked_undone: bool = False
    """A person may yet settle it as a success, and that does not redo its steps."""

    @property
    def may_stand(self) -> bool:
        """Whether it may have had an effect that a repeat would double."""
        return self.end != "failed" and not (self.data.idempotent or self.data.builtin or self.data.answers_with)

    def runs_with(self, arguments: JsonObject, key: str | None, without_defaults: str | None) -> None:
        if self.data.builtin:
            arguments = {name: value for name, value in arguments.items() if name == "path"}
        self.arguments, self.key = arguments, key or self.data.call_id
        self.fingerprints |= {fingerprint(self.data.name, arguments), *filter(None, [without_defaults])}


def standing(sql: Sql, session_id: str, seqs: range) -> list[PastCall]:
    return [call for call in started(sql, session_id, seqs) if call.may_stand]


def started(sql: Sql, session_id: str, seqs: range) -> list[PastCall]:
    return [call for call in asked(sql, session_id, seqs) if call.end]


def reported_children(sql: Sql, session_id: str, seqs: range) -> list[str]:
    """The children of the background calls whose results reached the model in a stretch of the log."""
    statement = (
        "SELECT admitted_seq FROM session_input "
        "WHERE session_id = ? AND synthetic = 1 AND promoted_seq >= ? AND promoted_seq < ? ORDER BY admitted_seq"
    )
    # A result is admitted straight after its child's end.
    return [
        end.data.child_id
        for (seq,) in list(sql.execute(statement, (session_id, seqs.start, seqs.stop)))
        for end in log.read(sql, session_id, range(seq - 1, seq), [events.ChildEnded])
        if isinstance(end.data, events.ChildEnded)
    ]


def asked(sql: Sql, session_id: str, seqs: range) -> list[PastCall]:
    """A call that never started has no `end`."""
    calls: dict[str, PastCall] = {}

    def add(seq: int, data: events.ToolCalled) -> PastCall:
        calls[data.call_id] = call = PastCall(seq, evolve(data, arguments={}))
        call.runs_with(data.arguments, data.idempotency_key, data.fingerprint)
        return call

    for seq, _, _, data in log.read(sql, session_id, seqs, _CALL_EVENTS):
        call = calls.get(getattr(data, "call_id", ""))
        match data:
            case events.ToolCalled():
                add(seq, data)
            case events.MessageCopied():
                for part in data.message.parts:
                    if isinstance(part, ToolPart) and part.name != FINAL_ANSWER:
                        call = add(seq, events.ToolCalled(part.id, part.name, part.arguments, 0))
                        call.is_copy, call.end = True, "succeeded" if part.status == "succeeded" else "failed"
            case events.PermissionReplied() if call and data.arguments is not None:
                call.runs_with(data.arguments, data.idempotency_key, data.fingerprint)
            case events.ToolStarted() if call:
                call.end = "unknown"
            case events.ToolStepStarted() if call:
                call.has_steps, call.has_parked_undone = True, False
            case events.ToolParked() if call:
                call.has_parked_undone = data.left is not None and data.left.undone
            case events.ChildStarted() if call:
                call.children.append(data.child_id)
            case events.ToolSucceeded() if call:
                call.end, call.is_undone = "succeeded", call.has_parked_undone
            case events.ToolFailed() if call and call.end and not data.unknown:
                call.end = "partial" if call.has_steps or call.children else "failed"
                call.is_undone = data.undone
    return list(calls.values())
