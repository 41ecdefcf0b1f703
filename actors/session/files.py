"""What a session knows of the files that it works on, as one of its calls asks for it."""

from collections.abc import Sequence

from attrs import frozen

from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import file_changes
from tercet.actors.storage.store import Store
from tercet.schema.calls import FileChange


@frozen
class SessionFiles:
    _store: Store
    _state: SessionState
    _call_id: str

    async def versions(self, path: str) -> Sequence[FileChange]:
        """Oldest first, and only since the last revert, which may have taken a read out of the history."""
        state = self._state
        return [
            change
            for seq, call_id, change in await self._store.scan(file_changes.of_path, state.id, path, state.revert_seq)
            if (call_id == self._call_id if change.by == "request" else _is_known(change, seq < state.message_seq))
        ]

    async def edited(self) -> tuple[str, ...]:
        return await self._store.scan(file_changes.edited, self._state.id)


def _is_known(change: FileChange, is_of_earlier_step: bool) -> bool:
    """The model has yet to see a read of its present step."""
    return is_of_earlier_step or change.before != change.after
