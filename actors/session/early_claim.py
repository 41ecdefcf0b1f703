"""The early claim: a prompt to a session at rest shares one commit, and so one fsync, with the start of its step.

The drain's first write is queued right behind the admission, before any drain exists, and is then handed to a new one.
It is an ordinary claim under the ordinary rules. If the admission is refused or asks for nothing, it changes nothing.
"""

from attrs import frozen

from tercet.actors.request import Reply
from tercet.actors.session.binding import bind
from tercet.actors.session.history import History
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.services import Services
from tercet.models.model import Model
from tercet.schema.errors import InvalidParams, Unavailable

_NO_HISTORY = History()


@frozen
class EarlyClaim:
    state: SessionState
    write: commands.Execute
    reply: Reply[SessionState]
    model: Model


def claim_early(services: Services, session_id: str) -> EarlyClaim | None:
    """For a session that has no drain. Whoever calls this must hand the claim to its actor."""
    recent = services.store.current(session_id)
    if recent is None or (state := recent.state).at_work:
        return None
    location = services.locations.get(state.directory, state.workspace)
    if (bound := location.agent(state.agent)) is None or services.locations.lack(state):
        return None
    try:
        binding = bind(services, location, bound, state, _NO_HISTORY)
        plan = binding.ready_plan(state)
        claim, node = commands.TakeClaim(state.log_id, services.limits.max_recoveries), services.placement.node
        write = commands.Execute(state.id, node, state.claim.epoch, services.first_write_id(), claim, plan, True)
        return EarlyClaim(state, write, services.store.submit(write), binding.model)
    except (InvalidParams, Unavailable):
        services.slots.release(session_id)
        return None
