import json

import jsonschema
import pytest
import trio

from tercet.runtime import backend

pytestmark = pytest.mark.parametrize("way", ["port", "uvicorn", "hypercorn"])


def frame(method="server.info", **fields):
    return json.dumps({"jsonrpc": "2.0", "method": method, **fields})


async def test_bad_messages_get_their_codes_and_the_connection_lives(peer):
    for message, code in [
        ("{", -32700),
        ("42", -32600),
        ("[]", -32600),
        (f"[{frame(id=1)}]", -32600),
        (frame(id=1).encode(), -32600),
        ('{"id": 1, "method": "server.info"}', -32600),
        (frame(id=1, params="x"), -32600),
        (frame("nope\ud800", id=1), -32601),
        (frame(id=1, params=[1]), -32602),
    ]:
        assert (await peer.exchange(message))["error"]["code"] == code, message
    assert (await peer.call("server.info"))["model"] == "halting"


async def test_odd_ids_come_back_as_they_were_sent(peer):
    for id in (0, -1, 1.5, "", "\ud800", None, 2**80):
        assert (await peer.exchange(frame(id=id)))["id"] == id


async def test_a_notification_is_carried_out_and_never_answered(peer):
    await peer.socket.send_message(frame("nope"))
    await peer.socket.send_message(frame("session.create", params={"id": "ses_a"}))
    assert (await peer.exchange(frame("session.get", id=1, params={"session_id": "ses_a"})))["result"]["seq"] == 1


async def test_values_that_would_not_survive_storage_are_refused_by_name(peer):
    for value in (2**70, "\ud800", [-(2**64)]):
        error = await peer.refusal("state.set", namespace="n", key="k", value=value)
        assert error["data"]["type"] == "invalid_params" and error["message"].startswith("value ")
    assert await peer.call("state.get", namespace="n", key="k") == {"version": 0}


async def test_a_value_may_nest_exactly_as_deep_as_the_runtime_allows(peer):
    def nested(depth):
        return json.loads("[" * depth + "1" + "]" * depth)

    assert (await peer.call("state.set", namespace="n", key="k", value=nested(64)))["value"] == nested(64)
    for depth in (65, 500):
        error = await peer.refusal("state.set", namespace="n", key="k", value=nested(depth))
        assert error["data"]["type"] == "limit_exceeded"


async def test_a_huge_list_is_refused_unparsed_unless_it_is_a_value(peer):
    error = await peer.refusal("session.prompt", session_id="ses_a", text="x", images=[0] * 5000)
    assert error["data"]["type"] == "limit_exceeded"
    assert (await peer.call("state.set", namespace="n", key="k", value=[0] * 5000))["version"] == 1


async def test_the_token_cannot_be_read_from_state(peer):
    assert (await peer.refusal("state.get", namespace="tercet.private", key="gateway"))["code"] == -32602


async def test_pipelined_requests_take_effect_in_order(peer):
    sent = []
    for index in range(20):
        session = {"session_id": f"ses_{index}"}
        await peer.send("session.create", id=f"ses_{index}")
        await peer.send("session.prompt", **session, id=f"msg_a{index}", text="halt")
        interrupt = await peer.send("session.interrupt", **session)
        await peer.send("session.prompt", **session, id=f"msg_b{index}", text="again")
        sent.append((interrupt, await peer.send("session.wait", **session, input_id=f"msg_b{index}")))
    for interrupt, wait in sent:
        assert (await peer.reply(interrupt))["result"] == {"interrupted": True}
        assert (await peer.reply(wait))["result"]["text"] == "again"


async def test_a_flood_of_prompts_is_slowed_and_keeps_its_order(open_site):
    async with open_site(max_requests=8) as site, site.peer() as peer:
        await peer.call("session.create", id="ses_a")
        sent = [await peer.send("session.prompt", session_id="ses_a", text="x", resume=False) for _ in range(100)]
        assert [(await peer.reply(id))["result"]["admitted_seq"] for id in sent] == list(range(2, 102))
        assert max(site.runtime._core.statistics.batch_sizes) <= 8


async def test_waits_have_a_limit_of_their_own_and_hold_up_nothing(open_site):
    async with open_site(max_waits=1100) as site, site.peer() as peer:
        await (await site.runtime.create_session("ses_a")).prompt("halt")
        waits = [await peer.send("session.wait", session_id="ses_a") for _ in range(1100)]
        assert (await peer.refusal("session.wait", session_id="ses_a"))["data"]["type"] == "limit_exceeded"
        await peer.call("rpc.cancel", id=waits[0])
        assert (await peer.reply(waits[0]))["error"]["data"]["type"] == "unavailable"
        waits[0] = await peer.send("session.wait", session_id="ses_a")
        site.model.gate.set()
        assert {(await peer.reply(id))["result"]["text"] for id in waits} == {"half whole"}


