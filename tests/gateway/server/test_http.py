import json

import pytest
import trio

pytestmark = pytest.mark.parametrize("way", ["port", "uvicorn", "hypercorn"])
NO_TOKEN = {"Authorization": None}


def body(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


async def test_who_may_open_a_websocket(open_site):
    async with open_site(token="a/b=c", allowed_origins=["https://App.example:443/"]) as site:
        rebound = {"Host": "rebound.example:80", "Origin": "http://rebound.example:80"}
        for headers, expected in [
            ({}, 101),
            ({"Authorization": "bearer  a/b=c"}, 101),
            (NO_TOKEN, 401),
            ({"Authorization": "Bearer a/b=cd"}, 401),
            ({"Authorization": "Bearer \xe9"}, 401),
            ({"Authorization": "Basic a/b=c"}, 401),
            ({**NO_TOKEN, "Sec-WebSocket-Protocol": "tercet, bearer.a%2Fb%3Dc"}, 101),
            ({**NO_TOKEN, "Sec-WebSocket-Protocol": "tercet, bearer.guess, bearer.a%2Fb%3Dc"}, 401),
            ({"Origin": f"http://127.0.0.1:{site.port}"}, 101),
            ({**NO_TOKEN, "Origin": f"http://127.0.0.1:{site.port}"}, 401),
            ({"Origin": "https://app.example"}, 101),
            ({"Origin": "http://127.0.0.1"}, 403),
            ({"Origin": "https://app.example.other.example"}, 403),
            ({"Origin": "null"}, 403),
            ({**NO_TOKEN, **rebound}, 403),
            (rebound, 101),
        ]:
            status, stream = await site.handshake(headers)
            await stream.aclose()
            assert status == expected, headers


async def test_each_path_has_its_methods_and_its_guard(site):
    for line, headers, expected in [
        ("GET /healthz?from=probe", NO_TOKEN, 200),
        ("GET /", NO_TOKEN, 200),
        ("POST /", {}, 405),
        ("GET /metrics", NO_TOKEN, 401),
        ("POST /rpc", NO_TOKEN, 401),
        ("POST /rpc", {"Origin": "https://elsewhere.example"}, 403),
        ("GET /rpc", {}, 405),
        ("GET /console/../server/access.py", {}, 404),
        ("GET /console/__init__.py", {}, 404),
    ]:
        assert (await site.http(line, headers))[0] == expected, line


async def test_the_console_may_load_nothing_foreign_or_inline(site):
    _, headers, page = await site.http("GET /", NO_TOKEN)
    policy = headers["Content-Security-Policy"]
    assert b"<html" in page and headers["X-Content-Type-Options"] == "nosniff"
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert (await site.http("HEAD /"))[1:] == (headers, b"")


async def test_an_allowed_origin_may_call_across_origins(open_site):
    origin = {"Origin": "https://app.example"}
    async with open_site(allowed_origins=["https://app.example"]) as site:
        status, headers, _ = await site.http("OPTIONS /rpc", origin | NO_TOKEN)
        assert status == 204 and "Authorization" in headers["Access-Control-Allow-Headers"]
        _, headers, _ = await site.http("POST /rpc", origin, body("server.info"))
        assert headers["Access-Control-Allow-Origin"] == "https://app.example"


async def test_rpc_answers_errors_as_the_websocket_does(site):
    for content, code in [(b"\xff", -32700), (b"", -32700), (body("session.subscribe", session_id="ses_a"), -32602)]:
        status, _, reply = await site.http("POST /rpc", body=content)
        assert (status, json.loads(reply)["error"]["code"]) == (200, code)


async def test_a_notification_is_carried_out_before_its_empty_response(site):
    content = json.dumps({"jsonrpc": "2.0", "method": "session.create", "params": {"id": "ses_a"}}).encode()
    assert (await site.http("POST /rpc", body=content))[0] == 204
    assert (await site.runtime.session("ses_a").get()).seq == 1


async def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_so(open_site):
    async with open_site(max_frame_bytes=2048) as site:
        assert (await site.http("POST /rpc", body=b" " * 2**20))[0] == 413
        chunked = {"Content-Length": None, "Transfer-Encoding": "chunked"}
        assert (await site.http("POST /rpc", chunked, (b"400\r\n" + b" " * 1024 + b"\r\n") * 3))[0] == 413


async def test_a_client_that_expects_it_is_told_to_continue(site):
    content = body("server.info")
    async with await site.dial() as stream:
        await stream.send_all(site.head("POST /rpc", {"Content-Length": len(content), "Expect": "100-continue"}))
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 100")
        await stream.send_all(content)
        assert b'"result"' in await site.rest(stream)


async def test_a_wait_ends_when_its_caller_hangs_up(site):
    await (await site.runtime.create_session("ses_a")).prompt("halt")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(site.http, "POST /rpc", {}, body("session.wait", session_id="ses_a"))
        await site.until_metric("tercet_connections", 1)
        nursery.cancel_scope.cancel()
    await site.until_metric("tercet_connections", 0)
    assert await site.metric("tercet_drains") == 1


async def test_metrics_count_the_work_and_name_no_session(site):
    await site.assert_serving()
    assert await site.metric('tercet_steps_total{outcome="ended"}') == 1
    assert await site.metric("tercet_commits_total") == await site.metric("tercet_commit_batch_size_count") > 0
    assert await site.metric('tercet_actor_restarts_total{actor="storage"}') == 0
    assert b"ses_" not in (await site.http("GET /metrics"))[2]


async def test_neither_the_token_nor_a_prompt_is_logged(site, caplog):
    caplog.set_level("WARNING", "uvicorn")
    caplog.set_level("DEBUG")
    await site.assert_serving()
    await site.http("GET /metrics?token=test-token", {"Authorization": "Bearer test-token-2"})
    assert caplog.text and "test-token" not in caplog.text and "still here" not in caplog.text
