"""The first process of a sandbox. It starts commands for Tercet, and when it exits the kernel kills all the others.

It runs apart from Tercet, on the standard library alone. Its standard input is a socket whose other end only Tercet
holds, so it ends however Tercet does. Each message there brings three descriptors: a socket for one command, and the
two ends of the pipe for its output. On the command's socket:

    Tercet                              init
                                    <-  a byte, to say that it has taken the command
    {"command", "directory", "env"} ->
                                    <-  the exit status, on a line
    a byte, to spare what it has left running; or nothing, to have its process group killed
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import sys
import time

_PR_SET_DUMPABLE = 4


class Init:
    def __init__(self, idle_seconds: float) -> None:
        self.tercet = socket.socket(fileno=os.dup(0))
        self.idle_seconds, self.last_used = idle_seconds, time.monotonic()
        self.commands: dict[int, tuple[socket.socket, int, int]] = {}
        """By its socket's descriptor: that socket, its process, and its output."""
        self.watched = select.poll()

    def serve(self) -> None:
        exits, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for each in (self.tercet.fileno(), exits):
            self.watched.register(each, select.POLLIN)
        self.tercet.send(b"!")
        while self.commands or time.monotonic() < self.last_used + self.idle_seconds:
            for ready, _ in self.watched.poll(min(self.idle_seconds, 60) * 1000):
                if ready == self.tercet.fileno():
                    self.start()
                elif ready in self.commands:
                    self.finish(ready)
                elif not os.read(ready, 2**16):  # What a finished command's processes write is discarded.
                    self.watched.unregister(ready)
                    os.close(ready)
            self.reap()

    def start(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self.tercet, 1, 3)
        if not message:
            sys.exit()
        for each in descriptors:
            os.set_inheritable(each, False)
        caller, sink, output = socket.socket(fileno=descriptors[0]), descriptors[1], descriptors[2]
        try:
            caller.send(b"!")
            with caller.makefile("rb") as lines:
                process = _spawn(sink, **json.loads(lines.readline()))
        except (OSError, ValueError) as error:
            with contextlib.suppress(OSError):
                os.write(sink, f"The command could not start: {error}\n".encode(errors="replace"))
                caller.send(b"126\n")
            process = 0
        os.close(sink)
        self.commands[caller.fileno()] = caller, process, output
        self.watched.register(caller, select.POLLIN)

    def finish(self, descriptor: int) -> None:
        caller, process, output = self.commands.pop(descriptor)
        is_spared, self.last_used = False, time.monotonic()
        with contextlib.suppress(OSError):
            is_spared = bool(caller.recv(1))
        if process and not is_spared:
            with contextlib.suppress(OSError):
                os.killpg(process, signal.SIGKILL)
        self.watched.unregister(descriptor)
        caller.close()
        self.watched.register(output, select.POLLIN)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for caller, process, _ in self.commands.values():
                    with contextlib.suppress(OSError):
                        if process == ended[0]:
                            caller.send(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def _spawn(sink: int, command: str, directory: str, env: dict[str, str]) -> int:
    os.chdir(directory)
    shell = shutil.which("bash", path=env.get("PATH")) or "/bin/sh"
    streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), *((os.POSIX_SPAWN_DUP2, sink, n) for n in (1, 2))]
    usual = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawn(shell, [shell, "-c", command], env, file_actions=streams, setpgroup=0, setsigdef=usual)


if __name__ == "__main__":
    # No signal from inside reaches a first process that has no handler for it. Nor may a command trace this one.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    for inherited in {*os.listdir("/proc/self/fd")} - {"0", "1", "2"}:  # One of a folder outside would lead out.
        with contextlib.suppress(OSError):
            os.close(int(inherited))
    Init(float(sys.argv[1])).serve()
