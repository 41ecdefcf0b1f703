"""The peers, each installed in an environment of its own under the user's cache."""

import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from attrs import frozen
from platformdirs import user_cache_path

from benchmarks.launch import BenchmarkError


@frozen
class Peer:
    name: str
    title: str
    packages: tuple[str, ...]
    shares: str = ""
    """The peer whose environment it uses."""

    @property
    def home(self) -> Path:
        return user_cache_path("tercet-peers") / (self.shares or self.name)

    @property
    def python(self) -> str:
        return str(self.home / "bin" / "python")

    @property
    def module(self) -> str:
        return f"benchmarks.peers.on_{self.name}"

    def install(self) -> None:
        """Installs the latest release, once. Deleting `home` upgrades it."""
        if (self.home / "ready").exists():
            return
        print(f"Installing {self.title} in {self.home}", file=sys.stderr)
        create = [sys.executable, "-m", "venv", "--clear", str(self.home)]
        fill = [self.python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *self.packages]
        if subprocess.call(create) or subprocess.call(fill):
            raise BenchmarkError(f"could not install {self.title}: mend the error above, or use --no-peers")
        (self.home / "ready").touch()

    @property
    def libraries(self) -> str:
        return str(next(self.home.glob("lib/*/site-packages")))

    def versions(self) -> list[str]:
        names, path = [name.partition("[")[0] for name in self.packages], [self.libraries]
        return [f"{name} {found.version}" for name in names for found in distributions(name=name, path=path)]


PI_DURABLE = Peer("pi_durable", "pi-durable", ("pi-durable-python",))
AGENT_PEERS = (
    Peer("langgraph", "LangGraph", ("langgraph", "langgraph-checkpoint-sqlite")),
    Peer("dbos", "DBOS", ("dbos",)),
    Peer("openai_agents", "OpenAI Agents SDK", ("openai-agents",)),
    PI_DURABLE,
)
STREAMING_PEERS = (
    Peer("langgraph_http", "LangGraph", ("langgraph", "langgraph-checkpoint-sqlite", "langchain-openai")),
    Peer("openai_agents_http", "OpenAI Agents SDK", ("openai-agents",), "openai_agents"),
)
_WEB = ("fastapi", "uvicorn[standard]")
LIVE_PEERS = (
    Peer("live_openai_agents", "OpenAI Agents SDK", ("openai-agents", *_WEB)),
    Peer("live_langgraph", "LangGraph", ("langchain", "langchain-openai", "langgraph-checkpoint-sqlite", *_WEB)),
    Peer("live_pydantic_ai", "Pydantic AI", ("pydantic-ai-slim[openai]", *_WEB)),
)
FASTAPI = Peer("fastapi", "FastAPI", _WEB)
"""No peer, but the host that Tercet is mounted in."""
DBOS_STEPS = Peer("dbos_steps", "DBOS", ("dbos",), "dbos")
DBOS_QUEUE = Peer("dbos_queue", "DBOS", ("dbos",), "dbos")
PYKKA = Peer("pykka", "Pykka", ("pykka",))
