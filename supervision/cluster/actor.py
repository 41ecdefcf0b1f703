"""The hub's actor where nodes share PostgreSQL: it brings what other nodes commit to this node's sessions.

Everything it acts on is a row. A notification only makes it look sooner.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import trio
from attrs import frozen

from tercet.actors.hub import Follower
from tercet.actors.mailbox import Mailbox
from tercet.actors.session.followers import Subscription
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.state import Head
from tercet.actors.session.registry import LiveSessions
from tercet.actors.storage import keyed_state, queries
from tercet.actors.storage.actor import RefreshState
from tercet.actors.storage.engines.database import Sql, select_in
from tercet.actors.storage.leases import lease
from tercet.schema.errors import Damaged, Unavailable
from tercet.supervision.cluster.lines import SharedLines
from tercet.supervision.cluster.placement import Clustered
from tercet.supervision.cluster.relay import Relay

POLL_SECONDS = 0.5
MIN_PAUSE_SECONDS = 0.005
logger = logging.getLogger("tercet.cluster")


@frozen
class _Mark:
    """How far a log reaches. The time of creation tells a session from a deleted one that had its id."""

    created_at: str
    seq: int
    owner: str | None


async def follow_cluster(
    placement: Clustered, sweep: Callable[[], None], sessions: LiveSessions, mailbox: Mailbox[Any]
) -> None:
    cluster = _Cluster(placement, sessions, sweep)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(placement.database.listen, lease.CHANNEL, cluster.note_hint)
        nursery.start_soon(placement.database.evict_stalled)
        nursery.start_soon(placement.peers.send_offers, sessions.services.store)
        nursery.start_soon(_guard_lease, placement, sessions)
        nursery.start_soon(cluster.relay.run)
        nursery.start_soon(cluster.follow)
        await mailbox.wait_stopping()
        nursery.cancel_scope.cancel()


async def _guard_lease(placement: Clustered, sessions: LiveSessions) -> None:
    """Cancels this node's drains before another node could take their sessions over."""
    while True:
        await trio.sleep_until(max(placement.renewal.execute_until, trio.current_time() + 0.02))
        if trio.current_time() >= placement.renewal.execute_until and placement.may_claim:
            placement.may_claim = False
            logger.warning("The lease could not be renewed in time: cancelling %d drains", len(sessions.drains))
            for session_id in list(sessions.drains):
                sessions.fence(session_id, math.inf)


