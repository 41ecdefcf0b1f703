"""The sandboxes that this process runs: one bubblewrap for each session, started by its first command."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import trio

from tercet.schema.errors import ToolInterrupted, Unavailable
from tercet.workspace.processes import Output, follow, open_pipe
from tercet.workspace.sandbox import mounts
from tercet.workspace.workspace import CommandResult, WorkspaceError

IDLE_SECONDS = 30 * 60
MAX_SANDBOXES = 128
START_SECONDS = 8
END_SECONDS = 2

_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--new-session", "--as-pid-1", "--chdir", "/")


def find_bubblewrap() -> str:
    if program := shutil.which("bwrap"):
        return os.path.abspath(program)
    raise WorkspaceError(
        "the sandbox needs Linux and bubblewrap, and there is no `bwrap` on PATH: "
        "install it, as with `apt install bubblewrap`"
    )


@functools.cache
def _binds_descriptors(program: str) -> bool:
    """Bubblewrap 0.10 does, and so do distributions' patched builds of earlier ones."""
    return b"--bind-fd" in subprocess.run([program, "--help"], capture_output=True, timeout=START_SECONDS).stdout


class Running:
    """One sandbox. It ends when its socket closes, or by itself once no command has run for `IDLE_SECONDS`."""

    def __init__(self, plan: list[list[str]], changeable: Sequence[str], directory: str, has_network: bool) -> None:
        """Blocks. Raises `WorkspaceError` if bubblewrap cannot run."""
        program, source = find_bubblewrap(), Path(__file__).with_name("init.py").read_text()
        init = [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", source, str(IDLE_SECONDS)]
        self.users, self._directory = 0, directory
        self._socket, theirs = socket.socketpair()
        try:
            with theirs, contextlib.ExitStack() as stack:
                arguments, descriptors = mounts.pinned(plan, changeable if _binds_descriptors(program) else (), stack)
                self._process = subprocess.Popen(
                    [program, *_ISOLATION, *["--share-net"] * has_network, *arguments, "--", *init],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=descriptors,
                    env={},
                    start_new_session=True,
                )
        except (OSError, subprocess.SubprocessError, WorkspaceError) as error:
            self._socket.close()
            raise WorkspaceError(f"the sandbox cannot start bubblewrap: {error}") from None
        self._await_start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        """Blocks for a moment, until its processes have gone."""
        self._socket.close()
        try:
            self._process.wait(END_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    async def run(
        self, command: str, environment: Mapping[str, str], timeout_seconds: float, show: Callable[[str], None] | None
    ) -> CommandResult | None:
        """As `Commands.run`. Gives `None` if the sandbox had ended, so that the command never began."""
        status: int | None = None
        ours, theirs = socket.socketpair()
        source, sink = open_pipe()
        os.set_blocking(source.fileno(), False)
        caller, output = trio.SocketStream(trio.socket.from_stdlib_socket(ours)), Output(source, show)
        request = {"command": command, "directory": self._directory, "env": environment}

        async def wait() -> None:
            nonlocal status
            status = int(await caller.receive_some())

        with source, ours:
            try:
                with sink, theirs:
                    socket.send_fds(self._socket, [b"!"], [theirs.fileno(), sink.fileno(), source.fileno()])
                if not await caller.receive_some(1):
                    return None
            except (OSError, trio.BrokenResourceError):
                return None
            try:
                with trio.move_on_after(timeout_seconds) as limit:
                    await caller.send_all(f"{json.dumps(request)}\n".encode())
                    await follow(wait, output)
            except* (trio.BrokenResourceError, ValueError):
                raise ToolInterrupted("the sandbox ended") from None
            output.take_what_is_left()
            if status is None:
                return CommandResult(output.text(), -signal.SIGKILL, "timeout" if limit.cancelled_caught else "output")
            with contextlib.suppress(OSError):
                ours.send(b"!")
            return CommandResult(output.text(), status)

    def _await_start(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as complaints:
            self._socket.settimeout(START_SECONDS)
            with contextlib.suppress(OSError):
                if self._socket.recv(1):
                    return self._socket.setblocking(False)
            self.end()
            os.set_blocking(complaints.fileno(), False)
            said = (complaints.read(2000) or b"no answer").decode(errors="replace").strip().splitlines()[-1]
        raise WorkspaceError(
            f"the sandbox cannot run bubblewrap ({said:.200}): it needs user namespaces, "
            "which a container's seccomp profile, AppArmor or a sysctl may have to allow"
        )


class Sandboxes:
    """At most `MAX_SANDBOXES`, over all the runtimes of a process. A key starts with its owner and its session."""

    def __init__(self) -> None:
        self._running: dict[tuple[Hashable, ...], Running] = {}
        """The least recently used comes first."""
        self._lock = threading.RLock()
        """A workspace that is collected ends its sandboxes, which may happen in the middle of any of these methods."""

    def take(self, key: tuple[Hashable, ...]) -> Running | None:
        """The caller must `give_back` what it gets."""
        with self._lock:
            if (found := self._running.get(key)) is None or found.has_ended:
                return None
            self._running[key] = self._running.pop(key)
            found.users += 1
            return found

    def give_back(self, running: Running) -> None:
        with self._lock:
            running.users -= 1

    def add(self, key: tuple[Hashable, ...], start: Callable[[], Running]) -> None:
        """Blocks. If there is no room, the sandbox that has been idle for longest makes way."""
        new = start()
        with self._lock:
            ending = [self._running.pop(each) for each, old in list(self._running.items()) if old.has_ended]
            idle = next((each for each, old in list(self._running.items()) if not old.users), None)
            if len(self._running) >= MAX_SANDBOXES and key not in self._running and idle is not None:
                ending.append(self._running.pop(idle))
            is_full = len(self._running) >= MAX_SANDBOXES and key not in self._running
            if is_full or self._running.setdefault(key, new) is not new:
                ending.append(new)
        for each in ending:
            each.end()
        if is_full:
            raise Unavailable(f"Not run: all {MAX_SANDBOXES} sandboxes are running commands. Try again later")

    def end(self, *start_of_key: Hashable) -> None:
        """Blocks for a moment."""
        with self._lock:
            keys = [key for key in list(self._running) if key[: len(start_of_key)] == start_of_key]
            ending = [self._running.pop(key) for key in keys]
        for each in ending:
            each.end()


sandboxes = Sandboxes()
