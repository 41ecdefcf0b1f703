"""A gateway on loopback, with or without tenants, and workspaces that dial in to it from the same process."""

import json
from contextlib import asynccontextmanager

import pytest
import trio
from trio_websocket import open_websocket_url

import tercet
from tercet.cli.workspace import Dialler
from tercet.gateway.client.dial import Address
from tercet.gateway.server.serve import run_gateway
from tercet.runtime import tenants
from tercet.runtime.runtime import open_settings
from tercet.runtime.settings import Settings
from tercet.schema.errors import sole_error
from tercet.tools.builtin import builtin_tools

TOKEN = "test-token"


async def eventually(condition):
    while not (value := condition()):
        await trio.sleep(0.005)
    return value


class Site:
    eventually = staticmethod(eventually)

    def __init__(self, runtime, hosted, gateway, nursery):
        self.runtime, self.tenants, self.url, self.nursery = runtime, hosted, gateway.url, nursery
        self.token, self.port = gateway.token, int(gateway.url.rpartition(":")[2])

    def client(self, path="", token=TOKEN):
        return tercet.connect(self.url + path, token=token)

    def socket(self, path, token=TOKEN):
        return open_websocket_url(self.url + path, extra_headers=[(b"Authorization", f"Bearer {token}".encode())])

    async def http(self, line, token=TOKEN, body=b""):
        """The status and the body."""
        headers = f"Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}"
        async with await trio.open_tcp_stream("127.0.0.1", self.port) as stream:
            await stream.send_all(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
            head, _, content = b"".join([data async for data in stream]).decode().partition("\r\n\r\n")
        return int(head.split()[1]), content

    async def rpc(self, tenant, method, token=TOKEN, **params):
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        status, content = await self.http(f"POST /t/{tenant}/rpc", token, request.encode())
        return json.loads(content) if status == 200 else (status, content)

    async def closed(self, but=0):
        await eventually(lambda: len(self.tenants.cores) == but)

    async def offer(self, directory, name="box", path="", token=TOKEN):
        """Runs a workspace until `.cancel()`, and returns at its first line of output. `.lines` has them all."""
        workspace = _Workspace()
        dialler = Dialler(Address.parse(self.url + path, token, None), name, str(directory), workspace.lines.append)
        self.nursery.start_soon(workspace.run, dialler)
        await eventually(lambda: workspace.lines)
        return workspace


class _Workspace:
    def __init__(self):
        self.lines, self._scope = [], trio.CancelScope()
        self.cancel = self._scope.cancel

    async def run(self, dialler):
        with self._scope:
            await dialler.run()


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir(exist_ok=True)
    return (tmp_path / "work").resolve()


@pytest.fixture
def open_site(tmp_path, stage, monkeypatch):
    """`hosting` has the options of `Tenants`. The agents `coder` and `careful` have the built-in tools."""
    monkeypatch.setattr(tenants, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(tenants, "FIRST_RETRY_SECONDS", 0.01)
    permissions = {"shell": "allow", "write": "allow", "edit": "allow", "read": {"*.key": "deny"}}
    coder = tercet.Agent(name="coder", model=stage, tools=builtin_tools, permissions=permissions)
    careful = tercet.Agent(name="careful", model=stage, tools=builtin_tools)

    @asynccontextmanager
    async def open_site(hosting=None, *, data="data", **options):
        defaults = {"agents": (stage.agent(), coder, careful), "local_workspace": False, "grace_seconds": 0}
        settings = Settings(data=tmp_path / data, **defaults | options)
        try:
            with trio.fail_after(60):
                async with trio.open_nursery() as nursery:
                    async with open_settings(
                        settings if hosting is None else tenants.host_settings(settings)
                    ) as runtime:
                        hosted = None if hosting is None else tenants.Tenants(runtime, **hosting)
                        gateway = await nursery.start(run_gateway, runtime, hosted, {"token": TOKEN})
                        yield Site(runtime, hosted, gateway, nursery)
                    nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise sole_error(group) from None

    return open_site
