"""Sends SIGKILL to a real server under load, again and again, on one store."""

import random
from collections import Counter

import trio

import tercet
from crashes.load import SERVER_ENVIRONMENT, SERVER_OPTIONS, Load
from support.feed import Reader
from support.invariants import Violation
from support.process import Server
from support.waiting import insist

USERS = 12
PATIENCE_SECONDS = 60


async def kill_under_load(folder, kills):
    """Returns the violations, and counts of what happened."""
    load = Load()
    with Server(folder, *SERVER_OPTIONS, environment=SERVER_ENVIRONMENT) as server:
        async with tercet.connect(server.url, token=server.token) as client:
            reader = Reader(lambda operation: insist(operation, client))
            async with reader.reading(), trio.open_nursery() as users:
                for _ in range(USERS):
                    users.start_soon(load.use, client)
                for _ in range(kills):
                    await _await_prompts(load, random.randint(1, 2 * USERS))
                    await trio.sleep(random.uniform(0, 0.1))
                    load.ledger.crashes += 1
                    server.kill()
                    await trio.to_thread.run_sync(server.start)
                load.stopping, users.cancel_scope.relative_deadline = True, PATIENCE_SECONDS
            logs, found = await load.judge(client, server.work)
            found += reader.violations(logs, load.ledger)
        if users.cancel_scope.cancelled_caught:
            found.append(Violation("callers_get_answers", "a user still waits, long after the last kill"))
        server.stop()
        if (checked := server.run("check")).returncode != 0:
            found.append(Violation("projections_equal_replay", checked.stdout + checked.stderr))
        if "Traceback" in server.log:
            found.append(Violation("no_actor_crashes_by_itself", server.log[server.log.index("Traceback") :][:4000]))
    return found, _count(load.ledger, logs) + Counter(load.count_waits(logs)) + reader.counts


async def _await_prompts(load, count):
    """So that each kill meets a server that is at work."""
    wanted = len(load.ledger.receipts) + count
    with trio.fail_after(PATIENCE_SECONDS):
        while len(load.ledger.receipts) < wanted:
            await trio.sleep(0.005)


def _count(ledger, logs):
    counts = Counter(kills=ledger.crashes, sessions=len(logs))
    counts["acknowledged prompts"], counts["tool runs"] = len(ledger.receipts), len(ledger.effects)
    for log in logs:
        counts["recovered steps"] += len(log.of("step.recovered"))
        counts["idempotent reruns"] += len(log.of("tool.retried"))
        counts["sessions past the recovery bound"] += bool(log.of("recovery.exhausted"))
    return counts
