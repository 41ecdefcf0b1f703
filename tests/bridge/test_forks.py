"""A worker that inherits a runtime or a client is told so at once, and does its parent no harm."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, sys, tercet, tercet.blocking

def refused(call):
    try:
        call()
    except tercet.Unavailable as error:
        return "forked" in str(error)

def ask(sessions):
    session = sessions.create_session()
    return session.wait(session.prompt("Hello").id).status

with tercet.blocking.open_runtime("data") as runtime:
    opening = tercet.open_gateway(runtime._inner)
    gateway = asyncio.run_coroutine_threadsafe(opening.__aenter__(), runtime._loop.loop).result()
    with tercet.blocking.connect(gateway.url, token=gateway.token) as client:
        ask(client)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            print(refused(runtime.list_sessions), refused(client.list_sessions), flush=True)
            print(refused(lambda: asyncio.run(runtime._inner.list_sessions())), flush=True)
            with tercet.blocking.open_runtime("own") as own:
                print(ask(own), flush=True)
            sys.exit()
        print(os.waitpid(child, 0)[1], ask(runtime), ask(client))
with tercet.blocking.open_runtime("data") as runtime:
    print(len(runtime.list_sessions()))
"""


def test_a_forked_worker_is_refused_at_once_and_can_open_its_own(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == ["True True", "True", "completed", "0 completed completed", "3"], done.stderr
