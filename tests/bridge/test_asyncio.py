"""A runtime in an asyncio host. Each test runs its own loop."""

import asyncio
import contextvars
import functools
import json
import threading

import pytest
import uvloop

import tercet
from support import provider
from support.agents import ask, call, until
from tercet.bridge import loops
from tercet.testing import ScriptedModel, crash_everywhere


def on_asyncio(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 30))

    return run


def calling(function, **options):
    """An agent that calls one tool, and answers with what came of it."""

    def answer(request):
        last = request.messages[-1]
        if last.role == "user":
            return call(function.__name__)
        return last.parts[-1].output or last.parts[-1].error or "nothing"

    return [tercet.Agent(model=ScriptedModel(answer), tools=[tercet.tool(function, **options)])]


class Sleeper:
    def __init__(self):
        self.started, self.cleaned_up = asyncio.Event(), False

    async def sleep(self) -> str:
        """Sleeps until it is cancelled."""
        try:
            self.started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            self.cleaned_up = True


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_tools_models_sources_and_authenticate_run_on_the_hosts_loop(run, tmp_path):
    seen = {}

    async def look(context: tercet.ToolContext[str] | None) -> str:
        """Calls back into the runtime."""
        seen["tool"] = asyncio.get_running_loop()
        await context.state.update("n", "k", lambda old: (old or 0) + 1)
        return f"{context.deps} {(await context.sessions.session(context.session_id).get()).status}"

    async def source(scope):
        seen["source"] = asyncio.get_running_loop()
        return f"{scope.deps} of {scope.owner}, {scope.prompt_metadata}"

    async def authenticate(headers):
        seen["authenticate"] = asyncio.get_running_loop()
        return tercet.User("one")

    class Model:
        name = "mine"

        async def stream(self, request):
            seen["model"] = asyncio.get_running_loop()
            assert "pool of one, {'a': 1}" in request.system
            if (last := request.messages[-1]).role == "user":
                return tercet.Answer((call("look"),), "tool_calls")
            request.live.text(last.parts[-1].output)
            return tercet.Answer((tercet.TextPart(last.parts[-1].output),))

    async def main():
        agent = tercet.Agent(model=Model(), tools=[look], context=[tercet.ContextSource("who", source)])
        async with (
            tercet.open_runtime(tmp_path, [agent], deps="pool") as runtime,
            tercet.open_gateway(runtime, authenticate=authenticate) as gateway,
            tercet.connect(gateway.url, token="anything") as client,
        ):
            session = await client.create_session()
            async with session.subscribe() as stream:
                assert (await ask(session, metadata={"a": 1})).text == "pool running"
                assert await anext(each.text async for each in stream if type(each) is tercet.Delta) == "pool running"
            assert isinstance(runtime, tercet.Runtime) and isinstance(client, tercet.Client)
            assert runtime.state.get("n", "k") == 1 and runtime.statistics().children[-1].name == "gateway"
        assert seen == dict.fromkeys(("tool", "source", "model", "authenticate"), asyncio.get_running_loop())

    run(main())


@on_asyncio
async def test_an_interrupt_returns_after_the_tools_clean_up_and_a_cancelled_wait_stops_nothing(tmp_path):
    sleeper = Sleeper()
    async with tercet.open_runtime(tmp_path, calling(sleeper.sleep)) as runtime:
        session = await runtime.create_session()
        waiting = asyncio.create_task(ask(session))
        await sleeper.started.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
        assert waiting.cancelled() and (await session.get()).status == "running"
        assert await session.interrupt() and sleeper.cleaned_up


@on_asyncio
async def test_a_timeout_cancels_the_tool_and_leaves_its_outcome_unknown(tmp_path):
    sleeper = Sleeper()
    async with tercet.open_runtime(tmp_path, calling(sleeper.sleep, timeout=0.05)) as runtime:
        await ask(session := await runtime.create_session())
        assert (await until(session, "tool.failed")).data["unknown"] and sleeper.cleaned_up == sleeper.started.is_set()


