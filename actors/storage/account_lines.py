"""Where requests wait for room in an account: a line for each, on each node.

Only the first in a line asks the store, when it hears that the account may have more room. Whoever leaves wakes the
next. So a request that ends costs about two commits, however many wait.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import trio

PATIENCE_SECONDS = 600
"""How long a line may stand still. A reservation can outlast any request, if its session cannot be recovered."""


class _Line:
    def __init__(self) -> None:
        self.places: dict[Place, None] = {}
        self.moved_at = trio.current_time()

    def wake_first(self) -> None:
        next(iter(self.places)).news.set()

    def move(self) -> None:
        self.moved_at = trio.current_time()
        self.wake_first()


class Place:
    """One request's place, in one line at most."""

    def __init__(self, lines: dict[str, _Line]) -> None:
        self.may_wait, self.news = True, trio.Event()
        self._lines = lines
        self._account: str | None = None

    async def wait(self, account: str) -> None:
        """Until it is worth asking again."""
        if account != self._account:
            self.leave()
            if account not in self._lines:
                self._lines[account] = _Line()
                self.news.set()  # What was settled since it asked found no line to wake.
            self._lines[account].places[self], self._account = None, account
        line = self._lines[account]
        while self.may_wait and not self.news.is_set():
            with trio.move_on_at(line.moved_at + PATIENCE_SECONDS):
                await self.news.wait()
            self.may_wait = trio.current_time() < line.moved_at + PATIENCE_SECONDS
        self.news = trio.Event()

    def leave(self) -> None:
        if self._account is None:
            return
        line = self._lines[self._account]
        was_first = next(iter(line.places)) is self
        del line.places[self]
        if not line.places:
            del self._lines[self._account]
        elif was_first and self.may_wait:
            line.move()
        elif was_first:
            line.wake_first()
        self._account = None


class AccountLines:
    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    @contextmanager
    def place(self) -> Iterator[Place]:
        place = Place(self._lines)
        try:
            yield place
        finally:
            place.leave()

    def freed(self, accounts: Iterable[str]) -> None:
        for account in accounts:
            if line := self._lines.get(account):
                line.move()

    def missed(self) -> None:
        """Any account may have more room."""
        for line in self._lines.values():
            line.wake_first()
