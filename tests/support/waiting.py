import contextlib

import trio

import tercet

PATIENCE_SECONDS = 20


async def eventually(condition):
    with trio.fail_after(PATIENCE_SECONDS):
        while not condition():
            await trio.sleep(0.01)


async def insist(call, *arguments, **keywords):
    """Repeats a call for as long as it is answered with `unavailable`."""
    while True:
        with contextlib.suppress(tercet.Unavailable):
            return await call(*arguments, **keywords)
        await trio.sleep(0.05)


async def together(*calls):
    """The result or the refusal of each call."""
    results = [None] * len(calls)

    async def run(index):
        try:
            results[index] = await calls[index]()
        except tercet.TercetError as refusal:
            results[index] = refusal

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run, index)
    return results
