import resource

import pytest
import trio

from support.calling import message, open_model, request
from support.provider import DROP, Gate, Provider, delta, say


async def test_five_hundred_streams_are_open_at_once():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2048)), hard))
    gate, answers = Gate(opens_at=500), {}

    async def ask(model, text):
        answers[text] = (await model.stream(request(message("user", text)))).parts[0].text

    async with open_model("chat") as (model, provider), trio.open_nursery() as nursery:
        provider.default = lambda sent: [delta(content=sent.json["messages"][0]["content"]), gate, *say("!")]
        for n in range(500):
            nursery.start_soon(ask, model, str(n))
    assert answers == {str(n): f"{n}!" for n in range(500)}


async def test_a_connection_is_reused_and_a_stale_one_fails_no_step(mock_clock):
    async with open_model("chat", say("a"), say("b"), DROP, say("c")) as (model, provider):
        texts = [(await model.stream(request())).parts[0].text for _ in range(3)]
    assert (texts, [sent.connection for sent in provider.requests]) == (["a", "b", "c"], [1, 1, 1, 2])


async def test_a_long_history_arrives_whole():
    history = [message(("user", "assistant")[n % 2], f"{n} " + "é" * 20_000, seq=n) for n in range(21)]
    async with open_model("chat") as (model, provider):
        await model.stream(request(*history))
    assert [sent["content"] for sent in provider.requests[0].json["messages"]] == [m.text for m in history]


@pytest.mark.parametrize(("local", "exempt", "proxied"), [(False, "", True), (True, "", False), (False, "*", False)])
async def test_the_proxy_is_used_unless_the_host_is_local_or_exempt(local, exempt, proxied, monkeypatch):
    if not local:
        monkeypatch.setattr("tercet.models.providers.connections.is_local", lambda host: False)
    with Provider() as proxy:
        environ = {"HTTP_PROXY": proxy.url.removesuffix("/v1"), "no_proxy": exempt}
        async with open_model("chat", environ=environ) as (model, provider):
            await model.stream(request())
    assert (len(proxy.requests), len(provider.requests)) == (proxied, not proxied)
