import base64
import functools
from contextlib import asynccontextmanager

import pytest
import trio

import tercet
from support.stores import FORMAT, ask, export, pages, problems
from tercet.schema.maintenance import Maintenance

LOG = (FORMAT / "ses_history.jsonl").read_bytes()


@asynccontextmanager
async def served(place, **options):
    async with place.open() as runtime, trio.open_nursery() as nursery:
        gateway = await nursery.start(functools.partial(tercet.serve, runtime, host="127.0.0.1", port=0, **options))
        async with tercet.connect(gateway.url, token=gateway.token) as client:
            yield runtime, client
        nursery.cancel_scope.cancel()


async def test_a_gateway_offers_the_same_upkeep(place):
    async with served(place) as (runtime, client):
        remote = Maintenance(client)
        assert (await remote.import_log(LOG)).added == 51
        assert await export(remote, "ses_history") == await export(runtime, "ses_history")
        place.query("DELETE FROM permission")
        assert await problems(remote) == await problems(runtime) != []
        for dry_run in (True, False):
            [page] = await pages(remote.prune, "2999-01-01T00:00:00Z", dry_run=dry_run)
            assert page.deleted == ("ses_history",)
        with pytest.raises(tercet.NotFound):
            await export(remote, "ses_history")
        for log, refusal in ((LOG + b"\xff", "line 52"), (b"", "no events")):
            with pytest.raises(tercet.InvalidParams, match=refusal):
                await remote.import_log(log)


async def test_a_line_larger_than_a_frame_gets_through_both_ways(place):
    async with served(place, max_frame_bytes=2**19) as (runtime, client):
        remote, session = Maintenance(client), runtime.session("ses_a")
        await ask(runtime, "ses_a", "report 400000")
        log = await export(remote, "ses_a")
        await session.delete()
        await remote.import_log(log)
        assert await export(runtime, "ses_a") == log and max(map(len, log.splitlines())) > 2**20


async def test_an_upload_that_the_gateway_has_lost_is_sent_again(place, monkeypatch):
    monkeypatch.setattr("tercet.gateway.client.transport.PIECE_BYTES", 10_000)
    async with served(place) as (_, client):
        call, offsets = client._connection.call, []

        async def evict_once(method, params, **options):
            offsets.append(params["offset"])
            if len(offsets) == 2:
                await call(method, {"data": "", "upload": "other", "more": True}, **options)
            return await call(method, params, **options)

        monkeypatch.setattr(client._connection, "call", evict_once)
        assert (await Maintenance(client).import_log(LOG)).added == 51
    assert offsets == [0, 10_000, 0, 10_000, 20_000]


async def test_bad_pieces_are_refused_and_store_nothing(place, monkeypatch):
    monkeypatch.setattr("tercet.schema.maintenance.MAX_LOG_BYTES", 1000)
    piece = {"data": base64.b64encode(LOG[:600]).decode(), "more": True}
    async with served(place) as (_, client):
        with pytest.raises(tercet.InvalidParams, match="base64"):
            await client._call("session.import", {"data": "é!"})
        assert await client._call("session.import", piece) == {"size": 600}
        with pytest.raises(tercet.LimitExceeded, match="1,000 bytes"):
            await client._call("session.import", piece | {"offset": 600})
        with pytest.raises(tercet.Unavailable, match="holds 0 bytes"):
            await client._call("session.import", piece | {"offset": 1200})
    assert place.query("SELECT id FROM session") == []
