"""Users of `crashes.app`, over any `Sessions`. They keep the clients' half of the ledger."""

import contextlib
import itertools
import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import trio

import tercet
from crashes import app
from support.invariants import Violation, violations
from support.journeys import Sight, StepRun
from support.ledger import Effect, Ledger, read_log
from support.waiting import insist

SERVER_OPTIONS = ("--app", "crashes.app:agent")
SERVER_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent.parent)}
PROMPTS_PER_SESSION = 6
CAP = tercet.Budget(steps=12)
"""Of each owner. Every fourth session has one, and shares it with two others."""


class Load:
    def __init__(self):
        self.ledger = Ledger(
            max_steps=app.MAX_STEPS,
            idempotent_tools=frozenset({"repeatable"}),
            guarded_tools=frozenset({"guarded"}),
            durable_tools=frozenset({"journey"}),
        )
        self.session_ids = []
        self.stopping = False
        """Set this, and each user returns once its session is at rest."""
        self._numbers, self._owners_at_cap = itertools.count(1), 0

    async def use(self, client):
        """One user, who holds conversation after conversation."""
        while not self.stopping:
            number = next(self._numbers)
            if owner := None if number % 4 else f"owner-{number // 12}":
                await client.set_limits(owner, tercet.OwnerLimits(budget=CAP))
            session = await client.create_session(f"ses_load-{number}", owner=owner)
            self.session_ids.append(session.id)
            await self._converse(client, session)

    async def judge(self, client, working_directory):
        """Returns the logs and the violations. Call it once, after the users have returned."""
        requests = Counter()
        for line in (working_directory / app.LEDGER_FILE).read_text().splitlines():
            match json.loads(line):
                case {"effect": fields}:
                    self.ledger.effects.append(Effect(**fields))
                case {"step": fields}:
                    self.ledger.steps.append(StepRun(**fields))
                case {"sight": fields}:
                    self.ledger.sights.append(Sight(**fields))
                case {"request": session_id}:
                    requests[session_id] += 1
                case {"unsettled": session_id}:
                    self.ledger.unsettled_requests.append(session_id)
        logs = [await read_log(client.session(id)) for id in self.session_ids]
        for event in [event for log in logs for event in log.of("child.started")]:
            # An interrupt may have come before its start.
            with contextlib.suppress(tercet.NotFound):
                logs.append(await read_log(client.session(event.data["child_id"])))
        # These may come after a session has come to rest, and its subscriber has left.
        events, late = {log.session.id: log.events for log in logs}, ("session.signal.received", "session.child.spent")
        for id, seen in self.ledger.subscriptions:
            seen += [event for event in events[id][len(seen) :] if event.type in late]
        return logs, violations(logs, self.ledger) + await self._check_caps(client, logs, requests)

    async def _check_caps(self, client, logs, requests):
        """A step that was cut off may have reached no model. A month may also end during the run."""
        found = []
        for owner in {log.session.owner for log in logs} - {None}:
            owned, rows = [log for log in logs if log.session.owner == owner], await client.usage(owner=owner)
            served, recorded = sum(requests[log.session.id] for log in owned), sum(row.steps for row in rows)
            started = sum(len(log.of("step.started")) for log in owned)
            if not served <= started == recorded <= CAP.steps * len({row.day[:7] for row in rows}):
                detail = f"{owner} was served {served} requests, started {started}, and has {recorded} in its usage"
                found.append(Violation("owners_caps_hold", detail))
            self._owners_at_cap += recorded >= CAP.steps
        return found

    def count_waits(self, logs):
        tags = {"tool.step_started": "durable steps", "tool.parked": "parked calls", "child.started": "children"}
        counts = {name: sum(len(log.of(tag)) for log in logs) for tag, name in tags.items()}
        return counts | {"owners who reached their cap": self._owners_at_cap}

    async def _converse(self, client, session):
        seen = []
        self.ledger.subscriptions.append((session.id, seen))
        async with trio.open_nursery() as background:
            background.start_soon(self._follow, client, session, seen, background)
            async with trio.open_nursery() as waiters:
                for number in range(PROMPTS_PER_SESSION):
                    await self._prompt(session, f"msg_{session.id[4:]}-{number}", waiters)
                    await trio.sleep(random.uniform(0, 0.08))
            await session.wait()
            for child_id in [event.data["child_id"] for event in seen if event.type == "session.child.started"]:
                with contextlib.suppress(tercet.NotFound):
                    await client.session(child_id).wait()
            last = (await session.get()).seq
            while len(seen) < last:
                await trio.sleep(0.01)
            background.cancel_scope.cancel()

    async def _prompt(self, session, id, waiters):
        async def wait():
            self.ledger.outcomes.append((session.id, id, await session.wait(id)))

        delivery, resume = random.choice(("steer", "queue")), random.random() < 0.9
        at = datetime.now(UTC) + timedelta(seconds=random.random() / 2) if resume and random.random() < 0.1 else None
        receipt = await session.prompt("Work.", id=id, delivery=delivery, resume=resume, at=at)
        self.ledger.receipts.append(receipt)
        waiters.start_soon(wait)
        with contextlib.suppress(tercet.Unavailable, tercet.Conflict):
            match random.randrange(20):
                case 0:
                    if await session.interrupt():
                        self.ledger.interrupts.append((session.id, receipt.admitted_seq))
                case 1:
                    await session.cancel_input(id)
                    self.ledger.cancelled.add(id)

    async def _follow(self, client, session, seen, background):
        async with session.subscribe() as stream:
            async for item in stream:
                if isinstance(item, tercet.Event):
                    seen.append(item)
                    match item.type.removeprefix("session."), item.data.get("kind"):
                        case "permission.asked", _:
                            background.start_soon(self._answer, client, item.data)
                        case "tool.parked", "signal":
                            background.start_soon(self._signal, session, item)
                        case "tool.parked", "unknown":
                            background.start_soon(self._resolve, session, item.data["call_id"])
                        case "child.started", _:
                            background.start_soon(self._follow_child, client, item.data["child_id"], background)

    async def _follow_child(self, client, id, background):
        while True:
            with contextlib.suppress(tercet.NotFound):
                await client.session(id).get()
                break
            await trio.sleep(0.05)
        await self._follow(client, client.session(id), [], background)

    async def _signal(self, session, parked):
        """One for each wait, since an older wait of the same name would take it."""
        await trio.sleep(random.uniform(0, 0.2))
        id = f"signal-{parked.seq}"
        with contextlib.suppress(tercet.Conflict):  # The wait has ended.
            await insist(session.signal, parked.data["name"], id, id=id)
            self.ledger.signals.append((session.id, id))

    async def _resolve(self, session, call_id):
        answer = random.choice(({"output": "It went through"}, {"error": "It did not"}, {"retry": True}))
        with contextlib.suppress(tercet.Conflict):
            await insist(session.resolve_call, call_id, **answer)

    async def _answer(self, client, asked):
        approve = random.random() < 0.8
        if approve:
            self.ledger.approved_calls.add(asked["call_id"])
        with contextlib.suppress(tercet.Conflict):
            while True:
                with contextlib.suppress(tercet.Unavailable):
                    return await client.reply_permission(asked["id"], "once" if approve else "reject", message="Noted")
                await trio.sleep(0.05)
        return None
