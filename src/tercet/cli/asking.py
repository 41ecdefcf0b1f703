"""What a session needs a person for, as it is put to them in a terminal, and what their answer does."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

import orjson
from attrs import evolve, frozen

from tercet.cli.narrator import describe_wait, exact_arguments, show_request, spelled_out
from tercet.cli.terminal import Style, Writer, one_line
from tercet.schema.api import Sessions
from tercet.schema.approvals import Preview
from tercet.schema.errors import Conflict, InvalidParams
from tercet.schema.json import Json
from tercet.schema.values import PermissionRequest, Wait

_LINE_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}


@frozen
class Approval:
    request: PermissionRequest
    preview: Preview

    @classmethod
    async def of(cls, sessions: Sessions, request: PermissionRequest) -> "Approval":
        return cls(request, await sessions.preview_permission(request.id))

    @property
    def question(self) -> str:
        return f"Allow {one_line(self.request.tool, 30)}?"

    @property
    def choices(self) -> str:
        always, family = "a always · " * (not self.request.once_only), "f family · " * bool(self.preview.family)
        return f"y yes · {always}{family}n no · or a reason not to"

    def show(self, out: Writer) -> None:
        request, preview = self.request, self.preview
        others = {name: value for name, value in request.arguments.items() if name not in ("old", "new", "content")}
        show_request(out, evolve(request, arguments=others) if preview.diff else request)
        if preview.replaces:
            out.line((f"    This replaces the whole file{', which is not shown' * (preview.old is None)}.", "yellow"))
        for line in (preview.diff or "").split("\n") if preview.diff else ():
            out.line((f"    {spelled_out(line)}", _LINE_STYLES.get(line[:1], "dim")))
        if preview.problem:
            out.line((f"    This would fail: {one_line(preview.problem, 300)}", "red"))
        if preview.covers:
            exact = (
                f"every call of {request.tool}" if preview.covers == ("*",) else f"exactly {_listed(preview.covers)}"
            )
            out.line((f"  a allows {exact} in this directory from now on.", "dim"))
        if preview.family:
            out.line((f"  f allows {_listed(preview.family)} there, where * is any arguments.", "dim"))

    async def answer(self, sessions: Sessions, typed: str) -> None:
        """Anything but a key rejects the call, and tells the model why. The first reply wins."""
        key, id = typed.strip().lower(), self.request.id
        with _in_time():
            if key in ("f", "family"):
                await sessions.reply_permission(id, "always", family=True)
            elif key in ("y", "yes", "a", "always"):
                await sessions.reply_permission(
                    id, "always" if key[0] == "a" and not self.request.once_only else "once"
                )
            else:
                await sessions.reply_permission(id, "reject", message=None if key in ("n", "no") else typed)


@frozen
class Question:
    wait: Wait
    question, choices = "Your answer?", "text, or JSON after ="

    def show(self, out: Writer) -> None:
        asked = self.wait.request
        out.line((f"? {one_line(self.wait.tool, 200)} asks", "yellow"))
        out.line("    " + (asked if isinstance(asked, str) else orjson.dumps(asked or self.wait.arguments).decode()))

    async def answer(self, sessions: Sessions, typed: str) -> None:
        value: Json = typed
        try:
            value = orjson.loads(typed[1:]) if typed.startswith("=") else typed
        except ValueError as error:
            raise InvalidParams(f"what follows = is not JSON: {error}") from None
        with _in_time():
            await sessions.session(self.wait.session_id).signal(self.wait.name or "", value, call_id=self.wait.call_id)


@frozen
class UnsettledCall:
    """Its outcome is unknown, or its code has changed."""

    wait: Wait

    @property
    def question(self) -> str:
        return "Did it happen?"

    @property
    def choices(self) -> str:
        again = "run it again under the same key" if self.wait.kind == "unknown" else "go on with this code"
        return f"y it did · n it did not · r {again}"

    def show(self, out: Writer) -> None:
        out.line(
            (f"? {one_line(self.wait.tool, 200)} {describe_wait(self.wait.kind, None, None)}", "yellow"),
            (f"  {one_line(str(self.wait.request), 300)}", "dim"),
        )
        for line in exact_arguments(self.wait.arguments):
            out.line(f"    {line}")

    async def answer(self, sessions: Sessions, typed: str) -> None:
        key, _, detail = typed.strip().partition(" ")
        session, id = sessions.session(self.wait.session_id), self.wait.call_id
        with _in_time():
            if key.lower() in ("y", "yes"):
                await session.resolve_call(id, output=detail or "The user confirms that this took effect.")
            elif key.lower() in ("n", "no"):
                await session.resolve_call(id, error=detail or "The user confirms that this took no effect.")
            elif key.lower() in ("r", "retry"):
                await session.resolve_call(id, retry=True)
            else:
                raise InvalidParams("answer y or n, with any details after it, or r")


Need: TypeAlias = Approval | Question | UnsettledCall


async def first_need(sessions: Sessions, session_id: str, shown: Need | None) -> Need | None:
    """`shown` itself, if that is still the one."""
    for request in await sessions.permission_requests(session_id, limit=1):
        if isinstance(shown, Approval) and shown.request == request:
            return shown
        with contextlib.suppress(Conflict):  # Someone else has just answered it.
            return await Approval.of(sessions, request)
    for wait in await sessions.waits(session_id):
        if wait.kind in ("unknown", "code"):
            return UnsettledCall(wait)
        if wait.kind == "signal" and (wait.from_user or wait.request is not None):
            return Question(wait)
    return None


@contextlib.contextmanager
def _in_time() -> Iterator[None]:
    try:
        yield
    except Conflict:
        raise Conflict("that answer came too late, and was not used: the call no longer waits for it") from None


def _listed(names: tuple[str, ...]) -> str:
    return " and ".join(f"`{spelled_out(name)}`" for name in names)
