"""What the console asks of a gateway, on both engines."""

import json
from contextlib import asynccontextmanager

import pytest
from trio_websocket import open_websocket_url

import tercet
from support.agents import Hold, Stage, ask, call, until
from tercet.actors.storage import progress, recency


@tercet.tool(durable=True)
async def wait(request: str | None, from_user: bool, context: tercet.ToolContext) -> str:
    return await context.wait_for("go", request=request, from_user=from_user)


@pytest.fixture(params=["sqlite", "postgres"])
def open_world(request, tmp_path):
    options = {"database": request.getfixturevalue("postgres_url")} if request.param == "postgres" else {}

    @asynccontextmanager
    async def open_world(agent):
        async with (
            tercet.open_runtime(tmp_path / "data", [agent], grace_seconds=0, **options) as runtime,
            tercet.open_gateway(runtime) as gateway,
        ):
            yield runtime, gateway

    return open_world


async def rpc(gateway, method, token=None, **params):
    headers = [(b"Authorization", f"Bearer {token or gateway.token}".encode())]
    async with open_websocket_url(gateway.url, extra_headers=headers) as socket:
        await socket.send_message(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
        reply = json.loads(await socket.get_message())
    return reply.get("result", reply)


async def pages(gateway, method, cursor_name="cursor", **params):
    found = [await rpc(gateway, method, **params)]
    while cursor_name in found[-1]:
        found.append(await rpc(gateway, method, **params, **{cursor_name: found[-1][cursor_name]}))
    return found


async def test_needs_are_paged_and_each_caller_gets_those_that_they_can_act_on(open_world):
    stage = Stage()

    async def silent() -> str:
        raise tercet.EffectUnknown("no answer")

    agent = stage.agent()
    async with open_world(stage.agent(tools=[*agent.tools, wait, silent])) as (runtime, gateway):
        for name, line in {
            "webhook": call("wait", request=None, from_user=False),
            "staff": call("wait", request="Refund?", from_user=False),
            "customer": call("wait", request="Size?", from_user=True),
            "approval": call("guarded", label="a"),
        }.items():
            stage.script = [line]
            await (session := await runtime.create_session(f"ses_{name}", owner="ann")).prompt("go")
            await until(session, "status", status="waiting")
        await ask(await runtime.create_session("ses_spent", owner="ann", budget=tercet.Budget(steps=0)))
        stage.script = [call("silent")]
        await ask(await runtime.create_session("ses_unknown", owner="ann"))
        stage.script, hold = [call("effect", label="held")], stage.hold("held")
        await (stopped := await runtime.create_session("ses_stopped")).prompt("go")
        await hold.reached.wait()
        await stopped.interrupt()

        async def listed(**params):
            found = await pages(gateway, "need.list", limit=2, **params)
            needs = [need for page in found for need in page["needs"]]
            assert {page["count"] for page in found} == {len(needs)}
            return {need["session"]["id"].removeprefix("ses_"): need for need in needs}

        everything = await listed()
        assert [(name, need["kind"]) for name, need in everything.items()] == [
            ("staff", "signal"),
            ("customer", "signal"),
            ("approval", "approval"),
            ("spent", "budget"),
            ("unknown", "cut_off"),
        ]
        assert everything["unknown"]["wait"]["tool"] == "silent"
        assert list(await listed(session_id="ses_staff")) == ["staff"]
        for user, may_approve, expected in [
            ("ann", False, ["customer"]),
            ("ann", True, ["customer", "approval", "unknown"]),
            ("bob", True, []),
        ]:
            token = await rpc(gateway, "token.create", user=user, may_approve=may_approve)
            assert list(await listed(**token)) == expected

        for need in everything.values():
            assert await rpc(gateway, "need.dismiss", session_id=need["session"]["id"], id=need["id"]) == {}
        assert list(await listed()) == ["staff", "customer", "approval"]
        await ask(runtime.session("ses_spent"))
        assert "spent" in await listed()


async def test_a_log_is_read_backwards_without_what_was_reverted(open_world):
    async with open_world(Stage().agent()) as (runtime, gateway):
        session = await runtime.create_session("ses_a")
        for text in ("one", "two", "three"):
            await ask(session, text, id=f"msg_{text}")
        await ask(session, "other", replaces="msg_two")
        log = (await rpc(gateway, "session.events", session_id="ses_a"))["events"]
        [revert] = [event for event in log if event["type"] == "session.reverted"]
        standing = [event for event in log if not revert["data"]["from_seq"] <= event["seq"] < revert["seq"]]
        for limit in (1, 4, 100):
            found = await pages(gateway, "session.history", "before_seq", session_id="ses_a", limit=limit)
            assert [event for page in found[::-1] for event in page["events"]] == standing
            for page in found:
                events = [*page.get("admissions", ()), *page["events"]]
                ids = [[e["data"]["id"] for e in events if e["type"].endswith(end)] for end in ("promoted", "admitted")]
                assert set(ids[0]) <= set(ids[1])


async def test_sessions_are_listed_by_their_last_event(open_world):
    async with open_world(Stage().agent()) as (runtime, gateway):
        first, *_ = [await runtime.create_session(f"ses_{name}", title='"updated_at":"9') for name in "abc"]
        await ask(first)
        found = await pages(gateway, "session.recent", limit=2)
        assert [each["id"] for page in found for each in page["sessions"]] == ["ses_a", "ses_c", "ses_b"]
        assert await rpc(gateway, "session.recent", status="waiting") == {"sessions": []}


async def test_a_fork_keeps_how_the_work_went_and_shows_a_user_no_more_of_it(open_world):
    stage = Stage()
    async with open_world(stage.agent()) as (runtime, gateway):
        stage.script = [call("broken"), hold := Hold(text="half")]
        await (session := await runtime.create_session("ses_a", owner="ann")).prompt("go")
        await hold.reached.wait()
        await session.interrupt()
        await (await session.fork(id="ses_b")).fork(id="ses_c")
        whole = await rpc(gateway, "session.history", session_id="ses_c")
        asides = [aside for event in whole["events"] for aside in event["data"].get("asides", ())]
        assert [aside["type"] for aside in asides] == ["session.tool.failed", "session.status"]
        theirs = await rpc(
            gateway, "session.history", session_id="ses_c", **await rpc(gateway, "token.create", user="ann")
        )
        assert "out of order" in json.dumps(whole) and "out of order" not in json.dumps(theirs)
        assert '"stopped": "interrupted"' in json.dumps(theirs)


async def test_dismissals_of_needs_that_have_ended_are_removed(open_world):
    def notes(sql):
        return list(sql.execute("SELECT key FROM keyed_state WHERE key LIKE ?", ("dismissed/%",)))

    async with open_world(Stage().agent()) as (runtime, gateway):
        for name in ("kept", "a", "b", "c"):
            await ask(session := await runtime.create_session(f"ses_{name}", budget=tercet.Budget(steps=0)))
            [need] = (await rpc(gateway, "need.list"))["needs"]
            await rpc(gateway, "need.dismiss", session_id=session.id, id=need["id"])
            if name != "kept":
                await session.delete()
        assert len(await runtime._core.store.scan(notes)) == 2
        assert (await rpc(gateway, "need.list"))["count"] == 0


async def test_a_map_is_counted_in_stretches_for_its_owner_and_history_passes_over_it(open_world, monkeypatch):
    monkeypatch.setattr(progress, "TALLIED_EVENTS", 20)
    monkeypatch.setattr(recency, "LONGEST_RUN", 4)

    async def even(number: int) -> int:
        if number % 2:
            raise tercet.ToolError(f"{number} is odd")
        return number

    @tercet.tool(durable=True)
    async def plan(context: tercet.ToolContext) -> int:
        return len(await context.map(even, [{"number": number} for number in range(15)], concurrency=1))

    async with open_world(Stage().agent(tools=[plan, even], permissions={})) as (runtime, gateway):
        session = await runtime.create_session("ses_a", owner="ann")
        await session.wait((await session.call(plan, {})).id)
        ann, bob = [await rpc(gateway, "token.create", user=user) for user in ("ann", "bob")]
        events = (await rpc(gateway, "session.history", session_id="ses_a", **ann))["events"]
        # The status that follows the start of the map parts its 44 events into two runs.
        assert sum(event["type"].startswith("session.child.") for event in events) == 2 * (4 + 1)
        [parked] = [event for event in events if event["type"] == "session.tool.parked"]
        asked = {"session_id": "ses_a", "call_id": parked["data"]["call_id"], "through": events[-1]["seq"]}
        after, tallies = parked["seq"], []
        while after < asked["through"]:
            tallies.append(await rpc(gateway, "session.tally", after=after, **asked, **ann))
            after = tallies[-1]["through"]
        failures = [each["error"]["message"] for tally in tallies for each in tally.get("failures", ())]
        assert len(tallies) > 1
        assert sum(tally["completed"] for tally in tallies) == 8
        assert failures == [f"{number} is odd" for number in range(1, 15, 2)]
        assert await rpc(gateway, "session.background", session_id="ses_a", **ann) == {"jobs": []}
        for method, params in ("session.tally", {"after": 0, **asked}), ("session.background", {"session_id": "ses_a"}):
            assert (await rpc(gateway, method, **params, **bob))["error"]["data"]["type"] == "not_found"
