"""What belongs to the process and not to the library: signals, logging and limits."""

import contextlib
import logging
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from types import FrameType

import trio

from tercet.bridge.host import LoopName, named
from tercet.cli.terminal import harmless
from tercet.tools.threads import tool_threads
from tercet.user_code import abandoned

MAX_OPEN_FILES = 2**20


def run(main: Callable[[], Awaitable[int]], loop: LoopName) -> int:
    """Runs a command that executes sessions, and returns its status. Code that was abandoned cannot hold it up."""

    async def then_leave() -> int:
        with named(loop):
            status = await main()
        # At its exit Python would wait for a thread that such code has started.
        if abandoned() or tool_threads.running:
            sys.stdout.flush()
            os._exit(status)
        return status

    return trio.run(then_leave)


def on_signals(receive: Callable[[int], None], *others: int) -> None:
    """Passes the first SIGINT, SIGTERM or one of `others` to `receive`. A second ends the process, even a stuck one.

    That is safe, because it is no worse than a crash.
    """
    token = trio.lowlevel.current_trio_token()

    def first(number: int, frame: FrameType | None) -> None:
        _handle_with(lambda number, frame: os._exit(128 + number))
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(receive, number)

    _handle_with(first, *others)


def _handle_with(handler: Callable[[int, FrameType | None], None], *others: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, *others):
        signal.signal(number, handler)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


class _Handler(logging.Handler):
    """Looks standard error up each time, because `chat` replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()


def log_to_standard_error(level: str) -> None:
    """Other libraries stay at warnings: their finer levels show request headers and URLs."""
    handler = _Handler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    chosen = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(chosen, logging.WARNING), handlers=[handler])
    logging.getLogger("tercet").setLevel(chosen)
    # An MCP server that does not start changes what the agent can do, so even a quiet command says so.
    for name in ("tercet.tools", "tercet.models"):
        logging.getLogger(name).setLevel(min(chosen, logging.WARNING))


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses large values.
    for wanted in (MAX_OPEN_FILES, 10_240):
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or wanted <= soft:
            return
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
