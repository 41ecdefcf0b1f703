"""`tercet workspace`: dials in to a gateway, and keeps dialling."""

import math
import random
import secrets
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import trio
from attrs import evolve

from tercet.cli import process
from tercet.cli.options import Options
from tercet.cli.terminal import Writer, one_line
from tercet.gateway.client.dial import Address, dial
from tercet.gateway.protocol.link import HANDSHAKE_SECONDS, Link
from tercet.runtime.core import resolve_directory
from tercet.schema import codec
from tercet.schema.arguments import check_workspace_name
from tercet.schema.errors import InvalidParams, TercetError, Unavailable, sole_error
from tercet.workspace import wire
from tercet.workspace.offered import Offered

FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.1, 1.5
"""The longest stays well below the time for which a gateway waits for a workspace."""
STEADY_SECONDS = 5


def run_workspace(options: Options, name: str) -> None:
    assert options.token is not None
    check_workspace_name(name, "--name")
    root = resolve_directory(options.directory or ".", Path.cwd())
    address, out = Address.parse(options.server_url, options.token, None), Writer(sys.stdout)
    process.raise_open_file_limit()

    def say(line: str) -> None:
        # A workspace outlives whoever reads its output.
        with suppress(OSError):
            out.line(one_line(line, 500))

    async def until_signalled() -> None:
        with trio.CancelScope() as running:
            process.on_signals(lambda number: running.cancel())
            await Dialler(address, name, root, say).run()
        say("stopped")

    trio.run(until_signalled)


class Dialler:
    def __init__(self, gateway: Address, name: str, root: str, say: Callable[[str], None]) -> None:
        self._address = evolve(gateway, path=f"{gateway.path.rstrip('/')}/workspace/{name}")
        self._name, self._root, self._say = name, root, say
        self._offered = Offered(root, (gateway.token,), self._tell_of)
        self._hello = codec.encode(wire.Hello(wire.VERSION, secrets.token_hex(16)))
        self._has_connected = False
        self._connected_at = math.inf
        self._ending: TercetError | None = None
        self._last_trouble = ""

    async def run(self) -> None:
        """Raises what another try would not cure, such as a wrong token. Cancelling it ends every command."""
        delay = FIRST_DELAY_SECONDS
        with closing(self._offered):
            while True:
                trouble = await self._connect_once()
                # A path that worked before may be missing only while a proxy waits for the gateway.
                if isinstance(trouble, InvalidParams) or not (isinstance(trouble, Unavailable) or self._has_connected):
                    raise trouble
                if str(trouble) != self._last_trouble:
                    self._last_trouble = str(trouble)
                    self._say(f"retrying: {trouble}")
                was_steady = trio.current_time() - self._connected_at >= STEADY_SECONDS
                delay = FIRST_DELAY_SECONDS if was_steady else min(2 * delay, MAX_DELAY_SECONDS)
                await trio.sleep(random.uniform(delay / 2, delay))

    async def _connect_once(self) -> TercetError:
        self._connected_at, self._ending = math.inf, None
        try:
            await dial(self._address, self._converse)
        except TercetError as error:
            if self._connected_at == math.inf:
                return self._ending or error
        return self._ending or Unavailable("the connection was lost, and any commands under way were ended")

    async def _converse(self, link: Link) -> None:
        """It notes why it ends, because `dial` words every error as a failure to connect."""
        link.send(self._hello)
        try:
            await self._await_welcome(link)
            self._has_connected, self._connected_at, self._last_trouble = True, trio.current_time(), ""
            self._say(f"connected to {self._address.url} as {self._name}, offering {self._root}")
            await self._offered.serve(link, link.receive)
        except* TercetError as errors:
            error = sole_error(errors)
            # A gateway that was understood once gets another chance.
            kind = InvalidParams if isinstance(error, InvalidParams) and not self._has_connected else Unavailable
            self._ending = kind(f"{self._address.url}: {error}")

    async def _await_welcome(self, link: Link) -> None:
        frame = None
        with trio.move_on_after(HANDSHAKE_SECONDS):
            frame = await link.receive()
        match None if frame is None else wire.read_order(frame):
            case wire.Welcome():
                return
            case wire.Refused(reason, final):
                raise (InvalidParams if final else Unavailable)(reason)
        raise Unavailable("no welcome came")

    def _tell_of(self, operation: wire.Operation) -> None:
        match operation:
            case wire.Run(command):
                self._say(f"shell {command.text}")
            case wire.Restore(change):
                self._say(f"restore {change.path}")
            case wire.Search(tool, path, pattern):
                self._say(f"{tool} {pattern} in {path}")
            case wire.Read(path) | wire.Write(path) | wire.Edit(path):
                self._say(f"{operation.type} {path}")
