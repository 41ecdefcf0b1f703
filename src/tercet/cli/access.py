"""How a command reaches its sessions: it opens the store itself or, if a server owns that, goes through the server."""

import contextlib
import sqlite3
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import trio
from attrs import evolve, field, frozen

from tercet.actors.storage import keyed_state
from tercet.actors.storage.engines.sqlite import FILE_NAME
from tercet.actors.storage.leases.lock import StoreInUse, own_directory
from tercet.actors.storage.migrations import NoStore
from tercet.cli.options import Options
from tercet.cli.terminal import Writer
from tercet.schema import codec
from tercet.schema.errors import InvalidParams, TercetError, Unavailable
from tercet.schema.json import valid_text

if TYPE_CHECKING:
    import ssl

    from tercet.gateway.client.client import Client
    from tercet.runtime.core import Core
    from tercet.runtime.runtime import Runtime

OWNER_WAIT_SECONDS = 5
RETRY_SECONDS = 0.1
# What only the process that executes sessions can act on.
_RUNTIME_OPTIONS = (
    "app",
    "config",
    "schema",
    "base_url",
    "api_key_env",
    "sandbox",
    "local_workspace",
    "no_local_workspace",
    "context_window",
    "loop",
    "max_recoveries",
    "grace_seconds",
    "lease_seconds",
    "stall_timeout_seconds",
    "max_pending_inputs",
    "max_json_depth",
    "max_concurrent_steps",
)


@frozen
class Embedded:
    """A runtime in this process."""

    sessions: "Runtime"
    core: "Core"

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self.core.locations.agents)


@frozen
class Remote:
    """A connection to a server."""

    sessions: "Client"
    agents: tuple[str, ...]


Place: TypeAlias = Embedded | Remote


@frozen
class Address:
    url: str
    token: str = field(repr=False)
    certificate: str | None = None
    has_tenants: bool = False


@asynccontextmanager
async def open_place(options: Options, *, executes: bool = False, creates: bool = False) -> AsyncIterator[Place]:
    """With `executes`, a runtime opened here runs the sessions that it is asked to. Only `creates` makes a store."""
    async with AsyncExitStack() as stack:
        if _uses_url(options):
            if options.token is None:
                raise InvalidParams("--url needs the server's token: pass --token, or set TERCET_TOKEN")
            place: Place = await _connect(stack, Address(options.server_url, options.token))
        elif options.database is not None:
            if options.tenant is not None:
                raise InvalidParams("a tenant's store is in --data, so --tenant cannot go with --database")
            # The data directory is then only a cache, so a scratch one never contends with a server's.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tercet-"))
            place = await _embed(stack, evolve(options, data=scratch), executes, creates)
        else:
            place = await _reach_store(stack, options, executes, creates)
        if isinstance(place, Remote):
            _refuse_runtime_options(options)
        yield place


async def is_owned(data: Path) -> bool:
    """Whether a runtime holds the directory. It creates nothing."""
    try:
        if await trio.Path(data).is_dir():
            async with own_directory(data, 0):
                return False
    except StoreInUse:
        return True
    return False


def has_store(options: Options) -> bool:
    return (options.data_path / FILE_NAME).exists()


def check_tenant_option(options: Options) -> None:
    """The store beside the tenants' has only the gateway's address, and must not pass for the one with the sessions."""
    root = options.root_path
    if options.tenant is not None:
        return
    if has_tenants(root) or ((address := _read_address(root)) and address.has_tenants):
        if not has_sessions(root):
            raise InvalidParams(f"{root} has tenants: pass --tenant NAME")
        Writer(sys.stderr).line((f"{root} also has tenants, which this leaves out: see --tenant.", "dim"))


def has_tenants(data: Path) -> bool:
    from tercet.runtime.tenant_stores import stored_tenants

    with contextlib.suppress(OSError):
        return bool(stored_tenants(data))
    return False


def has_sessions(data: Path) -> bool:
    """Whether the directory's own store, which is no tenant's, holds any."""
    with contextlib.suppress(sqlite3.Error), _read_only(data) as store:
        return store.execute("SELECT 1 FROM session LIMIT 1").fetchone() is not None
    return False


async def last_address(options: Options) -> Address:
    """Of the gateway that last served the store."""
    if options.database is None:
        address = _read_address(options.root_path)
    else:
        async with open_place(options) as place:
            assert isinstance(place, Embedded)
            entry = await place.core.store.read(keyed_state.get, keyed_state.PRIVATE_NAMESPACE, "gateway")
        address = codec.load(entry.value, Address) if entry.version else None
    if address is None:
        store = "this database" if options.database else options.root_path
        raise NoStore(f"no server has run on {store}: pass its --data or --database, or its --token")
    return address


def _uses_url(options: Options) -> bool:
    """An option that was typed wins over a variable."""
    stores = [options.typed[name] for name in ("data", "database") if name in options.typed]
    if stores and "url" in options.typed:
        raise InvalidParams(f"--url and {stores[0]} each say where the sessions are: leave one out")
    return options.url is not None and not stores


