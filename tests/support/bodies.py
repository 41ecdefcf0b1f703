"""For durable bodies that run on either loop, and a bank that honours keys."""

import asyncio

import pytest
import trio

on_both_loops = pytest.mark.parametrize("loop", ["trio", "asyncio"])


def library():
    return trio if trio.lowlevel.in_trio_task() else asyncio


async def pause(seconds):
    await library().sleep(seconds)


async def gather(*functions):
    if library() is asyncio:
        return await asyncio.gather(*[function() for function in functions])
    results = [None] * len(functions)

    async def run(index):
        results[index] = await functions[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(functions)):
            nursery.start_soon(run, index)
    return results


class Bank:
    def __init__(self):
        self.requests = []

    def take(self, context, label, error=None):
        """The step `label`."""

        async def request():
            self.requests.append((label, context.idempotency_key))
            if error == "hang":
                await pause(600)
            if error:
                raise error
            return label

        return context.step(label, request)

    @property
    def asked(self):
        return [label for label, _ in self.requests]

    @property
    def done(self):
        return [label for label, _ in dict.fromkeys(self.requests)]
