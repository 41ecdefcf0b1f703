"""One load on one server, which has a core to itself. This process is the provider and the users, on another."""

import gc
import os
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from benchmarks.live.provider import TOKEN_SECONDS, WARM_UP, Provider
from benchmarks.live.users import LATE_SECONDS, TOKEN, Crowd, User
from benchmarks.workload import Figures, arguments, expect, peak_megabytes, report
from tercet.cli.process import raise_open_file_limit

TURNS = 2
START_SECONDS = 60


def measure(
    directory: Path,
    users: int,
    tokens: int = 250,
    server: str = "tercet",
    interpreter: str = sys.executable,
    libraries: str = "",
    front: str = "ai-sdk",
    protocol: str = "openai-chat",
    tls: bool = False,
    postgres: bool = False,
) -> Figures:
    """`server` is `tercet`, or a module that serves the chat route. `libraries` is added to its path."""
    raise_open_file_limit()
    # A collection in this process would be read as the server's delay.
    gc.disable()
    cores, crowd, answer_seconds = sorted(os.sched_getaffinity(0)), Crowd(), tokens * TOKEN_SECONDS
    os.sched_setaffinity(0, cores[:-1] or cores)
    provider = Provider(protocol, tokens, _certify(directory) if tls else None, crowd.watch)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        options = [str(port), provider.url, str(directory)]
        if server == "tercet":
            options = ["serve", "--port", str(port), "--base-url", provider.url, "--data", str(directory / "data")]
            options += ["--token", TOKEN, "--model", f"{protocol}/paced", "--app", "benchmarks.live.agent:agent"]
            options += ["--database", stack.enter_context(_database())] if postgres else []
        command = ["taskset", "--cpu-list", str(cores[-1]), interpreter, "-m", server, *options]
        environment = {"OPENAI_API_KEY": "none", "PYTHONPATH": libraries}
        environment |= {"SSL_CERT_FILE": str(directory / "certificate")} if tls else {}
        pid = stack.enter_context(_running(command, environment, port))
        crowd.run(provider, [User(crowd, port, front, WARM_UP, 1, 1)], 0, START_SECONDS)
        expect(crowd.whole == 1, "the first answer was not whole")
        crowd.delays, crowd.whole, provider.prompt_delays, before = [], 0, [], _cpu_seconds(pid)
        everyone = [User(crowd, port, front, f"user {number}", TURNS, tokens) for number in range(users)]
        crowd.run(provider, everyone, answer_seconds, (TURNS + 1) * answer_seconds + 5)
        used, megabytes = _cpu_seconds(pid) - before, peak_megabytes(pid)
    is_whole, delays = crowd.whole == users * TURNS, (_p99(crowd.delays), _p99(provider.prompt_delays))
    return {
        "users": users,
        "is_carried": is_whole and max(delays) <= LATE_SECONDS,
        "is_whole": is_whole,
        "token_seconds": delays[0],
        "prompt_seconds": delays[1],
        "cpu_seconds": used / max(len(crowd.delays), 1),
        "megabytes": megabytes,
    }


@contextmanager
def _running(command: list[str], environment: dict[str, str], port: int) -> Iterator[int]:
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listens(port):
                expect(process.poll() is None and time.monotonic() < deadline, "the server did not start")
                time.sleep(0.05)
            yield process.pid
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_postgres() -> bool:
    """Whether a private server can be started, as the tests do."""
    if not (find_spec("psycopg") and find_spec("pytest")):
        return False
    from tests.support.postgres import find_binaries

    return find_binaries() is not None


@contextmanager
def _database() -> Iterator[str]:
    from tests.support.postgres import Postgres

    with Postgres(fsync=True) as postgres:
        yield postgres.create_database()


def _certify(directory: Path) -> ssl.SSLContext:
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out certificate"
    names = "-subj /CN=provider -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "certificate", directory / "key")
    return context


def _p99(delays: list[float]) -> float:
    return sorted(delays)[len(delays) * 99 // 100] if delays else 0


def _cpu_seconds(pid: int) -> float:
    """Linux numbers a process's CPU clock so."""
    return time.clock_gettime(~pid << 3 | 2)


if __name__ == "__main__":
    report(measure(**arguments()))
