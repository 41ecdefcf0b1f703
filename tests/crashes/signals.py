"""Ctrl-C at random moments of an embedded runtime under load: `make sigints`."""

import argparse
import logging
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter

import trio

import tercet
from tercet.testing import Call, ScriptedModel

PATIENCE_SECONDS = 60


async def work(context: tercet.ToolContext) -> str:
    await context.state.set("app", context.session_id, 1)
    return "ok"


def plain() -> str:
    return "ok"


def answer(request):
    return "done" if request.messages[-1].role == "assistant" else [Call("work"), Call("plain")]


async def load(data, ready):
    async def converse(session):
        async with session.subscribe() as stream:
            while True:
                await session.wait((await session.prompt("go")).id)
                await anext(stream)

    agent = tercet.Agent(model=ScriptedModel(answer), tools=[work, plain])
    async with tercet.open_runtime(data, [agent]) as runtime, trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(converse, await runtime.create_session())
        ready()


def _leaves(error):
    return [leaf for each in error.exceptions for leaf in _leaves(each)] if hasattr(error, "exceptions") else [error]


def _child(data, pipe):
    """Exits with 0 if all that came out was Ctrl-C, and nothing was logged as an error."""
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(handler.format(record))
    logging.getLogger().addHandler(handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(PATIENCE_SECONDS)
    try:
        trio.run(load, data, lambda: os.write(pipe, b"."))
    except BaseException as error:
        if not errors and all(isinstance(leaf, KeyboardInterrupt) for leaf in _leaves(error)):
            os._exit(0)
        traceback.print_exc()
    print(*errors, sep="\n", file=sys.stderr, flush=True)
    os._exit(1)


def interrupt_at_random(count):
    """How many runs ended with each status."""
    chance, statuses = random.Random(count), Counter()
    _ = tercet.open_runtime  # Loaded once, before the forks.
    for _ in range(count):
        with tempfile.TemporaryDirectory() as data:
            reading, writing = os.pipe()
            if (child := os.fork()) == 0:
                _child(data, writing)
            os.close(writing)
            os.read(reading, 1)
            os.close(reading)
            time.sleep(chance.uniform(0, 0.1))
            os.kill(child, signal.SIGINT)
            statuses[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])] += 1
    return statuses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="crashes.signals")
    parser.add_argument("--count", type=int, default=500)
    count = parser.parse_args().count
    clean = interrupt_at_random(count)[0]
    print(f"{count} SIGINTs, {count - clean} internal errors or hangs")
    sys.exit(clean != count)
