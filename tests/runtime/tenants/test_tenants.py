import os
from datetime import UTC, timedelta

import pytest
import trio

import tercet
from support.agents import Hold, ask, call, tags, until
from tercet.gateway.protocol.tokens import tenant_token
from tercet.runtime import tenants
from tercet.runtime.tenant_stores import stored_tenants
from tercet.supervision import RestartPolicy, supervisor
from tercet.tools.tool import ToolSource

HASTY = {"idle_seconds": 0}


async def test_tenants_share_nothing_even_if_their_names_differ_only_in_case(open_site, tmp_path):
    async with open_site({}) as site, site.client("/t/acme") as lower, site.client("/t/Acme/") as upper:
        await ask(await lower.create_session("ses_a"), id="msg_1")
        await lower.state.set("app", "key", 1)
        assert (await upper.list_sessions()).sessions == () and await upper.state.get("app", "key") is None
        assert (await ask(await upper.create_session("ses_b"), id="msg_1")).status == "completed"
    assert len({name.lower() for name in os.listdir(tmp_path / "data/tenants")}) == 2
    assert sorted(stored_tenants(tmp_path / "data")) == ["Acme", "acme"]


async def test_a_bad_name_or_token_creates_nothing(open_site, tmp_path):
    async with open_site({}) as site:
        for name in ("", ".", "..", "../x", "%2e%2e", "a%2fb", "a.", ".a", "+a", "a\\b", "x" * 65):
            assert (await site.rpc(name, "server.info"))[0] == 404, name
        red = tenant_token(site.token, "red")
        for token, status in (("wrong", 401), (red.replace("red", "blue"), 401), (red, 403)):
            assert (await site.rpc("blue", "server.info", token))[0] == status
        assert (await site.http("GET /t/blue", "none"))[1].lower().startswith("<!doctype html>")
        assert await site.http("POST /rpc") == (404, "this server has tenants: add /t/NAME to its address\n")
        assert await site.http("GET /healthz", "none") == (200, "ok\n")
    assert not (tmp_path / "data/tenants").exists()


async def test_a_tenants_token_reaches_that_tenant_and_nothing_else(open_site, tmp_path):
    async with open_site({}) as site:
        red = tenant_token(site.token, "red")
        info = (await site.rpc("red", "server.info", red))["result"]
        assert info["tenant"] == "red" and "data" not in info
        assert str(tmp_path) not in str(await site.rpc("red", "session.create", red))
        assert [(await site.http(f"GET {path}", red))[0] for path in ("/metrics", "/t/red/metrics")] == [403, 404]
        for path in ("", "/t/blue", "/t/Red", "/t/blue/workspace/box", "/workspace/box"):
            with pytest.raises(tercet.InvalidParams, match="403"):
                async with site.client(path, red):
                    pass


async def test_a_users_token_is_for_the_tenant_that_made_it(open_site):
    async with open_site({}) as site, site.client("/t/red", tenant_token(site.token, "red")) as red:
        token = await red.create_token("one")
        await site.rpc("blue", "token.revoke", user="one")
        assert (await site.rpc("red", "session.create", token))["result"]["owner"] == "one"
        assert (await site.rpc("blue", "session.list", token))[0] == 403
        await red.revoke_tokens("one")
        assert (await site.rpc("red", "session.list", token))[0] == 401


async def test_an_error_does_not_tell_a_tenant_the_servers_paths(open_site, tmp_path):
    async with open_site({}) as site, site.client("/t/red", tenant_token(site.token, "red")) as client:
        site.tenants.cores[0].services.store.database._reader.set_authorizer(lambda *_: 1)
        with pytest.raises(tercet.Unavailable, match=r"DATA/tercet\.sqlite3") as caught:
            await client.list_sessions()
        assert str(tmp_path) not in str(caught.value)


async def test_a_tenants_token_is_no_token_where_there_are_no_tenants(open_site):
    async with open_site() as site:
        assert (await site.http("POST /rpc", tenant_token(site.token, "red")))[0] == 401
        assert (await site.rpc("red", "server.info"))[0] == 404


async def test_first_uses_at_once_open_a_tenant_once(open_site):
    async with open_site({}) as site:
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(site.rpc, "red", "session.create")
        assert len((await site.rpc("red", "session.list"))["result"]["sessions"]) == 10
        assert site.tenants.openings == 1


