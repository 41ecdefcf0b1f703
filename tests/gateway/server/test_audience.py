"""What is the operator's alone reaches no user on any route, and no model."""

import json

import attrs
import pytest

import tercet
from support.agents import ask, call, data_of, until
from tercet.gateway.server import rights
from tercet.schema import audience, codec, events
from tercet.schema.errors import Unavailable

PLACES = "instructions baseline update exception step-result step-error request signal unknown provider retried child "
PLACES += "opaque summary history schedule approver"
SECRETS = {place: f"secret-{place}" for place in PLACES.split()}


async def by_name(headers):
    name = headers.get("authorization", "").partition("user-")[2]
    return tercet.User(name, may_approve=True) if name else None


async def look_up() -> str:
    """Raises."""
    raise RuntimeError(SECRETS["exception"])


def fail():
    raise KeyError(SECRETS["step-error"])


@tercet.tool(durable=True)
async def review(context: tercet.ToolContext) -> str:
    """Asks the staff."""
    await context.step("score", lambda: SECRETS["step-result"])
    await context.wait_for("verdict", request=SECRETS["request"])
    return await context.step("mail", fail)


@tercet.tool(on_unknown="ask")
async def pay() -> str:
    """Times out."""
    raise TimeoutError(SECRETS["unknown"])


async def all_that_a_user_can_read(site, peer):
    """Every method that takes no more than a session, and every chat route."""
    ids = ["ses_a", *[each.id for each in await site.runtime.list_sessions(parent="ses_a")]]
    changing = {
        "session.delete",
        "session.interrupt",
        "session.resume",
        "session.compact",
        "session.wait",
        "session.regenerate",
    }
    seen = [await peer.call("session.search", text="secret")]
    for name, parameters in rights.APPROVING.items():
        for id in ids if name not in changing | {"session.create", "session.fork"} else ():
            given = {"session_id": id} if "session_id" in parameters else {}
            seen.append(await peer.reply(await peer.send(name, **given)))
    headers = {"Authorization": "Bearer user-one", "Content-Type": "application/json"}
    history = json.dumps({"threadId": "ses_a", "runId": "r", "messages": []}).encode()
    status, _, messages = await site.http("GET /ai-sdk/default/ses_a/messages", headers)
    assert status == 200
    if (await site.runtime.session("ses_a").get()).status != "waiting":
        seen.append(await peer.call("session.wait", session_id="ses_a"))
        seen.append((await site.http("GET /ai-sdk/default/ses_a/stream", headers))[2].decode())
        seen.append((await site.http("POST /ag-ui/default", headers, history))[2].decode())
    return json.dumps([seen, messages.decode(), peer.notifications])


