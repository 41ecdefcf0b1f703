"""Real `tercet` processes, with a home, a working directory and a store of their own under one folder:

    with Server(tmp_path, "--app", "app.py:agent") as server:
        async with tercet.connect(server.url, token=server.token) as client:
            ...
            server.kill()
            server.start()  # the same store, port and token
        assert server.run("check").returncode == 0

The methods block, so call them through `trio.to_thread.run_sync` if the test's own tasks must go on meanwhile.
"""

import os
import re
import signal
import subprocess
import sys
import time

TERCET = (sys.executable, "-m", "tercet")
TOKEN = "test-token"
TIMEOUT_SECONDS = 60


def until(condition, seconds=TIMEOUT_SECONDS):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


class Server:
    """`tercet serve` on loopback. Servers that share `folder` and differ in `name` share only the working directory.

    With `token=None` the server generates one. `environment` adds variables to an otherwise bare environment.
    """

    def __init__(self, folder, *options, name="data", token=TOKEN, environment=None):
        self.data, self.work, self.home = folder / name, folder / "work", folder / "home"
        self.work.mkdir(parents=True, exist_ok=True)
        self.home.mkdir(exist_ok=True)
        self.options, self.token = options, token
        self.process = self.url = None
        self.port = 0
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "LANG": "C.UTF-8"} | (environment or {})
        self._generates_token = token is None
        self._output, self._log = folder / f"{name}.out", folder / f"{name}.log"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        print(self.log[-4000:])

    @property
    def output(self):
        """The standard output of the latest start."""
        return self._output.read_text()

    @property
    def log(self):
        """The standard error of every start."""
        return self._log.read_text() if self._log.exists() else ""

    @property
    def http_url(self):
        return "http" + self.url.removeprefix("ws")

    def spawn(self, *options):
        """Starts the process, and does not wait for it. `options` come after the constructor's, and so win."""
        assert self.process is None or self.process.poll() is not None, "the server is still running"
        token = () if self._generates_token else ("--token", self.token)
        arguments = ("serve", "--data", self.data, "--port", self.port, *token, *self.options, *options)
        with self._output.open("w") as output, self._log.open("a") as log:
            self.process = self.popen(*arguments, stdout=output, stderr=log)
        return self

    def wait_ready(self):
        def announced():
            assert self.process.poll() is None, f"tercet serve ended with {self.process.returncode}:\n{self.log}"
            return re.search(r"listening on (wss?://\S+:(\d+))\nconsole at \S+\n", self.output)

        try:
            self.url, port = until(announced).groups()
        except BaseException:
            self.kill()
            raise
        self.port = int(port)
        if self._generates_token:
            self.token = self.run("token", "--data", self.data).stdout.strip().partition("#")[2]
        return self

    def start(self, *options):
        return self.spawn(*options).wait_ready()

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        """The exit status."""
        return self.process.wait(TIMEOUT_SECONDS)

    def stop(self):
        """Asks for a handover, and returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.wait()

    def popen(self, *arguments, **keywords):
        """Starts any `tercet` command in this server's working directory and environment."""
        keywords = {"cwd": self.work, "env": self.environment, "stdin": subprocess.DEVNULL, **keywords}
        return subprocess.Popen([*TERCET, *map(str, arguments)], **keywords)

    def run(self, command, *arguments, input="", environment=None):
        """Runs another command on this server's `--data`, whether or not the server is running."""
        return subprocess.run(
            [*TERCET, command, "--data", str(self.data), *map(str, arguments)],
            cwd=self.work,
            env=self.environment | (environment or {}),
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_SECONDS,
        )
