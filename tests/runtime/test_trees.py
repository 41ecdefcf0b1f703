"""Operations act on a session's tree, and what is deleted or edited leaves no copy."""

import random
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

import tercet
from support.agents import ask, call, family
from support.stores import pages, problems, upkeep
from tercet.actors.storage import staging
from tercet.actors.storage.upkeep import pruning
from tercet.actors.storage.upkeep.backup import backup

pytestmark = pytest.mark.usefixtures("no_actor_crashes")


@pytest.fixture
def agents(stage):
    helper = stage.agent(name="helper", permissions={}, tools=[stage.agent(name="deep").as_tool()])
    return [stage.agent(permissions={}, tools=[helper.as_tool()])]


async def grow(runtime, stage, id):
    """A session, its first child, that one's child, and its second child."""
    stage.script = [call("helper", task="a"), call("deep", task="b"), "deep", "first", call("helper", task="c")]
    await ask(await runtime.create_session(id))
    return [id, *[each.id for each in await family(runtime, id)]]


async def prune(runtime, before="2999-01-01T00:00:00Z", **options):
    return sorted(id for page in await pages(upkeep(runtime).prune, before, **options) for id in page.deleted)


@pytest.mark.parametrize("page_sessions", [1, 200])
async def test_a_tree_is_pruned_whole_or_kept_whole(host, stage, agents, monkeypatch, page_sessions):
    monkeypatch.setattr(pruning, "PAGE_SESSIONS", page_sessions)
    async with host.open(agents) as session:
        runtime = host.runtime
        await session.delete()
        over, reminded, signalled, live, held = [await grow(runtime, stage, f"ses_{name}") for name in "abcde"]
        await runtime.session(reminded[-1]).prompt("Follow up", at=datetime(2998, 1, 1, tzinfo=UTC))
        await runtime.session(signalled[0]).signal("paid")
        await runtime.session(held[1]).prompt("Later", resume=False)
        before = datetime.now(UTC).isoformat()
        await ask(runtime.session(live[0]))
        assert await prune(runtime, before, dry_run=True) == await prune(runtime, before) == sorted(over)
        assert {each.id for each in await family(runtime)} == {*reminded, *signalled, *live, *held}
        assert await problems(runtime) == []


@pytest.mark.parametrize("piece_rows", [3, 512])
async def test_an_export_has_the_tree_and_is_imported_whole(host, stage, agents, tmp_path, monkeypatch, piece_rows):
    monkeypatch.setattr(staging, "PIECE_ROWS", piece_rows)
    async with host.open(agents):
        ids = await grow(host.runtime, stage, "ses_a")
        await grow(host.runtime, stage, "ses_other")
        log, part = await host.runtime.export_log("ses_a"), await host.runtime.export_log(ids[2])
        transcripts = [await host.runtime.session(id).messages() for id in ids]
    assert len(ids) == 4 and part in log and ids[1].encode() not in part
    async with tercet.open_runtime(tmp_path / "elsewhere", agents) as runtime:
        with pytest.raises(tercet.InvalidParams, match="line"):
            await runtime.import_log(b'"session.step.failed"'.join(log.rsplit(b'"session.step.started"', 1)))
        assert await family(runtime, "ses_a") == []
        imported = await runtime.import_log(log)
        assert (imported.session_id, imported.added) == ("ses_a", log.count(b"\n"))
        assert [await runtime.session(id).messages() for id in ids] == transcripts
        assert ((await runtime.import_log(log)).added, await problems(runtime)) == (0, [])


@pytest.mark.parametrize(("crashes_first", "is_large"), [(False, True), (True, False)])
async def test_what_is_deleted_is_in_no_later_backup_and_no_file_after_a_stop(
    host, stage, tmp_path, monkeypatch, crashes_first, is_large
):
    if is_large:
        monkeypatch.setattr("tercet.actors.storage.engines.sqlite.REWRITTEN_BYTES", 0)

    def files_with_it(*paths):
        return [path.name for path in paths if path.is_file() and b"zebra" in path.read_bytes()]

    sizes = random.Random(1)
    async with host.open():
        runtime = host.runtime
        for number in range(60):
            word = "zebra" if number % 2 else "horse"
            session = await runtime.create_session(f"ses_{word}-{sizes.random()}", title=word * sizes.randrange(99))
            stage.script = [call("emit", text=f"{word} ", times=sizes.choice((3, 300, 30_000))), f"{word}fever"]
            await ask(session, f"my {word}{number} " * sizes.randrange(1, 300))
            await runtime.state.set("notes", f"{number}", word * sizes.randrange(999))
            await runtime.search("anything")
    async with host.open():
        for session in await host.runtime.list_sessions():
            if "zebra" in session.id:
                await host.runtime.session(session.id).delete()
        for number in range(1, 60, 2):
            await host.runtime.state.delete("notes", f"{number}")
        backup(host.data, tmp_path / "backup")
        assert files_with_it(tmp_path / "backup") == []
        if crashes_first:
            host.runtime._core.services.placement.may_have_remnants = False
    if crashes_first:
        async with host.open():
            pass
    assert files_with_it(*host.data.rglob("*")) == []
    with closing(sqlite3.connect(host.data / "tercet.sqlite3")) as store:
        assert list(store.execute("PRAGMA freelist_count")) == [(0,)]
    async with host.open():
        assert len(await host.runtime.search("horsefever")) == 30 and host.runtime.state.get("notes", "0")
        assert await problems(host.runtime) == []


@pytest.mark.parametrize(
    ("title", "follows"),
    [("My pin is 1234", True), ("My pin is 1234 and " + "so on " * 5 + "…", True), ("My pin", False), ("Bank", False)],
)
async def test_a_title_that_came_from_the_first_message_follows_its_edit(host, title, follows):
    async with host.open() as session:
        await session.update(title=title)
        for id in ("msg_first", "msg_second"):
            await ask(session, "My pin is 1234\nand " + "so on " * 20, id=id)
        await host.runtime.search("pin")
        await session.revert(before="msg_second")
        assert (await session.get()).title == title
        assert (await (await session.fork(before="msg_first")).get()).title == (None if follows else title)
        await session.revert(before="msg_first")
        assert await host.runtime.search("1234") == ()
        for text in ("I have a pin", "More"):
            await ask(session, text)
        assert (await session.get()).title == ("I have a pin" if follows else title)
        assert await problems(host.runtime) == []
