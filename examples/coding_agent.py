"""Three unattended tasks, each in a sandbox round its own clone of a repository. The process is killed half-way.

The next process finishes them, and prints each one's diff. It needs Linux, git and bubblewrap. A script plays the
model: pass a model string, such as `anthropic/NAME`, to use a real one.
"""

import os
import signal
import subprocess
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

import trio

import tercet
from tercet.testing import Call, ScriptedModel

OPERATORS = {"add": "+", "multiply": "*", "divide": "/"}


def play(request: tercet.ModelRequest) -> str | Call:
    """It goes by the history alone, so that it carries on in another process."""
    name = request.messages[0].text.split()[-1].rstrip(".")
    calls = [part for message in request.messages for part in message.parts if isinstance(part, tercet.ToolPart)]
    script: list[str | Call] = [
        Call("shell", {"command": f"sh check.sh {name}"}),
        Call("edit", {"path": f"{name}.sh", "old": "$1 - $2", "new": f"$1 {OPERATORS[name]} $2"}),
        Call("shell", {"command": f"sleep 0.3; sh check.sh {name} && git status --short"}),
        f"{name}.sh subtracted. It is mended, and its check passes.",
    ]
    # An edit that the kill cut off may have happened, and its repeat then finds nothing to replace.
    return script[sum(call.status == "succeeded" or "not found" in (call.error or "") for call in calls)]


def open_runtime(folder: Path) -> AbstractAsyncContextManager[tercet.Runtime]:
    agent = tercet.Agent(
        name="coder",
        model=sys.argv[1] if sys.argv[1:] else ScriptedModel(play),
        instructions="Make the smallest change that works, and check it.",
        tools=tercet.builtin_tools,
        sandbox=tercet.Sandbox(),
        approval_timeout=0,  # Nobody is there, so a request to leave the sandbox is rejected at once.
    )
    return tercet.open_runtime(folder / "data", [agent])


def git(folder: Path, *words: str) -> str:
    identity = ["-c", "user.name=Example", "-c", "user.email=example@example.invalid"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def make_clones(folder: Path) -> None:
    (origin := folder / "origin").mkdir()
    for name in OPERATORS:
        (origin / f"{name}.sh").write_text("echo $(($1 - $2))\n")
    (origin / "check.sh").write_text('echo add=8 multiply=12 divide=3 | grep -qw "$1=$(sh "$1.sh" 6 2)"\n')
    for words in ("init", "add .", "commit -m Start"):
        git(origin, *words.split())
    for name in OPERATORS:
        git(folder, "clone", "origin", name)


async def begin_and_die(folder: Path) -> None:
    async with open_runtime(folder) as runtime:
        for name in OPERATORS:
            session = await runtime.create_session(f"ses_{name}", directory=str(folder / name))
            await session.prompt(f"Make this pass: sh check.sh {name}.", id=f"msg_{name}")
        while (await session.get()).status == "running" and len(await session.messages()) < 4:  # noqa: ASYNC110
            await trio.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


async def finish(folder: Path) -> None:
    async with open_runtime(folder) as runtime:
        for name in OPERATORS:
            outcome = await runtime.session(f"ses_{name}").wait(f"msg_{name}")
            print(outcome.text or outcome.error)
            print(git(folder / name, "diff", "--no-color"))


if __name__ == "__main__":
    if "EXAMPLE_FOLDER" in os.environ:
        trio.run(begin_and_die, Path(os.environ["EXAMPLE_FOLDER"]))
    else:
        with TemporaryDirectory() as scratch:
            make_clones(Path(scratch))
            first = subprocess.run([sys.executable, *sys.argv], env=os.environ | {"EXAMPLE_FOLDER": scratch})
            print("killed by signal", -first.returncode)
            trio.run(finish, Path(scratch))
