"""A revert puts files back, and never destroys what someone else has changed."""

import pytest

import tercet
from support.agents import ask, call
from support.stores import problems
from tercet.actors.storage import file_changes
from tercet.workspace import undo
from tercet.workspace.local import LocalWorkspace


@pytest.fixture
def coder(stage, tmp_path, work):
    agent = stage.agent(tools=tercet.builtin_tools, permissions=dict.fromkeys(("write", "edit", "shell"), "allow"))
    return lambda **options: tercet.open_runtime(tmp_path / "data", [agent], directory=work, **options)


async def do(runtime, stage, id, *calls):
    stage.script = list(calls)
    await ask(session := await runtime.create_session("ses_1"), id=id)
    return session


def edit(path, old, new):
    return call("edit", path=path, old=old, new=new)


async def test_files_go_back_byte_for_byte_and_the_rest_is_named(coder, stage, work):
    (work / "a").write_bytes(original := b"one\r\n\xff")
    (work / "a").chmod(0o751)
    for name in "bc":
        (work / name).write_text("one")
    async with coder() as runtime:
        changes = [edit(name, "one", "two") for name in "abc"]
        await do(runtime, stage, "msg_1", *changes, call("write", path="new", content="x"), call("read", path="a"))
        (work / "c").write_text("two, and mine")
        session = await do(runtime, stage, "msg_2", edit("c", "two", "six"), call("shell", command="true"))
        (work / "b").write_text("mine")
        result = await session.revert(before="msg_1", files=True)
    assert result.restored == (str(work / "a"), str(work / "new"))
    assert [each.path or each.tool for each in result.skipped] == [str(work / "b"), str(work / "c"), "shell"]
    assert {path.name: path.read_bytes() for path in work.iterdir()} == {
        "a": original,
        "b": b"mine",
        "c": b"six, and mine",
    }
    assert (work / "a").stat().st_mode & 0o777 == 0o751


async def test_one_revert_upon_another_goes_further_back(coder, stage, work):
    (work / "a").write_text("one")
    async with coder() as runtime:
        await do(runtime, stage, "msg_1", edit("a", "one", "two"))
        session = await do(runtime, stage, "msg_2", edit("a", "two", "three"))
        await session.revert(before="msg_2", files=True)
        assert (work / "a").read_text() == "two"
        await do(runtime, stage, "msg_3", edit("a", "two", "four"))
        assert not (await session.revert(before="msg_1", files=True)).skipped
        await session.delete()
        assert ((work / "a").read_text(), await problems(runtime)) == ("one", [])


async def test_a_revert_that_was_cut_off_is_finished_by_repeating_it(coder, stage, work, monkeypatch):
    async def dying(self, change, known):
        if change.path.endswith("b"):
            raise tercet.Unavailable("the process ends here")
        await restore(self, change, known)

    restore = LocalWorkspace.restore
    async with coder() as runtime:
        session = await do(runtime, stage, "msg_1", *[call("write", path=name, content="x") for name in "ab"])
        with monkeypatch.context() as patch, pytest.raises(tercet.Unavailable):
            patch.setattr(LocalWorkspace, "restore", dying)
            await session.revert(before="msg_1", files=True)
        await do(runtime, stage, "msg_2")
    assert [path.name for path in work.iterdir()] == ["b"]
    async with coder() as runtime:
        assert len((await runtime.session("ses_1").revert(before="msg_1", files=True)).restored) == 2
    assert not list(work.iterdir())


@pytest.mark.parametrize("cause", ["file", "session", "redact"])
async def test_content_that_may_not_be_kept_is_said_to_be_lost(coder, stage, work, monkeypatch, cause):
    (work / "a").write_text("one secret")
    (work / "b").write_text("one")
    monkeypatch.setattr(undo, "MAX_KEPT_CHARACTERS", 20 if cause == "file" else 100)
    monkeypatch.setattr(file_changes, "MAX_SESSION_CHARACTERS", 16 if cause == "session" else 100)
    async with coder(redact=lambda text: text.replace("secret", "#") if cause == "redact" else text) as runtime:
        session = await do(runtime, stage, "msg_1", edit("a", "one", "two"), edit("b", "one", "two"))
        [skipped] = (await session.revert(before="msg_1", files=True)).skipped
    assert skipped == tercet.Skipped("its earlier content was not kept", str(work / "a"))
    assert ((work / "a").read_text(), (work / "b").read_text()) == ("two secret", "one")


async def test_a_prompt_that_comes_meanwhile_stops_the_revert(coder, stage, work, monkeypatch):
    async def overtaken(self, change, known):
        await restore(self, change, known)
        await do(runtime, stage, "msg_2", call("write", path="b", content="x"))

    restore = LocalWorkspace.restore
    async with coder() as runtime:
        session = await do(runtime, stage, "msg_1", *[call("write", path=name, content="x") for name in "ab"])
        monkeypatch.setattr(LocalWorkspace, "restore", overtaken)
        with pytest.raises(tercet.Conflict, match="new work"):
            await session.revert(before="msg_1", files=True)
    assert (work / "b").read_text() == "x"


async def test_a_fork_says_that_it_cannot_put_its_sources_files_back(coder, stage, work):
    async with coder() as runtime:
        session = await do(runtime, stage, "msg_1", call("write", path="a", content="x"), call("read", path="a"))
        [skipped] = (await (await session.fork()).revert(before="msg_1", files=True)).skipped
    assert (skipped.path, skipped.reason, (work / "a").exists()) == ("a", "its earlier content was not kept", True)


async def test_what_the_agents_commands_do_to_files_that_it_edited_is_its_own(coder, stage, work):
    for name in "abcd":
        (work / name).write_text(f"one {name}")
    tidy = call("shell", command="echo >> a; echo >> b; rm -f c; echo >> d")
    async with coder() as runtime:
        await do(runtime, stage, "msg_1", *[edit(name, "one", "two") for name in "abc"], tidy, edit("a", "two", "six"))
        session = await do(runtime, stage, "msg_2", tidy)
        first = await session.revert(before="msg_2", files=True)
        assert [(work / name).read_text() for name in "ab"] == ["six a\n", "two b\n"]
        second = await session.revert(before="msg_1", files=True)
    assert [(work / name).read_text() for name in "abcd"] == ["one a", "one b", "one c", "one d\n\n"]
    [one], [other] = first.skipped, second.skipped
    assert (one.tool, other.tool) == ("shell", "shell") and one.call_id != other.call_id


async def test_a_change_made_before_a_command_is_not_taken_for_the_commands(coder, stage, work):
    (work / "a").write_text("one")
    async with coder() as runtime:
        await do(runtime, stage, "msg_1", edit("a", "one", "two"))
        (work / "a").write_text("mine")
        session = await do(runtime, stage, "msg_2", call("shell", command="echo >> a"))
        assert not (await session.revert(before="msg_1", files=True)).restored
    assert (work / "a").read_text() == "mine\n"


async def test_a_revert_does_not_repeat_what_an_earlier_one_reported(coder, stage, work):
    async with coder() as runtime:
        await do(runtime, stage, "msg_1")
        session = await do(runtime, stage, "msg_2", *[call("write", path=name, content="x") for name in "ab"])
        (work / "a").write_text("mine")
        assert len((await session.revert(before="msg_2", files=True)).skipped) == 1
        assert await session.revert(before="msg_1", files=True) == tercet.Restoration()
