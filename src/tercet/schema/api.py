"""The session interface, and the one implementation that the embedded runtime and the client share."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from tercet.schema.approvals import Grant, Preview
from tercet.schema.history import Match
from tercet.schema.ids import SessionId
from tercet.schema.json import JsonObject
from tercet.schema.money import Budget
from tercet.schema.session_handle import SessionHandle
from tercet.schema.values import (
    Listing,
    PermissionReply,
    PermissionRequest,
    SessionPage,
    Status,
    Wait,
    WaitKind,
)
from tercet.schema.verbs import Transport, verb


class Sessions(Protocol):
    """What a `Runtime` and a `Client` have in common. Code that takes this type works with either.

    Cancelling a call never stops a session's work, and a cancelled write is either saved whole or not at all. Any call
    may raise `InvalidParams` for a wrong argument, and `Unavailable` while the store or the gateway cannot be reached.
    """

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
        """Creates a session. If one has this id already, it returns that one unchanged.

        Args:
            id: `ses_` and up to 120 of `A-Z a-z 0-9 _ . : -`. By default a new one is made.
            title: A name for people to read, of up to 4,096 bytes.
            agent: The agent's name. By default it is the runtime's first.
            model: A model string, such as `openai/NAME`, in place of the agent's model.
            directory: Where file and shell tools work. By default it is the runtime's `directory`.
            workspace: The name of a remote workspace, in which those tools then work.
            owner: Whose session it is, in up to 256 bytes. It never changes.
            metadata: A JSON object of up to 16 KiB, which tools can read and `list_sessions` can filter by.
            budget: The most that the session may use, in place of its agent's budget.
            history: Earlier turns to start from, as Chat Completions messages. Nothing in them is run.

        Returns:
            A handle on the session.

        Raises:
            Conflict: The session that has this id is not `owner`'s, or a user has made it and no `owner` is given.
        """

    def session(self, id: str) -> SessionHandle:
        """Returns a handle on a session, without looking it up. Its calls raise `NotFound` if there is none.

        Args:
            id: The session's id.
        """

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
        """Returns a page of sessions, newest first.

        Args:
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.
            status: Only those with this status.
            owner: Only this owner's.
            metadata: Only those whose metadata has each of these keys with that value.
            parent: Only the subagents' sessions that this one has started. Without it, all such are left out.
        """

    @verb("session.search", "read", result_field="matches")
    async def search(
        self, text: str, *, owner: str | None = None, cursor: str | None = None, limit: int = 50
    ) -> Listing[Match]:
        """Finds the titles, prompts and answers that have all of some words, newest first.

        Args:
            text: The words. Case and accents do not matter, and nothing is read as query syntax.
            owner: Only in this owner's sessions.
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.

        Returns:
            A tuple of matches, whose attribute `cursor` is set if more follow.
        """

    @verb("permission.list", "read", result_field="requests")
    async def permission_requests(
        self, session_id: str | None = None, *, cursor: str | None = None, limit: int = 1000
    ) -> Listing[PermissionRequest]:
        """Returns the tool calls that wait for approval, oldest first.

        Args:
            session_id: Only those of this session and its subagents.
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.

        Returns:
            A tuple of requests, whose attribute `cursor` is set if more follow.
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
        """Approves or rejects a tool call that waits for approval.

        Args:
            id: The request's id.
            reply: `once` runs the call. `always` also allows such calls from now on, for this directory and owner.
                `reject` fails it.
            message: Tells the model why it was rejected. Without one, a rejection stops the work.
            arguments: With `once`, the call runs with these in place of the model's, and the model is told.
            by: Who answered, for the log.
            family: With `always`, it covers the patterns that the request's `Preview` has as `family`.

        Raises:
            NotFound: There is no such request.
            Conflict: It has been answered or withdrawn. The first reply wins.
            InvalidParams: The tool cannot take `arguments`, or must be approved each time. The request stays open.
        """

    @verb("permission.preview", "read")
    async def preview_permission(self, id: str) -> Preview:
        """Shows what a call that waits for approval would do to a file, and what a reply of `always` would allow.

        Args:
            id: The request's id.

        Raises:
            NotFound: There is no such request.
            Conflict: It has been answered or withdrawn.
        """

    @verb("wait.list", "read", result_field="waits")
    async def waits(
        self,
        session_id: str | None = None,
        *,
        kind: WaitKind | None = None,
        cursor: str | None = None,
        limit: int = 1000,
    ) -> Listing[Wait]:
        """Returns the tool calls that are waiting for something, oldest first.

        Args:
            session_id: Only those of this session and its subagents.
            kind: Only those that wait for this.
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.

        Returns:
            A tuple of waits, whose attribute `cursor` is set if more follow.
        """

    @verb("grant.list", "read", result_field="grants")
    async def grants(self, *, owner: str | None = None, cursor: str | None = None, limit: int = 1000) -> Listing[Grant]:
        """Returns what replies of `always` have allowed.

        Args:
            owner: Only what is allowed in this owner's sessions.
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.

        Returns:
            A tuple of grants, whose attribute `cursor` is set if more follow.
        """

    @verb("grant.revoke", "write")
    async def revoke_grant(self, id: str) -> None:
        """Takes back what a reply of `always` allowed, so that such calls ask again.

        Args:
            id: The grant's id.

        Raises:
            NotFound: There is no such grant.
        """


class Sender:
    """What the methods that `verb` makes need of their object."""

    _transport: Transport
    _subject: tuple[str, ...] = ()
    """The arguments that go before each call's own."""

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
        """Returns a handle on a session, without looking it up. Its calls raise `NotFound` if there is none.

        Args:
            id: The session's id.
        """
        return self._handle(id)
