"""Compaction, against a model that refuses what does not fit its window."""

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, log, tags, transcript
from tercet.testing import ScriptedModel


def tokens(request):
    pieces = [request.system, *(f"{tool.name}{tool.description}{tool.parameters}" for tool in request.tools)]
    for message in request.messages:
        pieces += [f"{p.arguments}{p.output}" if p.type == "tool" else p.text for p in message.parts]
    return sum(len(piece.encode()) // 4 + 4 for piece in pieces)


class Narrow:
    """`summaries` are the requests for a summary that fitted, and `steps` are the others."""

    def __init__(self, window, *, known):
        self.window, self.summary, self.script = window, "The story so far.", []
        self.steps, self.summaries, self.overflows = [], [], 0
        model = ScriptedModel(self._answer, context_window=window if known else None)
        self.agents = [tercet.Agent(model=model, tools=[emit])]

    async def _answer(self, request):
        if tokens(request) > self.window:
            self.overflows += 1
            raise tercet.ModelError("context_overflow", "too many tokens")
        if request.tools:
            self.steps.append(request)
            if isinstance(line := self.script.pop(0) if self.script else "done", Exception):
                raise line
            return line
        self.summaries.append(request)
        if isinstance(self.summary, Hold):
            await self.summary.wait()
            return self.summary.then
        if isinstance(self.summary, Exception):
            raise self.summary
        return self.summary


async def emit(size: int) -> str:
    return "x" * size


async def chat(session, turns, size=400):
    for turn in range(turns):
        outcome = await ask(session, f"turn {turn} ".ljust(size, "."))
        assert outcome.status == "completed", outcome


@pytest.mark.parametrize("window", [1000, 4000])
@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
@pytest.mark.parametrize("summary", ["Short.", "Endless. " * 20_000], ids=["short", "endless"])
async def test_a_long_session_goes_on_and_keeps_its_transcript(host, window, known, summary):
    model = Narrow(window, known=known)
    model.summary = summary
    async with host.open(model.agents) as session:
        await chat(session, 24, size=window // 2)
        compactions = len(await data_of(session, "compaction.ended"))
        assert sum(role == "user" for role, _ in await transcript(session)) == 24
    assert 2 <= compactions <= 10
    assert model.overflows == 0 if known else model.overflows >= compactions
    first, *recent = model.steps[-1].messages
    assert (first.role, summary[:6] in first.text, recent[-1].text[:8]) == ("system", True, "turn 23 ")


async def test_the_summary_rolls_and_no_message_falls_between_it_and_what_is_kept(host):
    model = Narrow(1000, known=True)
    async with host.open(model.agents) as session:
        await chat(session, 20)
    seen = [message.text for request in (*model.summaries, model.steps[-1]) for message in request.messages]
    assert [sum(f"turn {turn} " in text for text in seen) for turn in range(20)] == 20 * [1]
    assert [model.summary in request.messages[0].text for request in model.summaries[:2]] == [False, True]


async def test_after_an_overflow_at_most_half_of_the_history_is_kept(host):
    model = Narrow(100_000, known=False)
    async with host.open(model.agents) as session:
        await chat(session, 10)
        model.window = tokens(model.steps[-1])
        assert (await ask(session)).status == "completed"
    assert model.overflows == 1
    assert sum(message.role == "user" for message in model.steps[-1].messages) <= 11 // 2


async def test_a_providers_count_corrects_the_estimate(host, stage):
    stage.context_window = 10_000
    async with host.open() as session:
        await chat(session, 6, size=1000)
        stage.script = [tercet.Answer((tercet.TextPart("done"),), usage=tercet.Usage(9000, 1))]
        await chat(session, 3)
        assert len(await data_of(session, "compaction.ended")) == 1


@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
@pytest.mark.parametrize("size", [900, 40_000])
async def test_tool_output_is_compacted_in_the_middle_of_the_work(host, known, size):
    model = Narrow(1000, known=known)
    model.script = 10 * [call("emit", size=size)]
    async with host.open(model.agents) as session:
        assert (await ask(session, "Find the needle")).text == "done"
    calls = [part for step in model.steps for message in step.messages for part in message.parts if part.type == "tool"]
    assert all(part.status == "succeeded" for part in calls)
    assert any("Find the needle" in request.messages[0].text for request in model.summaries)


@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
async def test_steers_that_are_promoted_together_all_stay_whole(host, known):
    model, paste = Narrow(4000, known=known), "paste " * 1200
    async with host.open(model.agents) as session:
        await chat(session, 10, size=1000)
        await session.prompt(paste, resume=False)
        await ask(session, "Be brief")
    summary, *_, first, second = model.steps[-1].messages
    assert (summary.role, first.text, second.text) == ("system", paste, "Be brief")


@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
async def test_a_steer_that_cannot_fit_does_not_fail_the_one_after_it(host, known):
    model = Narrow(4000, known=known)
    async with host.open(model.agents) as session:
        await chat(session, 1)
        await session.prompt("huge " * 10_000, resume=False)
        assert (await ask(session, "Never mind")).status == "completed"


@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
async def test_a_summary_that_is_itself_too_large_is_shortened_but_not_on_demand(host, known):
    roomy, narrow = Narrow(100_000, known=True), Narrow(6000, known=known)
    roomy.summary = narrow.summary = "Endless. " * 20_000
    async with host.open(roomy.agents) as session:
        await ask(session, "x" * 100_000)
        assert (await session.compact()).text
        assert await session.compact() == tercet.Outcome("completed")
    async with host.open(narrow.agents) as session:
        assert (await ask(session, "hi")).status == "completed"
    assert len(narrow.steps[-1].messages[0].text) < len(roomy.steps[-1].messages[0].text) // 4


async def test_a_prompt_stays_whole_behind_the_continue_of_a_crash(host):
    model, paste = Narrow(4000, known=True), "paste " * 2100
    async with host.cut_off(model.agents) as session:
        await chat(session, 4, size=1000)
        model.summary = hold = Hold()
        await session.prompt(paste)
        await hold.reached.wait()
    model.summary = "Earlier."
    async with host.open(model.agents) as session:
        assert (await session.wait()).status == "completed"
    summary, prompt, continued = model.steps[-1].messages
    assert (summary.role, prompt.text, continued.synthetic) == ("system", paste, True)


async def test_a_result_that_the_model_has_not_read_stays_whole_and_the_summary_makes_room(host):
    model = Narrow(4000, known=True)
    model.summary = "Endless. " * 20_000
    async with host.open(model.agents) as session:
        await chat(session, 6, size=1000)
        model.script = [call("emit", size=11_000)]
        await ask(session)
    summary, *_, last = model.steps[-1].messages
    assert (summary.role, last.parts[-1].output) == ("system", "x" * 11_000)
    assert tokens(model.steps[-1]) <= 4000 * 0.82


async def test_an_overflow_is_compacted_even_after_the_last_retry(host, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0.001)
    model = Narrow(100_000, known=False)
    async with host.open(model.agents) as session:
        await chat(session, 6)
        model.script = [tercet.ModelError(kind, "no") for kind in (*4 * ["server"], "context_overflow")]
        assert (await ask(session)).status == "completed"
        assert len(await data_of(session, "compaction.ended")) == 1


@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
@pytest.mark.parametrize("earlier_turns", [0, 3])
async def test_one_huge_prompt_fails_by_name_and_the_session_works_afterwards(host, known, earlier_turns):
    model = Narrow(1000, known=known)
    async with host.open(model.agents) as session:
        await chat(session, earlier_turns)
        for outcome in (await ask(session, "huge " * 100_000, id="msg_huge"), await session.resume()):
            assert (outcome.error.type, "msg_huge" in outcome.error.message) == ("context_overflow", True)
        assert model.overflows + len(model.summaries) <= (0 if known else 12)
        assert (await ask(session, "Never mind")).status == "completed"


async def test_instructions_that_cannot_fit_are_named(host, stage):
    stage.context_window = 1000
    async with host.open([stage.agent(instructions="rule " * 2000)]) as session:
        for _ in range(3):
            assert "the instructions" in (await ask(session)).error.message
    assert stage.requests == []


async def test_tools_that_cannot_fit_are_named(host, stage):
    async def wordy() -> str:
        return ""

    wordy.__doc__, stage.context_window = "word " * 1000, 1000
    async with host.open([tercet.Agent(model=stage, tools=[wordy])]) as session:
        assert "the tool definitions" in (await ask(session)).error.message


async def test_a_provider_that_always_overflows_cannot_cause_a_loop(host):
    model = Narrow(100_000, known=False)
    async with host.open(model.agents) as session:
        await chat(session, 6)
        model.window = 0
        assert (await ask(session)).error.type == "context_overflow"
        assert model.overflows < 12
        model.window = 100_000
        assert (await session.resume()).status == "completed"


async def test_a_compaction_on_demand_outlives_a_restart_and_keeps_the_transcript(host):
    model = Narrow(100_000, known=False)
    async with host.open(model.agents) as session:
        assert await session.compact() == tercet.Outcome("completed")
        await chat(session, 6)
        before = await transcript(session)
        assert (await session.compact()).text == model.summary
        assert await transcript(session) == [*before, ("system", model.summary)]
    async with host.open(model.agents) as session:
        await ask(session)
    summary, *kept = model.steps[-1].messages
    assert model.summary in summary.text
    assert [(message.role, message.text) for message in kept[:-1]] == before[1 - len(kept) :]
    assert 2 < len(kept) <= 8


@pytest.mark.parametrize("summary", ["", " \n", call("emit", size=1), tercet.ModelError("server", "x"), KeyError("x")])
async def test_a_failed_or_empty_summary_is_logged_and_changes_no_history(host, summary, crashes):
    model = Narrow(100_000, known=True)
    model.summary = summary
    async with host.open(model.agents) as session:
        await chat(session, 4)
        before = len(await log(session))
        assert (await session.compact()).status == "failed"
        logged = [tag for tag in (await tags(session))[before:] if tag != "status"]
        assert logged == ["compaction.requested", "compaction.started", "compaction.failed"]
        await ask(session)
    assert len(model.steps[-1].messages) == 9


async def test_while_summaries_fail_a_request_that_still_fits_goes_ahead(host):
    model = Narrow(4000, known=True)
    model.summary = tercet.ModelError("quota", "no credit")
    async with host.open(model.agents) as session:
        await chat(session, 8, size=1700)
        assert model.summaries
        assert (await ask(session, "." * 3000)).error.type == "quota"
        model.summary = "Better."
        assert (await session.resume()).status == "completed"


async def test_an_interrupt_reaches_a_summary_in_flight(host):
    model = Narrow(1000, known=True)
    async with host.open(model.agents) as session:
        await chat(session, 5)
        model.summary = hold = Hold()
        await session.prompt("." * 1500)
        await hold.reached.wait()
        await session.interrupt()
        assert (hold.cancelled.is_set(), await data_of(session, "compaction.ended")) == (True, [])


async def test_a_prompt_that_comes_during_a_compaction_runs_after_it(host):
    model = Narrow(100_000, known=False)
    model.summary = hold = Hold("Earlier.")
    async with host.open(model.agents) as session:
        await chat(session, 4)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.compact)
            await hold.reached.wait()
            await session.prompt("meanwhile")
            hold.release()
        await session.wait()
        await ask(session, "after")
    texts = [message.text for message in model.steps[-1].messages]
    assert (texts[0].endswith("Earlier."), texts[-3:]) == (True, ["meanwhile", "done", "after"])


@pytest.mark.parametrize("ending", ["interrupt", "the caller leaves", "crash"])
async def test_a_compaction_on_demand_is_a_drains_work(host, ending):
    model = Narrow(100_000, known=False)
    model.summary = hold = Hold("Earlier.")
    async with host.cut_off(model.agents) as session:
        await chat(session, 4)
        async with trio.open_nursery() as caller:
            caller.start_soon(session.compact)
            await hold.reached.wait()
            caller.cancel_scope.cancel()
        assert (await session.get()).status == "running"
        if ending != "crash":
            assert ending != "interrupt" or await session.interrupt()
            hold.release()
            await session.wait()
    hold.release()
    async with host.open(model.agents) as session:
        await session.wait()
        assert len(await data_of(session, "compaction.ended")) == (ending != "interrupt")


async def test_every_request_for_a_summary_is_in_the_log_and_in_the_usage(host, stage):
    def answer(request):
        text = "done" if request.tools else summaries.pop(0) if summaries else ""
        return tercet.Answer((tercet.TextPart(text),), usage=tercet.Usage(1, 0))

    summaries, stage.default = ["One."], answer
    async with host.open() as session:
        await chat(session, 12, size=8000)
        stage.context_window = 8000
        assert (await session.compact()).error.message == "stage answered with an empty summary"
        assert (await session.get()).usage.input_tokens == len(stage.requests) == 14
        assert len(await data_of(session, "compaction.started")) == 2


async def test_a_tool_can_compact_its_own_session(host, stage):
    async def tidy() -> str:
        return (await host.runtime.session("ses_1").compact()).text

    async with host.open([stage.agent(tools=[tidy], permissions={})]) as session:
        await chat(session, 4)
        stage.script = [call("tidy"), "Earlier."]
        await ask(session)
        assert [data["output"] for data in await data_of(session, "tool.succeeded")] == ["Earlier."]
