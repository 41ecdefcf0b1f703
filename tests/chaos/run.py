"""Three real nodes under load, while they are killed and paused and their PostgreSQL is restarted and fails over."""

import contextlib
import json
import random
import signal
from collections import Counter

import trio
from attrs import define, field

import tercet
from chaos.balancer import Balancer
from crashes.load import SERVER_ENVIRONMENT, SERVER_OPTIONS, Load
from support.feed import Reader
from support.invariants import Violation
from support.postgres import Postgres, either_of
from support.process import Server
from support.waiting import insist

NODES = 3
USERS = 12
LEASE_SECONDS = 2
TAKEOVER_SECONDS = LEASE_SECONDS + 2
PATIENCE_SECONDS = 60
FAULTS = (
    "SIGKILL",
    "SIGSTOP",
    "PostgreSQL crash",
    "failover",
    "SIGKILL",
    "SIGSTOP",
    "PostgreSQL stop",
    "standby lost, then failover",
)


@define
class Result:
    violations: list[Violation] = field(factory=list)
    counts: Counter = field(factory=Counter)
    takeovers: list[float] = field(factory=list)
    """For each session that a failed node held, the seconds from the signal until it no longer did."""
    staggered_takeovers: list[float] = field(factory=list)
    """The same for sessions that had just been recovered, which wait a random time on purpose."""


async def run_chaos(folder, faults):
    async with contextlib.AsyncExitStack() as stack:
        primary = stack.enter_context(Postgres())
        chaos = _Chaos(primary, stack.enter_context(Postgres(standby_of=primary)), folder)
        for server in chaos.servers:
            stack.callback(server.kill)
        await chaos.start_nodes()
        connections = [tercet.connect(server.url, token=server.token) for server in chaos.servers]
        balancer = Balancer([await stack.enter_async_context(connection) for connection in connections])
        reader = Reader(lambda operation: insist(lambda: operation(balancer.pick())))
        async with reader.reading(), trio.open_nursery() as users:
            for _ in range(USERS):
                users.start_soon(chaos.load.use, balancer)
            for number in range(faults):
                await chaos.strike(FAULTS[number % len(FAULTS)], balancer)
            chaos.load.stopping, users.cancel_scope.relative_deadline = True, PATIENCE_SECONDS
        if users.cancel_scope.cancelled_caught:
            chaos.violated("callers_get_answers", "a user still waits, long after the last fault")
        await chaos.judge(balancer, reader)
    return chaos.result


