"""One session's users: they prompt, cancel, interrupt, approve, wait and subscribe, and note it all in the ledger."""

import contextlib
import itertools

import trio

import tercet

OWNERS = {"ses_b": "one", "ses_c": "two"}


class Client:
    def __init__(self, world, session_id, watchers):
        """Calls that last as long as the session's work run in the nursery `watchers`."""
        self.id, self.seen = session_id, []
        self.watching = []
        """What the calls that have not returned are waiting for."""
        self._world, self._ledger, self._watchers = world, world.ledger, watchers
        self._numbers, self._sent, self._receipts = itertools.count(1), [], {}
        self._counted, self._owner = 0, OWNERS.get(session_id)

    async def create(self):
        await self._world.call(lambda runtime: runtime.create_session(self.id, owner=self._owner, metadata={"a": 0}))

    async def act(self, count):
        world = self._world
        weights = {
            self._prompt: 10,
            self._retry_exactly: 2,
            self._cancel: 1.5,
            self._interrupt: 2.5,
            self._resume: 1.5,
            self._compact: 2,
            self._count: 1,
        }
        async with trio.open_nursery() as nursery:
            for action in [self._prompt, *world.random.choices(list(weights), list(weights.values()), k=count)]:
                nursery.start_soon(self._attempt, action)
                await world.await_moment(3)

    async def subscribe(self):
        """Follows the log from its start, and answers its permission requests."""

        async def follow(runtime):
            async with runtime.session(self.id).subscribe(after=self.seen[-1].seq if self.seen else 0) as stream:
                async for item in stream:
                    if isinstance(item, tercet.Event):
                        self.seen.append(item)
                        if item.type == "session.permission.asked":
                            self._watchers.start_soon(self._answer, item.data)
                        elif item.data.get("status") == "waiting" and "error" in item.data:
                            self._watchers.start_soon(self._follow_the_agent)
                    if self._world.chance(0.03):
                        await self._world.pause(2)

        self._ledger.subscriptions.append((self.id, self.seen))
        await self._world.pause(2)
        await self._world.call(follow)

    async def check_state(self):
        stored = await self._world.call(lambda runtime: runtime.state.entry("counts", self.id))
        if stored.version < self._counted:
            self._world.violate("reads_are_fresh", f"{self.id}: its state went back to version {stored.version}")

    async def _attempt(self, action):
        """Some callers give up at the first error, and some are cancelled."""
        world = self._world
        world.note(f"{self.id} client: {action.__name__[1:]}")
        if action != self._prompt:
            world.unlucky_commit = world.commits + 1
        patience = world.random.uniform(0, 0.02) if world.chance(0.1) else float("inf")
        with contextlib.suppress(tercet.Unavailable), trio.move_on_after(patience):
            await action(world.chance(0.7))

    async def _call(self, operation, persist=True):
        async def attempt(runtime):
            try:
                return await operation(runtime.session(self.id))
            except tercet.Unavailable as error:
                if "uses the agent" in str(error):
                    await runtime.session(self.id).update(agent=runtime._core.settings.agents[0].name)
                raise

        return await self._world.call(attempt, persist=persist)

    async def _prompt(self, persist):
        world = self._world
        id = f"msg_{self.id[4:]}-{next(self._numbers)}"
        self._sent.append((id, world.random.choice(("steer", "queue")), world.chance(0.85)))
        await self._send(*self._sent[-1], persist)

    async def _retry_exactly(self, persist):
        if self._sent:
            await self._send(*self._world.random.choice(self._sent), persist)

    async def _send(self, id, delivery, resume, persist):
        options = {"id": id, "delivery": delivery, "resume": resume, "metadata": {"a": id} if int(id[-1]) % 2 else None}
        receipt = await self._call(lambda session: session.prompt(id, **options), persist)
        self._world.note(f"{self.id} client: {id} is acknowledged")
        self._ledger.receipts.append(receipt)
        if self._receipts.setdefault(id, receipt) is receipt:
            self._watchers.start_soon(self._wait, id)
        if (seq := (await self._call(lambda session: session.get())).seq) < receipt.admitted_seq:
            self._world.violate("reads_are_fresh", f"{self.id}: it reads as at {seq} after {receipt}")

    async def _wait(self, id):
        await self._world.pause(2)
        # The checks name an input that has gone missing.
        with self._watch(f"the outcome of {id}"), contextlib.suppress(tercet.NotFound):
            self._ledger.outcomes.append((self.id, id, await self._call(lambda session: session.wait(id))))

    async def _cancel(self, persist):
        if self._receipts:
            id = list(self._receipts)[-1]
            with contextlib.suppress(tercet.Conflict, tercet.NotFound):
                await self._call(lambda session: session.cancel_input(id), persist)
                self._ledger.cancelled.add(id)

    async def _interrupt(self, persist):
        world, drop = self._world, self._world.chance(0.2)
        reached = max((receipt.admitted_seq for receipt in self._receipts.values()), default=0)
        earlier = [work for work, session_id in world.at_work.items() if session_id == self.id]
        crashes = self._ledger.crashes
        if await self._call(lambda session: session.interrupt(drop_pending=drop), persist):
            self._ledger.interrupts.append((self.id, reached))
        if crashes == self._ledger.crashes and any(work in world.at_work for work in earlier):
            world.violate("interrupts_stop_work", f"{self.id}: a tool or request goes on after the interrupt returned")

    async def _resume(self, persist):
        async def resume(session):
            self._ledger.resumes[self.id] += 1
            await session.resume()

        async def resume_and_wait():
            with self._watch("a resume"), contextlib.suppress(tercet.Unavailable):
                await self._call(resume, persist=False)

        self._watchers.start_soon(resume_and_wait)

    async def _compact(self, persist):
        async def compact_and_wait():
            with self._watch("a compaction"), contextlib.suppress(tercet.Unavailable):
                await self._call(lambda session: session.compact(), persist=False)

        self._watchers.start_soon(compact_and_wait)

    async def _follow_the_agent(self):
        """What a session that says that its agent is missing asks for."""
        world = self._world
        with self._watch("an update"):
            await world.pause(3)
            await self._call(lambda session: session.update(agent=world.process.settings.agents[0].name))

    async def _count(self, persist):
        entry = await self._world.call(lambda runtime: runtime.state.set("counts", self.id, 0), persist=persist)
        self._counted = max(self._counted, entry.version)

    async def _answer(self, asked):
        world = self._world
        replies = (("once", None), ("always", None), ("reject", "Try something else"), ("reject", None))
        with self._watch(f"an answer to {asked['id']}"):
            # A second person may answer too.
            for reply, message in world.random.choices(replies, (12, 1, 3, 3), k=world.random.choice((1, 1, 2))):
                await world.await_moment(3)
                world.note(f"{self.id} client: replies {reply} to {asked['id']}")
                if reply != "reject":
                    self._ledger.approved_calls.add(asked["call_id"])
                if reply == "always":
                    self._ledger.granted_tools.add((self._owner, asked["tool"]))
                await self._reply(asked["id"], reply, message)

    async def _reply(self, id, reply, message):
        with contextlib.suppress(tercet.Conflict):
            await self._world.call(lambda runtime: runtime.reply_permission(id, reply, message=message))

    @contextlib.contextmanager
    def _watch(self, what):
        self.watching.append(what)
        try:
            yield
        finally:
            self.watching.remove(what)
