"""Sessions with a sandbox, and with commands in the background."""

import os
import re

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, tool_parts
from support.stores import problems
from tercet.actors.session import background

UNTIL_RELEASED = "echo started; until [ -e release ]; do sleep 0.02; done; echo finished; exit 3"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(background, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(background, "QUIET_SWEEP_SECONDS", 0.02)


@pytest.fixture
def coder(stage):
    return lambda **options: stage.agent(
        **{"tools": tercet.builtin_tools, "permissions": {"shell": "allow"}, **options}
    )


@pytest.fixture(params=["unconfined", "confined"])
def either(request, coder):
    if request.param == "confined":
        request.getfixturevalue("bubblewrap")
    return coder(sandbox=tercet.Sandbox() if request.param == "confined" else None)


async def do(session, stage, made):
    stage.script = [made]
    await ask(session)
    return (await tool_parts(session))[-1]


async def eventually(condition):
    with trio.fail_after(20):
        while not await condition():
            await trio.sleep(0.02)


async def started(session, stage, command=UNTIL_RELEASED):
    """Returns the path of its output, once that has something."""
    part = await do(session, stage, call("shell", command=command, background=True))
    path = re.search(r"tercet-output:\w+", part.output)[0]

    async def has_output():
        return "started" in (await do(session, stage, call("read", path=path))).output

    await eventually(has_output)
    return path


async def notices(session):
    return [each.text for each in await session.messages() if each.synthetic]


@pytest.fixture
def has_gone(work):
    """Whether all that wrote to the pipe `alive` have ended."""
    os.mkfifo(work / "alive")
    pipe = os.open(work / "alive", os.O_RDONLY | os.O_NONBLOCK)

    async def has_gone():
        try:
            return not os.read(pipe, 100)
        except BlockingIOError:
            return False

    yield has_gone
    os.close(pipe)


async def test_the_model_is_told_once_how_a_background_command_ended(host, stage, work, either):
    options = {"directory": work, "redact": lambda text: text.replace("finished", "#")}
    async with host.open([either], **options) as session:
        path = await started(session, stage)
        (work / "release").touch()
        await eventually(lambda: notices(session))
        await session.wait()
        assert stage.prompts[-1][-1].endswith("started\n#\n[Exit status 3.]")
    async with host.open([either], **options) as session:
        assert (await do(session, stage, call("read", path=path))).output == "1\tstarted\n2\t#"
        assert (len(await notices(session)), await problems(host.runtime)) == (1, [])


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_a_restart_that_loses_a_command_says_so_with_its_output(host, stage, work, coder, request, store):
    options = {"directory": work, "database": request.getfixturevalue("postgres_url") if store == "postgres" else None}
    async with host.cut_off([coder()], **options) as session:
        path = await started(session, stage)
        saved = host.runtime._core.store.scan
        await eventually(lambda: saved(background.background.output, "ses_1", path.partition(":")[2]))
    async with host.open([coder()], **options) as session:
        await eventually(lambda: notices(session))
        assert (await notices(session))[0].endswith(f"started\n{background.LOST}")


async def test_the_model_ends_a_command_of_its_own_session_only(host, stage, work, either, has_gone):
    async with host.open([either], directory=work) as session:
        id = (await started(session, stage, f"exec 3> alive; {UNTIL_RELEASED}")).partition(":")[2]
        stop = call("shell", command=f"tercet-stop {id}")
        assert "No background command" in (await do(await host.runtime.create_session(), stage, stop)).error
        assert not await has_gone()
        assert (await do(session, stage, stop)).output == f"Stopped {id}."
        await eventually(has_gone)
        assert await notices(session) == []


async def test_a_notice_does_not_restart_a_session_that_was_stopped(host, stage, work, coder):
    async with host.open([coder()], directory=work) as session:
        await started(session, stage)
        stage.script = [hold := Hold()]
        await session.prompt("more")
        await hold.reached.wait()
        await session.interrupt()
        (work / "release").touch()
        await eventually(session.inputs)
        assert ((await session.inputs())[0].held, (await session.get()).status) == (True, "idle")


async def test_only_so_many_commands_run_in_the_background(host, stage, work, coder, monkeypatch):
    monkeypatch.setattr(background, "MAX_COMMANDS_EACH", 1)
    async with host.open([coder()], directory=work) as session:
        await started(session, stage)
        assert "too many" in (await do(session, stage, call("shell", command="true", background=True))).error


async def test_processes_end_with_their_session(host, stage, work, either, has_gone):
    async with host.open([either], directory=work) as session:
        await started(session, stage, f"exec 3> alive; {UNTIL_RELEASED}")
        if either.sandbox:
            await do(session, stage, call("shell", command="exec 3> alive; setsid sleep 60 &"))
        await session.delete()
        await eventually(has_gone)


@pytest.mark.parametrize("program", [None, "#!/bin/sh\necho 'bwrap: no namespaces' >&2; exit 1"])
async def test_a_session_fails_where_it_cannot_be_confined(host, stage, work, coder, monkeypatch, program):
    monkeypatch.setenv("PATH", str(work))
    if program:
        (work / "bwrap").write_text(program)
        (work / "bwrap").chmod(0o755)
    stage.script = [call("shell", command="echo > ran")]
    async with host.open([coder(sandbox=tercet.Sandbox(), context=[])], directory=work) as session:
        await ask(session)
        outcome = await session.wait()
    assert outcome.status == "failed" and not (work / "ran").exists()
    assert ("no namespaces" if program else "apt install bubblewrap") in outcome.error.message


async def test_a_session_that_was_confined_does_not_go_on_unconfined(host, work, coder, bubblewrap):
    async with host.open([coder(sandbox=tercet.Sandbox())], directory=work) as session:
        await ask(session)
    async with host.open([coder()], directory=work) as session:
        with pytest.raises(tercet.TercetError, match="ran in a sandbox"):
            await ask(session)


async def test_a_subagent_is_confined_as_its_parent_is(host, stage, work, coder, bubblewrap):
    stage.script = [call("helper", task="go"), call("shell", command="touch ../outside inside")]
    lead = stage.agent(tools=[coder(name="helper").as_tool()], permissions={}, sandbox=tercet.Sandbox())
    async with host.open([lead], directory=work) as session:
        await ask(session)
    assert ((work / "inside").exists(), (work.parent / "outside").exists()) == (True, False)
