"""One simulated run: faults and load for a while, then calm, then the checks. A seed gives the same run every time."""

import json
import logging
import random
import re
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import trio
import trio.testing
from attrs import frozen

import tercet
from simulation import intents
from simulation.agent import FATAL_SESSION, STALL_TIMEOUT_SECONDS, make_agents
from simulation.client import Client
from simulation.process import run_host
from simulation.shortcuts import schema_copied, signatures_remembered
from simulation.world import CrashPoint, Injected, World
from support.actors import threads_inline
from support.feed import Reader
from support.files import NOTES
from support.history_invariants import is_sent, searchable, standing
from support.invariants import Violation, violations
from support.ledger import Ledger, Log, read_log
from tercet.actors.storage.upkeep.check import problems
from tercet.runtime.settings import Settings
from tercet.testing.memory import MemoryDatabase

LOAD_SECONDS = 60
SETTLE_SECONDS = 300
QUIET_SECONDS = 6
"""Longer than the pause between sweeps, so that work which would start by itself has started."""
DOOMED_SESSION, DOOMED_OWNER = "ses_doomed", "doomed"
_GENERATED_ID = re.compile(r"\b(msg|call|per|evt|ses)_(?:continue-)?[0-9a-f]{23,24}\b")


@frozen
class Run:
    seed: int
    crash_point: CrashPoint | None
    violations: list[Violation]
    trace: list[str]
    """Every fault, event and client's act, with generated ids numbered in order of appearance."""
    logs: list[Log]
    ledger: Ledger
    struck: Counter
    tallies: Counter
    commits: int
    options: str

    def report(self):
        command = f'make simulate FIRST={self.seed} RUNS=1 ARGS="--trace{self.options}"'
        found = "".join(f"  {violation}\n" for violation in self.violations[:8])
        return f"Seed {self.seed} failed:\n{found}Repeat it with: {command}"


def simulate(seed, crash_point=None):
    return play(World(seed, crash_point), Disk(), run_host, _settle)


def play(world, disk, host, settle):
    """`host` keeps the runtime up, and `settle` returns once all is at rest."""
    clock = trio.testing.MockClock(autojump_threshold=0)
    with tempfile.TemporaryDirectory(prefix="tercet-simulation-") as data, _repeatable(world), _crashes_noted(world):
        try:
            logs, commits = trio.run(_run, world, Path(data), disk, host, settle, clock=clock)
        except Exception:
            logs, commits = [], world.commits
            world.violations.append(Violation("no_call_fails_unexpectedly", traceback.format_exc()))
    with schema_copied():
        world.violations += [Violation("projections_equal_replay", problem) for problem in disk.read_nowait(problems)]
    if logs:
        world.violations += violations(logs, world.ledger) + intents.violations(logs, world)
    disk.discard()
    numbers = {}

    def rename(text):
        return _GENERATED_ID.sub(lambda id: f"{id[1]}_{numbers.setdefault(id[0], len(numbers) + 1)}", text)

    trace = rename("\n".join(world.trace)).split("\n")
    found = [Violation(each.check, rename(each.detail)) for each in world.violations]
    counts = (world.struck, world.tallies, commits)
    return Run(world.seed, world.crash_point, found, trace, logs, world.ledger, *counts, world.options)


def crash_at_every_commit(seed):
    """The seed's workload with no other fault, crashed before and after each of its commits in turn."""
    for commit in range(1, simulate(seed, CrashPoint(0, "before")).commits + 1):
        for side in ("before", "after"):
            yield simulate(seed, CrashPoint(commit, side))


async def _run(world, data, disk, host, settle):
    settings = Settings(
        data=data,
        agents=make_agents(world),
        max_recoveries=world.ledger.max_recoveries,
        stall_timeout_seconds=STALL_TIMEOUT_SECONDS,
        max_concurrent_steps=world.random.choice((1, 2, 1000)),
    )
    ids = [f"ses_{name}" for name in "abc"[: world.random.randint(1, world.most_sessions)]]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(host, world, settings, disk)
        clients = [Client(world, id, nursery) for id in ids + [FATAL_SESSION] * ("fatal session" in world.faults)]
        world.on_child = partial(_attend_child, world, clients, nursery)
        nursery.cancel_scope.deadline = LOAD_SECONDS + 2 * SETTLE_SECONDS
        reader = Reader(world.call, world.random.random)
        if _has_customers(world):
            await reader.create()
            nursery.start_soon(reader.read)
        await _apply_load(world, clients, nursery)
        with trio.move_on_after(SETTLE_SECONDS):
            await settle(world, clients, disk)
        for client in clients:
            for what in client.watching:
                world.violate("callers_get_answers", f"{client.id}: a caller still waits for {what}")
        logs = await _inspect(world, clients, disk)
        if _has_customers(world):
            await _check_customers(world, reader, logs, disk)
        nursery.cancel_scope.cancel()
        return logs, world.commits
    world.violate("sessions_settle", "calls still hang long after the faults stopped")
    return [], world.commits


