"""Carries live text and progress to subscribers on other nodes, in notifications. It writes nothing.

A node that has subscribers asks the session's owner for its output: after each commit that it sees, and after a gap.
The owner answers with the text so far, and goes on until its drain ends or a commit is left unanswered.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import orjson
import trio

from tercet.actors.session.followers import Subscription
from tercet.actors.session.live import LiveText, TextCursor
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.progress import MAX_PROGRESS_CHARACTERS
from tercet.actors.session.registry import LiveSessions
from tercet.actors.storage.engines.database import Sql
from tercet.schema.errors import Unavailable
from tercet.schema.updates import Delta, Progress
from tercet.supervision.cluster.placement import Clustered

PAUSE_SECONDS = 0.02
UNANSWERED_SECONDS = 5
PIECE_CHARACTERS = 1000
"""In JSON a character takes at most six bytes."""
MAX_NOTIFICATION_BYTES = 7800
_NOTIFY = "SELECT count(pg_notify(?, payload)) FROM json_array_elements_text(CAST(? AS json)) payload"


class _Watched:
    """A session of this node that another has asked for."""

    def __init__(self, session_id: str, seq: int) -> None:
        self.seq, self.cursor = seq, TextCursor(session_id)
        self.unanswered_since: float | None = None
        self.progress: dict[str, str] = {}


class Relay:
    def __init__(self, placement: Clustered, sessions: LiveSessions) -> None:
        self._node, self._database, self._store = placement.node, placement.database, sessions.services.store
        self._hub, self._drains = sessions.services.hub, sessions.drains
        self.watched: dict[str, _Watched] = {}
        self._asks: dict[str, list[Any]] = {}
        self._changed: dict[str, _Watched] = {}
        self._due = trio.Event()

    async def run(self) -> None:
        channel = await self._store.patiently(lambda: self._store.read(_private_channel))
        self._hub.relay = self
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._database.listen, channel, self._hear)
                while True:
                    await self._due.wait()
                    await self._send(channel)
                    await trio.sleep(PAUSE_SECONDS)
        finally:
            self._hub.relay = None

    def ask(self, subscription: Subscription, owner: str, seq: int) -> None:
        subscription.expect_from(owner)
        self._asks[subscription.key] = ["watch", subscription.key, seq, owner]
        self._due.set()

    def forget_ended(self) -> None:
        self.watched = {id: watched for id, watched in self.watched.items() if id in self._drains}

    def committed(self, change: Change) -> None:
        if watched := self.watched.get(change.state.id):
            watched.seq = change.state.seq
            watched.unanswered_since = watched.unanswered_since or trio.current_time()
            if change.state.claim.owner != self._node:
                del self.watched[change.state.id]

    def streamed(self, session_id: str) -> None:
        if watched := self.watched.get(session_id):
            if watched.unanswered_since and trio.current_time() > watched.unanswered_since + UNANSWERED_SECONDS:
                del self.watched[session_id]
            else:
                self._changed[session_id] = watched
                self._due.set()

    def progressed(self, progress: Progress) -> None:
        if watched := self.watched.get(progress.session_id):
            text = watched.progress.get(progress.call_id, "") + progress.text
            watched.progress[progress.call_id] = text[-MAX_PROGRESS_CHARACTERS:]
            self.streamed(progress.session_id)

    async def _send(self, channel: str) -> None:
        items = list(self._asks.values())
        for session_id, watched in self._changed.items():
            items += _output(session_id, watched, self._hub.live.get(session_id))
        self._asks, self._changed, self._due = {}, {}, trio.Event()
        if items:
            payloads = orjson.dumps(list(_notifications(self._node, items))).decode()
            with contextlib.suppress(Unavailable):
                await self._database.read(lambda sql: sql.execute(_NOTIFY, (channel, payloads)))

    def _hear(self, payload: str) -> None:
        if payload.startswith(f'["{self._node}"'):
            return
        sender, _, *items = orjson.loads(payload)
        for kind, session_id, seq, *rest in items:
            if kind == "watch":
                if rest == [self._node] and session_id in self._drains:
                    self._watch(session_id, seq)
                continue
            for each in self._hub.followers.get(session_id, ()):
                if not (isinstance(each, Subscription) and each.relayed and each.relayed.node == sender):
                    continue
                if kind == "progress":
                    each.take_relayed_progress(seq, Progress(session_id, *rest))
                elif not each.take_relayed_text(seq, rest[0], Delta(session_id, *rest[1:])):
                    self.ask(each, sender, seq)

    def _watch(self, session_id: str, seq: int) -> None:
        watched = self.watched.setdefault(session_id, _Watched(session_id, seq))
        watched.seq, watched.cursor, watched.unanswered_since = max(watched.seq, seq), TextCursor(session_id), None
        self.streamed(session_id)


def _output(session_id: str, watched: _Watched, live: LiveText | None) -> Iterator[list[Any]]:
    progress, watched.progress = watched.progress, {}
    for call_id, text in progress.items():
        for _, piece in _pieces(text):
            yield ["progress", session_id, watched.seq, call_id, piece]
    if live is not None:
        step = [max(watched.seq, live.started_seq), live.started_seq, live.message_id]
        for delta in watched.cursor.advance(live):
            for start, piece in _pieces(delta.text):
                yield ["text", session_id, *step, delta.kind, delta.offset + start, piece]


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    return ((start, text[start : start + PIECE_CHARACTERS]) for start in range(0, len(text), PIECE_CHARACTERS))


def _notifications(node: str, items: list[list[Any]]) -> Iterator[str]:
    """They are numbered, because the server drops one that is the same as another in its transaction."""
    groups, size = [list[orjson.Fragment]()], 0
    for item in map(orjson.dumps, items):
        if (size := size + len(item) + 1) > MAX_NOTIFICATION_BYTES:
            groups.append([])
            size = len(item)
        groups[-1].append(orjson.Fragment(item))
    return (orjson.dumps([node, number, *group]).decode() for number, group in enumerate(groups))


def _private_channel(sql: Sql) -> str:
    """Any role may listen on any channel, so this one has a name that only a reader of the tables can know."""
    rows = [list(row) for row in sql.execute("SELECT id, applied_at FROM migration ORDER BY id", ())]
    return f"tercet_{hashlib.blake2b(orjson.dumps(rows), digest_size=16).hexdigest()}"
