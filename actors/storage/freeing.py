"""Which writes may use a full disk's reserve: deletions, and the stops that must come before them."""

from typing import Any

from tercet.actors.request import Request
from tercet.actors.session.machine import commands
from tercet.actors.storage.batch import Batch, DeleteSession, SetState
from tercet.actors.storage.delivery import Deliver
from tercet.actors.storage.upkeep.pruning import Deletion


def may_free(request: Request[Any]) -> bool:
    if isinstance(request, SetState):
        return request.value is None
    return isinstance(request, DeleteSession | Deletion | commands.Interrupt | Deliver)


def has_freed(request: Request[Any], batch: Batch) -> bool:
    """A delivery stops and deletes children, but it may as well bring new work."""
    return not isinstance(request, Deliver) or bool(batch.deleted) or any(each.stopped for each, _ in batch.committed)