async def test_requests_that_race_with_eviction_all_succeed(open_site):
    async def count(name, versions):
        for version in versions:
            reply = await site.rpc(name, "state.set", namespace="app", key="n", value=1, if_version=version)
            assert reply["result"]["version"] > version

    async with open_site({"max_open": 2, **HASTY}) as site:
        # At most two of the four are still open after the first round, so the second must reopen the others.
        for versions in (range(3), range(3, 6)):
            async with trio.open_nursery() as nursery:
                for name in "abcd":
                    nursery.start_soon(count, name, versions)
        assert site.tenants.openings >= 6 and site.tenants.failures == 0


async def test_running_work_keeps_a_tenant_open_and_waiting_for_approval_does_not(open_site, stage):
    stage.script = [hold := Hold(call("guarded", label="a"))]
    async with open_site(HASTY) as site:
        async with site.client("/t/red") as client:
            await (await client.create_session("ses_a")).prompt("go")
            await hold.reached.wait()
        await site.rpc("blue", "server.info")
        await site.closed(but=1)
        hold.release()
        await site.closed()
        async with site.client("/t/red") as client:
            [request] = await client.permission_requests()
            await client.reply_permission(request.id, "once")
            assert (await client.session("ses_a").wait()).status == "completed"
        assert (stage.effects, site.tenants.openings, hold.cancelled.is_set()) == (["a"], 3, False)


async def test_closing_a_tenant_gives_back_its_descriptors(open_site):
    def descriptors():
        return len(os.listdir("/dev/fd"))

    async with open_site(HASTY) as site:
        before = descriptors()
        async with site.client("/t/red") as client:
            await ask(await client.create_session())
            assert descriptors() <= before + tenants.DESCRIPTORS_EACH + 2
        await site.closed()
        await site.eventually(lambda: descriptors() <= before)


async def test_an_open_tenant_takes_little_disk(open_site, tmp_path):
    async with open_site({}) as site, site.client("/t/red"):
        assert sum(file.stat().st_size for file in (tmp_path / "data/tenants/red").iterdir()) < 2**20


async def test_with_every_slot_in_use_a_tenant_waits_and_is_then_refused(open_site, monkeypatch, tmp_path):
    async with open_site({"max_open": 1}) as site:
        async with site.client("/t/red"):
            with monkeypatch.context() as patch, pytest.raises(tercet.Unavailable, match=r"503.*which is its limit"):
                patch.setattr(tenants, "WAIT_SECONDS", 0.05)
                async with site.client("/t/blue"):
                    pass
            assert stored_tenants(tmp_path / "data") == ["red"]
        assert "result" in await site.rpc("blue", "server.info")
        assert "tercet_tenant_refusals_total 1.0" in (await site.http("GET /metrics"))[1]


async def test_only_tenants_with_unfinished_work_are_opened_at_start_however_few_the_slots(open_site, stage):
    async with open_site({}) as site:
        await site.rpc("idle", "session.create")
        for name in ("red", "Blue"):
            stage.script = [hold := Hold()]
            await site.rpc(name, "session.create", id="ses_a")
            await site.rpc(name, "session.prompt", session_id="ses_a", text="go")
            await hold.reached.wait()
    async with open_site({"max_open": 1, **HASTY}) as site:
        await site.eventually(lambda: len(stage.requests) == 4)
        await site.closed()
        assert site.tenants.openings == 2
        assert 'tercet_steps_total{outcome="ended"} 2.0' in (await site.http("GET /metrics"))[1]


async def test_work_for_a_missing_agent_does_not_keep_a_tenant_open(open_site, stage):
    stage.script = [hold := Hold()]
    async with open_site({}) as site:
        await site.rpc("red", "session.create", id="ses_a")
        await site.rpc("red", "session.prompt", session_id="ses_a", text="go")
        await hold.reached.wait()
    async with open_site(HASTY, agents=(stage.agent(name="other"),)) as site:
        await site.eventually(lambda: site.tenants.openings)
        await site.closed()
        assert (await site.rpc("red", "session.get", session_id="ses_a"))["result"]["status"] == "waiting"
        assert site.tenants.openings == 2


