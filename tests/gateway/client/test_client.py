import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

import tercet
from support.process import Server
from tercet.gateway.client.subscription import BUFFERED_BYTES


class Relay:
    """Stands between a client and the gateway, to lose replies and connections."""

    def __init__(self, site):
        self.site, self.scopes = site, []
        self.is_open = True
        self.cuts_at = None
        """The connection is lost in place of a reply that holds these bytes."""

    def cut(self):
        while self.scopes:
            self.scopes.pop().cancel()

    async def carry(self, near):
        if self.is_open:
            async with await self.site.dial() as far, trio.open_nursery() as nursery:
                self.scopes.append(nursery.cancel_scope)
                nursery.start_soon(self.copy, near, far, nursery.cancel_scope)
                nursery.start_soon(self.copy, far, near, nursery.cancel_scope)

    async def copy(self, source, target, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                if self.cuts_at and self.cuts_at in data:
                    self.cuts_at = None
                    break
                await target.send_all(data)
        scope.cancel()


@asynccontextmanager
async def relayed(site, **options):
    relay = Relay(site)
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, relay.carry, 0, host="127.0.0.1"))
        url = f"ws://127.0.0.1:{listener.socket.getsockname()[1]}"
        async with tercet.connect(url, token=site.gateway.token, **options) as client:
            yield client, relay
        nursery.cancel_scope.cancel()


async def until_idle(stream):
    items = []
    async for item in stream:
        items.append(item)
        if isinstance(item, tercet.Event) and item.data.get("status") == "idle":
            return items
    pytest.fail("the stream ended")


async def next_delta(stream):
    async for item in stream:
        if isinstance(item, tercet.Delta):
            return item
    pytest.fail("the stream ended")


def events_in(items):
    return tuple(item for item in items if isinstance(item, tercet.Event))


async def test_the_client_reads_the_same_values_as_the_runtime(site):
    async with site.client() as client:
        remote = await client.create_session(title="é\U0001f600")
        await remote.wait((await remote.prompt("hi")).id)
        await remote.prompt("later", resume=False)
        local = site.runtime.session(remote.id)
        for read in ("get", "messages", "events", "inputs", "wait"):
            assert await getattr(remote, read)() == await getattr(local, read)()
        assert await client.list_sessions() == await site.runtime.list_sessions()


async def test_concurrent_updates_of_state_lose_nothing(site):
    async with site.client() as one, site.client() as other:
        async with trio.open_nursery() as nursery:
            for client in (one, other) * 10:
                nursery.start_soon(client.state.update, "n", "k", lambda count: (count or 0) + 1)
        assert await one.state.entry("n", "k") == tercet.StateEntry(value=20, version=20)
        with pytest.raises(tercet.Conflict):
            await one.state.delete("n", "k", if_version=1)
        await one.state.delete("n", "k", if_version=20)
        assert await one.state.get("n", "k") is None


async def test_arguments_that_json_would_change_are_refused(site):
    async with site.client() as client:
        for value in (float("nan"), 2**70, {1: 2}, b"x", "\ud800"):
            with pytest.raises(tercet.InvalidParams):
                await client.state.set("n", "k", value)
        with pytest.raises(tercet.InvalidParams, match="title"):
            await client.create_session(title="\ud800")


