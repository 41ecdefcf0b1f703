"""A write or an edit replaces only the version that the model has seen, or that a person has approved."""

import pytest
import trio

import tercet
from support.agents import ask, call, tool_parts
from tercet.workspace import versions

WRITE, EDIT = call("write", path="a", content="new\n"), call("edit", path="a", old="old", new="new", replace_all=True)
READ = call("read", path="a")


@pytest.fixture
def coder(stage, tmp_path, work):
    def open(permissions=None, **options):
        agent = stage.agent(tools=tercet.builtin_tools, permissions=permissions or {})
        return tercet.open_runtime(tmp_path / "data", [agent], directory=work, **options)

    return open


async def asked(runtime, stage, *calls):
    """The requests that wait once the model has made those calls."""
    stage.script = list(calls)
    await (session := await runtime.create_session("ses_1")).prompt("go", id="msg_1")
    with trio.fail_after(20):
        while (await session.get()).status != "waiting":
            await trio.sleep(0.01)
    return await runtime.permission_requests()


async def approve(runtime, requests):
    for request in requests:
        await runtime.reply_permission(request.id, "once")
    await (session := runtime.session("ses_1")).wait("msg_1")
    return [part.output or part.error for part in await tool_parts(session)]


async def do(runtime, stage, *calls):
    stage.script = list(calls)
    await ask(session := await runtime.create_session("ses_1"))
    return [part.output or part.error for part in await tool_parts(session)][-1]


@pytest.mark.parametrize(("change", "before"), [(WRITE, None), (WRITE, "old\n"), (EDIT, "old\n")])
async def test_an_approval_is_for_the_version_that_it_showed_even_after_a_restart(coder, stage, work, change, before):
    if before:
        (work / "a").write_text(before)
    async with coder() as runtime:
        [request] = await asked(runtime, stage, change)
        assert (await runtime.preview_permission(request.id)).problem is None
    (work / "a").write_text("old, and a day's work on the old\n")
    async with coder() as runtime:
        assert "changed since approval was asked" in (await runtime.preview_permission(request.id)).problem
        assert "changed since approval was asked" in (await approve(runtime, [request]))[0]
    assert (work / "a").read_text() == "old, and a day's work on the old\n"


async def test_approvals_of_one_step_last_through_each_others_changes(coder, stage, work):
    (work / "a").write_text("unread\n")
    calls = [call("write", path="a", content="old one\n"), EDIT, call("edit", path="a", old="one", new="two")]
    async with coder() as runtime:
        requests = await asked(runtime, stage, calls)
        assert [(await runtime.preview_permission(each.id)).problem for each in requests] == [None] * 3
        await approve(runtime, requests)
    assert (work / "a").read_text() == "new two\n"


async def test_a_preview_says_that_an_edit_cannot_apply(coder, stage, work):
    (work / "a").write_text("other\n")
    async with coder() as runtime:
        [request] = await asked(runtime, stage, EDIT)
        assert "not found" in (await runtime.preview_permission(request.id)).problem


@pytest.mark.parametrize("first", [[], [call("read", path="a", limit=1)], [call("edit", path="a", old="1", new="3")]])
async def test_a_file_that_was_never_read_whole_is_not_replaced(coder, stage, work, first):
    (work / "a").write_text("1\n2\n")
    async with coder({"*": "allow"}) as runtime:
        assert "what you have not seen" in await do(runtime, stage, *first, WRITE)
        assert (work / "a").read_text().endswith("2\n")
        assert await do(runtime, stage, READ, WRITE) == "Replaced a."


async def test_a_change_at_the_end_of_a_large_file_is_noticed(coder, stage, work, monkeypatch):
    monkeypatch.setattr(versions, "MAX_BYTES", 10)
    (work / "a").write_text("x" * 20)
    async with coder({"*": "allow"}) as runtime:
        await do(runtime, stage, READ)
        (work / "a").write_text("x" * 20 + "mine")
        assert "has changed it" in await do(runtime, stage, WRITE)
        assert await do(runtime, stage, READ, WRITE) == "Replaced a."


async def test_a_read_that_was_reverted_no_longer_counts(coder, stage, work):
    (work / "a").write_text("old\n")
    async with coder({"*": "allow"}) as runtime:
        await do(runtime, stage, READ)
        await (session := runtime.session("ses_1")).revert(before=(await session.messages())[0].id)
        assert "what you have not seen" in await do(runtime, stage, WRITE)


async def test_a_marker_of_redaction_is_not_written_over_what_it_hides(coder, stage, work):
    (work / "a").write_text("card 4111\nold\n")
    async with coder({"*": "allow"}, redact=lambda text: text.replace("4111", "#")) as runtime:
        assert "redaction" in await do(runtime, stage, READ, call("write", path="a", content="card #\nnew\n"))
        await do(runtime, stage, EDIT)
    assert (work / "a").read_text() == "card 4111\nnew\n"
