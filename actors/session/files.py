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
        state = self._state
        return await self._store.scan(file_changes.of_path, state.id, path, state.message_seq)
