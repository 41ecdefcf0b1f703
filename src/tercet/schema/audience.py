"""What each audience is shown. The operator sees everything. This module decides for users and for models.

For a user it is closed by default: a field that `SHOWN` does not list is blanked, and so is every field of a class that
it does not list. A new field or event therefore leaks nothing until someone adds it here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs

from tercet.schema import approvals, codec, events, history, messages, money, updates, values
from tercet.schema.errors import EffectUnknown, TercetError, Unavailable, WaitEnded
from tercet.schema.events import Record
from tercet.schema.messages import Failure, Message, TextPart

T = TypeVar("T")

WITHHELD = "[Only the operator can read this.]"
UNAVAILABLE = "this cannot be done now: try again later, or tell the operator"

_OWN_WORDS = ("interrupted", "unknown", "tool", "budget_exhausted", "repeating", "recovery_exhausted")
"""The types of failure whose messages quote nothing from outside, or only what a model is shown of a call."""
_CAUSES = {
    "rate_limit": "The model is busy",
    "server": "The model did not answer",
    "connection": "The model did not answer",
    "stall": "The model did not answer",
    "context_overflow": "The conversation is too long for the model",
    "invalid_request": "The model refused the request",
    "policy": "The model's provider stopped the work for safety",
    "invalid_output": "The model gave no valid answer",
    "no_model": "The agent has no model",
    "agent_missing": "The session waits for its agent",
}

_FIELDS: dict[type, str] = {
    values.Session: "id title agent model directory workspace status seq usage error created_at updated_at owner "
    "metadata parent_id waiting_for rate_limited total_usage cost total_cost budget forked_from children",
    values.Children: "queued running completed failed",
    values.Receipt: "id session_id delivery admitted_seq duplicate",
    values.Outcome: "status text message_id error reason value",
    values.PendingInput: "id text delivery held cut at",
    values.PermissionRequest: "id session_id call_id tool arguments repeats once_only owner asked_at until",
    values.Wait: "session_id call_id tool arguments kind name request until from_user",
    approvals.Grant: "id tool resource location owner family",
    approvals.Preview: "covers family path replaces old new diff problem",
    history.Restoration: "restored skipped",
    history.Skipped: "reason path call_id tool",
    history.Match: "session_id snippet message_id title",
    values.OutputPage: "text offset length more",
    values.SessionPage: "sessions cursor",
    values.MessagePage: "messages more",
    values.EventPage: "events more",
    updates.Delta: "session_id message_id kind offset text",
    updates.Progress: "session_id call_id text",
    updates.Synced: "session_id seq",
    messages.Message: "id seq role parts synthetic finish error usage model metadata scheduled cost files created_at",
    messages.TextPart: "text id type",
    messages.ReasoningPart: "text type",
    messages.ImagePart: "media_type data type",
    messages.FilePart: "media_type data name type",
    messages.ToolPart: "id name arguments status output error type files",
    messages.Usage: "input_tokens output_tokens cache_read_tokens cache_write_tokens estimated_tokens",
    money.Budget: "cost tokens steps",
    events.Created: "agent model directory model_pinned title workspace owner metadata parent_id depth budget "
    "forked_from forked_before",
    events.Updated: "title agent model model_pinned metadata budget",
    events.StatusChanged: "status stopped error held_through resumed retried",
    events.PromptAdmitted: "id text delivery images held synthetic metadata from_user at schedule_id files tools "
    "tool arguments",
    events.PromptDue: "id held",
    events.PromptPromoted: "id",
    events.PromptCancelled: "id",
    events.ScheduleCreated: "schedule_id next_at",
    events.ScheduleFired: "schedule_id next_at skipped",
    events.ScheduleDeleted: "schedule_id",
    events.StepStarted: "message_id model epoch last direct",
    events.CallEnded: "call_id message_id value error retried",
    events.StepEnded: "message_id finish parts usage final at_limit cut_in_a_row cost missed",
    events.AnswerAccepted: "message_id value",
    events.StepFailed: "message_id error parts usage cost",
    events.StepInterrupted: "message_id error parts usage cost",
    events.StepRecovered: "message_id attempt",
    events.RetryScheduled: "attempt delay_seconds error until limited_seconds",
    events.StepDelayed: "until limited_seconds",
    events.RecoveryExhausted: "attempts",
    events.ProbeStarted: "model",
    events.ProbeEnded: "usage error cost",
    events.ToolCalled: "call_id name arguments position idempotent repeats sequential durable answers_with background",
    events.ToolStarted: "call_id",
    events.ToolSucceeded: "call_id output cut files",
    events.ToolFailed: "call_id error cut unknown",
    events.ToolStopping: "call_id",
    events.StopRequested: "held_through",
    events.ToolRetried: "call_id attempt",
    events.ToolStepStarted: "call_id index name",
    events.ToolStepEnded: "call_id index error unknown",
    events.ToolParked: "call_id kind name request until interruptible from_user seconds total concurrency",
    events.ToolWoken: "call_id reason signal_seq",
    events.ToolPaused: "call_id",
    events.ToolResumed: "call_id",
    events.SignalReceived: "name",
    events.ChildStarted: "call_id child_id agent model text tool background",
    events.ChildQueued: "call_id child_id",
    events.ChildEnded: "call_id child_id outcome spent",
    events.ChildSpent: "child_id spent",
    events.PermissionAsked: "id call_id tool arguments resources repeats once_only until",
    events.PermissionReplied: "id call_id reply message arguments",
    events.ContextUpdated: "message_id",
    events.CompactionStarted: "model",
    events.CompactionContinued: "usage error attempt cost",
    events.CompactionFailed: "error usage cost",
    events.CompactionEnded: "message_id through_seq usage cost",
    events.ContentWithheld: "model",
    events.Reverted: "before from_seq message_seq regenerates unanswered clears_title",
    events.MessageCopied: "message asides",
    events.OutputCopied: "call_id cut",
}
SHOWN = {kind: frozenset(names.split()) for kind, names in _FIELDS.items()}
"""By class, the fields that a user sees."""


_SHOWN_WHOLE = {kind for kind in (updates.Delta, updates.Progress) if len(SHOWN[kind]) == len(attrs.fields(kind))}
"""They come with every tick, and hold only text and numbers."""


def for_user(value: T) -> T:
    """A result, an event or a live update, as a user may see it."""
    return value if type(value) in _SHOWN_WHOLE else cast(T, _shown(value))


def error_for_user(error: TercetError) -> str:
    """A refusal speaks of the caller's own request. A fault may name hosts, files and settings."""
    return UNAVAILABLE if isinstance(error, Unavailable) else str(error)


