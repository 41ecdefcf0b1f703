"""Ways to read a feed, and an application's own record of what it was told."""

import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import trio

from support.invariants import Violation
from support.ledger import is_final, kind


async def take_all(sessions, name="crm"):
    notices = []
    while taken := await sessions.take_notices(name):
        await sessions.ack_notices(name, [each.id for each in taken])
        notices += taken
    return notices


def told(notices):
    return [(each.wait.tool, each.wait.kind) if each.wait else (each.input_id, each.outcome.status) for each in notices]


class Reader:
    """An application that fails to deal with one notice in ten."""

    def __init__(self, call, draw=random.random):
        """`call(operation)` gives `operation` a runtime or a client, until that is available."""
        self.dealt_with, self.counts = {}, Counter()
        self._call, self._draw = call, draw
        self._seen, self._out, self._acknowledged, self._found = {}, {}, set(), []

    async def create(self):
        await self._call(lambda sessions: sessions.create_feed("crm"))

    async def read(self):
        while True:
            await self._read_once(5)

    @asynccontextmanager
    async def reading(self):
        """Reads during the block, and after it until nothing has come for longer than a notice is held."""
        await self.create()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.read)
            yield
            nursery.cancel_scope.cancel()
        self._draw = lambda: 1
        while await self._read_once(1.5):
            pass

    async def _read_once(self, wait_seconds):
        options = {"limit": 20, "wait_seconds": wait_seconds, "hold_seconds": 1}
        notices = await self._call(lambda sessions: sessions.take_notices("crm", **options))
        done = [notice.id for notice in notices if self._receive(notice)]
        await self._call(lambda sessions: sessions.ack_notices("crm", done))
        self._acknowledged.update(done)
        return notices

    def _receive(self, notice):
        self.counts["notices that came again" if notice.id in self._seen else "notices"] += 1
        if self._seen.setdefault(notice.id, notice) != notice:
            self._found.append(Violation("a_notice_never_changes", f"{self._seen[notice.id]} became {notice}"))
        if notice.id in self._acknowledged:
            self._found.append(Violation("an_acknowledged_notice_is_gone", str(notice)))
        if self._out.pop(notice.session_id, notice) != notice:
            self._found.append(Violation("notices_come_in_turn", f"{notice} overtook another"))
        if self._draw() < 0.1:
            self._out[notice.session_id] = notice
            return False
        self.dealt_with[notice.id] = notice
        return True

    def violations(self, logs, ledger):
        found, by_session = list(self._found), defaultdict(list)
        for notice in self.dealt_with.values():
            by_session[notice.session_id].append(notice)
        for log in logs:
            notices = [each for each in by_session[log.session.id] if each.wait or each.outcome.status != "held"]
            got = [(each.wait.call_id, each.wait.kind) if each.wait else told([each])[0] for each in notices]
            due = list(_due(log))
            if Counter(got) - Counter(due) or Counter(due) - Counter(got) - Counter(_never_open(log)):
                found.append(Violation("the_feed_tells_all", f"{log.session.id}: it told {got}, and not {due}"))
        outcomes = {each.input_id: each.outcome for each in self.dealt_with.values() if each.outcome}
        roots = {log.session.id for log in logs if log.session.parent_id is None}
        for session_id, input_id, waited_for in ledger.outcomes:
            if session_id in roots and waited_for.status != "held" and outcomes.get(input_id) != waited_for:
                detail = f"{input_id} ended in {waited_for}, and it told {outcomes.get(input_id)}"
                found.append(Violation("the_feed_agrees_with_wait", detail))
        return found


def _never_open(log):
    """The waits that were withdrawn in the commit that began them. Nobody could have answered those."""
    parked = {(event.data["call_id"], event.time): event.data["kind"] for event in log.of("tool.parked")}
    for event in log.of("tool.woken"):
        if event.data["reason"] == "withdrawn" and parked.get((event.data["call_id"], event.time)) == "unknown":
            yield event.data["call_id"], "unknown"
    asked_at = {event.data["id"]: event.time for event in log.of("permission.asked")}
    for event in log.of("permission.replied"):
        if event.data["reply"] == "withdrawn" and event.time == asked_at[event.data["id"]]:
            yield event.data["call_id"], "approval"


def _due(log):
    is_root, promoted = log.session.parent_id is None, []
    for event in log.events:
        data = event.data
        match kind(event):
            case "permission.asked":
                yield data["call_id"], "approval"
            case "tool.parked" if data["kind"] in ("unknown", "code"):
                yield data["call_id"], data["kind"]
            case "tool.parked" if data["kind"] == "signal" and (data.get("from_user") or "request" in data):
                yield data["call_id"], "signal"
            case "prompt.cancelled" if is_root:
                yield data["id"], "cancelled"
            case "prompt.promoted" if is_root:
                promoted.append(data["id"])
            case "call.ended":
                yield from ((id, "failed" if "error" in data else "completed") for id in promoted)
                promoted = []
            case _ if is_final(event) or data.get("stopped"):
                yield from ((id, data.get("stopped", "completed")) for id in promoted)
                promoted = []