async def _reach_store(stack: AsyncExitStack, options: Options, executes: bool, creates: bool) -> Place:
    """The owner may be a server that is starting or stopping, or another short command, so this tries for a while."""
    data, deadline = options.data_path, trio.current_time() + OWNER_WAIT_SECONDS
    cause = "that serves no gateway, or one mounted in an application: wait for it to end, or pass --url and --token"
    check_tenant_option(options)
    if options.tenant is not None and not creates and not has_store(options):
        raise NoStore(f"there is no tenant {options.tenant} in {options.root_path}: check the name, and --data")
    while True:
        address = _read_address(options.root_path)
        # A server answers for all of its tenants, also for those that it has not opened.
        is_hosted = address is not None and address.has_tenants and await is_owned(options.root_path)
        if not is_hosted and not await is_owned(data):
            if not creates and not has_store(options):
                raise NoStore(f"there is no store in {data}: pass the --data or --database that has your sessions")
            with contextlib.suppress(StoreInUse):
                return await _embed(stack, options, executes, creates)
        elif not is_hosted and not has_store(options):
            cause = "that keeps its sessions in a database: pass that --database, or --url"
        elif address is not None:
            try:
                return await _connect(stack, evolve(address, url=options.url_of_tenant(address.url)), data)
            except TercetError as error:
                cause = f"whose gateway, if it has one, cannot be reached ({error}): wait for it to end"
        if trio.current_time() >= deadline:
            raise StoreInUse(f"the store in {data} is in use by a Tercet {cause}")
        await trio.sleep(RETRY_SECONDS)


async def _embed(stack: AsyncExitStack, options: Options, executes: bool, creates: bool) -> Embedded:
    from tercet.cli.agents import load_settings
    from tercet.runtime.core import Core
    from tercet.runtime.runtime import open_core

    if options.workspace is not None:
        raise InvalidParams("--workspace needs a server for the workspace to dial in to: start `tercet serve`")
    settings = load_settings(options, "own" if executes else "none")
    core = Core(evolve(settings, creates=creates, lock_wait_seconds=0))
    core.locations.agent(options.agent)
    return Embedded(await stack.enter_async_context(open_core(core)), core)


async def _connect(stack: AsyncExitStack, address: Address, data: Path | None = None) -> Remote:
    """With `data`, the server must be the one on that directory: another may have taken over a stale address."""
    from tercet.gateway.client.client import connect
    from tercet.gateway.protocol.shapes import ServerInfo

    async with AsyncExitStack() as attempt:
        client = await attempt.enter_async_context(
            connect(address.url, token=address.token, ssl_context=_trust(address))
        )
        info = codec.load(await client._call("server.info", {}), ServerInfo)
        if data is not None and not _is_same(data, info.data):
            raise Unavailable(f"{address.url} now serves another store")
        stack.push_async_exit(attempt.pop_all())
    return Remote(client, info.agents)


def _is_same(data: Path, other: str | None) -> bool:
    try:
        # A name that is not UTF-8 does not survive the wire.
        return other is not None and (other == valid_text(str(data)) or data.samefile(other))
    except OSError:
        return False


def _trust(address: Address) -> "ssl.SSLContext | None":
    """The store names its server's own certificate, which is for a public name and not for a local address."""
    if address.certificate is None:
        return None
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        first = (
            Path(address.certificate)
            .read_text(errors="replace")
            .partition(ssl.PEM_HEADER)[2]
            .partition(ssl.PEM_FOOTER)[0]
        )
        context.load_verify_locations(cadata=f"{ssl.PEM_HEADER}{first}{ssl.PEM_FOOTER}")
    except OSError:
        raise Unavailable(f"its certificate {address.certificate} cannot be read; pass --url and --token") from None
    return context


def _read_only(data: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{(data / FILE_NAME).as_uri()}?mode=ro", timeout=1, uri=True))


def _read_address(data: Path) -> Address | None:
    try:
        with _read_only(data) as store:
            entry = keyed_state.get(store, keyed_state.PRIVATE_NAMESPACE, "gateway")
    except sqlite3.Error:
        return None
    return codec.load(entry.value, Address) if entry.version else None


def _refuse_runtime_options(options: Options) -> None:
    """A variable is likely there for the server's sake, so it only gets a note."""
    if typed := [options.typed[name] for name in _RUNTIME_OPTIONS if name in options.typed]:
        raise InvalidParams(
            f"{', '.join(typed)} cannot apply, because a server runs these sessions with its own settings: "
            "leave that out, restart the server with it, or use another --data"
        )
    if options.sandbox:
        raise InvalidParams("TERCET_SANDBOX cannot apply, because a server runs these sessions: unset it here")
    if inherited := [options.inherited[name] for name in _RUNTIME_OPTIONS if name in options.inherited]:
        note = f"Not using {', '.join(inherited)}: a server runs these sessions with its own settings."
        Writer(sys.stderr).line((note, "dim"))
