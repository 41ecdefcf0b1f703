import asyncio
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tercet
import tercet.blocking
from support.process import Server
from tercet.testing import Call, ScriptedModel


def agents(function):
    def answer(request):
        last = request.messages[-1]
        return Call(function.__name__, {}) if last.role == "user" else last.parts[-1].output or last.parts[-1].error

    return [tercet.Agent(model=ScriptedModel(answer), tools=[function])]


def ask(sessions):
    session = sessions.create_session()
    return session.wait(session.prompt("go").id).text


@pytest.mark.parametrize("name", ["Runtime", "Client", "SessionHandle", "KeyedState"])
def test_it_has_all_of_the_async_interface(name):
    ours, theirs = getattr(tercet.blocking, name), getattr(tercet, name)
    names = {each.replace("aclose", "close") for each in dir(theirs) if not each.startswith("_")}
    assert {each for each in dir(ours) if not each.startswith("_")} == names
    assert not any(inspect.iscoroutinefunction(getattr(ours, each)) for each in names)


def test_threads_share_a_runtime_whose_async_tools_have_a_loop(tmp_path):
    async def count(context: tercet.ToolContext) -> str:
        """Counts."""
        await asyncio.sleep(0)
        await context.state.update("n", "k", lambda old: (old or 0) + 1)
        return "counted"

    with tercet.blocking.open_runtime(tmp_path, agents(count)) as runtime, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [runtime] * 8)) == ["counted"] * 8
        assert runtime.state.get("n", "k") == runtime.state.entry("n", "k").value == 8
        session = runtime.session(runtime.list_sessions()[0].id)
        with session.subscribe() as stream:
            assert [next(stream).seq for _ in range(3)] == [1, 2, 3]
        with pytest.raises(tercet.NotFound):
            runtime.session("ses_none").get()
    for use in (session.get, runtime.list_sessions, stream.__next__):
        with pytest.raises(tercet.Unavailable):
            use()


def test_a_plain_tool_may_call_back_and_an_async_one_is_told_not_to(tmp_path):
    def plain() -> int:
        """Blocks its own thread."""
        return len(runtime.list_sessions())

    async def not_plain() -> int:
        """Would block its loop."""
        return plain()

    with tercet.blocking.open_runtime(tmp_path, agents(plain)) as runtime:
        assert ask(runtime) == "1"
    with tercet.blocking.open_runtime(tmp_path, agents(not_plain)) as runtime:
        assert "would stop its own loop" in ask(runtime)


def test_it_is_refused_on_any_loop_that_a_runtime_needs_and_on_no_other(tmp_path):
    async def main():
        with tercet.blocking.open_runtime(tmp_path / "a") as runtime:
            with pytest.raises(tercet.InvalidParams, match="would stop its own loop"):
                runtime.state.update("n", "k", lambda _: len(runtime.list_sessions()))
            async with tercet.open_runtime(tmp_path / "b"):
                with pytest.raises(tercet.InvalidParams, match="would stop its own loop"):
                    runtime.list_sessions()
                assert not await asyncio.to_thread(runtime.list_sessions)

    asyncio.run(main())


def test_a_block_that_is_never_left_does_not_hold_up_the_exit(tmp_path):
    code = "import tercet.blocking; block = tercet.blocking.open_runtime('data'); block.__enter__()"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=20).returncode == 0


def test_a_thread_that_waits_is_released_when_the_runtime_closes(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with tercet.blocking.open_runtime(tmp_path) as runtime:
            stream = (block := runtime.create_session().subscribe(after=1)).__enter__()
            waiting = pool.submit(next, stream)
        with pytest.raises(tercet.Unavailable):
            waiting.result(20)
        block.__exit__(None, None, None)


APP = '''
import asyncio, tercet

async def nap() -> str:
    """Needs asyncio."""
    return await asyncio.sleep(0, "rested")

agent = tercet.Agent(model="demo", tools=[nap])
'''


def test_the_client_and_a_server_whose_tools_run_on_asyncio(tmp_path):
    server = Server(tmp_path, "--app", "app.py:agent", "--loop", "asyncio")
    (server.work / "app.py").write_text(APP)
    with server, tercet.blocking.connect(server.url, token=server.token) as operator:
        with tercet.blocking.connect(server.url, token=operator.create_token("one")) as client:
            session = client.create_session()
            assert "rested" in session.wait(session.prompt("call nap {}").id).text
        assert server.stop() == 0
