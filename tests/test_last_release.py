"""The last release's own code, in subprocesses, against today's. Its programs are in `last_release/`."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trio

import tercet
from tercet.schema.maintenance import Maintenance

LAST_RELEASE = "7a0b4c0"
ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "last_release"
APP = runpy.run_path(PROGRAMS / "app.py")
agent, until = APP["agent"], APP["until"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's files. `tar` keeps the links in `src/tercet`."""
    if subprocess.run(["git", "cat-file", "-e", f"{LAST_RELEASE}^{{commit}}"], cwd=ROOT).returncode:
        pytest.skip(f"the last release, commit {LAST_RELEASE}, is not in this clone: `git fetch --unshallow` gets it")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    assert python(folder / "src", "-c", "import tercet; print(tercet.__file__)", cwd=folder).startswith(str(folder))
    return folder


@pytest.fixture(autouse=True)
def in_tmp_path_with_a_quick_demo_model(tmp_path, monkeypatch):
    monkeypatch.setattr("tercet.models.demo._WORD_SECONDS", 0)
    monkeypatch.chdir(tmp_path)


def environment(source):
    """The release's bytecode is kept, so that it is compiled only once."""
    return os.environ | {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}


def python(source, *arguments, cwd=None):
    """The output of Python, with the Tercet in `source`."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment(source), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_its_store_and_its_export_open_and_their_work_goes_on(release):
    python(release / "src", PROGRAMS / "write_store.py")
    # From a copy, since the command would close the store cleanly.
    export = python(release / "src", "-m", "tercet", "export", "ses_asking", "--data", shutil.copytree("data", "copy"))

    async with tercet.open_runtime("data", agents=[agent]) as runtime:
        assert runtime.state.get("app", "greeting") == "hello"
        assert (await runtime.session("ses_done").prompt("call flood", id="msg_done")).duplicate
        assert [each.session_id for each in await runtime.search("marmalade")] == ["ses_done"]
        assert "outcome is unknown" in (await runtime.session("ses_crashed").wait("msg_crash")).text
        assert "You said: `later`" in (await runtime.session("ses_held").resume()).text
        [request] = await runtime.permission_requests()
        await runtime.reply_permission(request.id, "once")
        assert "and then" in (await runtime.session("ses_asking").wait("msg_queued")).text
        assert not (await Maintenance(runtime).check()).problems

    async with tercet.open_runtime("other", agents=[agent]) as runtime:
        assert (await runtime.import_log(export.encode())).interrupted
        assert (await runtime.session("ses_asking").resume()).status == "completed"
        assert "and then" in (await runtime.session("ses_asking").wait("msg_queued")).text
    assert Path("ledger").read_text() == "5\n"


async def test_its_client_drives_a_server_of_today_and_reads_new_kinds_of_events(release):
    @tercet.tool(durable=True)
    async def order(context: tercet.ToolContext) -> list[object]:
        await context.step("place", int)
        await context.run_agent("default", "hello")
        return [await context.wait_for("go"), tercet.FilePart("text/plain", "aGk=", "a.txt")]

    agents = [agent, tercet.Agent(name="new", model="demo", tools=[order])]
    async with tercet.open_runtime("data", agents=agents) as runtime, tercet.open_gateway(runtime) as gateway:
        session = await runtime.create_session("ses_new", agent="new", owner="ann", budget=tercet.Budget(steps=99))
        await session.signal("go", "ahead")
        file = tercet.FilePart("text/plain", "aGk=", "b.txt")
        await session.wait((await session.prompt("call order", files=[file], metadata={"page": 1})).id)
        await session.fork()
        await session.wait((await session.prompt("never mind", id="msg_undone")).id)
        await session.revert(before="msg_undone")
        await session.schedule("report", id="yearly", cron="0 0 29 2 *")
        await session.prompt("tomorrow", at=datetime.now(UTC) + timedelta(days=1))
        await session.prompt("call order")
        with trio.fail_after(30):
            while (await session.get()).waiting_for != ("signal",):
                await trio.sleep(0.01)
        program = (PROGRAMS / "drive_server.py", gateway.url, gateway.token)
        seen = await trio.to_thread.run_sync(python, release / "src", *program)

    new = ("tool.parked", "tool.step_ended", "child.ended", "signal.received", "reverted", "message.copied")
    assert {f"session.{each}" for each in new} <= set(seen.split())
    assert Path("ledger").read_text() == "7\n"


@pytest.mark.parametrize(
    ("name", "last_words"),
    [
        ("approval_across_restart", "deploying 1.4\ncompleted"),
        ("coding_agent", "shell succeeded: passed"),
        ("double_charge", "With the key, the card is charged once"),
        ("embedding", "duplicate: True"),
        ("steering", "assistant: Done: Then book a hotel"),
        ("supervised_actor", "started after 1 restarts\n4.5"),
    ],
)
def test_its_example_runs_today(release, name, last_words, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(release / "examples" / f"{name}.py", run_name="__main__")
    assert last_words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "heading", "printed"),
    [("models", "Your own model", "HELLO\n"), ("storage", "A host's own database", "hello\n")],
)
def test_a_model_and_a_driver_written_as_its_docs_say_run_today(release, page, heading, printed, capsys):
    section = (release / "docs" / f"{page}.md").read_text().partition(f"## {heading}\n")[2]
    Path("program.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    runpy.run_path("program.py", run_name="__main__")
    assert capsys.readouterr().out == printed