async def test_closing_a_connection_neither_drops_its_prompt_nor_stops_the_session(site):
    session = await site.runtime.create_session("ses_a")
    async with site.peer() as peer:
        await peer.send("session.prompt", session_id="ses_a", text="halt", id="msg_1")
    await site.until_metric("tercet_connections", 0)
    site.model.gate.set()
    assert (await session.wait("msg_1")).text == "half whole"


async def test_a_subscription_is_answered_then_replays_then_follows(site, peer):
    session = await site.runtime.create_session("ses_a")
    await session.wait((await session.prompt("one")).id)
    seq = (await session.get()).seq
    await peer.call("session.subscribe", session_id="ses_a", after=2)
    assert not peer.notifications
    assert await peer.notified("synced") == [{"session_id": "ses_a", "seq": seq}]
    await session.wait((await session.prompt("two")).id)
    log = (await peer.call("session.events", session_id="ses_a", after=2))["events"]
    assert await peer.notified("event", len(log)) == log


async def test_subscribing_again_replaces_and_unsubscribing_ends(site, peer):
    await peer.send("session.create", id="ses_a")
    for _ in range(3):
        await peer.send("session.subscribe", session_id="ses_a")
    await peer.call("session.subscribe", session_id="ses_a", subscription="other")
    await site.until_metric("tercet_subscriptions", 2)
    await peer.call("session.unsubscribe", session_id="ses_a")
    await site.until_metric("tercet_subscriptions", 1)


async def test_subscriptions_have_a_limit(open_site):
    async with open_site(max_subscriptions=1) as site, site.peer() as peer:
        await peer.call("session.create", id="ses_a")
        await peer.call("session.subscribe", session_id="ses_a")
        error = await peer.refusal("session.subscribe", session_id="ses_a", subscription="second")
        assert error["data"]["type"] == "limit_exceeded"


async def test_a_subscriber_is_told_when_its_session_is_deleted(peer):
    await peer.call("session.create", id="ses_a")
    await peer.call("session.subscribe", session_id="ses_a")
    await peer.call("session.delete", session_id="ses_a")
    [ended] = await peer.notified("ended")
    assert (ended["session_id"], ended["error"]["type"]) == ("ses_a", "not_found")
    assert await peer.call("session.interrupt", session_id="ses_a") == {"interrupted": False}


async def test_a_fault_in_a_handler_is_an_internal_error_that_tells_nothing(site, peer, monkeypatch, caplog):
    async def list_sessions(core, **_):
        await trio.lowlevel.checkpoint()
        raise ValueError("private")

    served = backend.handler_of
    monkeypatch.setattr(backend, "handler_of", lambda name: list_sessions if name == "session.list" else served(name))
    error = await peer.refusal("session.list")
    assert error["code"] == -32603 and "private" not in error["message"] and "private" in caplog.text
    caplog.clear()
    await peer.call("server.info")


async def test_the_discovered_schemas_describe_the_real_answers(peer):
    document = await peer.call("rpc.discover")
    methods = {method["name"]: method for method in document["methods"]}
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft7Validator.check_schema(schema)

    def check(value, schema):
        jsonschema.Draft7Validator({"allOf": [schema], "components": document["components"]}).validate(value)

    session = {"session_id": "ses_a"}
    for name, params in [
        ("session.create", {"id": "ses_a"}),
        ("session.prompt", {**session, "text": "hi"}),
        *((f"session.{name}", session) for name in ("wait", "messages", "events", "interrupt")),
        *((name, {}) for name in ("session.list", "permission.list", "server.actors", "server.info")),
        ("state.set", {"namespace": "n", "key": "k", "value": [None]}),
    ]:
        assert {each["name"] for each in methods[name]["params"] if each["required"]} <= params.keys()
        check(await peer.call(name, **params), methods[name]["result"]["schema"])
    with pytest.raises(jsonschema.ValidationError):
        check({"status": "done"}, methods["session.wait"]["result"]["schema"])


async def test_writes_that_are_sent_behind_a_delete_apply_after_it(peer):
    session = {"session_id": "ses_a"}
    await peer.call("session.create", id="ses_a")
    sent = []
    for title in "abc":
        await peer.send("session.prompt", **session, text="halt")
        await peer.send("session.delete", **session)
        await peer.send("session.create", id="ses_a")
        await peer.send("session.prompt", **session, text=title, resume=False)
        sent.append(await peer.send("session.update", **session, title=title))
    assert [(await peer.reply(id))["result"]["seq"] for id in sent] == [3, 3, 3]
    assert [each["text"] for each in (await peer.call("input.list", **session))["inputs"]] == ["c"]
