import base64
import json
import os
import platform

import pytest
import trio
from trio_websocket import ConnectionClosed

import tercet
from support.agents import Hold, ask, call, tags, tool_parts, until
from support.files import GIF, PDF
from tercet.gateway.protocol.tokens import tenant_token
from tercet.schema.errors import ToolInterrupted
from tercet.workspace import connected, connections, wire
from tercet.workspace.remote import RemoteWorkspace
from tercet.workspace.workspace import Access, Command, WorkspaceError

LINGER = "echo ran >> runs; sleep 60 & echo $! > pid.tmp; mv pid.tmp pid; wait"
HELLO = json.dumps({"type": "hello", "version": wire.VERSION, "instance": "by hand"})


async def coder(sessions, **options):
    return await sessions.create_session(**{"agent": "coder", "workspace": "box", **options})


async def results(session):
    return [part.output or part.error for part in await tool_parts(session)]


async def lingering(site, work):
    """Waits for `LINGER`, and returns a test of whether its child has ended."""
    await site.eventually((work / "pid").exists)
    pid = int((work / "pid").read_text())

    def has_ended():
        try:
            os.kill(pid, 0)
            with open(f"/proc/{pid}/stat") as status:
                return ") Z" in status.read()
        except ProcessLookupError:
            return True
        except FileNotFoundError:
            return False

    return has_ended


def files_of(site, directory="/"):
    return RemoteWorkspace(directory, "box", site.runtime._core.workspaces)


@pytest.fixture
def impatient(monkeypatch):
    for name in ("WAIT_SECONDS", "BRIEF_WAIT_SECONDS", "PROBE_SECONDS"):
        monkeypatch.setattr(connections if name == "PROBE_SECONDS" else connected, name, 0.05)


async def test_every_tool_and_the_instructions_come_from_the_workspace(open_site, stage, work, monkeypatch):
    (work / "AGENTS.md").write_text("Use tabs.")
    (work / "a.key").write_text("beta secret")
    stage.script = [
        call("write", path="a.txt", content="alpha\n"),
        call("edit", path="a.txt", old="alpha", new="béta beta"),
        [
            call("read", path="a.txt"),
            call("glob", pattern="*.txt"),
            call("grep", pattern="beta"),
            call("read", path="a.key"),
            call("read", path="missing"),
            call("shell", command="pwd; echo [$COPY]; exit 3"),
        ],
    ]
    async with open_site() as site:
        monkeypatch.setenv("COPY", f"Bearer {site.token}")
        await site.offer(work)
        await ask(session := await coder(site.runtime))
        read, glob, grep, denied, missing, shell = (await results(session))[2:]
    assert "béta beta" in read and glob.strip() == "a.txt" and "a.txt:1:béta beta" in grep and "secret" not in grep
    assert denied.startswith("Permission denied") and "missing" in missing
    assert shell == f"{work}\n[]\n[Exit status 3.]"
    system = stage.requests[0].system
    assert f"Working directory: {work}\nOperating system: {platform.system().replace('Darwin', 'macOS')}" in system
    assert "remote workspace box" in system and "Use tabs." in system


async def test_a_command_waits_for_approval_at_the_gateway(open_site, stage, work):
    (work / "old").touch()
    stage.script = [call("shell", command="rm old")]
    async with open_site() as site:
        await site.offer(work)
        await (session := await coder(site.runtime, agent="careful")).prompt("go")
        await until(session, "permission.asked")
        assert (work / "old").exists()
        await site.runtime.reply_permission((await site.runtime.permission_requests())[0].id, "once")
        await session.wait()
    assert not (work / "old").exists()


async def test_output_larger_than_any_frame_and_names_that_are_not_unicode_arrive(open_site, work):
    async with open_site() as site:
        await site.offer(work)
        files = files_of(site)
        output = (
            await files.run(Command("head -c 17000000 /dev/zero | tr '\\0' x; head -c 200000 /dev/zero", 30))
        ).output
        assert output == "x" * 17_000_000 + "\0" * 200_000
        assert (await files.run(Command("printf 'a\\377'", 30))).output == "a\ufffd"


async def test_a_sessions_directory_is_below_the_workspaces_and_cannot_leave_it(open_site, work):
    (work / "sub").mkdir()
    (work / "out").symlink_to(work.parent)
    async with open_site() as site:
        await site.offer(work)
        for directory in ("sub", "/sub", work / "sub"):
            stored = (await (await coder(site.runtime, directory=directory)).get()).directory
            assert (await files_of(site, stored).describe())[0] == str(work / "sub")
        for directory, cause in (("/out", "leads out"), ("/../", "leads out"), (str(work.parent), "no directory")):
            with pytest.raises(tercet.Unavailable, match=cause):
                await files_of(site, directory).describe()
        with pytest.raises(tercet.InvalidParams, match="must be inside"):
            await coder(site.runtime, directory="sub/../../x")