def public_failure(failure: Failure) -> Failure:
    """For a user, or for the model of a parent. A provider's own words may name a host, an account or a key."""
    if failure.type in _OWN_WORDS:
        return failure
    cause = _CAUSES.get(failure.type, "The work failed")
    return Failure(failure.type, f"{cause} ({failure.type}). The operator can see the details")


def is_for_model(error: BaseException) -> bool:
    """Whether a model may read the text of one of Tercet's exceptions. The kinds of `Unavailable` name the store."""
    if isinstance(error, Unavailable):
        return type(error) is Unavailable
    return isinstance(error, TercetError | EffectUnknown | WaitEnded)


def _shown(value: Any) -> Any:
    kind = type(value)
    if special := _SPECIAL.get(kind):
        return special(value)
    if isinstance(value, tuple):
        items = map(_shown, value)
        return values.Listing.of(items, value.cursor) if isinstance(value, values.Listing) else tuple(items)
    return _listed(value) if attrs.has(kind) else value


def _listed(value: Any) -> Any:
    kind, fields = type(value), {}
    shown = SHOWN.get(kind, ())
    for field in attrs.fields(kind):
        if field.name in shown:
            fields[field.name] = _shown(getattr(value, field.name))
        elif field.default is attrs.NOTHING:
            fields[field.name] = _blank(getattr(value, field.name))
    return kind(**fields)


def _blank(value: Any) -> Any:
    if attrs.has(kind := type(value)):
        return kind(**{each.name: _blank(getattr(value, each.name)) for each in attrs.fields(kind)})
    return kind()


def _message(message: Message) -> Any:
    """A system message is written for the model. It keeps its place, so that a page never ends empty."""
    if message.role == "system":
        parts = [TextPart(WITHHELD, part.id) for part in message.parts if isinstance(part, TextPart)]
        message = attrs.evolve(message, parts=tuple(parts))
    return _listed(message)


def _wait(wait: values.Wait | events.ToolParked) -> Any:
    """What a call asks is for whoever must answer."""
    return _listed(wait if wait.from_user else attrs.evolve(wait, request=None))


def _record(record: Record) -> Record:
    kind = events.EVENT_TYPES.get((record.tag, record.version))
    data = codec.encode(_shown(codec.decode(record.data, kind))) if kind else "{}"
    return Record(record.session_id, record.seq, record.id, record.tag, record.version, record.time, data)


def _event(event: values.Event) -> values.Event:
    tag = event.type.removeprefix(events.PREFIX)
    return _record(Record(event.session_id, event.seq, event.id, tag, 1, event.time, codec.encode(event.data))).event()


_SPECIAL: dict[type, Callable[[Any], Any]] = {
    Failure: public_failure,
    Message: _message,
    values.Wait: _wait,
    events.ToolParked: _wait,
    Record: _record,
    values.Event: _event,
}
