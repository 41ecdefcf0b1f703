"""What the writer's latest commits did to one session. It spares a warm turn every read of SQL."""

from tercet.actors.session.machine import outcome
from tercet.actors.session.machine.fold import Change, user_message
from tercet.actors.session.machine.state import SessionState
from tercet.schema import events
from tercet.schema.messages import Message
from tercet.schema.values import Outcome

MAX_MESSAGES = 32
MAX_INPUTS = 8
MAX_PROMPT_CHARACTERS = 8192


class Recent:
    __slots__ = ("_after", "_messages", "_prompts", "_step_seq", "outcomes", "row", "state")

    def __init__(self, first: Change) -> None:
        self.state = first.state
        self.row: str | None = None
        """The text that `state` is stored as."""
        self.outcomes: dict[str, Outcome | None] = {}
        """Of the latest promoted inputs. `None` is one that is still to come."""
        self._after = self._step_seq = first.state.seq - len(first.events)
        self._messages: dict[int, Message] = {}
        """Every message after `_after`. They reach back one step at most, which is all that a drain has not read."""
        self._prompts: dict[str, events.PromptAdmitted] = {}

    def leads_to(self, change: Change) -> bool:
        """Whether nothing was committed in between."""
        return self.state.log_id == change.state.log_id and self.state.seq == change.state.seq - len(change.events)

    def follow(self, change: Change) -> None:
        self.state, after = change.state, self._after
        self._messages.update(change.messages)
        for seq, _, _, data in change.events:
            if type(data) is events.PromptAdmitted:
                is_small = len(data.text) <= MAX_PROMPT_CHARACTERS and not (data.images or data.files)
                if is_small and not data.at and len(self._prompts) < MAX_INPUTS:
                    self._prompts[data.id] = data
            elif type(data) is events.PromptCancelled:
                self._prompts.pop(data.id, None)
            elif type(data) is events.PromptPromoted:
                self._promote(data.id, seq)
            elif type(data) is events.StepStarted:
                self._after, self._step_seq = max(self._after, self._step_seq), seq
            elif type(data) in (events.Reverted, events.MessageCopied):
                self._after = seq
            elif decided := outcome.decided_by(data):
                self.outcomes = {id: decided for id, earlier in self.outcomes.items() if earlier is None}
        if len(self._messages) > MAX_MESSAGES:
            self._after = self.state.seq
        if self._after != after:
            self._messages = {seq: message for seq, message in self._messages.items() if seq > self._after}

    def messages_after(self, seq: int, state: SessionState) -> list[Message] | None:
        """Every message from there to `state` at least, if all are at hand."""
        if seq < self._after or state.log_id != self.state.log_id or state.seq > self.state.seq:
            return None
        return [self._messages[each] for each in sorted(self._messages) if each > seq]

    def is_working_on(self, input_id: str) -> bool:
        """Whether it has been promoted, and has no outcome yet."""
        return self.state.status == "running" and self.outcomes.get(input_id, False) is None

    def _promote(self, id: str, seq: int) -> None:
        if prompt := self._prompts.pop(id, None):
            self._messages[seq] = user_message(seq, prompt)
        else:
            self._after = seq
        self.outcomes[id] = None
        if len(self.outcomes) > MAX_INPUTS:
            del self.outcomes[next(iter(self.outcomes))]