async def test_a_lost_connection_interrupts_the_call_ends_its_processes_and_resends_nothing(open_site, stage, work):
    stage.script = [call("shell", command=LINGER), call("read", path="runs")]
    async with open_site() as site:
        workspace = await site.offer(work)
        await (session := await coder(site.runtime)).prompt("go")
        has_ended = await lingering(site, work)
        (await site.runtime._core.workspaces.reach("box")).outlet.drop()
        await session.wait()
        await site.eventually(has_ended)
        assert [text.strip() for text in await results(session)] == ["Tool execution interrupted", "1\tran"]
    assert [line.split()[0] for line in workspace.lines[:5]] == ["connected", "shell", "retrying:", "connected", "read"]


async def test_an_interrupt_and_a_timeout_end_the_remote_command(open_site, stage, work):
    stage.script = [call("shell", command=LINGER), call("shell", command="sleep 60", timeout=0.05)]
    async with open_site() as site:
        await site.offer(work)
        await (session := await coder(site.runtime)).prompt("go")
        has_ended = await lingering(site, work)
        await session.interrupt()
        await site.eventually(has_ended)
        await ask(session)
        assert "timed out" in (await results(session))[1]


async def test_a_handover_lets_a_remote_command_finish(open_site, stage, work):
    (work / "slow").write_text("touch began; until [ -e end ]; do sleep 0.01; done; echo finished")
    stage.script = [call("shell", command="sh ./slow")]
    async with open_site(grace_seconds=30) as site:
        await site.offer(work)
        await (await coder(site.runtime, id="ses_a")).prompt("go")
        await site.eventually((work / "began").exists)
        site.nursery.start_soon(site.runtime.aclose)
        await site.eventually(lambda: site.runtime._core.sessions.stopping)
        (work / "end").touch()
    async with open_site(executes="none") as site:
        assert await results(site.runtime.session("ses_a")) == ["finished\n"]


async def test_without_its_workspace_a_first_step_keeps_its_input_and_a_later_tool_fails(
    open_site, stage, work, impatient
):
    stage.script = [hold := Hold(call("shell", command="true"))]
    async with open_site() as site:
        await (session := await coder(site.runtime)).prompt("go")
        assert "none named 'box' is connected" in (await session.wait()).error.message
        workspace = await site.offer(work)
        site.nursery.start_soon(session.resume)
        await hold.reached.wait()
        workspace.cancel()
        await site.eventually(lambda: not files_of(site).is_reachable)
        hold.release()
        assert (await session.wait()).status == "completed"
        assert (await results(session))[0].startswith("The workspace is unavailable")


async def test_with_no_local_workspace_tools_fail_as_unavailable(open_site, stage):
    stage.script = [[call("shell", command="true"), call("read", path="a")]]
    async with open_site() as site:
        await ask(session := await coder(site.runtime, workspace=None))
        reason = "this server has no local workspace: use a remote one, or turn it on"
        assert await results(session) == [f"The workspace is unavailable: {reason}"] * 2


async def test_a_second_workspace_stands_by_until_the_first_has_gone(open_site, work):
    (work / "second").mkdir()
    async with open_site() as site:
        first, second = await site.offer(work), await site.offer(work / "second")
        assert "another workspace named box is connected" in second.lines[0]
        assert (await files_of(site).describe())[0] == str(work) and len(first.lines) == 1
        first.cancel()
        await site.eventually(lambda: second.lines[-1].startswith("connected"))
        assert (await files_of(site).describe())[0] == str(work / "second")


async def test_a_silent_workspace_is_replaced(open_site, work, impatient):
    async with open_site() as site, site.socket("/workspace/box") as silent:
        await silent.send_message(HELLO)
        assert json.loads(await silent.get_message()) == {"type": "welcome"}
        assert (await site.offer(work)).lines[0].startswith("connected")


@pytest.mark.parametrize(
    "frames",
    [
        ["{"],
        ["[" * 100_000],
        [HELLO],
        ['{"type": "done", "id": true}'],
        ['{"type": "done", "id": 1, "extra": 0}'],
        ['{"type": "piece", "id": 1, "text": "\\ud800"}'],
        [json.dumps({"type": "piece", "id": 1, "text": "x" * 600_000})],
        [json.dumps({"type": "piece", "id": 1, "text": "x" * 500_000})] * 30,
    ],
    ids=["cut", "deep", "hello", "type", "field", "surrogate", "frame", "answer"],
)
async def test_a_workspace_that_breaks_the_protocol_is_dropped(open_site, frames, caplog):
    async def misbehave(socket):
        await socket.get_message()
        with pytest.raises(ConnectionClosed):
            for frame in frames:
                await socket.send_message(frame)
            while True:
                await socket.get_message()

    async with open_site() as site, site.socket("/workspace/box") as socket, trio.open_nursery() as nursery:
        await socket.send_message(HELLO)
        await socket.get_message()
        nursery.start_soon(misbehave, socket)
        with pytest.raises(ToolInterrupted):
            await files_of(site).read("a", 1, 1)
        assert not files_of(site).is_reachable
    assert "ERROR" not in [record.levelname for record in caplog.records]


