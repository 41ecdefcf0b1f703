"""A Location: what sessions in one directory and workspace run against. It is built once, and dropped when unused."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from attrs import frozen

from tercet.agents import hooks
from tercet.agents.agent import Agent, with_inherited_sandboxes
from tercet.agents.setups import Offer, Remembering, Setup, is_address
from tercet.agents.toolbox import Toolbox
from tercet.context.registry import ContextRegistry
from tercet.models.fallback import Fallback, Rotation
from tercet.models.model import Model
from tercet.models.provided import ProvidedModel
from tercet.models.resolver import Models
from tercet.schema.errors import InvalidParams
from tercet.schema.redaction import Redactor
from tercet.tools.delegation import delegate_of
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import Workspace

KEPT_LOCATIONS = 64
KEPT_OFFERS = 1024
NOWHERE = "/nonexistent"
"""The directory of a session that has no local files. Its forks and children inherit that."""


@frozen
class BoundAgent:
    """An agent with its tools and context sources in one Location."""

    agent: Agent
    toolbox: Toolbox
    context: ContextRegistry
    around_step: tuple[hooks.Around, ...]
    has_context: bool


class Location:
    def __init__(
        self, agents: dict[str, Agent], files: Workspace, outer_hooks: Sequence[object], redactor: Redactor
    ) -> None:
        self.files = files
        self._agents, self._outer_hooks, self._redactor = agents, outer_hooks, redactor
        self._bound: dict[str, BoundAgent] = {}

    def is_here(self) -> bool:
        """Whether this process can reach the files. Among several nodes, only one that can executes the session."""
        return self.files.is_reachable

    def adapt(self, agents: dict[str, Agent], files: Workspace) -> None:
        """Its sessions run with these from now on, for as long as the caller keeps this Location."""
        self._agents, self.files, self._bound = agents, files, {}

    def agent(self, name: str) -> BoundAgent | None:
        if name not in self._bound and (agent := self._agents.get(name)):
            context = ContextRegistry(agent._sources, self._redactor)
            every = (*self._outer_hooks, *agent.hooks)
            toolbox = Toolbox(agent, self.files, hooks.methods_of(every, "around_call"), self._redactor)
            around_step = hooks.methods_of(every, "around_step")
            self._bound[name] = BoundAgent(agent, toolbox, context, around_step, bool(context))
        return self._bound.get(name)


class Locations:
    """The agents and models of a runtime, and its Locations. The first agent is the default."""

    def __init__(
        self,
        agents: Sequence[Agent],
        models: Models,
        default_model: str | Model | Fallback,
        open_workspace: Callable[[str, str | None], Workspace],
        outer_hooks: Sequence[object],
        redactor: Redactor,
        options: Mapping[str, str],
        *,
        has_base_url: bool,
        is_demo_unasked: bool,
    ) -> None:
        """`options` are those that sessions are to remember, apart from their models' addresses."""
        self._options, self._has_base_url, self._is_demo_unasked = options, has_base_url, is_demo_unasked
        self._served: dict[str, Setup | None] = {}
        """By agent, a setup that is known to lack nothing."""
        self._offers = functools.lru_cache(KEPT_OFFERS)(self._make_offer)
        self.models, self.redactor, self._outer_hooks = models, redactor, outer_hooks
        self.offered = tuple({agent.name: None for agent in agents})
        """The names of those that were given, as against the subagents that come with them."""
        self.for_users = tuple(each.name for each in agents if each is agents[0] or each.for_users)
        self.agents = with_inherited_sandboxes(with_subagents(agents))
        if len(self.offered) < len(agents):
            raise InvalidParams("two agents have the same name: give each its own, with Agent(name=...)")
        self._default_model, self._open_workspace = default_model, open_workspace
        given = [default_model, *(agent.model for agent in self.agents.values())]
        given = [each for model in given for each in (model._models if isinstance(model, Fallback) else (model,))]
        objects = [model for model in given if not isinstance(model, str | Fallback | None)]
        self._objects = {model.name: model for model in objects}
        self._rotations: dict[Fallback, Rotation] = {}
        self.key_variables = [
            model.settings.api_key_env
            for model in objects
            if isinstance(model, ProvidedModel) and model.settings.api_key_env
        ]
        self._in_use: weakref.WeakValueDictionary[tuple[str, str | None], Location] = weakref.WeakValueDictionary()
        self.get = lru_cache(KEPT_LOCATIONS)(self._locate)

    def _locate(self, directory: str, workspace: str | None) -> Location:
        if (location := self._in_use.get(key := (directory, workspace))) is None:
            files = self._open_workspace(directory, workspace)
            location = self._in_use[key] = Location(self.agents, files, self._outer_hooks, self.redactor)
        return location

    def agent(self, name: str | None) -> Agent:
        if name is None:
            return next(iter(self.agents.values()))
        if not isinstance(name, str) or name not in self.agents:
            raise InvalidParams(f"agent must be one of {', '.join(self.agents)}, not {name!r:.60}")
        return self.agents[name]

    def model(self, agent: Agent, pinned: str | None) -> Model:
        """The model that a session chose, or else its agent's. Raises `InvalidParams` if that cannot be used."""
        found = self.choice(agent, pinned)
        return found.models[0] if isinstance(found, Rotation) else found

    def choice(self, agent: Agent, pinned: str | None) -> Model | Rotation:
        """As `model`, with all the models of a `Fallback`."""
        if pinned is not None:
            return self._resolve(self._objects.get(pinned, pinned))
        model = self._default_model if agent.model is None else agent.model
        if not isinstance(model, Fallback):
            return self._resolve(model)
        if model not in self._rotations:
            self._rotations[model] = Rotation([self._resolve(each) for each in model._models])
        return self._rotations[model]

    def lack(self, session: Remembering) -> str | None:
        """What the session ran with and this process does not have, with the remedy."""
        if not session.model_pinned and self._served.get(session.agent, False) == session.setup:
            return None
        if session.agent not in self.agents:
            return f"it uses the agent {session.agent!r}, which is not here: add it, or update the session's agent"
        offer = self.offer(session.agent, pinned := session.pinned_model)
        if session.setup and session.setup != offer.setup:
            remembered = dict(session.setup)
            if not self.agents[session.agent].uses_workspace:
                remembered.pop("sandbox", None)
            if session.workspace is not None or session.directory == NOWHERE:
                remembered.pop("no_local_workspace", None)
            if lack := offer.lack(remembered):
                return lack
        if self._is_demo_unasked and session.model != "demo" and not (pinned or self.agents[session.agent].model):
            return f"it last ran {session.model}: pass --model {session.model}, or another model"
        if not (pinned or self._is_demo_unasked) and session.setup == offer.setup:
            self._served[session.agent] = session.setup
        return None

    def setup_after(self, session: Remembering, agent: str | None, model: str | None) -> Setup:
        """An operator who names an agent accepts this process's rules, and one who names a model its address."""
        now = self.offer(agent or session.agent, model or session.pinned_model).setup

        def is_renewed(option: str) -> bool:
            return (model if is_address(option) else agent) is not None

        kept = {option: source for option, source in (session.setup or {}).items() if not is_renewed(option)}
        return kept | {option: source for option, source in now.items() if is_renewed(option)}

    def offer(self, agent: str, pinned: str | None) -> Offer:
        try:
            return self._offers(agent, pinned)
        except InvalidParams:  # Nothing can be sent, and a step says why.
            return Offer.of(self._options_of(agent), self._has_base_url, ())

    def _make_offer(self, agent: str, pinned: str | None) -> Offer:
        found = self.choice(self.agent(agent), pinned)
        models = found.models if isinstance(found, Rotation) else [found]
        return Offer.of(self._options_of(agent), self._has_base_url, models)

    def _options_of(self, agent: str) -> Mapping[str, str]:
        is_confined = agent in self.agents and self.agents[agent].sandbox
        return {**self._options, "sandbox": "on"} if is_confined else self._options

    def _resolve(self, model: str | Model) -> Model:
        if isinstance(model, str):
            return self.models.resolve(model)
        return self.models.adopt(model.settings) if type(model) is ProvidedModel else model

    def close(self) -> None:
        for location in list(self._in_use.values()):
            if isinstance(location.files, LocalWorkspace):
                location.files.close()
        self.get.cache_clear()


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