@pytest.mark.parametrize(
    "error", [tercet.ToolError("no stock"), asyncio.CancelledError("no stock"), SystemExit("no stock")]
)
@on_asyncio
async def test_whatever_a_tool_raises_fails_only_its_call(tmp_path, error):
    async def fail() -> str:
        """Raises."""
        raise error

    async with tercet.open_runtime(tmp_path, calling(fail)) as runtime:
        told = "no stock" if isinstance(error, tercet.ToolError) else type(error).__name__
        assert (await ask(await runtime.create_session())).text == told


@on_asyncio
async def test_errors_cross_unchanged_and_the_block_wraps_none(tmp_path):
    with pytest.raises(KeyError):
        async with tercet.open_runtime(tmp_path) as runtime, tercet.open_gateway(runtime):
            with pytest.raises(tercet.NotFound):
                await runtime.session("ses_none").subscribe().__aenter__()
            with pytest.raises(tercet.Conflict) as refused:
                await runtime.state.set("n", "k", 1, if_version=3)
            assert tercet.to_json(refused.value)["type"] == "conflict"
            raise KeyError
    (tmp_path / "file").touch()
    with pytest.raises(tercet.TercetError, match="file"):
        await tercet.open_runtime(tmp_path / "file").__aenter__()


@on_asyncio
async def test_deps_are_ready_for_recovery_and_cancelling_the_block_cuts_work_off(tmp_path):
    async def work(context: tercet.ToolContext) -> str:
        """Does what its deps do."""
        return await context.deps() + f" for {context.owner} {context.metadata}"

    async def first():
        async with tercet.open_runtime(tmp_path, agents, deps=sleeper.sleep) as runtime:
            await ask(await runtime.create_session("ses_a", owner="one"), metadata={"a": 1})

    sleeper, agents = Sleeper(), calling(work, idempotent=True)
    task = asyncio.create_task(first())
    await sleeper.started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and sleeper.cleaned_up
    async with tercet.open_runtime(tmp_path, agents, deps=lambda: asyncio.sleep(0, "again")) as runtime:
        assert (await runtime.session("ses_a").wait()).text == "again for one {'a': 1}"


@on_asyncio
async def test_a_long_subscription_loses_nothing_to_cancelled_reads(tmp_path):
    async with tercet.open_runtime(tmp_path) as runtime:
        session = await runtime.create_session()
        writing, seen = asyncio.gather(*(session.prompt("x", resume=False) for _ in range(700))), []
        async with session.subscribe() as stream:
            while len(seen) < 701:
                read = asyncio.ensure_future(anext(stream))
                await asyncio.sleep(0.001 if len(seen) % 50 == 0 else 0)
                read.cancel()
                await asyncio.wait([read])
                seen += [] if read.cancelled() else [read.result().seq]
        assert seen == list(range(1, 702)) and len(await writing) == 700


@on_asyncio
async def test_what_is_used_after_its_block_says_so(tmp_path):
    threads = threading.enumerate()
    async with tercet.open_runtime(tmp_path) as runtime:
        session = await runtime.create_session()
        async with session.subscribe(after=1) as stream:
            pass
        async with tercet.open_gateway(runtime) as gateway, tercet.connect(gateway.url, token=gateway.token) as client:
            pass
    for use in (session.get, client.list_sessions, stream.__anext__, tercet.open_gateway(runtime).__aenter__):
        with pytest.raises(tercet.Unavailable):
            await use()
    await runtime.aclose()
    assert runtime.statistics().state == "stopped"
    for thread in set(threading.enumerate()) - set(threads):
        if thread.name == "tercet":
            thread.join(10)
            assert not thread.is_alive()


@on_asyncio
async def test_a_subscription_that_outlives_its_runtime_ends_as_unavailable(tmp_path):
    async with tercet.open_runtime(tmp_path) as runtime:
        stream = await (block := (await runtime.create_session()).subscribe(after=1)).__aenter__()
        with pytest.raises(tercet.InvalidParams, match="use `async with"):
            await tercet.run_runtime(tmp_path)
    with pytest.raises(tercet.Unavailable):
        await anext(stream)
    assert not await block.__aexit__(None, None, None)