async def test_no_route_shows_a_user_a_secret_from_any_field(open_site, stage, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    risk = [SECRETS["baseline"]]
    agent = stage.agent(
        instructions=SECRETS["instructions"],
        context=[tercet.ContextSource("risk", lambda scope: risk[-1])],
        tools=[look_up, review, pay, stage.agent(name="helper").as_tool()],
        permissions={"look_up": "ask"},
    )
    signed = tercet.ReasoningPart("Hm. " * 2000, {"signature": SECRETS["opaque"]})
    stage.script = [
        tercet.ModelError("server", SECRETS["retried"]),
        call("helper", task="Look."),
        tercet.ModelError("quota", SECRETS["child"]),
        tercet.Answer((signed, call("look_up"), call("review"), call("pay")), "tool_calls"),
        "done " * 2000,
        tercet.ModelError("authentication", SECRETS["provider"]),
    ]
    async with open_site([agent], authenticate=by_name) as site, site.peer("user-one") as peer:
        runtime, earlier = site.runtime, [{"role": "system", "content": SECRETS["history"]}]
        session = await runtime.create_session("ses_a", owner="one", history=earlier)
        await peer.call("session.subscribe", session_id="ses_a", progress=True)
        await session.schedule(SECRETS["schedule"], id="yearly", cron="@yearly")
        await session.prompt("go")
        asked = await until(session, "permission.asked")
        await runtime.reply_permission(asked.data["id"], "once", by=SECRETS["approver"])
        await until(session, "tool.parked", kind="signal")
        unknown = await until(session, "tool.parked", kind="unknown")
        await until(session, "tool.failed", call_id=asked.data["call_id"])
        await until(session, "status", after=unknown.seq, status="waiting")
        seen = await all_that_a_user_can_read(site, peer)
        risk.append(SECRETS["update"])
        await session.signal("verdict", SECRETS["signal"])
        await session.resolve_call(unknown.data["call_id"], output="paid")
        await session.wait()
        assert (await ask(session)).error.message == SECRETS["provider"]
        seen += await all_that_a_user_can_read(site, peer)
        stage.default = SECRETS["summary"]
        seen += json.dumps(await peer.call("session.compact", session_id="ses_a"))
        seen += await all_that_a_user_can_read(site, peer)
        fork = await peer.call("session.fork", session_id="ses_a")
        seen += json.dumps(
            [await peer.call(f"session.{each}", session_id=fork["id"]) for each in ("events", "messages")]
        )
        log = (await runtime.export_log("ses_a")).decode()

    assert [place for place, secret in SECRETS.items() if secret not in log] == ["instructions"]
    assert [place for place, secret in SECRETS.items() if secret in seen] == []
    assert "RuntimeError" in seen and "(authentication). The operator can see the details" in seen
    results = [part for each in stage.requests for message in each.messages for part in message.parts]
    assert "secret" not in "".join(part.error or "" for part in results if isinstance(part, tercet.ToolPart))


def test_what_is_not_listed_is_blanked():
    later = attrs.make_class("Later", {"note": attrs.field(), "hint": attrs.field(default=None)})
    assert codec.dump(audience.for_user((later("secret", "secret"),))) == [{"note": ""}]
    assert audience.for_user(events.Record("ses_a", 1, "evt_a", "later", 1, "", '{"a":"secret"}')).data == "{}"
    assert "secret" not in audience.for_user(tercet.Failure("later", "secret")).message
    assert "secret" not in audience.error_for_user(Unavailable("cannot reach db.secret"))
    for kind, names in audience.SHOWN.items():
        assert names <= attrs.fields_dict(kind).keys(), kind


async def test_a_user_has_no_local_files_unless_the_operator_made_the_session(open_site, stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "customers.csv").write_text("secret")
    (tmp_path / "AGENTS.md").write_text("secret")
    agent = stage.agent(tools=tercet.builtin_tools, permissions={})
    async with open_site([agent], authenticate=by_name) as site, site.client(token="user-one") as client:
        own = await client.create_session()
        for session in (own, await own.fork()):
            stage.script = [call("read", path=str(tmp_path / "customers.csv"))]
            assert (await ask(session)).text == "done"
            assert "no local files" in (await data_of(session, "tool.failed"))[-1]["error"]
        assert "secret" not in repr([(each.system, each.messages) for each in stage.requests])
        given = client.session((await site.runtime.create_session(owner="one")).id)
        stage.script = [call("read", path="customers.csv")]
        await ask(given)
        assert "secret" in (await data_of(given, "tool.succeeded"))[0]["output"]


async def test_the_application_does_not_adopt_an_id_that_a_user_took_first(open_site, stage):
    async with open_site([stage.agent()], authenticate=by_name) as site, site.client(token="user-one") as client:
        await (await client.create_session("ses_a")).fork(id="ses_b")
        for id in ("ses_a", "ses_b"):
            for options in ({}, {"owner": "two"}, {"history": [{"role": "user", "content": "Hi"}]}):
                with pytest.raises(tercet.Conflict, match="choose another id"):
                    await site.runtime.create_session(id, **options)
            assert (await site.runtime.create_session(id, owner="one")).id == id
        await site.runtime.create_session("ses_c", owner="one")
        assert (await (await site.runtime.create_session("ses_c")).get()).owner == "one"


async def test_users_reach_the_first_agent_and_those_that_are_for_them(open_site, stage):
    agents = [stage.agent(name="shop"), stage.agent(name="back_office"), stage.agent(name="help", for_users=True)]
    async with open_site(agents, authenticate=by_name) as site, site.client(token="user-one") as client:
        own = await client.create_session(agent="help")
        assert (await own.update(agent="shop")).agent == "shop"
        for choose in (client.create_session, own.update):
            with pytest.raises(tercet.InvalidParams, match="for_users=True"):
                await choose(agent="back_office")
        assert (await client._call("server.info", {}))["agents"] == ["shop", "help"]
        for route in ("ai-sdk", "ag-ui"):
            assert (await site.http(f"POST /{route}/back_office", {"Authorization": "Bearer user-one"}))[0] == 404
        given = client.session((await site.runtime.create_session(owner="one", agent="back_office")).id)
        assert (await ask(given)).text == "done"
        with pytest.raises(tercet.Forbidden, match="the operator chose"):
            await given.update(agent="shop")
