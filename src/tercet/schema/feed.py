"""The feed: how an application learns that work has ended, or needs a person, without watching each session."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Literal, Protocol, Self

from attrs import frozen

from tercet.schema.values import Outcome, Wait
from tercet.schema.verbs import verb

HOLD_SECONDS = 60
_ITERATOR_WAIT_SECONDS = 300


@frozen
class Notice:
    """One thing that a feed tells.

    Attributes:
        id: It is the same each time that this notice is handed out.
        type: `outcome` if the work on a prompt has ended, or `wait` if a call needs a person.
        session_id: The session that has the prompt, or made the call.
        owner: That session's owner.
        input_id: For `outcome`, the prompt's id.
        outcome: For `outcome`, what `SessionHandle.wait` gave for that prompt at the time.
        wait: For `wait`, the call. It may have been answered since.
    """

    id: str
    type: Literal["outcome", "wait"]
    session_id: str
    owner: str | None = None
    input_id: str | None = None
    outcome: Outcome | None = None
    wait: Wait | None = None


class Feeds(Protocol):
    """The methods of a `Runtime` and of a `Client` that make and read feeds. They are the operator's."""

    def feed(self, name: str, *, batch: int = 1, hold_seconds: float = HOLD_SECONDS) -> AsyncIterator[Notice]:
        """Gives a feed's notices to `async for`, for ever. Asking for the next acknowledges the last.

        Args:
            name: The feed's name. Asking for the first notice creates the feed, if need be.
            batch: How many notices to take at a time, up to 1,000. They are acknowledged together, after the last.
            hold_seconds: How long you have for a batch, before its notices are handed out again.
        """
        return _Notices(self, name, batch, hold_seconds)

    @verb("feed.create", "writes", repeatable=True)
    async def create_feed(self, name: str) -> None:
        """Makes a feed, if there is none of that name. It gets a notice of all that is saved after this returns.

        Args:
            name: A letter or digit, and up to 63 of `A-Z a-z 0-9 _ . -`.

        Raises:
            LimitExceeded: There are 32 feeds already.
        """

    @verb("feed.delete", "writes", repeatable=True)
    async def delete_feed(self, name: str) -> None:
        """Removes a feed with its notices, if there is one.

        Args:
            name: The feed's name.
        """

    @verb("feed.take", "wait", repeatable=True, result_field="notices")
    async def take_notices(
        self, name: str, *, limit: int = 100, wait_seconds: float = 0, hold_seconds: float = HOLD_SECONDS
    ) -> tuple[Notice, ...]:
        """Hands out a feed's oldest notices. A session's next notice waits until its last is acknowledged.

        Args:
            name: The feed's name.
            limit: The most to return, up to 1,000. A page also ends at about 4 MiB.
            wait_seconds: How long to wait for a notice if there is none, up to an hour.
            hold_seconds: How long nobody else is given these notices, up to a day.

        Raises:
            NotFound: There is no such feed.
        """

    @verb("feed.ack", "write", repeatable=True)
    async def ack_notices(self, name: str, ids: Sequence[str]) -> None:
        """Removes notices from a feed, because they have been dealt with. Those that are gone already are passed over.

        Args:
            name: The feed's name.
            ids: Up to 1,000 ids of notices.
        """


class _Notices:
    """It is no generator, so it can be asked again after an error or a cancellation."""

    def __init__(self, feeds: Feeds, name: str, batch: int, hold_seconds: float) -> None:
        self._feeds, self._name, self._batch, self._hold_seconds = feeds, name, batch, hold_seconds
        self._is_created = False
        self._taken, self._given = deque[Notice](), list[str]()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notice:
        if not self._is_created:
            await self._feeds.create_feed(self._name)
            self._is_created = True
        if self._given and not self._taken:
            await self._feeds.ack_notices(self._name, self._given)
            self._given = []
        while not self._taken:
            self._taken += await self._feeds.take_notices(
                self._name, limit=self._batch, wait_seconds=_ITERATOR_WAIT_SECONDS, hold_seconds=self._hold_seconds
            )
        self._given.append(self._taken[0].id)
        return self._taken.popleft()
