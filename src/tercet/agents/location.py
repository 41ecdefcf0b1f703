"""A Location: what sessions in one directory and workspace run against. It is built once, and dropped when unused."""

import os
import weakref
from collections.abc import Callable, Sequence

from attrs import frozen

from tercet.agents.agent import Agent
from tercet.agents.toolbox import Toolbox
from tercet.context.builtin import builtin_context
from tercet.context.registry import ContextRegistry
from tercet.models.model import Model
from tercet.models.resolver import Models
from tercet.schema.errors import InvalidParams
from tercet.tools.delegation import delegate_of
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.remote import RemoteWorkspace
from tercet.workspace.workspace import Workspace

KEPT_LOCATIONS = 64


@frozen
class BoundAgent:
    """An agent with its tools and context sources in one Location."""

    agent: Agent
    toolbox: Toolbox
    context: ContextRegistry


class Location:
    def __init__(self, agents: dict[str, Agent], files: Workspace) -> None:
        self.files = files
        self._agents = agents
        self._bound: dict[str, BoundAgent] = {}

    def is_here(self) -> bool:
        """Whether this process can reach the files. Among several nodes, only one that can executes the session."""
        if isinstance(self.files, RemoteWorkspace):
            return self.files.is_connected
        return not isinstance(self.files, LocalWorkspace) or os.path.isdir(self.files.directory)

    def agent(self, name: str) -> BoundAgent | None:
        if name not in self._bound and (agent := self._agents.get(name)):
            default_sources = builtin_context if agent.uses_workspace else ()
            context = ContextRegistry(default_sources if agent.context is None else agent.context)
            self._bound[name] = BoundAgent(agent, Toolbox(agent, self.files), context)
        return self._bound.get(name)


class Locations:
    """The agents and models of a runtime, and its Locations. The first agent is the default."""

    def __init__(
        self,
        agents: Sequence[Agent],
        models: Models,
        default_model: str | Model,
        open_workspace: Callable[[str, str | None], Workspace],
    ) -> None:
        self.offered = tuple({agent.name: None for agent in agents})
        """The names of those that were given, as against the subagents that come with them."""
        self.agents = with_subagents(agents)
        if len(self.offered) < len(agents):
            raise InvalidParams("two agents have the same name: give each its own, with Agent(name=...)")
        self._models, self._default_model, self._open_workspace = models, default_model, open_workspace
        given = [default_model, *(agent.model for agent in self.agents.values())]
        self._objects = {model.name: model for model in given if model is not None and not isinstance(model, str)}
        self._in_use: weakref.WeakValueDictionary[tuple[str, str | None], Location] = weakref.WeakValueDictionary()
        self._recent: dict[tuple[str, str | None], Location] = {}

    def get(self, directory: str, workspace: str | None) -> Location:
        key = (directory, workspace)
        location = self._recent.pop(key, None) or self._in_use.get(key)
        if location is None:
            location = self._in_use[key] = Location(self.agents, self._open_workspace(directory, workspace))
        self._recent[key] = location
        if len(self._recent) > KEPT_LOCATIONS:
            del self._recent[next(iter(self._recent))]
        return location

    def agent(self, name: str | None) -> Agent:
        if name is None:
            return next(iter(self.agents.values()))
        if not isinstance(name, str) or name not in self.agents:
            raise InvalidParams(f"agent must be one of {', '.join(self.agents)}, not {name!r:.60}")
        return self.agents[name]

    def model(self, agent: Agent, pinned: str | None) -> Model:
        """The model that a session chose, or else its agent's. Raises `InvalidParams` if that cannot be used."""
        if pinned is not None:
            return self._objects[pinned] if pinned in self._objects else self._models.resolve(pinned)
        model = self._default_model if agent.model is None else agent.model
        return self._models.resolve(model) if isinstance(model, str) else model

    def close(self) -> None:
        for location in list(self._in_use.values()):
            if isinstance(location.files, LocalWorkspace):
                location.files.close()
        self._recent.clear()


def with_subagents(agents: Sequence[Agent]) -> dict[str, Agent]:
    found = {agent.name: agent for agent in agents}
    unvisited = list(agents)
    while unvisited:
        for child in map(delegate_of, unvisited.pop().tools):
            if isinstance(child, Agent) and child.name not in found:
                found[child.name] = child
                unvisited.append(child)
            elif isinstance(child, Agent) and found[child.name] is not child:
                raise InvalidParams(
                    f"a subagent has the name of another agent, {child.name!r}: give it its own, with Agent(name=...)"
                )
    return found
