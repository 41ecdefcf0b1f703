"""Keeps the models' lines in step between nodes: a refusal closes a line on all of them, and they share its limits.

The closings are one value of private keyed state. A node that misses one is refused itself, and loses nothing.
"""

import contextlib
from collections.abc import Collection

import orjson
from attrs import frozen

from tercet.actors.session.services import Services
from tercet.actors.session.slots import PATIENCE_SECONDS
from tercet.actors.storage import keyed_state
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql
from tercet.schema import times
from tercet.schema.errors import Unavailable

_KEY = "closed lines"


def _closings(sql: Sql) -> dict[str, list[str]]:
    """By line: until when it is closed, and the node that was refused."""
    return keyed_state.get(sql, keyed_state.PRIVATE_NAMESPACE, _KEY).value or {}


@frozen
class _Close(Operation[None]):
    node: str
    line: str
    seconds: float

    def run(self, batch: Batch) -> None:
        keyed_state.lock(batch.sql)
        closings = {line: closing for line, closing in _closings(batch.sql).items() if closing[0] > batch.now}
        closings[self.line] = max(closings.get(self.line, []), [times.after(batch.now, self.seconds), self.node])
        value = orjson.dumps(closings).decode()
        batch.entries.append(keyed_state.put(batch.sql, keyed_state.PRIVATE_NAMESPACE, _KEY, value, None)[1])


class SharedLines:
    def __init__(self, services: Services) -> None:
        self._store, self._placement, self._lines = services.store, services.placement, services.slots.lines
        self._seen: dict[str, list[str]] = {}
        self._lines.on_refused = self._tell_others

    def share_with(self, others: Collection[str]) -> None:
        self._lines.share_with(len(others) + 1, sum(other < self._placement.node for other in others))

    async def follow_closings(self) -> None:
        closings = await self._store.read(_closings)
        for line, (until, node) in closings.items():
            seconds = times.seconds_until(until, self._placement.now())
            if seconds > 0 and node != self._placement.node and closings[line] != self._seen.get(line):
                self._lines.named(line).close(min(seconds, PATIENCE_SECONDS))
        self._seen = closings

    def _tell_others(self, line: str, seconds: float) -> None:
        with contextlib.suppress(Unavailable):
            self._store.submit(_Close(self._placement.node, line, seconds))