def test_a_block_may_be_entered_used_and_left_by_different_tasks_with_the_loop_at_rest_between(tmp_path):
    """As in a notebook, or a fixture of pytest-asyncio."""
    name = contextvars.ContextVar("name", default="unset")

    async def read() -> str:
        """Reads a variable of the host."""
        return name.get()

    async def enter():
        name.set("set at opening")
        return await block.__aenter__()

    block = tercet.open_runtime(tmp_path, calling(read))
    with asyncio.Runner() as runner:
        session = runner.run(runner.run(enter()).create_session())
        assert runner.run(ask(session)).text == "set at opening"
        assert json.dumps(tercet.to_json(runner.run(session.messages())))
        runner.run(block.__aexit__(None, None, None))


def test_a_tool_for_a_host_loop_that_has_stopped_fails_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(loops, "STOPPED_SECONDS", 0)
    monkeypatch.setattr(loops, "LOOK_SECONDS", 0.01)
    sleeper, loop = Sleeper(), asyncio.new_event_loop()
    block = tercet.open_runtime(tmp_path, calling(sleeper.sleep))
    runtime = loop.run_until_complete(block.__aenter__())
    session = asyncio.run(runtime.create_session())
    assert "the event loop that opened the runtime has stopped" in asyncio.run(ask(session)).text
    loop.run_until_complete(block.__aexit__(None, None, None))
    loop.close()
    assert not sleeper.started.is_set()


def test_a_runtime_whose_host_loop_is_closed_lets_go_of_its_directory(tmp_path):
    async def again():
        async with tercet.open_runtime(tmp_path) as runtime:
            return await runtime.list_sessions()

    asyncio.run(tercet.open_runtime(tmp_path).__aenter__())
    assert not asyncio.run(again())


def test_crash_everywhere_runs_the_scenario_and_its_tools_on_asyncio():
    async def pay(context: tercet.ToolContext[list]) -> str:
        """Pays."""
        await asyncio.sleep(0)
        context.deps.append(context.idempotency_key)
        return "paid"

    async def scenario(runtime):
        ledger.clear()
        await asyncio.sleep(0)
        assert (await ask(await runtime.create_session())).status == "completed" and ledger

    ledger = []
    assert crash_everywhere(calling(pay, idempotent=True), scenario, loop="asyncio", deps=ledger) >= 8


@on_asyncio
async def test_a_durable_tool_takes_its_steps_on_the_hosts_loop(tmp_path):
    loops = []

    async def look(name):
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return name

    async def order(context: tercet.ToolContext) -> str:
        """Takes steps together, and waits."""
        names = await asyncio.gather(*[context.step(name, look, name) for name in "ab"], context.step("c", str, "c"))
        async with asyncio.TaskGroup() as group:
            parcel = group.create_task(context.wait_for("delivered"))
        return "".join(names) + parcel.result()

    async with tercet.open_runtime(tmp_path, calling(order, durable=True)) as runtime:
        receipt = await (session := await runtime.create_session()).prompt("go")
        await until(session, "status", status="waiting")
        await session.signal("delivered", "!")
        assert ((await session.wait(receipt.id)).text, loops) == ("abc!", [asyncio.get_running_loop()] * 2)


@on_asyncio
async def test_hooks_and_a_wrapped_provider_run_on_the_hosts_loop(tmp_path):
    loops = []

    class Wrapper:
        def __init__(self, inner):
            self.name, self._inner = "wrapped", inner

        async def stream(self, request):
            loops.append(asyncio.get_running_loop())
            return await self._inner.stream(request)

        async def around_step(self, request, context, proceed):
            loops.append(asyncio.get_running_loop())
            return await proceed(request)

        async def around_call(self, call, context, proceed):
            loops.append(asyncio.get_running_loop())
            return await asyncio.wait_for(proceed(), 0.3)

    sleeper = Sleeper()
    with provider.Provider(provider.call("sleep")) as server:
        wrapper = Wrapper(tercet.model("openai/x", base_url=server.url))
        async with tercet.open_runtime(
            tmp_path, [tercet.Agent(model=wrapper, hooks=[wrapper], tools=[sleeper.sleep])]
        ) as runtime:
            assert (await ask(session := await runtime.create_session())).text == "done"
            assert (await until(session, "tool.failed")).data["unknown"] and sleeper.cleaned_up
    assert (loops, server.connections) == ([asyncio.get_running_loop()] * 5, 1)
