"""One session's users: they prompt, cancel, interrupt, approve, wait and subscribe, and note it all in the ledger."""

import contextlib
import itertools
from datetime import datetime, timedelta

import attrs
import trio

import tercet
from support.files import NOTES
from support.journeys import SIGNALS

OWNERS = {"ses_b": "one", "ses_c": "two"}
LATEST_FIRING_SECONDS = 20
MOST_SIGNALS = 20
ROLLBACK_SECONDS = 40


class Client:
    def __init__(self, world, session_id, watchers, owner=None):
        """Calls that last as long as the session's work run in the nursery `watchers`."""
        self.id, self.seen = session_id, []
        self.watching = []
        """What the calls that have not returned are waiting for."""
        self.plans = 0
        """How many acts it has decided on, and not begun."""
        self._world, self._ledger, self._watchers = world, world.ledger, watchers
        self._numbers, self._sent, self._receipts = itertools.count(1), [], {}
        self._for_later = set()
        """The prompts that no interrupt holds, since they have a time of their own."""
        self._counted, self._owner = 0, owner or OWNERS.get(session_id)
        self._has_schedule = False

    async def create(self):
        world = self._world
        if world.budget and world.has_owner_cap:
            self._owner = "one"
            self._ledger.caps["one"] = world.budget
            await world.call(lambda runtime: runtime.set_limits("one", tercet.OwnerLimits(budget=world.budget)))
        options = {
            "owner": self._owner,
            "metadata": {"a": 0},
            "budget": None if world.agents_have_budget else world.budget,
        }
        self._ledger.budgets[self.id] = world.budget
        await world.call(lambda runtime: runtime.create_session(self.id, **options))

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
            self._raise_budget: 1.5 * bool(world.budget),
            self._signal_early: 2 * world.has_waits,
            self._prompt_for_later: 4 * world.has_timers,
            self._schedule: 2 * world.has_timers,
            self._revert: 5 * world.has_history,
            self._edit: 5 * (world.has_history or bool(world.shop)),
            self._regenerate: 2 * (world.has_history or bool(world.shop)),
            self._fork: 3 * world.has_history,
            self._search: 2 * world.has_history,
            self._call_a_tool: 12 * world.has_plans,
        }
        async with trio.open_nursery() as nursery:
            for action in [self._prompt, *world.random.choices(list(weights), list(weights.values()), k=count)]:
                nursery.start_soon(self._attempt, action)
                await world.await_moment(3)

    async def meddle(self):
        """What a person may do to a parent or a child while the child is at work."""
        self.plans += 1
        await self._world.await_moment(3)
        self.plans -= 1
        with self._watch("its own act"):
            await self._attempt(self._world.random.choice((self._interrupt, self._prompt)))

    async def end_schedule(self):
        """Once the faults have stopped. No firing may have been stranded."""
        if not self._has_schedule:
            return
        await trio.sleep(LATEST_FIRING_SECONDS)
        for each in await self._call(lambda session: session.schedules()):
            if datetime.fromisoformat(each.next_at) < self._world.now() - timedelta(seconds=LATEST_FIRING_SECONDS):
                self._world.violate("schedules_fire", f"{self.id}: {each.id} is long overdue")
            with contextlib.suppress(tercet.NotFound):
                await self._call(lambda session, id=each.id: session.unschedule(id))

    async def subscribe(self):
        """Follows the log from its start, and answers whatever waits for a person."""

        async def follow(runtime):
            async with runtime.session(self.id).subscribe(after=self.seen[-1].seq if self.seen else 0) as stream:
                async for item in stream:
                    if isinstance(item, tercet.Event):
                        self.seen.append(item)
                        self._react(item)
                    if self._world.chance(0.03):
                        await self._world.pause(2)

        self._ledger.subscriptions.append((self.id, self.seen))
        await self._world.pause(2)
        await self._world.call(follow)

    def _react(self, event):
        world, data, start = self._world, event.data, self._watchers.start_soon
        match event.type.removeprefix("session."), data.get("kind"):
            case "permission.asked", _:
                start(self._answer, data)
            case "tool.parked", "signal":
                start(self._answer_with_signal, event)
            case "tool.parked", "unknown":
                start(self._resolve, data["call_id"])
            case "tool.parked", "code":
                start(self._free, event)
            case "tool.step_started", _ if data["name"] == "pay" and not world.calm and world.chance(0.3):
                start(self.meddle)
            case "child.started", _ if world.chance(0.2):
                start(self.meddle)
            case "status", _ if data["status"] == "waiting" and "error" in data:
                start(self._follow_the_agent)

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
        self._sent.append((id, world.random.choice(("steer", "queue")), world.chance(0.85), None))
        await self._send(*self._sent[-1], persist)

    async def _prompt_for_later(self, persist):
        at = self._world.now() + timedelta(seconds=self._world.random.uniform(-1, 8))
        self._sent.append((f"msg_{self.id[4:]}-{next(self._numbers)}", "queue", True, at))
        self._for_later.add(self._sent[-1][0])
        await self._send(*self._sent[-1], persist)

    async def _call_a_tool(self, persist):
        world, number = self._world, next(self._numbers)
        id, tool = f"msg_{self.id[4:]}-{number}", world.random.choice(("effect", "repeatable", "guarded", "fan", "fan"))
        arguments = {"label": 1000 + world.random.randrange(4)}
        for _ in range(world.random.choice((1, 1, 2))):
            self._ledger.receipts.append(
                await self._call(lambda session: session.call(tool, arguments, id=id), persist)
            )
        self._watchers.start_soon(self._wait, id)

    async def _schedule(self, persist):
        self._has_schedule, id = True, self._world.random.choice(("often", "also"))
        calls = self._world.has_plans and id == "also"
        what = {"tool": "effect", "arguments": {"label": 999}} if calls else {"text": "It is time"}
        await self._call(lambda session: session.schedule(id=id, cron="* * * * *", **what), persist)

    async def _revert(self, persist):
        async def revert_once_answered(id):
            with self._watch("a revert"), contextlib.suppress(tercet.Conflict, tercet.NotFound, tercet.Unavailable):
                await self._call(lambda session: session.wait(id))
                await self._call(lambda session: session.revert(before=id), persist)

        if self._receipts:
            self._watchers.start_soon(revert_once_answered, self._world.random.choice(list(self._receipts)))

    async def _edit(self, persist):
        async def edit(old, id):
            with self._watch("an edit"), contextlib.suppress(tercet.Conflict, tercet.NotFound, tercet.Unavailable):
                await self._await_answer_or_moment(old)
                receipt = await self._call(lambda session: session.prompt(id, id=id, replaces=old), persist)
                self._ledger.receipts.append(receipt)
                self._ledger.edits.append((receipt, old))
                self._receipts[id] = receipt
                self._watchers.start_soon(self._wait, id)

        if self._receipts:
            old = self._world.random.choice(list(self._receipts))
            self._watchers.start_soon(edit, old, f"msg_{self.id[4:]}-{next(self._numbers)}")

    async def _regenerate(self, persist):
        async def regenerate(session, id):
            self._ledger.resumes[self.id] += 1
            await session.regenerate(id)

        async def regenerate_soon(id):
            with self._watch("a new answer"), contextlib.suppress(tercet.Conflict, tercet.NotFound, tercet.Unavailable):
                await self._await_answer_or_moment(id)
                await self._call(lambda session: regenerate(session, id), persist=False)

        self._watchers.start_soon(regenerate_soon, self._world.random.choice((None, *self._receipts)))

    async def _await_answer_or_moment(self, id):
        world = self._world
        await (self._call(lambda session: session.wait(id)) if id and world.chance(0.6) else world.await_moment(4))

    async def _fork(self, persist):
        id, before = f"{self.id}-fork{next(self._numbers)}", self._world.random.choice((None, *self._receipts))
        await self._world.pause(4)
        with contextlib.suppress(tercet.Conflict, tercet.NotFound):
            await self._call(lambda session: session.fork(before=before, id=id), persist)

    async def _search(self, persist):
        await self._world.call(lambda runtime: runtime.search("msg", owner=self._owner), persist=persist)

    async def _raise_budget(self, persist):
        limits = attrs.asdict(self._ledger.budgets[self.id])
        raised = tercet.Budget(**{name: limit and 2 * limit for name, limit in limits.items()})
        self._ledger.budgets[self.id] = raised
        await self._call(lambda session: session.update(budget=raised), persist)

    async def _signal_early(self, persist):
        await self._signal(self._world.random.choice(SIGNALS), persist)

    async def _answer_with_signal(self, parked):
        """It may come late. Unless it names its call, an older wait of the same name may take it."""
        world, data = self._world, parked.data
        if "until" in data and world.chance(0.3):
            return
        with self._watch(f"a signal for {data['call_id']}"):
            await world.await_moment(6)
            for _ in range(MOST_SIGNALS):
                await self._signal(data["name"], call_id=world.random.choice((None, data["call_id"])))
                await trio.sleep(3)
                if self._has_gone_on(parked):
                    return

    def _has_gone_on(self, parked):
        later = (event for event in self.seen[parked.seq :] if event.type == "session.tool.woken")
        return any(event.data["call_id"] == parked.data["call_id"] for event in later)

    async def _signal(self, name, persist=True, call_id=None):
        id = f"signal-{self.id}-{next(self._numbers)}"
        self._ledger.addressees[id] = call_id
        for _ in range(self._world.random.choice((1, 1, 2))):
            with contextlib.suppress(tercet.Conflict):
                await self._call(lambda session: session.signal(name, id, id=id, call_id=call_id), persist)
                self._ledger.signals.append((self.id, id))

    async def _free(self, parked):
        """A call is parked for its code. A person settles it, or goes back to the first version once all is calm."""
        world, call_id = self._world, parked.data["call_id"]
        with self._watch(f"the code of {call_id}"):
            if world.chance(0.5):
                await self._roll_back(parked)
            if not self._has_gone_on(parked):
                await self._resolve(call_id)

    async def _roll_back(self, parked):
        world = self._world
        while not world.calm:
            await trio.sleep(1)
        world.is_rolled_back = True
        for _ in range(ROLLBACK_SECONDS):
            if self._has_gone_on(parked):
                world.tallies["parked calls that other code freed"] += 1
                return
            for process in world.processes:
                if process.version != "first":
                    process.hand_over()
            await trio.sleep(1)
        world.not_freed.append((parked.data["call_id"], parked.seq))

    async def _resolve(self, call_id):
        world, answers = self._world, ({"output": "It went through"}, {"error": "It did not"}, {"retry": True})
        with self._watch(f"an answer about {call_id}"):
            for answer in world.random.choices(answers, k=world.random.choice((1, 1, 2))):
                await world.await_moment(3)
                with contextlib.suppress(tercet.Conflict):
                    await self._call(lambda session, answer=answer: session.resolve_call(call_id, **answer))

    async def _retry_exactly(self, persist):
        if self._sent:
            await self._send(*self._world.random.choice(self._sent), persist)

    async def _send(self, id, delivery, resume, at, persist):
        options = {"id": id, "delivery": delivery, "resume": resume, "metadata": {"a": id} if int(id[-1]) % 2 else None}
        receipt = await self._call(
            lambda session: session.prompt(id, at=at, files=[NOTES] * id.endswith("2"), **options), persist
        )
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
        for_now = [receipt for id, receipt in self._receipts.items() if id not in self._for_later]
        reached = max((receipt.admitted_seq for receipt in for_now), default=0)
        earlier = [work for work, session_id in world.at_work.items() if session_id == self.id]
        crashes = self._ledger.crashes
        if await self._call(lambda session: session.interrupt(drop_pending=drop), persist):
            self._ledger.interrupts.append((self.id, reached))
        if crashes == self._ledger.crashes and await world.goes_on(earlier):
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
            try:
                with self._watch("a compaction"), contextlib.suppress(tercet.Unavailable):
                    await self._call(lambda session: session.compact(), persist=False)
            except tercet.Conflict as refusal:
                assert "is being stopped" in str(refusal)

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
                corrects = (
                    (reply, asked["tool"]) == ("once", "guarded") and "repeats" not in asked and world.chance(0.2)
                )
                arguments = {"label": -next(self._numbers)} if corrects else None
                await self._reply(asked["id"], reply, message=message, arguments=arguments)

    async def _reply(self, id, reply, **options):
        with contextlib.suppress(tercet.Conflict):
            await self._world.call(lambda runtime: runtime.reply_permission(id, reply, **options))

    @contextlib.contextmanager
    def _watch(self, what):
        self.watching.append(what)
        try:
            yield
        finally:
            self.watching.remove(what)