async def test_a_path_that_is_not_absolute_is_never_judged(open_site):
    async def answer(socket):
        path = {"real": "/w/../etc", "written": "/w/a", "directory": "/w", "home": "/h"}
        id = json.loads(await socket.get_message())["id"]
        await socket.send_message(json.dumps({"type": "done", "id": id, "resolved": path}))

    async with open_site() as site, site.socket("/workspace/box") as socket:
        await socket.send_message(HELLO)
        await socket.get_message()
        site.nursery.start_soon(answer, socket)
        with pytest.raises(WorkspaceError, match="not an absolute path"):
            await files_of(site).resolve("a")


async def test_a_workspace_serves_only_its_tenant_and_does_not_keep_it_open(open_site, work, impatient):
    async with open_site({"idle_seconds": 0}) as site:
        workspace = await site.offer(work, path="/t/red", token=tenant_token(site.token, "red"))
        for name, status in (("red", "completed"), ("blue", "failed"), ("red", "completed")):
            await site.closed()
            async with site.client(f"/t/{name}") as client:
                await (session := await coder(client)).prompt("go")
                assert (await session.wait()).status == status
        assert len(workspace.lines) == 1


async def test_among_nodes_the_one_with_the_workspace_runs_the_session(open_site, stage, work, postgres_url):
    stage.script = [call("shell", command="pwd")]
    async with open_site(database=postgres_url) as one, open_site(database=postgres_url, data="other") as other:
        await (session := await coder(one.runtime)).prompt("go")
        await one.eventually(lambda: one.runtime._core.services.placement.unserved)
        assert "step.started" not in await tags(session)
        await other.offer(work)
        assert (await session.wait()).status == "completed" and await results(session) == [f"{work}\n"]


async def test_a_remote_image_or_pdf_comes_whole(open_site, work):
    for name, part in (("order.pdf", PDF), ("dot.gif", GIF)):
        (work / name).write_bytes(base64.b64decode(part.data))
    async with open_site() as site:
        await site.offer(work)
        assert [await files_of(site).read(name, 1, 1) for name in ("order.pdf", "dot.gif")] == [PDF, GIF]


async def test_a_revert_puts_files_back_through_the_workspace_and_waits_for_it(open_site, stage, work, impatient):
    (work / "a").write_text("one")
    stage.script = [call("edit", path="a", old="one", new="two"), call("write", path="b", content="new")]
    async with open_site() as site:
        first = await site.offer(work)
        await ask(session := await coder(site.runtime), id="msg_go")
        first.cancel()
        with pytest.raises(tercet.Unavailable):
            await session.revert(before="msg_go", files=True)
        assert "reverted" not in await tags(session)
        await site.offer(work)
        assert len((await session.revert(before="msg_go", files=True)).restored) == 2
    assert {path.name: path.read_text() for path in work.iterdir()} == {"a": "one"}


async def test_a_remote_workspace_confines_commands_and_shows_their_live_output(open_site, work, bubblewrap):
    def show(text):
        shown.append(text)
        (work / "seen").touch()

    (work.parent / "diary").write_text("private")
    async with open_site() as site:
        await site.offer(work)
        files, shown = files_of(site).under(Access(sandbox=tercet.Sandbox())), []
        command = "cat ../diary; touch /tmp/kept; until [ -e seen ]; do sleep 0.02; done"
        assert "No such file" in (await files.run(Command(command, 20, session="a"), show)).output and shown
        with pytest.raises(WorkspaceError, match="outside the sandbox"):
            await files.read("../diary", 1, 10)
        await files.end_sandbox("a")
        assert (await files.run(Command("test -e /tmp/kept", 20, session="a"))).status == 1


async def test_a_tenants_file_tools_reach_no_other_tenants_store(open_site, stage, tmp_path):
    async with open_site({}, local_workspace=True, directory=tmp_path) as site:
        await site.rpc("other", "session.create")
        [folder] = [
            each.parent for each in (tmp_path / "data").rglob("tercet.sqlite3") if "other" in str(each.parent.name)
        ]
        (folder / "notes.txt").write_text("zebra")
        stage.script = [
            [call("read", path=str(folder / "notes.txt")), call("write", path=str(folder / "a"), content="")]
        ]
        async with site.client("/t/mine") as client:
            await ask(session := await coder(client, workspace=None))
            assert [each.partition(":")[0] for each in await results(session)] == ["Permission denied"] * 2
