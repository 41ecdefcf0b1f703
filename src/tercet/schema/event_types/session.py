"""The events of a session itself, and of its inputs and schedules."""

from typing import Literal

from attrs import frozen

from tercet.schema.event_types.base import EventData
from tercet.schema.json import JsonObject
from tercet.schema.messages import Failure, FilePart, ImagePart
from tercet.schema.money import Budget
from tercet.schema.values import Delivery, Status


@frozen
class Created(EventData):
    """A pinned model was chosen for this session. Any other follows the agent's.

    `parent_log_id` and `root_log_id` are the ids of those sessions' first events, and `depth` counts the ancestors.
    A fork draws on `accounts`. Only release 0.2 wrote `share`, and nothing reads it.
    With `by_user`, a gateway's user has made it, and not the application.
    `setup` has the options that it does not go on without.
    """

    tag = "created"
    agent: str
    model: str
    directory: str
    model_pinned: bool = False
    title: str | None = None
    workspace: str | None = None
    owner: str | None = None
    metadata: JsonObject | None = None
    parent_id: str | None = None
    parent_log_id: str | None = None
    depth: int = 0
    budget: Budget | None = None
    share: Budget | None = None
    forked_from: str | None = None
    forked_before: str | None = None
    root_log_id: str | None = None
    by_user: bool = False
    setup: dict[str, str] | None = None
    retries: int = 0
    """How often a child tries its task again before its parent hears of a failure."""
    accounts: tuple[str, ...] = ()


@frozen
class Updated(EventData):
    tag = "updated"
    title: str | None = None
    agent: str | None = None
    model: str | None = None
    model_pinned: bool = False
    metadata: JsonObject | None = None
    budget: Budget | None = None
    setup: dict[str, str] | None = None


@frozen
class StatusChanged(EventData):
    """`stopped` ends the work without an answer, and holds the pending inputs admitted up to `held_through`.

    `resumed` lets go of every held input, and continues a history that is unanswered. `waiting` with an `error` says
    that no process has the session's agent.
    """

    tag = "status"
    status: Status
    stopped: Literal["interrupted", "failed"] | None = None
    error: Failure | None = None
    held_through: int = 0
    resumed: bool = False
    retried: bool = False
    """A child goes on from this failure, and does not report it."""


@frozen
class StopRequested(EventData):
    """An interrupt that some calls outlast. The work ends with the last of them, and no step starts before."""

    tag = "stop.requested"
    held_through: int


@frozen(slots=False)
class PromptAdmitted(EventData):
    """`from_user` marks metadata that a gateway's user supplied. With `at`, it is not pending until `prompt.due`.

    With `tool`, it makes that one call, and asks no model.
    """

    tag = "prompt.admitted"
    id: str
    text: str
    delivery: Delivery
    images: tuple[ImagePart, ...] = ()
    held: bool = False
    synthetic: bool = False
    metadata: JsonObject | None = None
    from_user: bool = False
    at: str | None = None
    schedule_id: str | None = None
    files: tuple[FilePart, ...] = ()
    tools: tuple[JsonObject, ...] = ()
    tool: str | None = None
    arguments: JsonObject | None = None


@frozen
class PromptDue(EventData):
    """An input joins the end of the queue: one for later, or a schedule's that was held."""

    tag = "prompt.due"
    id: str
    held: bool = False


@frozen
class PromptPromoted(EventData):
    tag = "prompt.promoted"
    id: str


@frozen
class PromptCancelled(EventData):
    tag = "prompt.cancelled"
    id: str


@frozen
class ScheduleCreated(EventData):
    """It replaces one that has the same id."""

    tag = "schedule.created"
    schedule_id: str
    text: str
    cron: str
    timezone: str
    next_at: str
    tool: str | None = None
    arguments: JsonObject | None = None


@frozen
class ScheduleFired(EventData):
    """Its prompt follows, unless the last one is still pending."""

    tag = "schedule.fired"
    schedule_id: str
    next_at: str
    skipped: bool = False


@frozen
class ScheduleDeleted(EventData):
    tag = "schedule.deleted"
    schedule_id: str
