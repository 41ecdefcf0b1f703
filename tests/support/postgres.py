"""A real, private PostgreSQL on loopback, with a standby or a pooler, run from this machine's binaries."""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

START_TIMEOUT_SECONDS = 60
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "max_connections": "200",
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",
}


def find_binaries():
    """The folder of `initdb` and `postgres`, or `None`."""
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    return next((path.parent for path in on_path + installed[::-1] if path.with_name("postgres").exists()), None)


def require_postgres():
    """Skips the test if PostgreSQL cannot run here, or fails it with TERCET_TEST_POSTGRES=required."""
    if find_binaries() and find_spec("psycopg"):
        return
    _lack("PostgreSQL is not installed" if not find_binaries() else "psycopg is not installed")


def _lack(reason):
    if os.environ.get("TERCET_TEST_POSTGRES") == "required":
        pytest.fail(f"{reason}, and TERCET_TEST_POSTGRES=required", pytrace=False)
    pytest.skip(reason)


class Postgres:
    """`with Postgres() as server` starts one in a scratch folder. It keeps its port and data across restarts.

    Every method blocks, so call it in a thread while a runtime shares the event loop. Without `fsync`, commits outlive
    a crash of the server but not of the machine.
    """

    def __init__(self, *, fsync=False, standby_of=None):
        self._binaries, self._fsync, self._primary = find_binaries(), fsync, standby_of
        self._password = standby_of._password if standby_of else secrets.token_hex(12)
        self._numbers = itertools.count(1)
        self._process = None
        self._as_user = {}

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="tercet-postgres-"))
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def url(self, database="postgres"):
        return f"postgresql://tercet:{self._password}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Returns the URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement, url=None):
        """Runs one statement on a connection of its own, and returns its rows."""
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def start(self):
        """Returns once the server takes connections. It does nothing if the server is running."""
        import psycopg

        if self.running:
            return
        settings = {**SETTINGS, "port": self.port, "fsync": "on" if self._fsync else "off"}
        command = [self._binaries / "postgres", "-D", "data", *(f"--{key}={value}" for key, value in settings.items())]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._as_user)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.running and time.monotonic() < deadline:
            try:
                self.execute("SELECT 1")
                return
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{(self._folder / 'log').read_text()[-2000:]}")

    def stop(self):
        """Cuts every connection and shuts down cleanly."""
        self._end(signal.SIGINT)

    def crash(self):
        """Ends the server with no checkpoint, so that its next start replays the write-ahead log."""
        self._end(signal.SIGQUIT)

    def restart(self):
        self.stop()
        self.start()

    def follow(self, primary):
        """Starts again from a copy of `primary`, as its standby. From then on, its commits wait for this server."""
        self.crash()
        shutil.rmtree(self._folder / "data", ignore_errors=True)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        self._run("pg_basebackup", "--dbname", primary.url(), "--pgdata=data", *options)
        self.start()
        primary.wait_for_standbys("*")
        _until(lambda: primary.execute("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def wait_for_standbys(self, names):
        self.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        self.execute("SELECT pg_reload_conf()")

    def promote(self):
        self.wait_for_standbys("")
        assert self.execute("SELECT pg_promote()") == [(True,)]

    @contextlib.contextmanager
    def pooler(self, mode, size):
        """Runs PgBouncer in front of this server. Gives a function from a URL of the server to one of the pooler."""
        if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
            _lack("PgBouncer is not installed")
        port = _free_port()
        (self._folder / "users.txt").write_text(f'"tercet" "{self._password}"\n')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = md5\nauth_file = users.txt\npool_mode = {mode}\ndefault_pool_size = {size}\n"
        )
        with open(self._folder / "log", "ab") as log:
            process = subprocess.Popen([program, "pgbouncer.ini"], cwd=self._folder, stderr=log, **self._as_user)
        try:
            _until(lambda: _is_listening(port))
            yield lambda url: url.replace(f":{self.port}/", f":{port}/")
        finally:
            process.kill()
            process.wait()

    def _end(self, how):
        if self.running:
            self._process.send_signal(how)
            self._process.wait(START_TIMEOUT_SECONDS)

    def _initialise(self):
        (self._folder / "password").write_text(self._password)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            self._as_user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, user.pw_uid, user.pw_gid)
        self.port = _free_port()
        if self._primary:
            self.follow(self._primary)
            return
        options = [
            "--username=tercet",
            "--pwfile=password",
            "--auth=md5",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        ]
        self._run("initdb", *options, "data")

    def _run(self, program, *arguments):
        command = [self._binaries / program, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._as_user)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")


def either_of(url, primary, standby):
    """The URL of a database on `primary`, with both servers as its hosts."""
    return url.replace(f":{primary.port}/", f":{primary.port},127.0.0.1:{standby.port}/")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _until(condition):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited for {START_TIMEOUT_SECONDS} s")
        time.sleep(0.02)
