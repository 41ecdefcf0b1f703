"""A session joined to its agent and model in its Location: what a step or a compaction runs with."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from attrs import evolve, frozen

from tercet.actors.session import compaction
from tercet.actors.session.files import SessionFiles
from tercet.actors.session.history import History
from tercet.actors.session.machine.commands import Plan
from tercet.actors.session.machine.remembered import GRANTS_NAMESPACE, grants_key
from tercet.actors.session.machine.state import OpenCall, Pending, SessionState
from tercet.actors.session.services import Services
from tercet.actors.session.slots import Line
from tercet.actors.storage import queries
from tercet.agents.location import BoundAgent, Location
from tercet.agents.toolbox import Toolbox
from tercet.context.source import ContextScope
from tercet.models.fallback import Attempts, Rotation
from tercet.models.model import Model, ToolSpec, output_limit_of, price_of, window_of
from tercet.schema import events
from tercet.schema.calls import FileChange
from tercet.schema.ids import MessageId
from tercet.schema.json import copy_json
from tercet.schema.money import Quote
from tercet.tools.durable import Durable
from tercet.tools.tool import ToolContext


@frozen(slots=False)
class Binding:
    services: Services
    location: Location
    bound: BoundAgent
    model: Model
    pinned_model: str | None
    history: History
    attempts: Attempts | None
    """If `model` is one of a `Fallback`."""
    line: Line

    def with_next_model(self) -> "Binding":
        """The same binding, with the model of its `Fallback` that is to be tried next."""
        model = self.model if self.attempts is None else self.attempts.next_model()
        return evolve(self, model=model, line=self.services.slots.lines.of(model))

    def quote(self, input_tokens: int) -> Quote:
        """An estimate may pass the window, which no request that is billed can."""
        input_tokens = min(input_tokens, window_of(self.model) or input_tokens)
        return Quote(self.model.name, input_tokens, output_limit_of(self.model), price_of(self.model, input_tokens))

    def fits(self, state: SessionState) -> bool:
        return self.bound.agent.name == state.agent and self.pinned_model == state.pinned_model

    def plan(self, context: events.ContextUpdated | None) -> Plan:
        agent = self.bound.agent
        pinned, id = self.pinned_model, MessageId.create()
        setup = self.services.locations.offer(agent.name, pinned).setup
        has_other = self.attempts is not None and self.attempts.has_other(self.model)
        return Plan(agent.name, pinned, self.model.name, agent.max_steps, id, context, setup, has_other)

    def system(self) -> str:
        instructions, baseline = self.bound.agent.instructions, self.history.baseline
        return f"{instructions}\n\n{baseline}" if instructions and baseline else instructions or baseline

    async def read_history(self, state: SessionState) -> None:
        store, can_read = self.services.store, self.bound.toolbox.can_read
        await self.history.refresh(store, state, self.model.name, can_read)

    def sizes(self, state: SessionState, tools: tuple[ToolSpec, ...]) -> compaction.Sizes:
        counted_after = max(state.compaction_seq, self.history.withheld_seq)
        return compaction.Sizes(self.history, self.system(), tools, counted_after, window_of(self.model))

    async def observe_context(self, state: SessionState, *, rebase: bool = False) -> events.ContextUpdated | None:
        """What the model has yet to be told. Raises `Unavailable` if a source fails before the first step."""
        if not (self.bound.has_context or state.context_seq):
            return None
        store = self.services.store
        previous = await store.patiently(lambda: self.history.context_values(store, state))
        # Sources are read before the step promotes its inputs, and are read for those.
        known = await host_context(self.services, self.history, state, () if rebase else state.next_inputs())
        scope = ContextScope(state.id, state.directory, state.workspace, _files=self.bound.toolbox.workspace, **known)
        change = await self.bound.context.observe(scope, previous, rebase=rebase)
        if change is None:
            return None
        message_id = MessageId.create() if change.text else None
        return events.ContextUpdated(change.values, change.baseline, message_id, change.text)


def bind(services: Services, location: Location, bound: BoundAgent, state: SessionState, history: History) -> Binding:
    """Raises `InvalidParams` if the session's model cannot be used here."""
    model, attempts = services.locations.choice(bound.agent, state.pinned_model), None
    if isinstance(model, Rotation):
        attempts = Attempts(model, lambda each: services.slots.lines.of(each).closed_seconds())
        model = attempts.next_model()
    return Binding(
        services, location, bound, model, state.pinned_model, history, attempts, services.slots.lines.of(model)
    )


async def host_context(
    services: Services, history: History, state: SessionState, promoting: Sequence[Pending] = ()
) -> dict[str, Any]:
    """The fields of `HostContext`, and `state`."""
    host, own, overlay = services.host(), None, None
    if (state.metadata_seq or promoting) and (prompt := await latest_prompt(services, history, state, promoting)):
        own, overlay = prompt.metadata, None if prompt.from_user else prompt.metadata
    return {
        "agent": state.step_agent or state.agent,
        "owner": state.owned_by,
        "metadata": copy_json((state.metadata or {}) | (overlay or {})) if state.metadata or overlay else {},
        "prompt_metadata": copy_json(own) if own else {},
        "deps": host.deps,
        "sessions": host.sessions,
        "state": host.state,
    }


async def latest_prompt(
    services: Services, history: History, state: SessionState, promoting: Sequence[Pending] = ()
) -> events.PromptAdmitted | None:
    """The prompt that was promoted last, counting `promoting`. It is read only if it has metadata or tools."""
    seq = state.metadata_seq_after(promoting)
    return await services.store.patiently(lambda: history.prompt_at(services.store, state, seq)) if seq else None


async def toolbox_of(services: Services, history: History, bound: BoundAgent, state: SessionState) -> Toolbox:
    """The agent's, with the tools that the latest prompt has declared."""
    prompt = await latest_prompt(services, history, state) if state.metadata_seq else None
    return bound.toolbox.with_declared(prompt.tools) if prompt and prompt.tools else bound.toolbox


async def context_of(
    services: Services,
    history: History,
    state: SessionState,
    call: OpenCall | str,
    durable: Durable | None = None,
    show: Callable[[str], None] | None = None,
    keep: Callable[[FileChange], None] | None = None,
) -> ToolContext:
    """For an open call, or for the id of one that is being judged."""
    call = OpenCall(call, "ready", call) if isinstance(call, str) else call
    return ToolContext(
        session_id=state.id,
        call_id=call.id,
        idempotency_key=call.idempotency_key,
        epoch=state.claim.epoch,
        repeats=call.repeats,
        _stored_output=lambda call_id: services.store.scan(queries.any_output, state.id, call_id),
        _files=SessionFiles(services.store, state, call.id),
        _commands=lambda: services.background.for_call(state, call.id),
        _has_shown=history.has_shown,
        _durable=durable,
        _show=show,
        _keep=keep,
        **await host_context(services, history, state),
    )


def grants(services: Services, state: SessionState, tool: str) -> Collection[str]:
    """The resources that `always` has allowed for a tool in this session's Location."""
    return services.store.entry_nowait(GRANTS_NAMESPACE, grants_key(state, tool), optional=True).value or ()