async def test_a_first_connection_that_fails_is_one_clear_error(site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, token, kind, cause in [
            (f"ws://127.0.0.1:{deaf.getsockname()[1]}", "secret", tercet.Unavailable, "Connection refused"),
            (f"{site.gateway.url}/#secret", "secret", tercet.InvalidParams, "refused the token"),
            (f"{site.gateway.url}/elsewhere", "secret", tercet.NotFound, "no gateway"),
            ("localhost:80#secret", "secret", tercet.InvalidParams, "url must be"),
            (site.gateway.url, None, tercet.InvalidParams, "token must be"),
        ]:
            with pytest.raises(kind, match=cause) as raised:
                async with tercet.connect(url, token=token):
                    pass
            assert "secret" not in str(raised.value)


async def test_an_exception_leaves_the_block_unwrapped_and_the_client_closed(site):
    with pytest.raises(KeyError):
        async with site.client() as client, (await client.create_session()).subscribe():
            raise KeyError
    with pytest.raises(tercet.Unavailable, match="closed"):
        await client.list_sessions()


async def test_the_frame_limit_binds_requests_and_not_replies(open_site):
    async with open_site(max_frame_bytes=4096) as site, site.client() as client:
        session = await client.create_session()
        with pytest.raises(tercet.LimitExceeded, match="4,096"):
            await session.prompt("é" * 2100)
        await site.runtime.session(session.id).prompt("x" * 2**20)
        assert (await session.wait()).text == "x" * 2**20


async def test_a_cancelled_wait_gives_up_its_place(open_site):
    async with open_site(max_waits=2) as site, site.client() as client:
        session = await client.create_session()
        await session.prompt("halt")
        for _ in range(5):
            with trio.move_on_after(0.005):
                await session.wait()
            assert (await session.get()).status == "running"


async def test_a_prompt_whose_receipt_is_lost_is_admitted_once(site):
    async with relayed(site) as (client, relay):
        session = await client.create_session()
        relay.cuts_at = b"admitted_seq"
        receipt = await session.prompt("once", resume=False)
        assert relay.cuts_at is None and not receipt.duplicate
        assert [each.id for each in await session.inputs()] == [receipt.id]


async def test_a_session_whose_creation_goes_unanswered_is_created_once(site):
    async with relayed(site) as (client, relay):
        relay.cuts_at = b"created_at"
        session = await client.create_session()
        assert [each.id for each in await client.list_sessions()] == [session.id]


async def test_a_write_that_is_unsafe_to_repeat_says_that_its_outcome_is_unknown(site):
    async with relayed(site) as (client, relay):
        relay.cuts_at = b'"version"'
        with pytest.raises(tercet.Unavailable, match="outcome is unknown"):
            await client.state.set("n", "k", 1)
        assert (await client.state.entry("n", "k")).version == 1


async def test_calls_give_up_on_a_gateway_that_stays_away_and_work_when_it_is_back(site):
    async with relayed(site, reconnect_seconds=0.1) as (client, relay):
        relay.is_open = False
        relay.cut()
        with pytest.raises(tercet.Unavailable, match="cannot reach"):
            await client.list_sessions()
        relay.is_open = True
        assert (await client.list_sessions()).sessions == ()


async def test_a_subscription_resumes_with_no_doubled_text(site):
    async with relayed(site) as (client, relay):
        session = await client.create_session()
        async with session.subscribe() as stream:
            await session.prompt("halt")
            assert (await next_delta(stream)).text == "half "
            relay.cut()
            site.runtime._core.services.hub.live[session.id].text("and ")
            delta = await next_delta(stream)
            assert (delta.offset, delta.text) == (5, "and ")


async def test_a_subscription_survives_a_cut_at_any_point(site):
    session = await site.runtime.create_session()
    await session.wait((await session.prompt("hi")).id)
    async with relayed(site) as (client, relay):
        for relay.cuts_at in (b'"result"', b"session.created", b"step.ended"):
            async with client.session(session.id).subscribe() as stream:
                assert events_in(await until_idle(stream)) == (await session.events()).events


async def test_a_subscription_does_not_run_on_into_a_new_session_of_the_same_id(site):
    async with relayed(site) as (client, relay), (await client.create_session("ses_a")).subscribe() as stream:
        await anext(stream)
        relay.cut()
        await site.until_metric("tercet_subscriptions", 0)
        await site.runtime.session("ses_a").delete()
        await (await site.runtime.create_session("ses_a")).prompt("new")
        with pytest.raises(tercet.NotFound):
            await anext(stream)


async def test_subscriptions_to_one_session_are_independent(site):
    async with site.client() as client:
        session = await client.create_session()
        async with session.subscribe() as whole:
            async with session.subscribe(after=3) as tail:
                await session.prompt("hi")
                later = events_in(await until_idle(tail))
            await session.update(title="still followed")
            assert events_in(await until_idle(whole))[3:] == later
            assert (await anext(whole)).type == "session.updated"


async def test_a_slow_consumer_buffers_little_and_misses_nothing(site):
    async with site.client() as client:
        session = await client.create_session()
        async with session.subscribe() as stream:
            for _ in range(20):
                await session.prompt("x" * 2**18, resume=False)
            await site.until_metric("tercet_subscriptions", 0)
            assert stream._receive.__self__._buffered_bytes < 2 * BUFFERED_BYTES
            assert [(await anext(stream)).seq for _ in range(21)] == list(range(1, 22))


async def test_through_a_kill_the_caller_sees_each_event_once_and_its_wait_returns(tmp_path):
    (tmp_path / "app.py").write_text(
        "import trio, tercet, tercet.testing\n"
        "async def answer(request):\n"
        "    return 'recovered' if request.messages[-1].synthetic else await trio.sleep_forever()\n"
        "agent = tercet.Agent(model=tercet.testing.ScriptedModel(answer))\n"
    )
    with Server(tmp_path, "--app", f"{tmp_path}/app.py:agent") as server:
        async with tercet.connect(server.url, token=server.token) as client, trio.open_nursery() as nursery:
            session = await client.create_session()
            receipt = await session.prompt("go")
            async with session.subscribe() as stream:
                seen = [await anext(stream)]
                while seen[-1].type != "session.step.started":
                    seen.append(await anext(stream))
                nursery.start_soon(trio.to_thread.run_sync, lambda: (server.kill(), server.start()))
                assert (await session.wait(receipt.id)).text == "recovered"
                assert events_in(seen + await until_idle(stream)) == (await session.events()).events
            # This blocks the event loop, so the client has not seen the link end when it is next called.
            server.stop()
            server.start()
            assert (await session.update(title="after")).title == "after"


def test_the_client_loads_no_store():
    script = "import sys, tercet; tercet.connect; assert not {'sqlite3', 'lmdb'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