class _Cluster:
    def __init__(self, placement: Clustered, sessions: LiveSessions, sweep: Callable[[], None]) -> None:
        self._placement, self._sessions, self._sweep = placement, sessions, sweep
        self._services = sessions.services
        self._hints: set[str] = set()
        self._hinted = trio.Event()
        self._seen: WeakKeyDictionary[Follower, _Mark] = WeakKeyDictionary()
        self._seen_revision = 0
        self.relay, self._lines = Relay(placement, sessions), SharedLines(sessions.services)
        self._services.hub.on_subscribed = self._note_subscriber

    def _note_subscriber(self, session_id: str) -> None:
        if session_id not in self._sessions.drains:
            self._hints.add(session_id)
            self._hinted.set()

    def note_hint(self, hint: str) -> None:
        services = self._services
        match hint.split():
            case [self._placement.node, *_]:
                pass
            case [_, lease.LEAVING]:
                self._sweep()
            case [_, lease.OFFER, taker, *session_ids]:
                if self._sessions.mode == "all" and taker in (self._placement.node, lease.ANYONE):
                    for session_id in session_ids:
                        self._sessions.wake(session_id)
            case [_, *subjects]:
                self._placement.account_lines.freed(subjects)
                if lease.EVERYTHING in subjects:
                    self._placement.account_lines.missed()
                if lease.EVERYTHING in subjects or lease.NOTICES in subjects:
                    self._placement.takers.missed()
                for subject in subjects:
                    here = subject in self._sessions.drains or subject in services.hub.followers
                    if here or subject in (lease.EVERYTHING, lease.KEYED_STATE):
                        self._hints.add(subject)
                        self._hinted.set()

    async def follow(self) -> None:
        poll_at = -math.inf
        while True:
            with trio.move_on_at(poll_at):
                await self._hinted.wait()
            hints, self._hints, self._hinted = self._hints, set(), trio.Event()
            polling = trio.current_time() >= poll_at
            if polling:
                poll_at = trio.current_time() + POLL_SECONDS
            with contextlib.suppress(Unavailable):
                await self._look(None if polling or lease.EVERYTHING in hints else hints)
                if polling:
                    self._placement.takers.missed()
                    self._placement.account_lines.missed()
                    self.relay.forget_ended()
                    await self._placement.peers.weigh(self._services.store)
                    self._lines.share_with(self._placement.peers.loads)
            await trio.sleep(MIN_PAUSE_SECONDS)

    async def _look(self, hints: set[str] | None) -> None:
        services = self._services
        await self._check_drains([id for id in self._sessions.drains if hints is None or id in hints])
        await self._check_followed([id for id in services.hub.followers if hints is None or id in hints])
        if hints is None or lease.KEYED_STATE in hints:
            revision = await services.store.read(keyed_state.latest_revision)
            if revision != self._seen_revision:
                await self._lines.follow_closings()
                await services.store.write(RefreshState())
                self._seen_revision = revision

    async def _check_drains(self, session_ids: list[str]) -> None:
        services = self._services
        drains = {id: self._sessions.drains[id] for id in session_ids}
        copies = self._placement.copies
        known = {id: (copies.rows[id], copies.states[id]) for id in session_ids if id in copies.rows}
        states = await services.store.read(_heads, session_ids, known) if session_ids else {}
        for session_id, drain in drains.items():
            if self._sessions.drains.get(session_id) is not drain or drain.epoch is None:
                continue
            if (state := states.get(session_id)) is None:
                self._sessions.fence(session_id, math.inf)
            elif state.claim.owner != self._placement.node:
                if drain.epoch < state.claim.epoch:
                    self._sessions.fence(session_id, state.claim.epoch)
            elif state.claim.stop_seq:
                live = services.hub.live.get(session_id)
                partial = None if live is None else live.freeze()
                services.store.submit(commands.Interrupt(session_id, partial, relayed=True))
            elif state.startable() or state.stopping_through or (state.compaction_requested and not state.summarising):
                drain.nudge()

    async def _check_followed(self, session_ids: list[str]) -> None:
        hub = self._services.hub
        before = {id: list(hub.followers.get(id, ())) for id in session_ids}
        found = await self._services.store.read(_marks, session_ids) if session_ids else {}
        for session_id, followers in before.items():
            mark = found.get(session_id)
            for follower in followers:
                seen = self._seen.get(follower)
                if mark is None or (seen is not None and seen.created_at != mark.created_at):
                    follower.end(queries.no_session(session_id))
                elif mark != seen:
                    self._seen[follower] = mark
                    self._tell(follower, mark)

    def _tell(self, follower: Follower, mark: _Mark) -> None:
        if not (isinstance(follower, Subscription) and follower.has_been_given(mark.seq)):
            follower.missed()
        if isinstance(follower, Subscription) and mark.owner and mark.owner != self._placement.node:
            self.relay.ask(follower, mark.owner, mark.seq)


def _heads(sql: Sql, session_ids: list[str], known: Mapping[str, tuple[str, Head]]) -> dict[str, Head]:
    """As `queries.heads`. Most rows are as this node wrote them, and need no decoding."""
    found = {}
    for id, row in select_in(sql, queries.HEADS, session_ids):
        with contextlib.suppress(Damaged):
            found[id] = known[id][1] if id in known and known[id][0] == row else queries.read_head(id, row, Head)
    return found


def _marks(sql: Sql, session_ids: list[str]) -> dict[str, _Mark]:
    rows = select_in(sql, "SELECT id, created_at, seq, owner FROM session WHERE id IN ({keys})", session_ids)
    return {id: _Mark(*mark) for id, *mark in rows}
