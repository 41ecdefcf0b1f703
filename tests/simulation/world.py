"""What outlives the simulated process: the seed's choices, the ledger, and the way to reach whichever runtime is up."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import trio
from attrs import frozen

import tercet
from simulation import orders
from support.invariants import Violation
from support.ledger import Ledger

# The chance of each fault at each opportunity, and how many a second for those that strike at any time.
COMMIT_FAULTS = {
    "crash before a commit": 0.02,
    "crash after a commit": 0.02,
    "commit fails": 0.04,
    "commit succeeds without saying so": 0.08,
    "storage crashes while publishing": 0.015,
}
OTHER_FAULTS = {"read fails": 0.01, "wake is lost": 0.2, "wake is repeated": 0.2, "wake is delayed": 0.2}
TIMED_FAULTS = {
    "crash": 0.15,
    "host cancels": 0.15,
    "handover": 0.25,
    "outage": 0.15,
    "storage actor crashes": 0.1,
    "hub actor crashes": 0.1,
    "recovery actor crashes": 0.1,
    "courier actor crashes": 0.1,
    "session actor crashes": 0.6,
    "clock jumps": 0.2,
    "stale write": 0.4,
}
FAULTS = (
    COMMIT_FAULTS
    | OTHER_FAULTS
    | TIMED_FAULTS
    | {"LMDB is damaged": 0.7, "agent is renamed": 0.5, "tool misbehaves": 0.15, "fatal session": 1}
)
CUTTING_FAULTS = {name for name in FAULTS if "crash" in name} | {"host cancels", "read fails", "fatal session"}
"""Those that may cut work off. In a run without them, nothing may be recovered."""

START = datetime(2027, 1, 1, 0, 0, 55, tzinfo=UTC)
"""Shortly before a schedule's first firing."""


class Injected(tercet.Unavailable):
    """A crash that the simulator caused."""


@frozen
class CrashPoint:
    """The only fault of a run: a crash at its `commit`th commit."""

    commit: int
    side: str

    def __str__(self):
        return f"{self.side}:{self.commit}"


