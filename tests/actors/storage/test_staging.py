"""A session that is written in pieces is whole or absent."""

import pytest
import trio

import tercet
from support.stores import problems
from tercet.actors.storage import staging

HISTORY = [{"role": ("user", "assistant")[number % 2], "content": f"text {number}"} for number in range(20)]


@pytest.fixture
def cut_off(monkeypatch):
    """Runs a call that never writes its last piece."""

    async def finish(self, check=None):
        await self.write_pieces()
        raise tercet.Unavailable("the process ends here")

    async def run(operation):
        with monkeypatch.context() as patch, pytest.raises(tercet.Unavailable):
            patch.setattr(staging.Builder, "finish", finish)
            await operation()

    monkeypatch.setattr(staging, "PIECE_ROWS", 4)
    return run


@pytest.mark.parametrize("kind", ["history", "fork", "import"])
async def test_one_that_was_cut_off_is_absent_and_can_be_made_again(either, cut_off, kind):
    async def make():
        if kind == "import":
            return await runtime.import_log(log)
        if kind == "fork":
            return await runtime.session("ses_source").fork(id="ses_new")
        return await runtime.create_session("ses_new", history=HISTORY)

    async with either.open() as runtime:
        await runtime.create_session("ses_source", history=HISTORY)
        first = await runtime.create_session("ses_new", history=HISTORY)
        log = await runtime.export_log(first.id)
        await first.delete()
        await cut_off(make)
    assert either.query("SELECT count(*) FROM event WHERE session_id = 'ses_new'")[0][0] >= 16
    async with either.open() as runtime:
        with pytest.raises(tercet.NotFound):
            await runtime.session("ses_new").get()
        assert ([each.session_id for each in await runtime.search("19")], await problems(runtime)) == (
            ["ses_source"],
            [],
        )
        await make()
        texts = [message.text for message in await runtime.session("ses_new").messages()]
        assert (texts, await problems(runtime)) == ([each["content"] for each in HISTORY], [])
    assert either.query("SELECT count(*) FROM send") == [(0,)]


async def test_pieces_give_way_to_a_new_session_or_go_by_themselves(either, cut_off, monkeypatch):
    async with either.open() as runtime:
        await cut_off(lambda: runtime.create_session("ses_taken", history=HISTORY))
        assert not await (await runtime.create_session("ses_taken")).messages()
        monkeypatch.setattr(staging, "PATIENCE_SECONDS", 0.3)
        await cut_off(lambda: runtime.create_session("ses_left", history=HISTORY))
        with trio.fail_after(30):
            while either.query("SELECT count(*) FROM event") != [(1,)]:
                await trio.sleep(0.05)
        assert await problems(runtime) == []
