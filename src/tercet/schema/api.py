"""The session interface, and the one implementation that the embedded runtime and the client share."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, Protocol, overload

from tercet.schema.ids import MessageId, SessionId, SignalId
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import FilePart, ImagePart
from tercet.schema.money import Budget
from tercet.schema.values import (
    Delivery,
    Delta,
    Event,
    EventPage,
    Grant,
    Listing,
    Match,
    MessagePage,
    Outcome,
    OutputPage,
    PendingInput,
    PermissionReply,
    PermissionRequest,
    Preview,
    Receipt,
    Restoration,
    Schedule,
    Session,
    SessionPage,
    Status,
    Update,
    Wait,
    WaitKind,
)
from tercet.schema.verbs import Transport, Verb, verb


class SessionHandle(Protocol):
    """A session, by its id.

    Cancelling a call never stops the session's work. A cancelled write is either committed whole or not at all.
    """

    @property
    def id(self) -> str: ...

    @verb("session.get", "read")
    async def get(self) -> Session:
        """The session as it stands."""

    @verb("session.update", "write")
    async def update(
        self,
        *,
        title: str | None = None,
        agent: str | None = None,
        model: str | None = None,
        metadata: JsonObject | None = None,
        budget: Budget | None = None,
    ) -> Session:
        """Changes what is given, from the next step. `metadata` and `budget` are replaced whole."""

    @verb("session.delete", "writes")
    async def delete(self) -> None:
        """Interrupts the session, then removes it with its whole log. Its descendants go too."""

    @verb("session.prompt", "prompt", new_id=MessageId)
    async def prompt(
        self,
        text: str,
        *,
        id: str | None = None,
        delivery: Delivery = "steer",
        resume: bool = True,
        images: Sequence[ImagePart] = (),
        metadata: JsonObject | None = None,
        at: datetime | None = None,
        files: Sequence[FilePart] = (),
        tools: Sequence[JsonObject] = (),
    ) -> Receipt:
        """Sends a message to the agent, and returns once it is saved. `wait` gives the answer.

        Args:
            id: `msg_` and up to 120 more characters. With one, sending the same prompt again is safe.
            delivery: `steer` joins the work under way before its next step; `queue` waits until that work is done.
            resume: If false, the message is only saved, and goes along with the session's next work.
            metadata: A small JSON object, which is shown on the message and which tools can read.
            at: A time with its zone. The message is saved now, and joins the queue then.
            files: PDFs and text files.
            tools: Tools that the caller runs itself, until the next prompt: each a `name`, a `description` and
                `parameters`. A call of one waits for a signal with the call's id as its name.

        Raises:
            Conflict: The id was used for another session, text, delivery, metadata or time.
            LimitExceeded: The prompt is too large, or too many are pending.
        """

    @verb("session.wait", "wait", repeatable=True)
    async def wait(self, input_id: str | None = None) -> Outcome:
        """Waits for an input's outcome or, without one, until the session is idle or failed."""

    @verb("session.resume", "work")
    async def resume(self) -> Outcome:
        """Runs held inputs and unanswered history, or joins the work under way, and waits for its end."""

    @verb("session.interrupt", "write", result_field="interrupted")
    async def interrupt(self, *, drop_pending: bool = False) -> bool:
        """Stops the work and holds the pending inputs, or drops them. Returns whether there was work to stop.

        Parked calls fail, and their children are interrupted. Schedules stay, as do undropped inputs for later.
        """

    @verb("session.compact", "work")
    async def compact(self) -> Outcome:
        """Replaces older history with a summary, for the model only, and waits for that. `interrupt` stops it."""

    @verb("session.fork", "writes", new_id=SessionId)
    async def fork(self, *, before: str | None = None, id: str | None = None) -> "SessionHandle":
        """Makes an idle session with this one's settled history, owner and metadata, and what is left of its budget.

        Args:
            before: The id of a user message. It and all after it are left out.
            id: The new session's. With one, asking again gives the same fork.
        """

    @verb("session.revert", "writes", repeatable=True)
    async def revert(self, *, before: str, files: bool = False) -> Restoration:
        """Takes a user message and all after it out of the history. It can be repeated until the next prompt runs.

        Args:
            files: Also puts back what `write` and `edit` have changed since, unless someone else has changed it too.

        Raises:
            Conflict: The session is running or waiting.
        """

    @verb("session.messages", "read")
    async def messages(self, *, after: int = 0, limit: int = 100) -> MessagePage:
        """The transcript after a sequence number."""

    @verb("session.events", "read")
    async def events(self, *, after: int = 0, limit: int = 100) -> EventPage:
        """The log after a sequence number."""

    @overload
    def subscribe(self, *, after: int = 0) -> AbstractAsyncContextManager[AsyncIterator[Event | Delta]]: ...

    @overload
    def subscribe(self, *, after: int = 0, progress: bool) -> AbstractAsyncContextManager[AsyncIterator[Update]]: ...

    def subscribe(
        self, *, after: int = 0, progress: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[Update]]:
        """Each event after a sequence number, once and in order, and the live text between them.

        With `progress`, tools' live output comes too.
        """

    @verb("input.list", "read", result_field="inputs")
    async def inputs(self) -> tuple[PendingInput, ...]:
        """The pending inputs, oldest first."""

    @verb("input.cancel", "write", repeatable=True)
    async def cancel_input(self, id: str) -> None:
        """Cancels a pending input. Raises `Conflict` once it is promoted."""

    @verb("session.output", "read")
    async def output(self, call_id: str, *, offset: int = 0, limit: int = 50_000) -> OutputPage:
        """Pages through a tool's output that was cut for the model."""

    @verb("session.signal", "write", new_id=SignalId, result_field="delivered")
    async def signal(self, name: str, value: Json = None, *, id: str | None = None) -> bool:
        """Ends the oldest wait of that name, or is kept for the next. Returns whether a wait has taken it.

        Args:
            id: Any text of up to 256 bytes, such as a webhook's own id. With one, sending it again is harmless.

        Raises:
            Conflict: The id was used for another name or value.
            LimitExceeded: The value is too large, or 1,000 signals are kept.
        """

    @verb("session.resolve_call", "writes")
    async def resolve_call(
        self, call_id: str, *, output: str | None = None, error: str | None = None, retry: bool = False
    ) -> None:
        """Settles a call that waits as unknown: says what it gave, says how it failed, or runs it again under its key.

        Give one of the three. The first answer wins: a later one raises `Conflict`.
        """

    @verb("schedule.create", "write", repeatable=True)
    async def schedule(self, text: str, *, id: str, cron: str, timezone: str = "UTC") -> Schedule:
        """Queues a prompt at each time that a cron expression names. It replaces a schedule that has the same id."""

    @verb("schedule.list", "read", result_field="schedules")
    async def schedules(self) -> tuple[Schedule, ...]:
        """The session's schedules, oldest first."""

    @verb("schedule.delete", "write")
    async def unschedule(self, id: str) -> None:
        """Ends a schedule. A prompt that it has already queued stays."""


