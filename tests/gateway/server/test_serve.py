import contextlib
import socket
import ssl
import subprocess
from functools import partial

import pytest
import trio
from trio_websocket import ConnectionClosed

import tercet
from tercet.actors.storage import keyed_state


async def stored_address(runtime):
    return (await runtime._core.services.store.read(keyed_state.get, keyed_state.PRIVATE_NAMESPACE, "gateway")).value


@pytest.fixture
def pem(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return {"certificate": certificate, "key": key}


async def test_a_generated_token_is_reused_and_a_chosen_one_is_not(open_site):
    tokens = []
    for token in (None, "chosen", None):
        async with open_site(token=token) as site:
            gateway = site.gateway
            assert await stored_address(site.runtime) == {"url": gateway.url, "token": gateway.token}
            assert gateway.console_url == f"http://127.0.0.1:{site.port}/#{gateway.token}"
            assert gateway.token in site.runtime._core.secrets and gateway.token not in repr(gateway)
            tokens.append(gateway.token)
    assert tokens[0] == tokens[2] != tokens[1] == "chosen"


async def test_nodes_that_start_together_share_a_generated_token(tmp_path, postgres_url):
    tokens = set()

    async def serve(runtime):
        async with trio.open_nursery() as nursery:
            tokens.add((await nursery.start(tercet.serve, runtime)).token)
            nursery.cancel_scope.cancel()

    open_node = partial(tercet.open_runtime, database=postgres_url)
    async with open_node(tmp_path / "a") as a, open_node(tmp_path / "b") as b, trio.open_nursery() as nursery:
        nursery.start_soon(serve, a)
        nursery.start_soon(serve, b)
    assert len(tokens) == 1


async def test_a_users_token_works_on_every_node_and_ends_on_every_node(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setattr("tercet.gateway.server.users.LOOK_SECONDS", 0.01)
    open_node = partial(tercet.open_runtime, database=postgres_url)
    async with (
        open_node(tmp_path / "a") as a,
        open_node(tmp_path / "b") as b,
        tercet.open_gateway(a) as first,
        tercet.open_gateway(b) as second,
        tercet.connect(first.url, token=first.token) as operator,
        tercet.connect(second.url, token=await operator.create_token("one")) as user,
    ):
        await operator.create_session("ses_a", owner="two")
        with pytest.raises(tercet.NotFound):
            await user.session("ses_a").prompt("hello")
        async with (await user.create_session()).subscribe(after=1) as stream:
            await operator.revoke_tokens("one")
            with pytest.raises(tercet.InvalidParams, match="refused the token"):
                await anext(stream)


async def test_bad_options_are_named_and_change_nothing(tmp_path, pem):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        async with tercet.open_runtime(tmp_path / "data") as runtime:
            for options, cause in [
                ({"port": busy.getsockname()[1]}, "is in use"),
                ({"port": 70_000}, "port must be"),
                ({"host": ""}, "host must be"),
                ({"token": ""}, "token must be"),
                ({"token": "a\r\nb"}, "token must be"),
                ({"allowed_origins": "https://app.example"}, "must be a list"),
                ({"allowed_origins": ["*"]}, "must be like"),
                ({"certificate": tmp_path / "absent.pem"}, "No such file"),
                ({"certificate": pem["key"], "key": pem["certificate"]}, "not PEM"),
                ({"key": pem["key"]}, "without a certificate"),
                ({"keepalive_seconds": 0}, "keepalive_seconds"),
                ({"prot": 1}, "unknown option 'prot'"),
            ]:
                with pytest.raises(tercet.TercetError, match=cause):
                    await tercet.serve(runtime, **options)
            assert await stored_address(runtime) is None


async def test_a_second_gateway_is_refused(site):
    with pytest.raises(tercet.Conflict):
        await tercet.serve(site.runtime)
    assert (await stored_address(site.runtime))["url"] == site.gateway.url


async def test_a_cancelled_gateway_frees_its_port_and_leaves_the_runtime(tmp_path):
    port = 0
    async with tercet.open_runtime(tmp_path) as runtime:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                gateway = await nursery.start(partial(tercet.serve, runtime, port=port))
                async with tercet.connect(gateway.url, token=gateway.token) as client:
                    assert (await client.statistics()).children[-1].name == "gateway"
                port = int(gateway.url.rpartition(":")[2])
                nursery.cancel_scope.cancel()
            assert "gateway" not in [actor.name for actor in runtime.statistics().children]


async def test_stopping_says_goodbye(open_site):
    async with open_site() as site, site.peer() as peer:
        await site.runtime.aclose()
        with pytest.raises(ConnectionClosed) as closed:
            await peer.receive()
        assert closed.value.reason.code == 1001


async def test_the_gateway_restarts_with_storage_on_the_same_port(site, monkeypatch, caplog):
    hub = type(site.runtime._core.services.hub)
    committed = hub.committed

    def crash_once(self, change, records):
        monkeypatch.setattr(hub, "committed", committed)
        raise RuntimeError("planned")

    async with site.client() as client:
        monkeypatch.setattr(hub, "committed", crash_once)
        with contextlib.suppress(tercet.Unavailable):
            await client.create_session("ses_1")
        session = await client.create_session("ses_1")
        assert (await session.wait((await session.prompt("after")).id)).text == "after"
        assert (await client.statistics()).children[-1].restarts == 1
    caplog.clear()


async def test_tls_serves_those_who_trust_the_certificate(open_site, pem):
    async with open_site(**pem) as site:
        assert site.gateway.url.startswith("wss://") and site.gateway.console_url.startswith("https://")
        with pytest.raises(tercet.Unavailable, match="cannot trust the certificate"):
            async with site.client():
                pass
        with pytest.raises(tercet.Unavailable, match="cannot reach"):
            async with tercet.connect(f"ws://127.0.0.1:{site.port}", token="any"):
                pass
        async with site.client(ssl_context=ssl.create_default_context(cafile=pem["certificate"])) as client:
            session = await client.create_session()
            assert (await session.wait((await session.prompt("x" * 2**19)).id)).text == "x" * 2**19
