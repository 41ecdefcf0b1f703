"""The upkeep of a store, which works the same in this process and through a gateway.

Long work comes in pages. Pass each page's `cursor` to the next call, until a page has none.
"""

from typing import Protocol

from attrs import frozen

from tercet.schema.api import Handles, Sender
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.events import CallPlace, SignalReceived
from tercet.schema.feed import Feeds
from tercet.schema.json import JsonObject
from tercet.schema.owners import Metering
from tercet.schema.values import Session
from tercet.schema.verbs import verb

MAX_LOG_BYTES = 256 * 2**20
TOO_LONG_REMEDY = "split it after lines whose status is idle, and import the parts in order"


@frozen
class CheckPage:
    """Each problem is one line of text. The counts are of what this page has checked."""

    problems: tuple[str, ...]
    sessions: int
    events: int
    cursor: str | None = None


@frozen
class StartedCall:
    """An open call, with what its tool is given. The events at `places` make up its journal, if it has one."""

    session_id: str
    call_id: str
    agent: str
    tool: str
    arguments: JsonObject
    idempotency_key: str
    repeats: str | None = None
    owner: str | None = None
    metadata: JsonObject | None = None
    prompt_metadata: JsonObject | None = None
    places: tuple[CallPlace, ...] = ()


@frozen
class CallPage:
    calls: tuple[StartedCall, ...]
    cursor: str | None = None


@frozen
class JournalEvent:
    """`signal` is the one that it consumes."""

    seq: int
    tag: str
    data: JsonObject
    signal: SignalReceived | None = None


@frozen
class JournalPage:
    events: tuple[JournalEvent, ...]
    more: bool


@frozen
class PrunePage:
    """The ids of the sessions that were deleted, or would be. `kept` counts old ones whose trees are still in use."""

    deleted: tuple[str, ...]
    kept: int
    cursor: str | None = None


@frozen
class ExportPage:
    """The next stretch of a log in JSON Lines. It may end inside a line."""

    text: str
    cursor: str | None = None


@frozen
class Imported:
    """What `import_log` did.

    Attributes:
        session_id: The session that the log is of. Its descendants came with it.
        events: How many events the log has.
        added: How many of those were new to this store.
        interrupted: Whether the log ended in unfinished work, which was then stopped.
    """

    session_id: str
    events: int
    added: int
    interrupted: bool


class Maintenance(Sender):
    """All of it is safe while sessions run."""

    def __init__(self, sessions: Sender) -> None:
        self._transport = sessions._transport

    @verb("store.check", "wait", repeatable=True)
    async def check(self, *, cursor: str | None = None) -> CheckPage:
        """Verifies the store, and that its projections equal a replay of its logs. It writes nothing."""

    @verb("store.calls", "read")
    async def open_calls(self, *, cursor: str | None = None) -> CallPage:
        """The calls that have not ended, apart from those of tools that a prompt has declared."""

    @verb("store.journal", "read")
    async def journal(self, session_id: str, call_id: str, *, after: int = 0) -> JournalPage:
        """One call's events."""

    @verb("store.rebuild", "write", repeatable=True)
    async def rebuild(self, session_id: str) -> Session:
        """Makes a session's row and projections again from its log."""

    @verb("store.prune", "work")
    async def prune(self, before: str, *, dry_run: bool = False, cursor: str | None = None) -> PrunePage:
        """Deletes each tree of sessions that has nothing to come, and was last updated before an RFC 3339 time."""

    @verb("session.export", "read")
    async def export_log(self, session_id: str, *, cursor: str | None = None) -> ExportPage:
        """The logs of a session and its descendants, each as it stood when its first page was read."""

    async def import_log(self, log: bytes) -> Imported:
        """Replays an exported log, whole or not at all, and starts nothing. It can be repeated, also if cancelled."""
        return await self._transport.import_log(log)


class Erasing(Protocol):
    @verb("owner.erase", "writes", repeatable=True, result_field="sessions")
    async def erase(self, owner: str) -> int:
        """Removes an owner's sessions, grants, tokens, limits and notices, and the state that was set with `owner`.

        Their work is stopped and their connections end. Their usage stays, under no owner. When this returns, no file
        that Tercet keeps has their text; other nodes' caches follow within a minute. It rewrites a SQLite store, and
        other writes wait for that. If it is cut off, call it again.

        Args:
            owner: The `owner` of their sessions.

        Returns:
            How many sessions were removed, subagents' included.

        Raises:
            Conflict: One of their calls must not be stopped, or waits for `resolve_call`. Their tokens are revoked.
            Unavailable: The files could not be rewritten, as when another program is reading them.
        """


class HandlesAndLogs(Handles, Feeds, Erasing, Metering):
    async def export_log(self, session_id: str) -> bytes:
        """Returns the whole logs of a session and its subagents' sessions, for `import_log` to read into another store.

        Args:
            session_id: The session's id.

        Returns:
            JSON Lines in UTF-8, with the session's files and its tools' whole outputs.

        Raises:
            NotFound: There is no such session.
        """
        pages = [await Maintenance(self).export_log(session_id)]
        while cursor := pages[-1].cursor:
            pages.append(await Maintenance(self).export_log(session_id, cursor=cursor))
        return "".join(page.text for page in pages).encode()

    async def import_log(self, log: bytes | str) -> Imported:
        """Adds an exported session to this store, whole or not at all. It can be repeated, also if cancelled.

        Nothing starts by itself: unfinished work is interrupted, pending prompts are held, and schedules are ended.

        Args:
            log: What `export_log` gave.

        Raises:
            InvalidParams: A line cannot be read, or does not fit those before it. The message names the line.
            Conflict: The store has other events for this session, or uses one of the log's ids elsewhere.
            LimitExceeded: The log has over 256 MiB, or a session with over 100,000 events.
        """
        if not isinstance(log, bytes | str):
            raise InvalidParams(f"log must be what export_log gave, and not a {type(log).__name__}")
        return await self._transport.import_log(log if isinstance(log, bytes) else log.encode(errors="replace"))


def check_log_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise LimitExceeded(f"the log is over the limit of {MAX_LOG_BYTES:,} bytes: {TOO_LONG_REMEDY}")
