"""Nodes of two releases never write to one database."""

import contextlib

import psycopg
import pytest
import trio

import tercet
from tercet.actors.storage import migrations
from tercet.actors.storage.engines.pipeline import Pipeline

LATER = "INSERT INTO migration VALUES ('99990101000000_later', '2030-01-01T00:00:00Z')"


@pytest.mark.parametrize("writes", [True, False])
async def test_a_node_stops_once_a_newer_release_has_migrated(postgres, postgres_url, tmp_path, writes):
    with trio.fail_after(30), pytest.raises(tercet.Unavailable, match="a newer Tercet has migrated"):
        async with tercet.open_runtime(tmp_path, database=postgres_url, lease_seconds=1) as runtime:
            await runtime.create_session("ses_before")
            postgres.execute(LATER, postgres_url)
            if writes:
                await runtime.create_session("ses_after")
            await trio.sleep_forever()
    assert postgres.execute("SELECT id FROM session", postgres_url) == [("ses_before",)]


async def test_no_migration_runs_under_a_node_that_would_not_notice(postgres, postgres_url, tmp_path, monkeypatch):
    released = [id for id in migrations.MIGRATIONS if id <= "20261230030000_compact_rows"]
    with contextlib.closing(psycopg.connect(postgres_url, autocommit=True)) as connection:
        Pipeline(connection, 30).run(lambda sql: [migrations.apply(sql, "postgres", id) for id in released], ())
    postgres.execute("INSERT INTO lease VALUES ('node-old', extract(epoch FROM now()) + 3600, 0)", postgres_url)
    monkeypatch.setattr(migrations, "OLD_NODES_SECONDS", 0)
    with pytest.raises(tercet.Unavailable, match="stop them first"):
        async with tercet.open_runtime(tmp_path, database=postgres_url):
            pass
    assert postgres.execute("SELECT count(*) FROM migration", postgres_url) == [(len(released),)]
    postgres.execute("UPDATE lease SET expires_at = 0", postgres_url)
    async with tercet.open_runtime(tmp_path, database=postgres_url) as runtime:
        await runtime.create_session()
