"""A small actor that does as it is told, and writes down its starts and ends."""

from contextlib import ExitStack
from unittest import mock

import pytest
import trio
from attrs import frozen

from tercet.actors import Request


class Boom(Exception):
    pass


@frozen
class Echo(Request[object]):
    value: object = None


@frozen
class Crash(Request[None]):
    pass


@frozen
class Sleep(Request[None]):
    seconds: float


@frozen
class Leave:
    pass


class Journal(list):
    """`journal.actor` is the actor, and `journal.keyed` is the same for a keyed supervisor."""

    async def actor(self, mailbox):
        self.append(f"start {mailbox.name}")
        try:
            async for message in mailbox:
                match message:
                    case Echo(value):
                        message.reply(value)
                    case Sleep(seconds):
                        await trio.sleep(seconds)
                        message.reply(None)
                    case Crash():
                        raise Boom(mailbox.name)
                    case Leave():
                        return
                    case _:
                        self.append(message)
        finally:
            self.append(f"end {mailbox.name}")

    async def keyed(self, key, mailbox):
        await self.actor(mailbox)


def threads_inline():
    """For a clock that jumps when every task waits, which would otherwise fire each timeout while a thread works."""

    async def run_inline(function, *arguments, **options):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    stack = ExitStack()
    for library in ("trio", "anyio"):
        stack.enter_context(mock.patch(f"{library}.to_thread.run_sync", run_inline))
    stack.enter_context(mock.patch("tercet.actors.storage.engines.sqlite.in_thread_at_once", run_inline))
    stack.enter_context(mock.patch("sqlite_anyio.sqlite._cancellation_enabled", False))
    return stack


@pytest.fixture
def journal():
    return Journal()
