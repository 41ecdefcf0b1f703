"""The provider's side of rate limits: it refuses for a while now and then, and notes who does not keep to that."""

import random
from collections import Counter
from contextlib import contextmanager

import trio

import tercet
from tercet.supervision.cluster import actor

LONGEST_CLOSING_SECONDS = 4
NEWS_SECONDS = 0.1
"""Within this and one poll, every node has heard of a refusal. Some runs poll more slowly than the product does."""
FAULTS_THAT_DELAY_NO_NEWS = ("notification", "wake", "stale", "tool")


def is_limited(seed):
    return random.Random(f"{seed} limits").random() < 0.3


class Provider:
    """Of one model."""

    def __init__(self, world, name):
        self._world, self._random = world, random.Random(f"{world.seed} {name}")
        has_limits = is_limited(world.seed)
        self.max_concurrent = self._random.choice((None, 1, 2)) if has_limits else None
        self.requests_per_minute = self._random.choice((None, None, 240)) if has_limits else None
        self._refusal_chance = 0.25 * has_limits
        self._closings, self._running = [], Counter()

    @contextmanager
    def serving(self, session_id):
        world, process = self._world, self._world.process
        self._check_closings(session_id, process)
        if self._running[process] == self.max_concurrent:
            world.violate("lines_keep_their_limits", f"{session_id} made one request more than {self.max_concurrent}")
        if not world.calm and self._random.random() < self._refusal_chance:
            seconds, now = self._random.uniform(0, LONGEST_CLOSING_SECONDS), trio.current_time()
            self._closings.append((process, now, now + seconds))
            world.tallies["refusals that close a line"] += 1
            raise tercet.ModelError("rate_limit", "not now", retry_after_seconds=seconds)
        self._running[process] += 1
        try:
            yield
        finally:
            self._running[process] -= 1

    def _check_closings(self, session_id, process):
        """A paused node sends late what it had decided on, and one that starts anew knows of no refusal."""
        world, now = self._world, trio.current_time()
        if any("pauses" in fault for fault in world.struck):
            return
        has_news = all(fault.startswith(FAULTS_THAT_DELAY_NO_NEWS) for fault in world.struck)
        for refused, since, until in self._closings:
            if refused is process and since < now < until - 0.01:
                world.violate("a_closed_line_sends_nothing", f"{session_id} asked {until - now:.2f} s early")
            elif has_news and since + actor.POLL_SECONDS + NEWS_SECONDS < now < until - 0.01:
                world.violate("a_line_closes_on_every_node", f"{session_id} asked {until - now:.2f} s early")
