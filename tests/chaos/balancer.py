"""A load balancer in front of several clients, as far as `crashes.load` needs one: each call goes to any node."""

import contextlib
import random
from functools import partial

import trio

import tercet
from support.waiting import insist

NOT_REPEATED = ("interrupt", "cancel_input")


class Balancer:
    def __init__(self, clients):
        self._clients = clients
        self.down = None
        """The index of a node that gets no new calls."""

    def pick(self):
        return random.choice([client for index, client in enumerate(self._clients) if index != self.down])

    def session(self, id):
        return _Session(self, id)

    async def create_session(self, id, owner):
        await insist(lambda: self.pick().create_session(id, owner=owner))
        return self.session(id)

    async def set_limits(self, owner, limits):
        await insist(lambda: self.pick().set_limits(owner, limits))

    async def usage(self, owner):
        return await insist(lambda: self.pick().usage(owner=owner))

    async def reply_permission(self, *arguments, **keywords):
        await self.pick().reply_permission(*arguments, **keywords)


class _Session:
    def __init__(self, balancer, id):
        self._balancer, self.id = balancer, id

    def __getattr__(self, name):
        async def call(*arguments, **keywords):
            return await getattr(self._balancer.pick().session(self.id), name)(*arguments, **keywords)

        return call if name in NOT_REPEATED else partial(insist, call)

    @contextlib.asynccontextmanager
    async def subscribe(self):
        sender, receiver = trio.open_memory_channel(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._relay, sender)
            yield receiver
            nursery.cancel_scope.cancel()

    async def _relay(self, sender):
        """Subscribing reads the store, so it is refused while PostgreSQL is down."""
        cursor = 0

        async def follow():
            nonlocal cursor
            async with self._balancer.pick().session(self.id).subscribe(after=cursor) as stream:
                async for item in stream:
                    if isinstance(item, tercet.Event):
                        cursor = item.seq
                    await sender.send(item)

        await insist(follow)