class Sessions(Protocol):
    """Somewhere that sessions live: a runtime in this process, or a client of a gateway."""

    @verb("session.create", "write", new_id=SessionId)
    async def create_session(
        self,
        id: str | None = None,
        *,
        title: str | None = None,
        agent: str | None = None,
        model: str | None = None,
        directory: str | None = None,
        workspace: str | None = None,
        owner: str | None = None,
        metadata: JsonObject | None = None,
        budget: Budget | None = None,
        history: Sequence[JsonObject] = (),
    ) -> SessionHandle:
        """Creates a session, or adopts unchanged the one that has this id. Its `budget` replaces its agent's.

        `history` is earlier turns to start from, as Chat Completions messages. Nothing in it is run.

        Raises:
            Conflict: `owner` is given, and the session that has this id is not that owner's.
        """

    def session(self, id: str) -> SessionHandle:
        """A handle on a session. Its calls raise `NotFound` if there is none."""

    @verb("session.list", "read")
    async def list_sessions(
        self,
        *,
        cursor: str | None = None,
        limit: int = 100,
        status: Status | None = None,
        owner: str | None = None,
        metadata: JsonObject | None = None,
        parent: str | None = None,
    ) -> SessionPage:
        """Sessions, newest first. One matches `metadata` if it has each of those keys with that value.

        Without `parent`, children are left out.
        """

    @verb("session.search", "read", result_field="matches")
    async def search(
        self, text: str, *, owner: str | None = None, cursor: str | None = None, limit: int = 50
    ) -> Listing[Match]:
        """The titles, prompts and answers that have all of these words, newest first. Case and accents do not matter.

        If the result has a `cursor`, pass it to get the next page.
        """

    @verb("permission.list", "read", result_field="requests")
    async def permission_requests(
        self, session_id: str | None = None, *, cursor: str | None = None, limit: int = 1000
    ) -> Listing[PermissionRequest]:
        """The calls that wait for approval, oldest first. Those of a session include its descendants'.

        If the result has a `cursor`, pass it to get the next page.
        """

    @verb("permission.reply", "writes")
    async def reply_permission(
        self,
        id: str,
        reply: PermissionReply,
        *,
        message: str | None = None,
        arguments: JsonObject | None = None,
        by: str | None = None,
        family: bool = False,
    ) -> None:
        """Answers a request. The first reply wins: a later one raises `Conflict`.

        Args:
            message: Tells the model why it was rejected. Without one, a rejection stops the work.
            arguments: With `once`, the call runs with these in place of the model's, and the model is told.
            by: Who answered, for the log.
            family: With `always`, it covers the patterns that the request's `Preview` has as `family`.
        """

    @verb("permission.preview", "read")
    async def preview_permission(self, id: str) -> Preview:
        """What an open request would do to a file, and what a reply of `always` would cover."""

    @verb("wait.list", "read", result_field="waits")
    async def waits(
        self,
        session_id: str | None = None,
        *,
        kind: WaitKind | None = None,
        cursor: str | None = None,
        limit: int = 1000,
    ) -> Listing[Wait]:
        """The parked calls, oldest first. If the result has a `cursor`, pass it to get the next page."""

    @verb("grant.list", "read", result_field="grants")
    async def grants(self, *, owner: str | None = None, cursor: str | None = None, limit: int = 1000) -> Listing[Grant]:
        """What replies of `always` have allowed. If the result has a `cursor`, pass it to get the next page."""

    @verb("grant.revoke", "write")
    async def revoke_grant(self, id: str) -> None:
        """Takes a grant back, so that such calls ask again."""


class Sender:
    """Sends the verbs of a class over a transport."""

    _transport: Transport
    _subject: tuple[str, ...] = ()
    """The arguments that go before each call's own."""

    async def _send(self, verb: Verb, arguments: tuple[object, ...], options: dict[str, object]) -> Any:
        result = await self._transport.call(verb, verb.params(*self._subject, *arguments, **options))
        return self._handle(result.id) if verb.gives_handle else result

    def _handle(self, id: str) -> SessionHandle:
        # To mypy a protocol's empty method is abstract, though `verb` has given it a body.
        return Handle(self._transport, id)  # type: ignore[abstract]


class Handle(Sender, SessionHandle):
    """It holds an id and nothing else of the session, so it never goes stale."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport, self._subject = transport, (SessionId.check(id, "session_id"),)

    @property
    def id(self) -> str:
        return self._subject[0]

    def __repr__(self) -> str:
        return f"<session {self.id}>"

    def subscribe(self, *, after: int = 0, progress: bool = False) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        return self._transport.subscribe(self.id, after, progress)


class Handles(Sender, Sessions):
    def session(self, id: str) -> SessionHandle:
        """A handle on a session. Its calls raise `NotFound` if there is none."""
        return self._handle(id)
