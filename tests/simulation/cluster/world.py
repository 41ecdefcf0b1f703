"""The world of several nodes: their faults, their clocks, and the way to reach one of them."""

from contextvars import ContextVar
from datetime import timedelta

import trio

from simulation.world import World

# The chance of each fault at each opportunity, and how many a second strike a node that is at work.
CHANCE_FAULTS = {
    "crash before a commit": 0.005,
    "crash after a commit": 0.005,
    "commit fails": 0.03,
    "commit succeeds without saying so": 0.06,
    "node pauses inside a transaction": 0.06,
    "storage crashes while publishing": 0.005,
    "read fails": 0.003,
    "read is slow": 0.03,
    "wake is lost": 0.2,
    "notification is lost": 0.3,
    "notification is late": 0.2,
    "notification is doubled": 0.2,
    "clock is skewed": 1,
    "tool misbehaves": 0.05,
}
TIMED_FAULTS = {
    "crash": 0.4,
    "handover": 0.4,
    "node pauses briefly": 0.4,
    "node pauses past its lease": 0.6,
    "node is cut off": 0.5,
    "node's clock jumps": 0.2,
    "database's clock jumps": 0.4,
    "storage actor crashes": 0.1,
    "hub actor crashes": 0.1,
    "stale write": 0.3,
}
FAULTS = CHANCE_FAULTS | TIMED_FAULTS
CUTTING_FAULTS = {name for name in FAULTS if "crash" in name} | {"read fails"}
"""A pause, a cut or a jump of a clock is none in itself. It counts if a node loses its lease."""
FAULTS_THAT_DELAY_NO_STOP = {name for name in FAULTS if name.startswith(("notification", "wake", "clock", "stale"))}
CANCEL_SECONDS = 0.1
LARGEST_SKEW_SECONDS = 5

running_on = ContextVar("running_on", default=None)
"""The node whose code a task runs. A caller's task belongs to a node for the length of its call."""


class ClusterWorld(World):
    chances, timed_faults, cutting_faults = FAULTS, TIMED_FAULTS, CUTTING_FAULTS
    most_sessions, acts_per_session, longest_linger_seconds = 2, (1, 3), 3

    def __init__(self, seed, node_count):
        super().__init__(seed, None)
        self.nodes = [None] * node_count
        """The latest process on each machine."""
        self.lease_seconds = self.random.choice((2, 5))
        self.has_waits, self.has_timers = self.chance(0.7), self.chance(0.6)
        self.budget = self.budget if self.chance(0.4) else None
        self.database_skew_seconds = 0

    @property
    def processes(self):
        return self.nodes

    @property
    def options(self):
        return f" --nodes {len(self.nodes)}"

    @property
    def process(self):
        """The calling task's node, or else any that answers."""
        return running_on.get() or next(iter(self._answering()), None)

    @process.setter
    def process(self, node):
        running_on.set(node)

    @property
    def is_whole(self):
        return len(answering := self._answering()) == len(self.nodes) and all(node.is_connected for node in answering)

    def draw_skew(self):
        return self.random.uniform(-LARGEST_SKEW_SECONDS, LARGEST_SKEW_SECONDS)

    def now(self):
        node = running_on.get()
        return super().now() + timedelta(seconds=node.skew_seconds if node else 0)

    def database_now(self):
        return super().now() + timedelta(seconds=self.database_skew_seconds)

    def database_time(self):
        return trio.current_time() + self.database_skew_seconds

    def note(self, what):
        super().note(f"{node.name}: {what}" if (node := running_on.get()) else what)

    async def goes_on(self, works):
        """Another node hears of the stop's commit as soon as the node that has to cancel the work, or sooner."""
        await trio.sleep(CANCEL_SECONDS)
        return self.struck.keys() <= FAULTS_THAT_DELAY_NO_STOP and await super().goes_on(works)

    async def _reach(self, operation):
        """Each call goes to any node that answers, as through a balancer with no affinity."""
        while not (answering := self._answering()):
            await self.started.park()
        self.process = node = self.random.choice(answering)
        try:
            return await operation(node.runtime)
        finally:
            self.process = None

    def _answering(self):
        return [node for node in self.nodes if node and node.runtime and not node.is_paused]
