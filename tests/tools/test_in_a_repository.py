"""The built-in tools beside a person, in a real repository."""

import os
import re

import pytest

import tercet
from support.agents import ask, call, tool_parts
from tercet.tools.terminal import as_shown


def put(work, name, text="x"):
    (work / name).parent.mkdir(parents=True, exist_ok=True)
    (work / name).write_text(text)


@pytest.fixture
def do(host, stage, work):
    """Each use opens the runtime anew, and gives what the calls gave."""

    async def run(*calls):
        stage.script = list(calls)
        agent = stage.agent(tools=tercet.builtin_tools, permissions={"*": "allow"})
        async with host.open([agent], directory=work) as session:
            await ask(session)
            return [part.output or part.error for part in (await tool_parts(session))[-len(calls) :]]

    return run


async def test_write_keeps_what_was_saved_since_the_read_even_behind_an_edit(do, work):
    put(work, "list", "milk\n")
    await do(call("read", path="list"))
    put(work, "list", "milk\ndentist\n")
    write = call("write", path="./list", content="tea\n")
    first, _, second = await do(write, call("edit", path="list", old="milk", new="oats"), write)
    assert "Read it again" in first and second == first and (work / "list").read_text() == "oats\ndentist\n"
    again = call("write", path="list", content="more")
    results = await do(call("read", path="list"), write, call("edit", path="list", old="tea", new="t"), again)
    assert results[-1] == "Replaced list."


async def test_a_folders_instructions_come_once_and_again_when_they_change(do, work, stage):
    for name, text in [("CLAUDE.md", "Be brief."), ("a/AGENTS.md", "Cents."), ("a/CLAUDE.md", "No."), ("a/b/c", "x")]:
        put(work, name, text)
    first, second = await do(call("read", path="a/b/c"), call("write", path="a/d", content="x"))
    assert (first, second) == ("1\tx\n\n[Instructions for this folder, from a/AGENTS.md:]\nCents.", "Created a/d.")
    put(work, "a/AGENTS.md", "Pence.")
    assert (await do(call("read", path="a/d")))[0].endswith("Pence.") and "Be brief." in stage.requests[-1].system


async def test_a_hard_link_that_parts_is_named(box, work):
    put(work, "a")
    os.link(work / "a", work / "b")
    assert "other hard links" in await box.text("edit", path="a", old="x", new="y")


async def test_every_character_of_a_long_line_can_be_reached(box, work):
    put(work, "a", "first\n" + (line := ",".join(map(str, range(9000)))))
    arguments, seen = {"offset": 2}, ""
    while True:
        text, _, way = (await box.text("read", path="a", **arguments)).partition(" [line cut: ")
        seen += text.removeprefix("2\t")
        if not (arguments := {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", way)}):
            break
    assert seen == line


@pytest.mark.parametrize(
    ("name", "typed"), [("at 9\u202fAM", "at 9 AM"), ("cafe\u0301/a", "café/a"), ("src/Readme.md", "src/README.md")]
)
async def test_a_name_that_differs_little_is_suggested(box, work, name, typed):
    put(work, name)
    assert f"Did you mean {name}" in await box.error("read", path=typed)


async def test_ignore_files_are_obeyed_unless_the_path_names_the_place(box, work):
    """The rules are those of gitignore(5)."""
    put(work, ".git/info/exclude", "mine")
    put(work, ".gitignore", "out/\n*.log\n!out/kept\n[\n\\")
    put(work, "src/.gitignore", "!keep.log\n/local")
    for name in ("out/kept", "out/b.log", "mine", "src/a.log", "src/keep.log", "src/local", "src/deep/local"):
        put(work, name, "hit")
    for path in (".", "src"):
        assert await box.text("grep", pattern="hit", path=path) == "src/keep.log:1:hit\nsrc/deep/local:1:hit"
    assert await box.text("glob", pattern="**/*.log") == "src/keep.log"
    assert (
        await box.text("glob", pattern="out/*") == await box.text("glob", pattern="{out,no}/*") == "out/b.log\nout/kept"
    )


async def test_nothing_interactive_starts(box, monkeypatch):
    for name in ("EDITOR", "GIT_EDITOR", "PAGER", "GIT_ASKPASS"):
        monkeypatch.setenv(name, "window")
    assert (
        await box.text("shell", command="echo $EDITOR $GIT_EDITOR $PAGER $GIT_ASKPASS $GIT_TERMINAL_PROMPT")
        == "true true cat 0\n"
    )


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\r\x1b[32m10%\x1b[0m\r100%\r\ndone\n", "100%\ndone\n"),
        ("long line\r\x1b[Kshort", "short"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", "a 2\nb 2\n"),
        ("\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\ |\b/", "link /"),
    ],
)
def test_output_is_what_a_terminal_would_show(written, shown):
    assert as_shown(written) == shown


@pytest.mark.parametrize(
    ("command", "action"),
    [
        ("git commit -F - <<'END'\nrm $(x) `y`\nEND", "allow"),
        ("git commit -F - <<-END && git commit\n\tplain\n\tEND\n", "allow"),
        ("git commit -m \"$(cat <<'EOF'\nIt's (done)\nEOF\n)\"", "allow"),
        ("git commit -F - <<END\n$(make)\nEND", "ask"),
        ("git commit -F - <<'END'\nno end", "ask"),
        ("git commit -F - <<'END'\na\nEND\nmake\nEND", "ask"),
        ("git commit -m \"$(cat <<'EOF'\na\nEOF\nmake\nEOF\n)\"", "ask"),
        ("git commit -F - <<'END' > file\na\nEND", "ask"),
        ("git commit -F - <<'END'\na\nEND\nrm x", "deny"),
        ("sh <<'END'\nrm x\nEND", "deny"),
    ],
)
async def test_text_that_cannot_expand_is_an_argument(bench, command, action):
    box = bench(permissions={"shell": {"git commit *": "allow", "sh *": "allow", "rm *": "deny"}})
    assert await box.action("shell", command=command) == action


async def test_only_a_read_that_the_model_has_seen_in_full_lets_it_write(do, work):
    write = call("write", path="new", content="mine")
    await do(call("read", path="new"))
    put(work, "new", "one\ntwo\n")
    await do(write, call("read", path="new", limit=1), write, [call("read", path="new"), write])
    assert (work / "new").read_text() == "one\ntwo\n"
    assert await do(write) == ["Replaced new."]


async def test_a_folders_instructions_obey_a_denial(bench, work):
    put(work, "a/AGENTS.md", "Secret.")
    put(work, "a/b")
    assert await bench(permissions={"read": {"a/AGENTS.md": "deny"}}).text("read", path="a/b") == "1\tx"