def _has_customers(world):
    """In such a run an application reads a feed, and the doomed tree goes by an erasure of its owner."""
    return world.seed % 4 == 0


async def _check_customers(world, reader, logs, disk):
    with trio.move_on_after(SETTLE_SECONDS / 2):
        while disk.has_notices():
            await trio.sleep(1)
    world.violations += reader.violations(logs, world.ledger)
    world.tallies += reader.counts
    if left := [log.session.id for log in logs if log.session.owner == DOOMED_OWNER]:
        world.violate("an_erasure_leaves_nothing", f"{left} are still there")


def _attend_child(world, clients, background, id, created):
    if any(client.id == created.get("parent_id", created.get("forked_from")) for client in clients):
        clients.append(child := Client(world, id, background, created.get("owner")))
        background.start_soon(child.subscribe)
        if not world.calm and world.chance(0.2 if "parent_id" in created else 0.8):
            background.start_soon(child.meddle)


async def _start_and_delete(world):
    """Nobody answers this tree's waits, but for those that hold up its deletion. Its deletion has to take all of it."""
    owner = DOOMED_OWNER if _has_customers(world) else None
    await world.call(lambda runtime: runtime.create_session(DOOMED_SESSION, budget=world.budget, owner=owner))
    with suppress(tercet.Unavailable):
        await world.call(lambda runtime: runtime.session(DOOMED_SESSION).prompt("Work", files=[NOTES]), persist=False)
    for _ in range(3):
        await world.await_moment(3)
    with suppress(tercet.NotFound):
        while not await world.call(partial(_delete_or_settle, owner)):
            await trio.sleep(1)


async def _delete_or_settle(owner, runtime):
    with suppress(tercet.Conflict):
        await (runtime.erase(owner) if owner else runtime.session(DOOMED_SESSION).delete())
        return True
    for wait in await runtime.waits(session_id=DOOMED_SESSION):
        if wait.kind in ("unknown", "code"):
            with suppress(tercet.Conflict):
                await runtime.session(wait.session_id).resolve_call(wait.call_id, error="It did not")
    return False


async def _apply_load(world, clients, background):
    async def use(client):
        await client.create()
        background.start_soon(client.subscribe)
        await client.act(1 if client.id == FATAL_SESSION else world.random.randint(*world.acts_per_session))
        await world.pause(world.longest_linger_seconds)

    async def calm_down_at_last():
        await trio.sleep(LOAD_SECONDS)
        world.calm = True

    background.start_soon(calm_down_at_last)
    async with trio.open_nursery() as nursery:
        for client in clients:
            nursery.start_soon(use, client)
        if world.has_waits and world.chance(0.4):
            nursery.start_soon(_start_and_delete, world)
    world.calm = True
    world.note("faults stop")
    for client in clients:
        await client.end_schedule()


async def _settle(world, clients, disk):
    """Only watches, since a request could wake a session that was stuck."""
    while True:
        before = dict(disk.traced)
        await trio.sleep(QUIET_SECONDS)
        if disk.traced == before and not disk.has_work() and not any(client.watching for client in clients):
            return


async def _inspect(world, clients, disk):
    ids = dict.fromkeys([client.id for client in clients] + disk.session_ids())
    logs = [await world.call(lambda runtime, id=id: read_log(runtime.session(id))) for id in ids]
    for log in logs:
        _check_requests(world, log)
    matches = await world.call(lambda runtime: runtime.search("msg", limit=1000))
    if {(each.session_id, each.message_id) for each in matches} != set(searchable(logs, "msg_")):
        world.violate("search_follows_the_logs", f"it found {[each.message_id for each in matches]}")
    for client in clients:
        await client.check_state()
    for session_id, input_id, told in world.ledger.outcomes:
        if told.status != "held" and (now := await world.process.runtime.session(session_id).wait(input_id)) != told:
            world.violate("outcomes_never_change", f"{session_id}: {input_id} was {told}, and is now {now}")
    return logs


