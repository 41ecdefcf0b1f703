"""One run of a durable body against its journal: which entry the body asks for, and whether it may ask for a new one.

| The body | Then |
|---|---|
| asks for a logged entry | it gets that one, and those before it in its task are passed over |
| asks for a new one, and no logged step is ahead | it runs |
| asks for a new one, and a logged step is ahead | it is held, since another task may yet ask for that step |
| is given a logged error | that waits for the other tasks' earlier steps, since it may cancel those tasks |
| is held, and no task can go on | the step ahead may have been renamed, so the code does not fit |

So neither the order of its tasks nor their pauses decide anything. All of this runs on the body's own loop.
"""

import contextlib
import enum
import math
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar

from tercet.bridge.loops import current_loop
from tercet.schema.json import Json
from tercet.tools.body_tasks import BodyTasks, Standstill
from tercet.tools.journal import Entry, Journal, Label, describe

QUICK_LOOKS, AGREEING_LOOKS = 16, 4
MAX_LOOK_SECONDS = 0.25

_position: ContextVar[int] = ContextVar("tercet position", default=-1)
"""The furthest entry that this task, or the one that started it, has asked for."""


class CodeMismatch(Exception):
    """The code does not fit the journal. The message says where."""


class Hold(enum.IntEnum):
    """Why a task is held. At a standstill, the first of these is let go."""

    HAS_NAMESAKE = enum.auto()
    WAS_CUT_OFF = enum.auto()
    IS_NEW = enum.auto()
    IS_AT_THE_END = enum.auto()


