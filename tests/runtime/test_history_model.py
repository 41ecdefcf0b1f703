"""After any sequence of prompts, compactions, forks, reverts and crashes, a request holds what a list would."""

import itertools
import random
import re
from contextlib import AsyncExitStack

import pytest

import tercet
from support.agents import Hold, Stage, ask, call
from support.ledger import holds_unsettled_call
from support.stores import problems

MARK = re.compile(r"\b[pa]\d+\b")
FILL = " ." * 300


def marks(request):
    return [mark for message in request.messages for mark in MARK.findall(message.text)]


class Play:
    """Each prompt and answer has a mark, and a summary is the marks that it was shown."""

    def __init__(self, seed, data):
        self.random, self.data, self.stack = random.Random(seed), data, AsyncExitStack()
        self.stage, self.numbers, self.holds = Stage(), itertools.count(), []
        self.stage.default, self.expected = self.answer, {"ses_0": []}

    def answer(self, request):
        if not request.tools:
            return " ".join(marks(request)) or "Only a notice."
        expected = self.expected[request.session_id]
        if marks(request) != expected or holds_unsettled_call(request) or request.messages[0].role == "assistant":
            return tercet.ModelError("quota", f"{marks(request)} was sent for {expected}")
        if self.holds:
            return self.holds.pop()
        expected.append(mark := f"a{next(self.numbers)}")
        return [mark + FILL, *[call("effect", label="x")] * (self.random.random() < 0.3)]

    async def open(self):
        await self.stack.aclose()
        opening = tercet.open_runtime(self.data, [self.stage.agent()], grace_seconds=0)
        self.runtime = await self.stack.enter_async_context(opening)

    async def prompt(self, session, *, crashes=False):
        self.expected[session.id].append(mark := f"p{next(self.numbers)}")
        if crashes:
            self.holds.append(hold := Hold())
            await session.prompt(mark + FILL, id=f"msg_{mark}")
            await hold.reached.wait()
            await self.open()
        outcome = await ask(self.runtime.session(session.id), mark + FILL, id=f"msg_{mark}")
        assert outcome.status == "completed", outcome

    async def crash(self, session):
        await self.prompt(session, crashes=True)

    async def compact(self, session):
        assert (await session.compact()).status == "completed"

    async def fork(self, session):
        before, kept = self.cut(session) if self.random.random() < 0.7 else (None, self.expected[session.id])
        self.expected[(await session.fork(before=before)).id] = list(kept)

    async def revert(self, session):
        before, self.expected[session.id] = self.cut(session)
        if before:
            await session.revert(before=before)

    def cut(self, session):
        expected = self.expected[session.id]
        if not expected:
            return None, []
        mark = self.random.choice([mark for mark in expected if mark[0] == "p"][-4:])
        return f"msg_{mark}", expected[: expected.index(mark)]


@pytest.mark.parametrize("seed", range(8))
async def test_the_next_request_holds_what_a_list_would(seed, tmp_path):
    play = Play(seed, tmp_path)
    weights = {play.prompt: 10, play.compact: 5, play.revert: 3, play.fork: 1.5, play.crash: 1}
    async with play.stack:
        await play.open()
        await play.runtime.create_session("ses_0")
        for action in play.random.choices(list(weights), list(weights.values()), k=50):
            await action(play.runtime.session(play.random.choice(list(play.expected)[-2:])))
        for id, expected in play.expected.items():
            await play.prompt(session := play.runtime.session(id))
            said = [each.text for each in await session.messages(limit=1000) if each.role != "system"]
            assert MARK.findall(" ".join(said)) == expected
        assert await problems(play.runtime) == []
