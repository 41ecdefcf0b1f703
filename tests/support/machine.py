"""A session's machine with no store and no drain. Each method applies one command, and returns its events' tags."""

import itertools

from tercet.actors.session.machine import commands, offers, outcome
from tercet.actors.session.machine.budget import Balance
from tercet.actors.session.machine.fold import Admission, Change, Known
from tercet.actors.session.machine.rules import RULES
from tercet.actors.session.machine.state import SessionState
from tercet.schema import events
from tercet.schema.calls import JudgedCall, ToolResult
from tercet.schema.messages import Failure, TextPart

ID = "ses_1"


def judged(name, action="allow", **fields):
    """A call whose id is `call_` and its name."""
    return JudgedCall(name, {}, action, **{"id": f"call_{name}"} | fields)


class Machine:
    def __init__(self, *, max_steps=50, max_recoveries=5):
        self.state, self.log, self.now = SessionState(id=ID), [], "2027-01-01T00:00:00.000000Z"
        self.is_claimed_elsewhere = False
        self._max_steps, self._max_recoveries = max_steps, max_recoveries
        self._numbers, self._admissions, self._offers = itertools.count(1), {}, []
        self.apply(commands.Create(ID, events.Created("agent", "model", "/")))

    def balances(self, state):
        return [Balance(state.log_id, state.budget, state.total_spend)] if state.budget else []

    def used_so_far(self, state):
        return None

    def apply(self, command):
        self.change = Change(self.state, self.now, Known(None, self._find_offers, self._admissions))
        self.change.accounts, self.change.is_claimed_elsewhere = self, self.is_claimed_elsewhere
        self.result = RULES[type(command)](self.change, command)
        self.state = self.change.state
        self._admissions |= {data.id: Admission(ID, each.admitted_seq, data) for each, data in self.change.admitted}
        for news in self.change.extras.offers:
            if isinstance(news, offers.Offer):
                self._offers.append(news)
            elif isinstance(news, offers.Spent):
                self._offers = [each for each in self._offers if each.key != news.key]
        emitted = [data for *_, data in self.change.events]
        self.log += emitted
        return " ".join(data.tag for data in emitted if data.tag != "status")

    def _find_offers(self, tree, fingerprints):
        return [each for each in self._offers if each.fingerprint in fingerprints]

    def prompt(self, text, delivery="steer", *, held=False):
        return self.apply(
            commands.Admit(ID, events.PromptAdmitted(f"msg_{text}", text, delivery, held=held), True, 100)
        )

    def interrupt(self, **options):
        return self.apply(commands.Interrupt(ID, **options))

    def resume(self):
        return self.apply(commands.Resume(ID))

    def reply(self, name, answer, message=None):
        return self.apply(commands.AnswerPermission(ID, f"per_{name}", answer, message))

    def write(self, report, *, plan=True, proceed=True, epoch=None):
        """A drain's write. With `plan` it may start the next step."""
        number, epoch = next(self._numbers), self.state.claim.epoch if epoch is None else epoch
        planned = commands.Plan("agent", None, "model", self._max_steps, f"msg_step{number}", None) if plan else None
        self.last_write = commands.Execute(ID, "node", epoch, number, report, planned, proceed)
        return self.apply(self.last_write)

    def claim(self, *rerunnable, **options):
        """A new drain's first write, as after a crash."""
        calls = frozenset(f"call_{name}" for name in rerunnable)
        return self.write(commands.TakeClaim(self.state.log_id, self._max_recoveries, calls), **options)

    def start(self, *calls, **options):
        """Prompts and starts a step, which answers with `calls` if there are any."""
        self.prompt("go")
        self.claim()
        if calls:
            self.answer(*calls, **options)
        return self

    def answer(self, *parts, finish="stop", **options):
        parts = tuple(TextPart(part) if isinstance(part, str) else part for part in parts)
        return self.write(commands.ModelAnswered(self.state.step.message_id, parts, finish), **options)

    def fail(self, retry_seconds=None, **options):
        failed = events.StepFailed(self.state.step.message_id, Failure("server", "down"))
        return self.write(commands.ModelFailed(failed, retry_seconds), **options)

    def finish(self, *names, result=ToolResult("ok"), **options):  # noqa: B008
        return self.write(commands.CallsEnded({f"call_{name}": result for name in names}), **options)

    def all(self, kind):
        return [data for data in self.log if isinstance(data, kind)]

    def last(self, kind):
        return self.all(kind)[-1]

    @property
    def promoted(self):
        return [data.id.removeprefix("msg_") for data in self.all(events.PromptPromoted)]

    @property
    def held(self):
        return [each.id.removeprefix("msg_") for each in self.state.pending if each.held]

    @property
    def calls(self):
        return {call.id.removeprefix("call_"): call.status for call in self.state.calls}

    @property
    def outcome(self):
        return next(filter(None, map(outcome.decided_by, reversed(self.log))), None)