async def test_a_damaged_store_is_refused_untouched_and_alone(open_site, tmp_path, caplog):
    store = tmp_path / "data/tenants/red/tercet.sqlite3"
    store.parent.mkdir(parents=True)
    store.write_bytes(b"rubbish" * 1000)
    async with open_site({}) as site:
        assert await site.rpc("red", "server.info") == (
            503,
            "the tenant red cannot be opened: the server's log says why\n",
        )
        assert "result" in await site.rpc("blue", "session.create")
    assert store.read_bytes() == b"rubbish" * 1000 and f"{store} is damaged" in caplog.text


async def test_a_crashed_tenant_is_reopened_and_its_neighbour_never_notices(open_site, stage, monkeypatch):
    monkeypatch.setattr(supervisor, "RestartPolicy", lambda: RestartPolicy(max_restarts=0))

    async def crash(mailbox):
        mailbox.ready()
        raise RuntimeError("planted")

    stage.script = [first := Hold(), second := Hold()]
    async with open_site({}) as site, site.client("/t/red") as red, site.client("/t/blue") as blue:
        sessions = [await red.create_session(), await blue.create_session()]
        for session, hold in zip(sessions, (first, second), strict=True):
            await session.prompt("go")
            await hold.reached.wait()
        site.tenants.cores[0].tree.add("faulty", crash)
        await until(sessions[0], "step.recovered")
        assert (await sessions[0].wait()).status == "completed"
        second.release()
        assert (await sessions[1].wait()).status == "completed" and not second.cancelled.is_set()


async def test_all_tenants_hand_over_in_one_grace_period(open_site, stage):
    holds = {name: stage.hold(name) for name in ("red", "blue")}
    async with open_site({}, grace_seconds=30) as site:
        for name, hold in holds.items():
            stage.script = [call("effect", label=name)]
            await site.rpc(name, "session.create", id="ses_a")
            await site.rpc(name, "session.prompt", session_id="ses_a", text="go")
            await hold.reached.wait()
        cores = site.tenants.cores
        site.nursery.start_soon(site.runtime.aclose)
        await site.eventually(lambda: all(core.sessions.stopping for core in cores))
        for hold in holds.values():
            hold.release()
    async with open_site({}) as site:
        for name in holds:
            async with site.client(f"/t/{name}") as client:
                assert (await client.session("ses_a").wait()).status == "completed"
                assert "step.recovered" not in await tags(client.session("ses_a"))
    assert stage.effects == ["red", "blue"]


async def test_a_source_of_tools_runs_once_for_all_tenants(open_site, stage):
    class Source(ToolSource):
        name, runs = "source", 0

        async def tools(self):
            return ()

        async def run(self, ready):
            self.runs += 1
            await super().run(ready)

    async with open_site({}, agents=(stage.agent(tools=[source := Source()]),)) as site:
        for name in ("red", "blue"):
            await site.rpc(name, "server.info")
    assert source.runs == 1


async def test_a_closed_tenant_is_opened_when_its_timer_is_due(open_site, stage, clock):
    async with open_site(HASTY) as site:
        async with site.client("/t/red") as client:
            await (await client.create_session()).prompt("later", at=clock.now(UTC) + timedelta(hours=1))
        await site.closed()
        clock.jump(3601)
        await site.eventually(lambda: stage.requests)
        async with site.client("/t/red") as client:
            await (await client.create_session()).prompt("after a restart", at=clock.now(UTC) + timedelta(hours=1))
    async with open_site(HASTY) as site:
        clock.jump(3601)
        await site.eventually(lambda: ["after a restart"] in stage.prompts)


async def test_an_erasure_in_a_tenant_reaches_the_tokens_that_its_host_keeps(open_site, tmp_path):
    async with open_site({}) as site, site.client("/t/red", tenant_token(site.token, "red")) as red:
        token = await red.create_token("zebra")
        await site.rpc("red", "session.create", token, title="zebra")
        assert await red.erase("zebra") == 1
        assert (await site.rpc("red", "session.list", token))[0] == 401
        assert [path for path in tmp_path.rglob("*") if path.is_file() and b"zebra" in path.read_bytes()] == []
