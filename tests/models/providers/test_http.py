"""HTTP as odd servers speak it, and the ways through a proxy."""

import base64
import gzip
import shutil
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from support.calling import message, open_model, request
from support.provider import delta, finish, say
from tercet.models.model import ModelError
from tercet.models.resolver import Models, ModelSettings

BODY = (delta(content="hi") + finish()).encode()
CHUNKED = b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
OK = b"HTTP/1.1 200 OK\r\n"
ODD = {
    "HTTP/1.0, to the end of the connection": b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Type: text/plain\n\n" + BODY,
    "no reason": b"HTTP/1.1 200\r\n\r\n" + BODY,
    "interim responses": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\n" + OK + b"\r\n" + BODY,
    "a length beside chunks": OK + b"Content-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n" + CHUNKED,
    "a padded size": OK + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKED.replace(b"\r\n", b" \r\n", 1),
    "trailers": OK + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKED[:-2] + b"X-Cost: 1\r\n\r\n",
    "a folded header, not in ASCII": OK + b"X-Name: caf\xe9\r\n more\r\n\r\n" + BODY,
    "rubbish after the end": OK + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKED + b"rubbish",
    "rubbish for the last chunk": OK + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKED[:-5] + b"rubbish",
    "gzip": OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(BODY),
}
BROKEN = {
    "no valid HTTP": b"SSH-2.0-OpenSSH\r\n",
    "without a response": b"",
    "in the middle of its response": OK + b"Content-Length: 999\r\n\r\n" + delta(content="h").encode(),
    "headers have more than": OK + b"X-Long: " + b"x" * 2**19,
}


@asynccontextmanager
async def serving(handle):
    async def converse(stream):
        with suppress(trio.BrokenResourceError):
            await handle(stream)

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, converse, 0, host="127.0.0.1"))
        yield listener.socket.getsockname()[1]
        nursery.cancel_scope.cancel()


async def answer_to(reply, piece_bytes=2**20, prompt="hi"):
    async def handle(stream):
        await stream.receive_some()
        for start in range(0, len(reply), piece_bytes):
            await stream.send_all(reply[start : start + piece_bytes])
            await trio.testing.wait_all_tasks_blocked()

    async with serving(handle) as port:
        models = Models(environ={})
        model = models.adopt(ModelSettings("openai-chat/x", base_url=f"http://127.0.0.1:{port}/v1"))
        try:
            return (await model.stream(request(message("user", prompt)))).parts[0].text
        except ModelError as error:
            return error
        finally:
            await models.aclose()


@pytest.mark.parametrize("piece_bytes", [7, 2**20])
@pytest.mark.parametrize("name", ODD)
async def test_odd_http_is_read(name, piece_bytes):
    assert await answer_to(ODD[name], piece_bytes) == "hi"


@pytest.mark.parametrize("cause", BROKEN)
async def test_broken_http_is_a_failure_of_the_connection_that_names_its_cause(cause):
    error = await answer_to(BROKEN[cause])
    assert (error.type, cause in str(error)) == ("connection", True)


async def test_a_refusal_is_read_though_the_server_did_not_take_the_whole_request():
    error = await answer_to(b"HTTP/1.1 413 Large\r\nContent-Length: 0\r\n\r\n", prompt="x" * 2**24)
    assert error.type == "context_overflow"


@pytest.fixture
def tls(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    return context


async def test_a_server_s_certificate_must_be_trusted(tls, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    async with open_model("chat", tls=tls) as (model, provider):
        with pytest.raises(ModelError, match="is not trusted"):
            await model.stream(request())
    assert provider.requests == []


async def test_tls_carries_long_requests_and_answers_of_many_records_on_one_connection(tls):
    replies = [[*(delta(content=f"{n} ") for n in range(300)), *say("é" * 200_000)]] * 2
    async with open_model("chat", *replies, tls=tls) as (model, provider):
        for _ in replies:
            answer = await model.stream(request(message("user", "x" * 500_000)))
            assert answer.parts[0].text == "".join(f"{n} " for n in range(300)) + "é" * 200_000
    assert [(sent.connection, len(sent.json["messages"][0]["content"])) for sent in provider.requests] == [
        (1, 500_000)
    ] * 2


@pytest.mark.parametrize("password", ["p%40ss", "wrong"])
@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_tls_goes_through_a_proxy_s_tunnel(scheme, password, tls, monkeypatch):
    monkeypatch.setattr("tercet.models.providers.connections.is_local", lambda host: False)

    async def copy(source, sink, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def proxy(stream):
        if scheme == "socks5":
            assert await stream.receive_some() == b"\5\1\2"
            await stream.send_all(b"\5\2")
            if await stream.receive_some() != b"\1\2me\4p@ss":
                await stream.send_all(b"\1\1")
                return
            await stream.send_all(b"\1\0")
            asked = await stream.receive_some()
            assert asked[:-2] == b"\5\1\0\3\x09127.0.0.1"
            port, accepted = int.from_bytes(asked[-2:]), b"\5\0\0\1" + bytes(6)
        else:
            stream = trio.SSLStream(stream, tls, server_side=True) if scheme == "https" else stream
            asked = await stream.receive_some()
            if b"Basic " + base64.b64encode(b"me:p@ss") not in asked:
                await stream.send_all(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
                return
            port, accepted = int(asked.split()[1].removeprefix(b"127.0.0.1:")), b"HTTP/1.0 200 Established\r\n\r\n"
        async with await trio.open_tcp_stream("127.0.0.1", port) as far, trio.open_nursery() as nursery:
            await stream.send_all(accepted)
            nursery.start_soon(copy, stream, far, nursery.cancel_scope)
            nursery.start_soon(copy, far, stream, nursery.cancel_scope)

    async with serving(proxy) as port:
        environ = {"ALL_PROXY": f"{scheme}://me:{password}@127.0.0.1:{port}"}
        async with open_model("chat", tls=tls, environ=environ) as (model, provider):
            if password == "wrong":
                with pytest.raises(ModelError, match=r"cannot be reached \(the .*proxy"):
                    await model.stream(request())
            else:
                assert (await model.stream(request())).parts[0].text == "done"
                assert "proxy-authorization" not in provider.requests[0].headers