class World:
    chances, timed_faults, cutting_faults = FAULTS, TIMED_FAULTS, CUTTING_FAULTS
    most_sessions, acts_per_session, longest_linger_seconds = 3, (2, 7), 8

    def __init__(self, seed, crash_point):
        self.seed, self.crash_point = seed, crash_point
        self.random = random.Random(seed)
        self.ledger = Ledger(
            max_recoveries=self.random.randint(1, 3),
            max_steps=self.random.choice((2, 3, 6)),
            idempotent_tools=frozenset({"repeatable"}),
            sequential_tools=frozenset({"ordered"}),
            guarded_tools=frozenset({"guarded"}),
            durable_tools=frozenset({"journey", "delegate", "fan"}),
            paying_tools=frozenset(orders.TOOLS),
        )
        self.has_waits, self.has_timers = self.chance(0.5), self.chance(0.4)
        self.is_typed, self.has_fallback, self.has_hook = self.chance(0.25), self.chance(0.25), self.chance(0.2)
        self.has_history = self.chance(0.4)
        self.has_plans = seed % 4 == 0
        """Calls with no model, maps, and calls in the background."""
        self.shop = self.random.sample(list(orders.TOOLS), self.random.choice((0, 0, 1, 2)))
        """The tools that pay."""
        self.has_deploys = any("changing" in name for name in self.shop)
        self.is_rolled_back = False
        """From then on, every process starts with the first version of the tools."""
        self.not_freed = []
        """Each call that stayed parked for its code through a rollback, and the event that parked it."""
        self.payments = {}
        """The bank's ledger, by key."""
        self.commit_of = {}
        """By session and sequence number, a count that orders the commits of all sessions."""
        self.budget = self._draw_budget() if self.chance(0.5) else None
        if self.shop and self.chance(0.7):
            # Otherwise most such runs would end before any call is repeated.
            self.budget, self.is_typed, self.ledger.max_steps = None, False, 6
        self.agents_have_budget = self.chance(0.3)
        self.has_owner_cap = seed % 3 == 0
        """If there is a budget, one owner has all the clients' sessions, and that budget for them all."""
        self.token_ratio = self.random.choice((0.7, 1, 1.5))
        """Of the provider's count to one that takes four bytes for a token."""
        self.reservations = {}
        """Of each session's latest request."""
        self.clock = START
        """The wall clock at the run's first moment."""
        self.on_child = lambda id, created: None
        # Each run has only some faults: with all at once, the commonest would hide what the others do.
        gentle = self.random.random() < 0.3
        spared = self.cutting_faults if gentle else ()
        chosen = [name for name in self.chances if self.random.random() < 0.4 and name not in spared]
        self.faults = [] if crash_point else chosen
        self.intensity = self.random.choice((1, 1, 3))
        if self.has_deploys and not (crash_point or "handover" in self.faults):
            self.faults.append("handover")
        self.unlucky_commit = None
        """A commit at which faults are far likelier, because it holds a client's rarer command."""
        self.calm = False
        """Set when the faults stop."""
        self.struck = Counter()
        self.tallies = Counter()
        """How often each thing that the faults are meant to bring about has happened."""
        self.commits = 0
        self.trace = []
        self.violations = []
        self.at_work = {}
        """The session of each tool run and model request that is under way."""
        self.requests = []
        self.process = None
        self.started = trio.lowlevel.ParkingLot()
        self._moments = trio.lowlevel.ParkingLot()

    @property
    def options(self):
        """What the command line needs, besides the seed, to repeat this run."""
        return f" --crash {self.crash_point}" if self.crash_point else ""

    @property
    def processes(self):
        return [self.process]

    def draw_version(self):
        """Of the tools of a process that starts."""
        is_free = self.has_deploys and not self.is_rolled_back
        return self.random.choices(orders.VERSIONS, (3, 3, 1))[0] if is_free else "first"

    def _draw_budget(self):
        size = self.random.choice((3, 8, 20))
        limits = {"cost": size * 0.002, "tokens": size * 600, "steps": size}
        return tercet.Budget(**dict(self.random.sample(list(limits.items()), self.random.choice((1, 1, 3)))))

    def now(self):
        """No two readings are equal, so that the events of one transaction are known by their time."""
        self.clock += timedelta(microseconds=1)
        return self.clock + timedelta(seconds=trio.current_time())

    def note(self, what):
        self.trace.append(f"{trio.current_time():9.4f} {what}")

    def stir(self):
        """Marks a moment at which others like to act: a commit or a fault."""
        self._moments.unpark_all()

    async def await_moment(self, longest):
        """As `pause`, but half the time it ends at a commit or a fault, where the narrow races are."""
        if self.chance(0.5):
            await self.pause(longest)
            return
        with trio.move_on_after(longest):
            for _ in range(self.random.randint(1, 3)):
                await self._moments.park()

    def violate(self, check, detail):
        self.note(f"VIOLATION {check}: {detail}")
        self.violations.append(Violation(check, detail))

    def chance(self, probability):
        return self.random.random() < probability

    def strikes(self, fault):
        """Whether this fault happens at this opportunity."""
        boost = 8 if fault in COMMIT_FAULTS and self.commits == self.unlucky_commit else self.intensity
        if self.calm or fault not in self.faults or not self.chance(self.chances[fault] * boost):
            return False
        self.strike(fault)
        return True

    def strike(self, fault):
        self.note(f"FAULT {fault}")
        self.struck[fault] += 1
        self.stir()
        self.ledger.crashes += fault in self.cutting_faults

    async def pause(self, longest):
        """Takes no time, a few turns of the scheduler, or up to `longest` seconds: races need all three."""
        match self.random.randrange(4):
            case 0:
                for _ in range(self.random.randint(1, 4)):
                    await trio.lowlevel.checkpoint()
            case 1:
                # Round times make separate tasks wake together.
                await trio.sleep_until((trio.current_time() // (longest / 2) + 1) * (longest / 2))
            case 2:
                await trio.sleep(self.random.uniform(0, longest))

    async def goes_on(self, works):
        """Whether any of these tool runs and requests has outlasted the interrupt that has just returned."""
        return any(work in self.at_work for work in works)

    async def call(self, operation, *, persist=True):
        """Returns `operation(runtime)`, which it repeats while that is unavailable. Without `persist` it may raise."""
        while True:
            try:
                return await self._reach(operation)
            except tercet.Unavailable:
                if not persist:
                    raise
                await trio.sleep(self.random.uniform(0.01, 0.5))

    async def _reach(self, operation):
        while self.process is None or self.process.runtime is None:
            await self.started.park()
        return await operation(self.process.runtime)
