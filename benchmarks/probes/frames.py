"""How long one client's reads take, alone and while another process sends frames of the largest size."""

import json
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from statistics import quantiles

import trio
from trio_websocket import open_websocket_url

import tercet
from benchmarks.probes.processes import Server, tercet_serve
from benchmarks.workload import Figures, arguments, expect, report

FRAMES = 3
PAUSE_SECONDS = 0.002


def measure(directory: Path, frame_bytes: int) -> Figures:
    with tercet_serve(directory, "--model", "demo") as server:
        sender = multiprocessing.get_context("fork").Process(target=trio.run, args=(_send, server, frame_bytes))
        end = time.monotonic() + 0.1 + frame_bytes / 2**23
        alone = trio.run(_read, server, lambda: time.monotonic() < end)
        sender.start()
        beside = trio.run(_read, server, sender.is_alive)
    expect(sender.exitcode == 0, "a frame was not answered")
    p99 = [quantiles(each, n=100, method="inclusive")[-1] for each in (alone, beside)]
    return {"alone_seconds": p99[0], "beside_seconds": p99[1], "worst_seconds": max(beside)}


async def _read(server: Server, goes_on: Callable[[], bool]) -> list[float]:
    delays: list[float] = []
    async with tercet.connect(server.url, token=server.token) as client:
        session = await client.create_session()
        while goes_on() or len(delays) < 2:
            began = time.monotonic()
            await session.get()
            delays.append(time.monotonic() - began)
            await trio.sleep(PAUSE_SECONDS)
    return delays


async def _send(server: Server, frame_bytes: int) -> None:
    """A long text, and then many small values. Both are refused."""
    room, headers = frame_bytes - 200, [(b"authorization", f"Bearer {server.token}".encode())]
    async with open_websocket_url(server.url, extra_headers=headers) as socket:
        for text in [json.dumps("x" * room), f"[{'1,' * (room // 2)}1]"] * FRAMES:
            params = f'{{"session_id":"ses_none","text":{text}}}'
            await socket.send_message(f'{{"jsonrpc":"2.0","id":1,"method":"session.prompt","params":{params}}}')
            expect("error" in json.loads(await socket.get_message()), "a frame was taken")


if __name__ == "__main__":
    report(measure(**arguments()))
