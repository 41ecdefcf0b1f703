"""A runtime's settings."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from attrs import field, frozen

from tercet.actors.storage.engines.database import SqlDriver
from tercet.actors.storage.placement import Executes
from tercet.agents.agent import Agent
from tercet.models.fallback import Fallback
from tercet.models.model import Model
from tercet.models.resolver import ModelSettings
from tercet.schema.arguments import check_flag, check_integer
from tercet.schema.errors import InvalidParams
from tercet.schema.owners import OwnerLimits, check_limits

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


class Options(TypedDict, total=False):
    """The keyword arguments of `open_runtime` and `run_runtime`."""

    database: str | SqlDriver | None
    directory: str | os.PathLike[str] | None
    local_workspace: bool
    model: str | Model | Fallback
    models: Mapping[str, ModelSettings]
    base_url: str | None
    context_window: int | None
    max_recoveries: int
    grace_seconds: float
    lease_seconds: float
    stall_timeout_seconds: float
    max_prompt_bytes: int
    max_pending_inputs: int
    max_json_depth: int
    tracer_provider: "TracerProvider | None"
    max_concurrent_steps: int
    deps: object
    redact: Callable[[str], str] | None
    api_key_env: str | None
    owner_limits: OwnerLimits | None


@frozen(kw_only=True)
class Settings:
    data: Path
    agents: tuple[Agent, ...] = field(factory=lambda: (Agent(),))
    database: str | SqlDriver | None = field(default=None, repr=False)
    directory: str | os.PathLike[str] | None = None
    local_workspace: bool = True
    model: str | Model | Fallback | None = None
    models: Mapping[str, ModelSettings] = field(factory=dict)
    base_url: str | None = None
    api_key_env: str | None = None
    context_window: int | None = None
    max_recoveries: int = 5
    grace_seconds: float = 20
    lease_seconds: float = 10
    stall_timeout_seconds: float = 120
    max_prompt_bytes: int = 2**20
    max_pending_inputs: int = 1000
    max_json_depth: int = 64
    max_concurrent_steps: int = 1000
    deps: object = field(default=None, repr=False)
    redact: Callable[[str], str] | None = None
    tracer_provider: "TracerProvider | None" = None
    owner_limits: OwnerLimits | None = None

    # Not offered to hosts.
    executes: Executes = "all"
    creates: bool = True
    """Whether an empty database may be set up."""
    configuration: tuple[str, ...] = ()
    """The files that the agents and their rules came from. An agent must ask before it changes one."""
    sources: Mapping[str, str] = field(factory=dict)
    """Where the agents came from, under `app`, and their rules, under `config`."""
    allows_demo: bool = True
    """Whether `demo` stands in for a model that nobody has named. It does not for a host's own agents."""
    lock_wait_seconds: float = 5
    seed: int | None = None
    """Makes jitter repeatable."""

    @property
    def remembered(self) -> dict[str, str]:
        """The options that a session does not go on without."""
        switches = {"redact": self.redact is not None, "no_local_workspace": not self.local_workspace}
        return {**self.sources, **{name: "" for name, is_on in switches.items() if is_on}}

    def __attrs_post_init__(self) -> None:
        check_integer(self.max_recoveries, "max_recoveries", 0)
        check_integer(self.max_prompt_bytes, "max_prompt_bytes", 1)
        check_integer(self.max_pending_inputs, "max_pending_inputs", 1)
        check_integer(self.max_json_depth, "max_json_depth", 4, 200)
        check_integer(self.max_concurrent_steps, "max_concurrent_steps", 1)
        check_limits(self.owner_limits, "owner_limits")
        check_flag(self.local_workspace, "local_workspace")
        if self.context_window is not None:
            check_integer(self.context_window, "context_window", 1)
        for name, least in (("grace_seconds", 0), ("lease_seconds", 0.5), ("stall_timeout_seconds", 0.001)):
            seconds = getattr(self, name)
            if type(seconds) not in (int, float) or not least <= seconds < math.inf:
                raise InvalidParams(f"{name} must be a number of at least {least}, not {seconds!r:.60}")
        if not isinstance(self.base_url, str | None):
            raise InvalidParams(f"base_url must be a string, not {self.base_url!r:.60}")
        if not isinstance(self.directory, str | os.PathLike | None):
            raise InvalidParams(f"directory must be a path, not {self.directory!r:.60}")
        if not isinstance(self.models, Mapping) or not all(isinstance(m, ModelSettings) for m in self.models.values()):
            raise InvalidParams(f"models must map names to ModelSettings values, not {self.models!r:.60}")
        if self.tracer_provider is not None and not hasattr(self.tracer_provider, "get_tracer"):
            raise InvalidParams(f"tracer_provider must be from OpenTelemetry, not {self.tracer_provider!r:.60}")
        if self.redact is not None and (not callable(self.redact) or inspect.iscoroutinefunction(self.redact)):
            raise InvalidParams(f"redact must be a plain function from text to text, not {self.redact!r:.60}")
        if not isinstance(self.model, str | Fallback | None) and not hasattr(self.model, "stream"):
            raise InvalidParams(f"model must be a string such as 'openai/NAME' or a Model, not {self.model!r:.60}")
        if not isinstance(self.database, str | None) and not hasattr(self.database, "transaction"):
            raise InvalidParams(
                f"database must be a PostgreSQL URL or a SqlDriver, not a {type(self.database).__name__}"
            )


def make_settings(data: str | os.PathLike[str], agents: Sequence[Agent] | None, options: Options) -> Settings:
    """Checks what a host passed."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidParams(f"unknown option {min(unknown)!r} (known: {', '.join(Options.__annotations__)})")
    if not isinstance(data, str | os.PathLike) or not os.fspath(data) or "\0" in os.fspath(data):
        raise InvalidParams(f"data must be the path of a directory, not {data!r:.60}")
    if agents is not None and not (isinstance(agents, Sequence) and all(isinstance(agent, Agent) for agent in agents)):
        raise InvalidParams(f"agents must be a list of Agent values, not {agents!r:.60}")
    path = Path(data).expanduser().absolute()
    if not agents:
        return Settings(data=path, **options)
    return Settings(data=path, agents=tuple(agents), sources={"app": "a program"}, allows_demo=False, **options)