class Replay:
    """Made in the body's first task."""

    def __init__(self, journal: Journal) -> None:
        self.tasks = BodyTasks()
        self.is_over = False
        self.undecided: str | None = None
        """What was held when the body was cancelled."""
        self._unvisited = {entry: position for position, entry in enumerate(journal.entries)}
        self._by_label = defaultdict[Label, list[Entry]](list)
        for entry in journal.entries:
            self._by_label[entry.label].append(entry)
        self._known_code = {entry.start.code for entry in journal.entries if entry.start}
        self._furthest = -1
        self._held: dict[object, tuple[Hold, bool]] = {}
        self._released: tuple[object, Standstill] | None = None
        self._has_lookout = False
        self._changed = current_loop().new_event()
        _position.set(-1)

    async def find(self, label: Label, details: list[Json] | None, code: str | None) -> Entry | None:
        """The logged entry that the body asks for, or `None` for a new one. Raises `CodeMismatch`.

        `code` is a digest of the code that asks, if that is a step in a task.
        """
        # Tasks that wait for a lock may be the ones that took the steps ahead. Code that is in the log renames nothing.
        may_overtake = label[0] != "step" or (code is not None and code in self._known_code)
        while not self.is_over:
            namesakes = [entry for entry in self._by_label[label] if not entry.compensates]
            if exact := next((each for each in namesakes if _is_same(each.details, details)), None):
                self._check_nothing_is_undone(exact)
                return self._visit(exact)
            if (ahead := namesakes[0] if namesakes else self._ahead(_position.get(), label)) is None:
                return None
            why = f"its code asks for {describe(label)} where its log has {ahead}"
            try:
                hold = Hold.HAS_NAMESAKE if namesakes else Hold.IS_NEW
                standstill = await self.hold(hold, lambda: ahead not in self._unvisited, may_overtake)
            except BaseException:
                self.undecided = why
                raise
            if standstill == "blocked":
                return None
            if standstill and namesakes:
                return self._visit(ahead)  # What it asks has changed, as when a request quotes the time.
            if standstill and self._ahead(self._furthest if self.is_in_root else _position.get(), label):
                later = [each for each in self._unvisited if each.start and each.started > ahead.started][:10]
                raise CodeMismatch(why + f", and after it {', '.join(map(str, later))}" * bool(later))
            if standstill:
                _position.set(self._furthest)
        return None

    def find_compensation(self, label: Label, details: list[Json] | None) -> Entry | None:
        found = [entry for entry in self._by_label[label] if entry.compensates and _is_same(entry.details, details)]
        return self._visit(found[0]) if found else None

    async def let_others_catch_up(self, failed: Entry) -> None:
        """Until they have asked for the steps that they took before this entry had failed."""
        ended, is_in_root = failed.ended or math.inf, self.is_in_root

        def is_anothers(entry: Entry) -> bool:
            return entry.start is not None and not (is_in_root and entry.start.code is None)

        others = [each for each in self._unvisited if _is_required(each) and is_anothers(each)]
        earlier = [each for each in others if each.started < ended or each.may_have_raced(failed)]
        await self.hold(Hold.WAS_CUT_OFF, lambda: not any(each in self._unvisited for each in earlier), True)

    @property
    def is_in_root(self) -> bool:
        return self.tasks.current() is self.tasks.root

    def left_out(self) -> Entry | None:
        """The first entry that the body has neither asked for nor passed over, and that is its own or in doubt."""
        ahead = (each for each, position in self._unvisited.items() if position > self._furthest and _is_required(each))
        return next((each for each in ahead if each.index is not None or each.is_in_doubt), None)

    def has_caught_up(self) -> bool:
        if self.is_in_root and self._ahead(_position.get(), None) is None:
            return True
        return not any(map(_is_required, self._unvisited))

    def is_anything_ahead(self) -> bool:
        return self._ahead(_position.get(), None) is not None

    def end(self) -> None:
        self.is_over = True
        self.notify()

    def notify(self) -> None:
        """Has each held task look again."""
        self._held.clear()
        self._changed.set()
        self._changed = current_loop().new_event()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def hold(self, why: Hold, until: Callable[[], bool], even_if_blocked: bool) -> Standstill | None:
        """Waits for `until`, or for a standstill in which it is this task's turn."""
        me = self.tasks.current()
        try:
            while not (self.is_over or until()):
                if self._released and self._released[0] is me:
                    return self._released[1]
                self._held[me] = why, even_if_blocked
                await (self._changed.wait() if self._has_lookout else self._look_out())
            return None
        finally:
            self._held.pop(me, None)
            if self._released and self._released[0] is me:
                self._released = None

    async def _look_out(self) -> None:
        """A task that ends tells nobody, so one of the held ones keeps looking until something changes."""
        self._has_lookout, changed, looks, seen = True, self._changed, 0, list[Standstill | None]()
        try:
            while not changed.is_set():
                seen = [*seen[1 - AGREEING_LOOKS :], self.tasks.standstill(self._held)]
                standstill = seen[0] if seen == seen[:1] * AGREEING_LOOKS else None
                able = [task for task, (_, if_blocked) in self._held.items() if if_blocked or standstill == "complete"]
                if standstill and able:
                    self._released = min(able, key=self._held.__getitem__), standstill
                    return
                if (looks := looks + 1) < QUICK_LOOKS or (seen[-1] and not standstill):
                    await self.tasks.sleep(0)
                    continue
                with contextlib.suppress(TimeoutError):
                    async with self.tasks.timeout() as cancel_after:
                        cancel_after(min(0.001 * looks, MAX_LOOK_SECONDS))
                        await changed.wait()
        finally:
            self._has_lookout = False
            self.notify()

    def _check_nothing_is_undone(self, asked: Entry) -> None:
        """A step is not taken again on top of work that may no longer stand."""
        if asked.start and asked.is_reopened and not asked.may_have_undone:
            for entry in self._unvisited:
                if entry.may_have_undone and _is_required(entry):
                    raise CodeMismatch(f"its code asks for {asked} where its log has {entry}")

    def _ahead(self, position: int, asked: Label | None) -> Entry | None:
        """A wait is in the way only of one of its kind, which may be it under another name."""
        for entry, its_position in self._unvisited.items():
            is_in_the_way = asked is None or entry.label[0] in ("step", "child", asked[0])
            if its_position > position and is_in_the_way and _is_required(entry):
                return entry
        return None

    def _visit(self, entry: Entry) -> Entry:
        position = self._unvisited.pop(entry)
        self._by_label[entry.label].remove(entry)
        self._furthest = max(self._furthest, position)
        _position.set(max(_position.get(), position))
        if self._held:
            self.notify()
        return entry


def _is_same(logged: list[Json] | None, asked: list[Json] | None) -> bool:
    return logged is None or asked is None or logged == asked


def _is_required(entry: Entry) -> bool:
    return not (entry.is_optional or entry.compensates or (entry.is_reopened and not (entry.start or entry.outcomes)))
