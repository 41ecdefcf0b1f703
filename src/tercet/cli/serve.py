"""`tercet serve`."""

import contextlib
import gc
import logging
import os
import signal
import sys

import trio
from attrs import evolve

from tercet.cli import process
from tercet.cli.access import has_sessions, has_store, has_tenants, is_owned
from tercet.cli.agents import load_settings
from tercet.cli.options import DEMO_NOTICE, Options
from tercet.cli.terminal import Writer
from tercet.gateway.server import options, serve
from tercet.runtime.runtime import Runtime, open_settings
from tercet.runtime.settings import Settings
from tercet.runtime.tenants import Tenants, current_tenant, host_settings
from tercet.schema.errors import Unavailable

NO_MODEL_NOTICE = "The agent {!r} has no model, so its steps fail: give it one, or pass --model"
logger = logging.getLogger("tercet.serve")


def run_server(shared: Options, gateway: options.GatewayOptions, trace: bool, max_open_tenants: int) -> None:
    process.raise_open_file_limit()
    settings = load_settings(shared, "all")
    _warn_of_hidden_sessions(shared)
    if shared.tenants:
        settings = host_settings(settings)
        for handler in logging.getLogger().handlers:
            handler.addFilter(_name_tenant)
    max_open = max_open_tenants if shared.tenants else None
    # Each commit keeps thousands of short-lived objects alive, which the default threshold would scan again and again.
    gc.freeze()
    gc.set_threshold(20_000)
    # After each statement and each pass of the loop, a thread waits this long for another to give up the GIL.
    sys.setswitchinterval(0.001)
    process.run(lambda: _serve(_with_tracing(settings) if trace else settings, gateway, max_open), shared.loop)


async def _serve(settings: Settings, gateway: options.GatewayOptions, max_open_tenants: int | None) -> int:
    stop, opening = trio.Event(), trio.CancelScope()
    runtime: Runtime | None = None

    def on_signal(number: int) -> None:
        name, grace = signal.Signals(number).name, settings.grace_seconds
        logger.info("%s: handing over within %g s. A second signal stops at once", name, grace)
        stop.set()
        if runtime is None:
            opening.cancel()

    process.on_signals(on_signal)
    with opening:
        await _check_gateway(settings, gateway)
        async with open_settings(settings) as runtime, trio.open_nursery() as nursery:
            tenants = None if max_open_tenants is None else Tenants(runtime, max_open=max_open_tenants)
            served = await nursery.start(serve.run_gateway, runtime, tenants, gateway)
            _announce(served, is_generated=gateway.get("token") is None)
            logger.info("Sessions are stored in %s", "PostgreSQL" if settings.database else settings.data)
            if tenants is not None:
                logger.info("Tenants are at /t/NAME, and %d can be open at once", tenants.max_open)
            if settings.model is None and (bare := [each.name for each in settings.agents if each.model is None]):
                logger.warning(DEMO_NOTICE if settings.allows_demo else NO_MODEL_NOTICE.format(bare[0]))
            await stop.wait()
            await runtime.aclose()
    return 0


def _warn_of_hidden_sessions(shared: Options) -> None:
    """A forgotten option would otherwise look like a loss of every session."""
    data = shared.root_path
    if shared.tenants and has_sessions(data):
        logger.warning("%s also holds sessions that are no tenant's. They are served only without --tenants", data)
    elif not shared.tenants and has_tenants(data):
        logger.warning("%s holds tenants. Their sessions are served only with --tenants", data)
    elif shared.database is None and not has_store(shared) and os.path.isdir(data / "hot"):
        logger.warning("%s was in use before and has no store, so this one starts empty. Is --database missing?", data)


async def _check_gateway(settings: Settings, gateway: options.GatewayOptions) -> None:
    """Opening the runtime starts recovery, so a bad certificate or a busy port must show before that."""
    checked = options.make_settings(gateway)
    options.load_tls(checked)
    # The store's owner may be a predecessor on this port, which lets go of both.
    if checked.port and not await is_owned(settings.data):
        for listener in await serve.open_port(checked):
            await listener.aclose()


def _announce(served: serve.Gateway, is_generated: bool) -> None:
    """Output that is no terminal is a log, which gets no token. A server outlives whoever reads its output."""
    out = Writer(sys.stdout)
    link = served.console_url if is_generated and out.is_terminal else served.console_url.partition("#")[0]
    with contextlib.suppress(OSError):
        out.write(f"listening on {served.url}\n", "console at ", (link, "cyan"), "\n")
    if is_generated and not out.is_terminal:
        logger.info("`tercet token`, with this server's --data or --database, prints the link that signs you in")


def _name_tenant(record: logging.LogRecord) -> bool:
    """Two tenants may use the same session id."""
    if tenant := current_tenant.get():
        record.name = f"{record.name}[{tenant}]"
    return True


def _with_tracing(settings: Settings) -> Settings:
    try:
        from opentelemetry.trace import get_tracer_provider
    except ImportError:
        raise Unavailable("--trace needs OpenTelemetry: install Tercet with its `otel` extra") from None
    return evolve(settings, tracer_provider=get_tracer_provider())
