import pytest

import tercet
from support.agents import ask
from support.files import GIF, PDF
from support.stores import export, problems, upkeep


async def test_a_blob_is_stored_once_apart_from_the_events_and_goes_with_its_last_session(either):
    async with either.open() as runtime:
        first, second = [await runtime.create_session() for _ in range(2)]
        for session in (first, first, second):
            await ask(session, images=[GIF], files=[PDF])
        assert sorted(data for (data,) in either.query("SELECT data FROM blob")) == sorted([GIF.data, PDF.data])
        assert not any(PDF.data in data or GIF.data in data for (data,) in either.query("SELECT data FROM event"))
        log = await export(runtime, first.id)
        await first.delete()
        assert ((await second.messages())[0].files, await problems(runtime)) == ((PDF,), [])
        await second.delete()
        assert either.query("SELECT hash FROM blob") == either.query("SELECT hash FROM blob_use") == []
        await upkeep(runtime).import_log(log)
        assert ((await first.messages())[0].files, await problems(runtime)) == ((PDF,), [])
        assert len(either.query("SELECT hash FROM blob")) == 2


async def test_text_that_looks_like_a_reference_stays_text(place):
    async with place.open() as runtime:
        await ask(await runtime.create_session(), files=[PDF])
        [(stored,)] = place.query("SELECT data FROM event WHERE type = 'prompt.admitted'")
        await ask(session := await runtime.create_session(), stored, metadata={"a": stored.replace("\\", "")})
        assert (await session.messages())[0].text == stored


@pytest.mark.parametrize(
    ("damage", "cause"), [("DELETE FROM blob", "missing"), ("UPDATE blob SET data = 'AAAA'", "checksum")]
)
async def test_a_damaged_blob_is_found_and_fails_only_its_session(place, damage, cause):
    async with place.open() as runtime:
        await ask(session := await runtime.create_session(), files=[PDF])
        place.query(damage)
        assert cause in (await problems(runtime))[0]
        with pytest.raises(tercet.Unavailable, match="restore a backup"):
            await session.messages()
        assert (await ask(await runtime.create_session())).text == "done"
        await session.delete()
        assert await problems(runtime) == []
