"""A gateway's users reach their own sessions, and nothing else."""

import json

import pytest
import trio
from trio_websocket import ConnectionClosed

import tercet
from support.agents import ask, call, until
from support.waiting import eventually
from tercet.gateway.server import rights, users

pytestmark = pytest.mark.parametrize("way", ["port", "uvicorn"])
NO_TOKEN = {"Authorization": None}


async def by_name(headers):
    """`user-NAME` as a token, or the cookie `name`."""
    name = headers.get("authorization", "").partition("user-")[2] or headers.get("cookie", "").partition("name=")[2]
    return tercet.User(name, may_approve=name != "plain") if name else None


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def body(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


async def assert_ended(peer):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            await peer.receive()
    assert closed.value.reason.code == 1008


@pytest.fixture
async def site(open_site, stage):
    async with open_site([stage.agent()], authenticate=by_name) as site:
        yield site


async def test_no_method_shows_or_changes_what_is_anothers(site, stage):
    """Walks the API document, so a new method or parameter fails here until it is given a value or refused."""
    stage.script = [[call("emit", text="secret ", times=20_000), *[call("guarded", label="secret")] * 2]]
    session = await site.runtime.create_session("ses_one", owner="one", title="secret", metadata={"a": "secret"})
    await session.prompt("secret", id="msg_one")
    await until(session, "status", status="waiting")
    await session.prompt("secret too", id="msg_held", delivery="queue", resume=False)
    await site.runtime.create_session("ses_nobodys", title="secret")
    await site.runtime.state.set("secret", "secret", "secret")
    granted, request = await site.runtime.permission_requests()
    await site.runtime.reply_permission(granted.id, "always")
    await until(session, "status", after=(await until(session, "permission.replied")).seq, status="waiting")
    [grant] = await site.runtime.grants()
    await session.schedule("secret", id="msg_new", cron="@yearly")
    cut = (await until(session, "tool.succeeded")).data["call_id"]
    before = await session.get()

    ids = {"permission.reply": request.id, "input.cancel": "msg_held", "session.create": "ses_one", "rpc.cancel": 1}
    ids |= {"grant.revoke": grant.id, "session.fork": "ses_new", "permission.preview": request.id}
    values = {"text": "hi", "call_id": cut, "reply": "once", "input_id": "msg_one", "title": "mine"}
    values |= {"name": "go", "output": "paid", "before": "msg_one", "after": 0, "through": 9}
    harmless = {
        "session.search",
        "session.list",
        "session.recent",
        "grant.list",
        "session.unsubscribe",
        "server.info",
        "rpc.cancel",
        "rpc.discover",
    }
    async with site.peer("user-two") as two:
        methods = (await two.call("rpc.discover"))["methods"]
        assert rights.APPROVING.keys() <= {method["name"] for method in methods}
        for method in methods:
            name, names = method["name"], [each["name"] for each in method["params"]]
            for target in ("ses_one", "ses_nobodys", "ses_absent"):
                given = values | {"session_id": target, "id": ids.get(name, "msg_new")}
                reply = await two.reply(await two.send(name, **{each: given[each] for each in names if each in given}))
                assert "secret" not in json.dumps(reply), name
                kind = reply.get("error", {}).get("data", {}).get("type")
                if name in ("usage.list", "owner.list"):
                    assert '"one"' not in json.dumps(reply["result"]), name
                elif name in harmless:
                    assert "result" in reply, name
                elif name not in rights.APPROVING:
                    assert kind == "forbidden", name
                else:
                    assert kind == ("conflict" if name == "session.create" else "not_found"), name
            for parameter in set(names) - rights.APPROVING.get(name, set()):
                assert (await two.refusal(name, **{parameter: "one"}))["data"]["type"] == "forbidden", (name, parameter)
        assert await two.call("session.search", text="secret") == {"matches": []}
        assert await two.call("permission.list") == {"requests": []}
        assert (await two.call("wait.list"), await two.call("grant.list")) == ({"waits": []}, {"grants": []})
        assert await two.call("session.list", metadata={"a": "secret"}) == {"sessions": []}
        assert (await two.refusal("session.create", id="ses_nobodys"))["data"]["type"] == "conflict"
        assert "data" not in await two.call("server.info") and not two.notifications
    assert (await session.get(), stage.effects, list(await site.runtime.grants())) == (before, ["secret"], [grant])


async def test_a_user_gets_no_other_route_that_needs_a_token(site):
    assert (await site.http("GET /metrics", bearer("user-two")))[0] == 403
    for path, expected in (("/workspace/box", 403), ("/", 101)):
        status, stream = await site.handshake(bearer("user-two"), path)
        await stream.aclose()
        assert status == expected


async def test_a_user_does_all_that_is_theirs_to_do(site, stage):
    stage.script = [call("guarded", label="a")]
    async with site.client(token="user-one") as client:
        session = await client.create_session(title="Mine")
        receipt = await session.prompt("go")
        await client.reply_permission((await until(session, "permission.asked")).data["id"], "once")
        assert (await session.wait(receipt.id)).text == "done"
        await session.cancel_input((await session.prompt("later", resume=False)).id)
        assert (await session.update(title="Still mine")).owner == "one"
        assert [each.id for each in await client.list_sessions(owner="one")] == [session.id]
        assert ((await session.resume()).status, await session.interrupt()) == ("completed", False)
        with pytest.raises(tercet.Forbidden, match=r"only the operator may give metadata to session\.update"):
            await session.update(metadata={"plan": "gold"})
        await session.delete()
        assert not await client.list_sessions()


async def test_approving_is_a_right(site, stage):
    stage.script = [call("guarded", label="a")]
    async with site.client(token="user-plain") as client:
        await (session := await client.create_session()).prompt("go")
        await until(session, "permission.asked")
        [request] = await client.permission_requests()
        with pytest.raises(tercet.Forbidden, match="may approve"):
            await client.reply_permission(request.id, "once")


async def test_a_users_prompt_metadata_overlays_nothing(site, stage):
    stage.script = [call("effect", label="a")]
    await site.runtime.create_session("ses_a", owner="one", metadata={"plan": "free"})
    async with site.client(token="user-one") as client:
        await ask(client.session("ses_a"), metadata={"plan": "gold", "staff": True})
    [context] = stage.contexts
    assert (context.metadata, context.prompt_metadata) == ({"plan": "free"}, {"plan": "gold", "staff": True})


async def test_a_subscription_does_not_follow_its_id_to_another_owner(site):
    async with site.peer("user-one") as one:
        await one.call("session.create", id="ses_a")
        await one.call("session.subscribe", session_id="ses_a")
        await one.notified("synced")
        await site.runtime.session("ses_a").delete()
        await ask(await site.runtime.create_session("ses_a", owner="two"), "secret")
        await one.notified("ended")
        await one.call("server.info")
        assert "secret" not in json.dumps(one.notifications)


async def test_revoking_ends_that_users_tokens_and_connections_and_no_others(site, tmp_path):
    async with site.client() as operator:
        first, second, other = [await operator.create_token(name) for name in ("one", "one", "two")]
        assert not any(first.encode() in path.read_bytes() for path in tmp_path.rglob("tercet.sqlite3*"))
        async with site.peer(first) as by_token, site.peer("user-one") as by_host, site.peer(other) as two:
            await by_token.call("session.create", id="ses_a")
            await operator.revoke_tokens("one")
            await assert_ended(by_token)
            await assert_ended(by_host)
            await two.call("server.info")
        assert (await site.http("POST /rpc", bearer(second), body("server.info")))[0] == 401
        assert (await operator.session("ses_a").get()).owner == "one"


async def test_a_token_that_expires_takes_its_connections_along(open_site, monkeypatch):
    monkeypatch.setattr(users, "LOOK_SECONDS", 0.01)
    async with open_site() as site, site.client() as operator:
        for seconds in (0, -1, 1e300):
            with pytest.raises(tercet.InvalidParams, match="expires_seconds"):
                await operator.create_token("one", expires_seconds=seconds)
        token = await operator.create_token("one", expires_seconds=3600)
        async with site.peer(token) as one:
            await one.call("server.info")
            monkeypatch.setattr("tercet.actors.storage.tokens.timestamp", lambda: "3000")
            await assert_ended(one)
        assert (await site.http("POST /rpc", bearer(token), body("server.info")))[0] == 401


async def test_who_authenticate_lets_in(open_site):
    async with open_site(authenticate=by_name, allowed_origins=["https://app.example"]) as site:
        cookie = {**NO_TOKEN, "Cookie": "name=one"}
        for headers, expected in [
            (cookie, 101),
            ({**NO_TOKEN, "Sec-WebSocket-Protocol": "tercet, bearer.user-one"}, 101),
            (NO_TOKEN, 401),
            (bearer("tercet_user_guess"), 401),
            ({**cookie, "Origin": f"http://127.0.0.1:{site.port}"}, 101),
            ({**cookie, "Origin": "https://app.example"}, 101),
            ({**cookie, "Origin": "https://elsewhere.example"}, 403),
        ]:
            status, stream = await site.handshake(headers)
            await stream.aclose()
            assert status == expected, headers
        _, headers, _ = await site.http("POST /rpc", {**cookie, "Origin": "https://app.example"}, body("server.info"))
        assert headers["Access-Control-Allow-Credentials"] == "true"


async def test_an_authenticate_that_fails_lets_nobody_in_and_tells_only_the_log(open_site, caplog):
    async def authenticate(headers):
        match headers["authorization"]:
            case "Bearer raises":
                raise ValueError("secret")
            case "Bearer hangs":
                await trio.sleep_forever()
        return "one"

    async with open_site(authenticate=authenticate, request_timeout_seconds=0.3) as site:
        for token, expected in (("raises", 500), ("wrong-type", 500), ("hangs", 503)):
            status, _, text = await site.http("POST /rpc", bearer(token), body("server.info"))
            assert (status, b"secret" in text) == (expected, False)
        await eventually(lambda: "ValueError: secret" in caplog.text and "tercet.User or None, not str" in caplog.text)
        caplog.clear()
        await site.assert_serving()


async def test_a_user_signals_only_what_waits_for_a_user_and_owns_their_children(open_site, patient):
    async def body(context):
        await context.run_agent("helper", "look")
        return [await context.wait_for("paid"), await context.wait_for("answer", from_user=True)]

    async with open_site([patient.agent()], authenticate=by_name) as site, site.client(token="user-plain") as client:
        session = await patient.start(client, body)
        await until(session, "tool.parked", name="paid")
        for name in ("paid", "answer"):
            with pytest.raises(tercet.Forbidden, match="waits for a user"):
                await session.signal(name, "forged")
        await site.runtime.session(session.id).signal("paid", 5)
        await until(session, "tool.parked", name="answer")
        assert [(wait.name, wait.from_user) for wait in await client.waits()] == [("answer", True)]
        with pytest.raises(tercet.Forbidden, match="may approve"):
            await session.resolve_call("call_any", output="paid")
        assert await session.signal("answer", "yes")
        assert json.loads(await patient.result(session)) == [5, "yes"]
        assert [child.owner for child in await client.list_sessions(parent=session.id)] == ["plain"]
        with pytest.raises(tercet.InvalidParams, match="agent must be one of"):
            await client.create_session(agent="helper")


async def test_a_user_approves_in_their_own_name(site, stage):
    stage.script = [call("guarded", label="a")]
    async with site.client(token="user-one") as client:
        await (session := await client.create_session()).prompt("go")
        id = (await until(session, "permission.asked")).data["id"]
        with pytest.raises(tercet.Forbidden, match="another's name"):
            await client.reply_permission(id, "once", by="two")
        await client.reply_permission(id, "always")
        assert (await until(site.runtime.session(session.id), "permission.replied")).data["by"] == "one"
        [grant] = await client.grants()
        await client.revoke_grant(grant.id)
        assert not await site.runtime.grants()