class _Chaos:
    def __init__(self, primary, standby, folder):
        self._postgres, self._standby = primary, standby
        self._url = either_of(primary.create_database(), primary, standby)
        options = (*SERVER_OPTIONS, "--lease", LEASE_SECONDS)
        self.servers = [
            Server(folder, *options, name=f"node-{index}", environment=SERVER_ENVIRONMENT) for index in range(NODES)
        ]
        self.load, self.result = Load(), Result()
        self._names = [None] * NODES
        self._starts = 0

    def violated(self, check, detail):
        self.result.violations.append(Violation(check, detail))

    async def start_nodes(self):
        for index in range(NODES):
            await self._start(index)
        # PostgreSQL itself notes which process wrote each event.
        await self._sql("ALTER TABLE event ADD writer TEXT DEFAULT current_setting('application_name')")

    async def strike(self, fault, balancer):
        await self._await_prompts(random.randint(USERS, 3 * USERS))
        self.load.ledger.crashes += 1
        self.result.counts[fault] += 1
        if fault.endswith("failover"):
            await self._fail_over(lose_standby=fault != "failover")
            return
        if fault.startswith("PostgreSQL"):
            await trio.to_thread.run_sync(self._postgres.crash if fault.endswith("crash") else self._postgres.stop)
            # A crash is mended at once, and a stop may outlast every lease.
            await trio.sleep(0 if fault.endswith("crash") else random.uniform(0, 2 * LEASE_SECONDS))
            await trio.to_thread.run_sync(self._postgres.start)
            return
        index = balancer.down = await self._choose_victim()
        self.servers[index].signal(getattr(signal, fault))
        await self._watch_takeover(self._names[index])
        if fault == "SIGSTOP":
            self.servers[index].signal(signal.SIGCONT)
        else:
            self.servers[index].wait()
            await self._start(index)
        balancer.down = None

    async def _fail_over(self, lose_standby):
        """The primary dies, and its disk with it. A standby that was away has none of the commits made meanwhile."""
        if lose_standby:
            await trio.to_thread.run_sync(self._standby.crash)
            await trio.sleep(random.uniform(1, 3) * LEASE_SECONDS)
            [(waiting,)] = await self._sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            self.result.counts["commits that only a lost primary had"] += waiting
            if waiting > 2 * NODES:
                self.violated("connections_are_bounded", f"{waiting} connections wait for the standby")
        await trio.to_thread.run_sync(self._postgres.crash)
        self._postgres, self._standby = self._standby, self._postgres
        await trio.to_thread.run_sync(self._postgres.start)
        await trio.to_thread.run_sync(self._postgres.promote)
        await trio.to_thread.run_sync(self._standby.follow, self._postgres)

    async def judge(self, balancer, reader):
        logs, found = await self.load.judge(balancer, self.servers[0].work)
        self.result.violations += found + reader.violations(logs, self.load.ledger)
        self.result.counts += reader.counts
        await self._check_writers()
        for server in self.servers:
            server.signal(signal.SIGTERM)
        checked = await trio.to_thread.run_sync(self.servers[0].run, "check", "--database", self._url)
        if checked.returncode != 0:
            self.violated("projections_equal_replay", checked.stdout + checked.stderr)
        for server in self.servers:
            if await trio.to_thread.run_sync(server.wait) != 0 or "Traceback" in server.log:
                self.violated("no_node_crashes_by_itself", server.log[server.log.find("Traceback") :][:4000])
        counts, ledger = self.result.counts, self.load.ledger
        counts["sessions"], counts["acknowledged prompts"] = len(logs), len(ledger.receipts)
        counts["tool runs"] = len(ledger.effects)
        counts.update(self.load.count_waits(logs))
        counts["recovered steps"] = sum(len(log.of("step.recovered")) for log in logs)
        counts["idempotent reruns"] = sum(len(log.of("tool.retried")) for log in logs)

    async def _start(self, index):
        self._starts += 1
        before = await self._sql("SELECT owner FROM lease") if self._starts > 1 else []
        url = f"{self._url}?application_name=process-{self._starts}"
        await trio.to_thread.run_sync(self.servers[index].start, "--database", url)
        [(self._names[index],)] = set(await self._sql("SELECT owner FROM lease")) - set(before)

    async def _await_prompts(self, count):
        """So that each fault meets a cluster that is at work."""
        wanted = len(self.load.ledger.receipts) + count
        with trio.fail_after(PATIENCE_SECONDS):
            while len(self.load.ledger.receipts) < wanted:
                await trio.sleep(0.005)

    async def _choose_victim(self):
        owners = [owner for (owner,) in await self._sql("SELECT owner FROM session WHERE status = 'running'")]
        return self._names.index(random.choice([owner for owner in owners if owner in self._names] or self._names))

    async def _watch_takeover(self, node):
        """Returns once the node's lease has expired and it holds no session."""
        struck_at, held = trio.current_time(), {}
        is_live = f"SELECT 1 FROM lease WHERE owner = '{node}' AND expires_at > extract(epoch FROM clock_timestamp())"
        with trio.fail_after(PATIENCE_SECONDS):
            while True:
                rows = await self._sql(f"SELECT id, state FROM session WHERE owner = '{node}'")
                before, held = held, {id: json.loads(state) for id, state in rows}
                for id in before.keys() - held.keys():
                    self._note_takeover(id, before[id], trio.current_time() - struck_at)
                if not held and not await self._sql(is_live):
                    return
                await trio.sleep(0.05)

    def _note_takeover(self, session_id, state, seconds):
        in_flight = "step" in state or any(call["status"] == "running" for call in state.get("calls", ()))
        earlier = state.get("recoveries", 0) if in_flight else 0
        stagger = min(2**earlier, 10) if earlier else 0
        (self.result.staggered_takeovers if stagger else self.result.takeovers).append(seconds)
        if seconds > TAKEOVER_SECONDS + stagger:
            self.violated("takeover_is_prompt", f"{session_id} took {seconds:.1f} s after {earlier} recoveries")

    async def _check_writers(self):
        """Only the process that last started a step or a call, or settled it by hand, may record its result."""
        starts = ("step.started", "tool.started", "tool.retried", "tool.resumed", "tool.woken")
        results = ("step.ended", "step.failed", "tool.succeeded", "tool.step_started", "tool.step_ended")
        rows = await self._sql(
            f"SELECT session_id, seq, type, data, writer FROM event WHERE type IN {starts + results} ORDER BY 1, 2"
        )
        starters = {}
        for session_id, seq, type, text, writer in rows:
            data = json.loads(text)
            id = data.get("call_id") or data["message_id"]
            if type in starts:
                starters[id] = writer
            elif starters[id] != writer:
                self.violated("no_stale_write_commits", f"{session_id}: {writer} wrote {seq} for {starters[id]}")
            else:
                self.result.counts["results checked for a stale writer"] += 1

    async def _sql(self, statement):
        return await trio.to_thread.run_sync(
            self._postgres.execute, statement, f"{self._url}?target_session_attrs=primary"
        )
