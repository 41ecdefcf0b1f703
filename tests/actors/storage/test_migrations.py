import re
from pathlib import Path

import pytest
import trio

import tercet
from support.stores import Place
from tercet.actors.storage import migrations
from tercet.actors.storage.engines.sqlite import SqliteDatabase

SCHEMA = {
    "sqlite": "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL",
    "postgres": "SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable, "
    "collation_name) FROM information_schema.columns WHERE table_schema = current_schema() "
    "UNION ALL SELECT replace(indexdef, schemaname || '.', '') FROM pg_indexes WHERE schemaname = current_schema()",
}
LATER = "29990101000000_later"


def schema(place):
    return sorted(" ".join(re.findall(r"\w+|\S", text)) for (text,) in place.query(SCHEMA[place.dialect]))


async def start(place):
    async with place.open():
        pass


async def test_the_migrated_schema_is_the_declared_one(either, tmp_path, request):
    declared = Place(tmp_path / "declared", either.url and request.getfixturevalue("postgres").create_database())
    await start(either)
    assert schema(either) == schema(declared.load(Path(__file__).parent / "schema" / f"{either.dialect}.sql"))


async def test_each_migration_is_journalled_once_under_a_timestamped_id(place):
    await start(place)
    journal = place.query("SELECT id, applied_at FROM migration ORDER BY id")
    await start(place)
    assert place.query("SELECT id, applied_at FROM migration ORDER BY id") == journal
    assert [id for id, _ in journal] == list(migrations.MIGRATIONS)
    assert all(re.fullmatch(r"\d{14}_\w+", id) and time.endswith("Z") for id, time in journal)


async def test_each_store_has_an_id_of_its_own(place, either):
    for each in (place, either):
        await start(each)
    [(one,)], [(other,)] = (each.query("SELECT value FROM meta WHERE name = 'store_id'") for each in (place, either))
    assert one != other and re.fullmatch("[0-9a-f]{64}", one + other)


async def test_several_that_start_together_migrate_once(either):
    async def migrate(number):
        if either.url:
            return await start(Place(either.data / str(number), either.url))
        with trio.CancelScope(shield=True):
            await migrations.migrate(databases[number], "the database")
            await databases[number].aclose()
        return None

    either.data.mkdir()
    databases = [await SqliteDatabase.open(either.data) for _ in range(0 if either.url else 3)]
    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(migrate, number)
    assert either.query("SELECT id FROM migration ORDER BY id") == [(id,) for id in migrations.MIGRATIONS]


async def test_a_later_migration_is_applied_whole_or_not_at_all_and_once(either, monkeypatch):
    await start(either)
    before = schema(either)
    statements = ("CREATE TABLE note (id {key} PRIMARY KEY)", "INSERT INTO note (id) VALUES ('a')")
    monkeypatch.setitem(migrations.MIGRATIONS, LATER, (*statements, statements[1]))
    with pytest.raises(tercet.Unavailable, match=f"{LATER}.*left as it was"):
        await start(either)
    assert schema(either) == before and (LATER,) not in either.query("SELECT id FROM migration")

    monkeypatch.setitem(migrations.MIGRATIONS, LATER, statements)
    await start(either)
    await start(either)
    assert either.query("SELECT id FROM note") == [("a",)] and (LATER,) in either.query("SELECT id FROM migration")

    monkeypatch.delitem(migrations.MIGRATIONS, LATER)
    with pytest.raises(tercet.Unavailable, match=f"newer Tercet.*{LATER}"):
        await start(either)


@pytest.mark.parametrize("tables", [["invoice"], ["migration", "session_input"]])
async def test_another_programs_database_is_refused_untouched(either, tables):
    if either.url:
        either.query("CREATE SCHEMA tercet")
    for table in tables:
        either.query(f"CREATE TABLE {table} (version INTEGER)")
    before = schema(either)
    with pytest.raises(tercet.Unavailable, match="not Tercet's"):
        await start(either)
    assert schema(either) == before
