"""Runs shell commands so that none outlives Tercet.

Each command leads a process group, and has a keeper: a small shell, in a session of its own, that reads from a pipe
whose other end only Tercet holds. However Tercet ends, the pipe closes and the keeper kills the group.
"""

import codecs
import contextlib
import io
import os
import shutil
import signal
import subprocess
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

import trio

from tercet.workspace.workspace import CommandResult

KEPT_BYTES = 15 * 1024 * 1024
"""How much is kept of each end of a command's output."""
MAX_OUTPUT_BYTES = 256 * 1024 * 1024
MAX_BACKGROUND_GROUPS = 32

_CHUNK_BYTES = 64 * 1024
_MAX_PIPE_BYTES = 1024 * 1024

# The command names its own group before it starts, so there is no moment at which it runs unkept.
_LAUNCH = 'echo $$ >&0 && exec "$0" -c "$1" </dev/null'

# A second line means that the command has left processes behind. The keeper then discards their output, since a closed
# pipe would kill them, and goes when they have gone, since their group's number can then be used again.
_KEEP = """
exec 3<&1 >/dev/null
read group || exit
if read line; then
    cat <&3 &
    { while kill -0 "-$group"; do sleep 1; done; kill -9 0; } &
    read line
fi
kill -9 "-$group"
kill -9 0
"""


class Commands:
    """Runs commands, and holds on to what they leave in the background."""

    def __init__(self) -> None:
        self._background: list[_Keeper] = []

    async def run(
        self,
        command: str,
        directory: str,
        environment: Mapping[str, str],
        timeout_seconds: float,
        show: Callable[[str], None] | None = None,
    ) -> CommandResult:
        """Returns when the command's own shell exits. A timeout or cancellation kills its whole process group."""
        keeper = await trio.to_thread.run_sync(_Keeper)
        output = Output(keeper.output, show)
        stopped: Literal["timeout", "output"] | None = None
        has_left_some = False
        try:
            process = await keeper.launch(command, directory, environment)
            try:
                with trio.move_on_after(timeout_seconds) as limit:
                    await follow(process.wait, output)
                if process.returncode is None:
                    stopped = "timeout" if limit.cancelled_caught else "output"
            finally:
                if process.returncode is None:
                    await _kill(process)
            output.take_what_is_left()
            has_left_some = stopped is None and _signal_group(process.pid, 0)
        finally:
            if has_left_some:
                self._keep(keeper, process.pid)
            else:
                keeper.end()
        return CommandResult(
            output.text(), -signal.SIGKILL if process.returncode is None else process.returncode, stopped
        )

    def end_background(self) -> None:
        while self._background:
            self._background.pop().end()

    def _keep(self, keeper: "_Keeper", group: int) -> None:
        keeper.take_over(group)
        self._background.append(keeper)
        for each in [each for each in self._background if each.has_ended()]:
            self._background.remove(each)
            each.end()
        if len(self._background) > MAX_BACKGROUND_GROUPS:
            self._background.pop(0).end()


class _Keeper:
    """A keeper process, with the pipe that it watches and the pipe for its command's output."""

    def __init__(self) -> None:
        self._group: int | None = None
        with contextlib.ExitStack() as pipes:
            self.output, self._sink = map(pipes.enter_context, open_pipe())
            watched, self._lifeline = map(pipes.enter_context, open_pipe())
            with watched:
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _KEEP],
                    stdin=watched,
                    stdout=self.output,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                    start_new_session=True,
                )
            self._pipes = pipes.pop_all()
        os.set_blocking(self.output.fileno(), False)

    async def launch(self, command: str, directory: str, environment: Mapping[str, str]) -> trio.Process:
        with self._sink:
            return await trio.lowlevel.open_process(
                ["/bin/sh", "-c", _LAUNCH, shutil.which("bash") or "/bin/sh", command],
                stdin=self._lifeline,
                stdout=self._sink,
                stderr=self._sink,
                cwd=directory,
                env=environment,
                start_new_session=True,
            )

    def take_over(self, group: int) -> None:
        self._group = group
        os.set_blocking(self.output.fileno(), True)
        self.output.close()
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(b"\n")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        """Kills the keeper, and the group that it has taken over."""
        if not self.has_ended():
            if self._group is not None:
                _signal_group(self._group, signal.SIGKILL)
            _signal_group(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._pipes.close()


class Output:
    """Collects the two ends of what comes through a pipe."""

    def __init__(self, pipe: io.FileIO, show: Callable[[str], None] | None) -> None:
        self.pipe, self._show = pipe, show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.size = 0
        self._head = bytearray()
        self._tail = bytearray()

    def take(self) -> int | None:
        """Takes a chunk, and returns its size: 0 at the end, and `None` if nothing is ready."""
        chunk = self.pipe.read(_CHUNK_BYTES)
        if chunk is None:
            return None
        self.size += len(chunk)
        if self._show is not None:
            self._show(self._decoder.decode(chunk))
        room = KEPT_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[:-KEPT_BYTES]
        return len(chunk)

    def take_what_is_left(self) -> None:
        """Takes no more than the pipe can have held, since a background process may write for ever."""
        limit = self.size + _MAX_PIPE_BYTES
        while self.size < limit and self.take():
            pass

    def text(self) -> str:
        lost = self.size - len(self._head) - len(self._tail)
        gap = f"\n[{lost:,} bytes were too many to keep, and are lost.]\n".encode() if lost else b""
        return (self._head + gap + self._tail).decode(errors="replace")


async def follow(wait_for_exit: Callable[[], Awaitable[object]], output: Output) -> None:
    """Collects output until the process exits, or has written too much."""

    async def wait() -> None:
        await wait_for_exit()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        while output.size <= MAX_OUTPUT_BYTES:
            await trio.lowlevel.wait_readable(output.pipe)
            if output.take() == 0:
                return
        nursery.cancel_scope.cancel()


async def _kill(process: trio.Process) -> None:
    _signal_group(process.pid, signal.SIGKILL)
    with trio.move_on_after(5, shield=True):
        await process.wait()


def _signal_group(group: int, number: int) -> bool:
    """Returns whether the group has any process that could be signalled."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def open_pipe() -> tuple[io.FileIO, io.FileIO]:
    source, sink = os.pipe()
    return io.FileIO(source, "r"), io.FileIO(sink, "w")
