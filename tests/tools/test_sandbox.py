"""What works in a sandbox, and what is out of its reach. Each test makes the files and sockets that it tries."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import trio

import tercet
from tercet.workspace import files
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.sandbox import mounts, running
from tercet.workspace.workspace import Access, Command

pytestmark = pytest.mark.usefixtures("bubblewrap")

HOLD = "(setsid sh -c 'echo up; exec sleep 60' > alive &)"
"""A daemon that holds the pipe `alive` open for as long as it lives."""
HOST = """
import os, sys, trio, tercet
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import Access, Command

workspace = LocalWorkspace(sys.argv[1]).under(Access(sandbox=tercet.Sandbox()))
print(trio.run(workspace.run, Command(sys.argv[2], 60)).output, end="")
"""


@pytest.fixture
def confined(bench):
    return lambda permissions=None, **options: bench(permissions=permissions, sandbox=tercet.Sandbox(**options))


@pytest.fixture
def alive(work):
    """Gives what next comes from the pipe: nothing once all of its writers have gone."""
    os.mkfifo(work / "alive")
    pipe = os.open(work / "alive", os.O_RDONLY | os.O_NONBLOCK)

    async def next():
        with trio.fail_after(20):
            await trio.lowlevel.wait_readable(pipe)
        return os.read(pipe, 3)

    yield next
    os.close(pipe)


def put(path, text="private"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def git(folder, *words):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def repository(folder):
    put(folder / "a.txt", "one\n")
    put(folder / ".npmrc", "fund=false\n")
    for words in ("init -q", "add .", "commit -qm first"):
        git(folder, *words.split())


async def test_work_inside_needs_no_approval_but_rules_still_hold(confined):
    box = confined({"shell": {"git push *": "deny", "rm *": "ask"}})
    actions = [await box.action("shell", command=each) for each in ("echo $(date) > a", "rm a", "git push")]
    assert (actions, await box.action("write", path="a", content="")) == (["allow", "ask", "deny"], "allow")


async def test_leaving_asks_every_time_whatever_was_allowed(confined, work):
    box = confined({"shell": "allow"})
    box.grants = {"shell": ["touch ../made"]}
    verdict = await box.judge("shell", command="touch ../made", outside="It needs the home folder.")
    assert (verdict.action, verdict.once_only) == ("ask", True)
    await box.text("shell", **verdict.arguments)
    assert (work.parent / "made").exists()


async def test_files_outside_are_out_of_reach_through_links_too(confined, work):
    box, diary = confined(), put(work.parent / "diary")
    (work / "link").symlink_to(diary)
    told = await box.text("shell", command=f"cat {diary} link; ln {diary} hard; echo x > link; echo x > {diary}")
    assert "private" not in told
    for path in ("link", str(diary)):
        assert "outside the sandbox" in await box.error("read", path=path)
        assert "outside the sandbox" in await box.error("write", path=path, content="x")
    assert "private" not in await box.text("grep", pattern="private") and diary.read_text() == "private"


@pytest.mark.parametrize("tool", ["read", "write"])
async def test_a_link_slipped_in_after_a_path_was_checked_is_not_followed(confined, work, monkeypatch, tool):
    def swapping(*arguments):
        shutil.rmtree(work / "notes")
        (work / "notes").symlink_to(diary.parent)
        return operation(*arguments)

    diary, operation = put(work.parent / "own/diary"), getattr(files, tool)
    put(work / "notes/diary", "open")
    monkeypatch.setattr(files, tool, swapping)
    await confined().error(tool, path="notes/diary", **{"content": "x"} if tool == "write" else {})
    assert (diary.read_text(), os.listdir(diary.parent)) == ("private", ["diary"])


async def test_git_the_store_and_the_configuration_cannot_be_changed_or_moved_away(bench, work):
    repository(work)
    rules, store = put(work / "conf/rules.toml", "rules"), put(work / "var/data/log").parent
    put(work / "vendor/lib/.git/config", "nested")
    with contextlib.closing(LocalWorkspace(str(work), store=str(store), configuration=[str(rules)])) as workspace:
        box = bench(workspace=workspace, sandbox=tercet.Sandbox())
        attempts = ["touch .git/hooks/a", "mv .git b", "echo >> conf/rules.toml", "mv conf c", "cat var/data/log"]
        attempts += ["touch var/data/d", "mv var e", "echo >> vendor/lib/.git/config", "mv vendor f"]
        for command in attempts:
            assert "[The sandbox may be the cause." in await box.text("shell", command=command), command
        for path in (".git/config", "conf/rules.toml", "var/data/log", "vendor/lib/.git/config"):
            assert await box.action("write", path=path, content="") == "deny"
        assert await box.text("shell", command="touch conf/other var/other") == ""


async def test_credentials_and_what_read_denies_are_hidden_from_commands(confined, work):
    for name in (".env", "api/.env.local", ".ssh/key", "secrets/plan", "notes/a.diary"):
        put(work / name)
    box = confined({"read": {"secrets": "deny", "*.diary": "deny"}})
    assert "private" not in await box.text("shell", command="grep -r private .; cat .env")
    assert await confined({"read": {".env": "allow"}}).text("shell", command="cat .env") == "private"


async def test_only_named_variables_and_paths_are_let_in(confined, work, monkeypatch):
    for name in ("PLAIN", "NAMED_TOKEN"):
        monkeypatch.setenv(name, name.lower())
    put(work.parent / "docs/a", "docs")
    (work.parent / "cache").mkdir()
    box = confined(write=["~/cache"], read=["../docs"], env=["NAMED_TOKEN"])
    assert (
        await box.text("shell", command="echo $PLAIN $NAMED_TOKEN $(cat ../docs/a) | tee ~/cache/a")
        == "named_token docs\n"
    )
    assert (await box.text("shell", command="touch a ../docs/b")).count("Read-only") == 2
    assert (
        await box.action("read", path="../docs/a") == await box.action("write", path="~/cache/b", content="") == "allow"
    )
    assert await box.action("write", path="a", content="") == "deny"


async def test_a_planted_link_does_not_widen_the_next_sandbox(confined, work):
    put(work.parent / "own/diary")
    (work / "docs").symlink_to("../own")
    assert "a link that leads out" in await confined(read=["docs"]).error("shell", command="cat docs/diary")


async def test_a_planted_git_file_does_not_widen_it_but_a_worktree_works(confined, work, bench):
    repository(main := work.parent / "main")
    git(main, "worktree", "add", "-q", "../other")
    put(work / ".git", (work.parent / "other/.git").read_text())
    assert "first" not in await confined().text("shell", command="git log")
    with contextlib.closing(LocalWorkspace(str(work.parent / "other"))) as workspace:
        assert "first" in await bench(workspace=workspace, sandbox=tercet.Sandbox()).text("shell", command="git log")


async def test_git_data_that_a_command_could_have_made_up_opens_nothing(confined, work):
    put(work.parent / "diary")
    for name, text in {".git": "gitdir: own", "own/gitdir": "../.git", "own/commondir": "../.."}.items():
        put(work / name, text)
    assert "private" not in await confined().text("shell", command="cat ../diary")


async def test_a_folder_that_becomes_a_link_as_the_sandbox_starts_is_not_mounted(confined, work, monkeypatch):
    def swapping(*arguments):
        planned = plan(*arguments)
        (work / "api").rename(work / "moved")
        (work / "api").symlink_to(work.parent / "own")
        return planned

    put(work.parent / "own/diary")
    put(work / "api/.env")
    plan = mounts.plan
    monkeypatch.setattr(mounts, "plan", swapping)
    assert "cannot" in await confined().error("shell", command="cat api/diary")


async def test_a_command_has_no_capability_and_inherits_no_descriptor(confined, work):
    repository(work)
    told = await confined().text("shell", command="ls /proc/$$/fd; grep CapEff /proc/self/status; true")
    assert told.split() == ["0", "1", "2", "CapEff:", "0" * 16]


@pytest.mark.parametrize("network", [False, True])
async def test_a_server_outside_is_reached_only_with_the_network_and_a_unix_socket_never(confined, work, network):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as unix:
        with contextlib.chdir(work.parent):
            unix.bind("service")
        box, port = confined(network=network), server.getsockname()[1]
        told = await box.text("shell", command=f"test -e ../service && echo seen; : <>/dev/tcp/127.0.0.1/{port}")
    assert (told == "", "seen" in told) == (network, False)


async def test_a_toolchain_on_the_path_comes_without_what_lies_beside_it(confined, work, monkeypatch):
    put(work.parent / ".kit/bin/kit", '#!/bin/sh\ncat "${0%/*}/../lib/answer"').chmod(0o755)
    put(work.parent / ".kit/lib/answer", "42")
    put(work.parent / ".kit/login")
    monkeypatch.setenv("PATH", f"{work.parent}/.kit/bin:{work.parent}:{os.environ['PATH']}")
    assert await confined().text("shell", command="kit; cat ~/.kit/login 2>/dev/null; true") == "42"


async def test_git_shows_changes_and_commits_only_if_write_names_it(confined, work):
    repository(work)
    put(work / ".env")
    put(work / ".git/info/exclude", ".env")
    put(work.parent / ".gitconfig", "[user]\nname = Test\nemail = test@example.invalid")
    told = await confined().text("shell", command="echo two >> a.txt; git status --short; git diff; git commit -qam x")
    assert told.startswith(" M a.txt\ndiff") and "+two" in told and "Read-only" in told
    told = await confined(write=[".", ".git"]).text("shell", command="git commit -qam x; git log -1 --format=%an")
    assert told == "Test\n"


async def test_a_virtual_environment_pip_and_tests_with_their_own_server_work(confined, work, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with zipfile.ZipFile(work / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    serve = "server = socket.create_server(('localhost', 0)); socket.create_connection(server.getsockname()).close()"
    put(work / "test_server.py", f"import socket\ndef test_it(): {serve}")
    install = "python -m venv --without-pip v && python -m pip --python v install -q --no-index -f . tiny"
    tests = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q"
    told = await confined().text("shell", command=f"{install} && v/bin/python -m tiny && {tests}")
    assert "installed" in told and "1 passed" in told


@pytest.mark.skipif(not shutil.which("npm"), reason="it needs npm")
async def test_npm_installs_from_a_folder_and_runs_a_script(confined, work):
    put(work / "tiny/package.json", '{"name": "tiny", "version": "1.0.0"}')
    put(work / "tiny/index.js", "console.log('installed')")
    put(work / "package.json", '{"scripts": {"test": "node -r tiny -e 0"}}')
    assert (
        await confined().text("shell", command="npm i -s --offline --no-audit ./tiny && npm -s test") == "installed\n"
    )


async def test_commands_of_a_session_share_one_sandbox_which_outlasts_their_signals(workspace):
    confined = workspace.under(Access(sandbox=tercet.Sandbox()))

    async def run(session, command):
        return await confined.run(Command(command, 20, session=session))

    await run("a", "echo kept > /tmp/a; kill -INT 1; kill -TERM 1")
    assert [(await run(session, "cat /tmp/a")).status for session in "ab"] == [0, 1]
    assert (await run("a", "kill -9 $$")).status == -9


async def test_a_timeout_kills_the_command_and_what_a_finished_one_left_runs_on(confined, alive):
    box = confined()
    await box.text("shell", command="(until [ -e go ]; do sleep 0.02; done; head -c 500000 /dev/zero && touch done) &")
    assert "timed out" in await box.error("shell", command="sleep 60 > alive", timeout=0.5)
    assert await alive() == b""
    await box.text("shell", command="touch go; until [ -e done ]; do sleep 0.02; done", timeout=20)


@pytest.mark.parametrize("cause", ["idle", "room", "close"])
async def test_a_sandbox_ends_with_its_daemons(workspace, alive, monkeypatch, cause):
    monkeypatch.setattr(running, "IDLE_SECONDS", 0.5 if cause == "idle" else 60)
    monkeypatch.setattr(running, "MAX_SANDBOXES", 1)
    confined = workspace.under(Access(sandbox=tercet.Sandbox()))
    await confined.run(Command(HOLD, 20, session="a"))
    assert await alive() == b"up\n"
    if cause == "room":
        await confined.run(Command("true", 20, session="b"))
    elif cause == "close":
        workspace.close()
    assert await alive() == b""
    assert (await confined.run(Command("echo again", 20, session="a"))).output == "again\n"


async def test_a_sandbox_ends_when_tercet_is_killed(work, alive):
    host = await trio.lowlevel.open_process([sys.executable, "-c", HOST, str(work), f"{HOLD}; sleep 60"])
    try:
        assert await alive() == b"up\n"
    finally:
        host.kill()
        await host.wait()
    assert await alive() == b""


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without root")
def test_it_works_for_a_user_with_no_rights():
    """That user may be unable to run this interpreter, so the sandbox starts with the system's."""
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("it needs the system's Python")
    drop = "import encodings.idna, tercet.workspace.sandbox.settings\nos.setgid(65534); os.setuid(65534)\n"
    program = HOST.replace(
        "workspace = ", f"{drop}sys.executable, sys.base_prefix = '/usr/bin/python3', '/usr'\nworkspace = "
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        put(Path(home, "diary"))
        (work := Path(home, "work")).mkdir()
        for each in (home, work):
            os.chown(each, 65534, 65534)
        command = [sys.executable, "-c", program, str(work), "id -u | tee made; cat ../diary"]
        done = subprocess.run(command, env={"HOME": home, "PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
        assert done.stdout.startswith("65534\n") and "private" not in done.stdout, done.stderr
        assert (work / "made").exists()