def _check_requests(world, log):
    """Each request held the stored history since the last summary, as it stood then."""
    for request in world.requests:
        if request.session_id != log.session.id:
            continue
        first, before = request.messages[0], request.live.started_seq
        after = first.seq if first.role == "system" and first.parts[0].id == "compaction" else 0
        sent = [message for message in request.messages if message.role != "system" and not message.error]
        stood, stored = standing(log, before), {message.seq: message for message in log.messages}
        kept = [seq for seq, event in stood.items() if seq > after and is_sent(event)]
        made = [event.seq for event in log.of("compaction.ended") if event.data["message_id"] == first.id]
        is_summary_gone = any(seq < before and seq not in stood for seq in made)
        withheld = {name.partition("/")[0] for event in log.of("content.withheld") for name in event.data["pieces"]}
        whole = [m for m in sent if withheld.isdisjoint([m.id, *(getattr(part, "id", None) for part in m.parts)])]
        if is_summary_gone or [m.seq for m in sent] != kept or any(stored.get(m.seq, m) != m for m in whole):
            world.violate("requests_match_history", f"{log.session.id}: the step at {before} was sent another history")


class Disk(MemoryDatabase):
    def __init__(self):
        super().__init__()
        self.traced = {}

    def trace_new_events(self, world):
        commit = len(world.commit_of)
        for session_id, seq in self._rows("SELECT id, seq FROM session ORDER BY id"):
            if seq != (after := self.traced.get(session_id, 0)):
                self.traced[session_id] = seq
                statement = "SELECT seq, type, data FROM event WHERE session_id = ? AND seq > ? ORDER BY seq"
                for row in self._rows(statement, session_id, after):
                    world.note("{} {:3} {} {}".format(session_id, *row))
                    world.commit_of[session_id, row[0]] = commit
                    if row[1] in ("step.started", "compaction.started"):
                        world.reservations[session_id] = row[0], json.loads(row[2]).get("reserved")
                    if row[1] == "created" and {"parent_id", "forked_from"} & (created := json.loads(row[2])).keys():
                        world.on_child(session_id, created)

    def session_ids(self):
        return [id for (id,) in self._rows("SELECT id FROM session ORDER BY id")]

    def has_notices(self):
        return bool(self._rows("SELECT 1 FROM notice"))

    def has_work(self):
        at_work = "SELECT id FROM session WHERE status IN ('running', 'waiting', 'lacks_agent')"
        return bool(self._rows(at_work) or self._rows("SELECT 1 FROM send"))

    def _rows(self, statement, *values):
        return self.read_nowait(lambda sql: list(sql.execute(statement, values)))


@contextmanager
def _repeatable(world):
    """Seeds Trio's scheduler as Hypothesis does. Work for threads runs inline, or the clock would jump past it."""
    seed = world.seed

    class WallClock(datetime):
        @classmethod
        def now(cls, zone):
            return world.now() if trio.lowlevel.in_trio_run() else world.clock

    with ExitStack() as stack:
        stack.enter_context(mock.patch("tercet.schema.events.datetime", WallClock))
        stack.enter_context(mock.patch("tercet.schema.ids._random", random.Random(seed)))
        stack.enter_context(mock.patch("tercet.schema.ids.time", SimpleNamespace(time_ns=lambda: 2**60)))
        stack.enter_context(mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True))
        stack.enter_context(mock.patch("trio._core._run._r", type(trio._core._run._r)(seed)))
        stack.enter_context(mock.patch.multiple("tercet.actors.storage.staging", PIECE_ROWS=4, PATIENCE_SECONDS=30))
        stack.enter_context(threads_inline())
        stack.enter_context(signatures_remembered())
        yield


@contextmanager
def _crashes_noted(world):
    class Handler(logging.Handler):
        def emit(self, record):
            error = record.exc_info and record.exc_info[1]
            if error and not _was_injected(error):
                world.violate("no_actor_crashes_by_itself", self.format(record))

    logger = logging.getLogger("tercet")
    with mock.patch.multiple(logger, handlers=[Handler(logging.ERROR)], propagate=False):
        yield


def _was_injected(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(_was_injected, error.exceptions))
    return isinstance(error, Injected)
