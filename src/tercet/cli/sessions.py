"""The commands that look at sessions, or decide something for one, and execute nothing."""

import sys
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

import orjson
import trio

from tercet.actors.storage.migrations import NoStore
from tercet.cli.access import Embedded, open_place
from tercet.cli.narrator import Narrator, show_request, standing
from tercet.cli.options import Options
from tercet.cli.progress import Progress
from tercet.cli.terminal import Span, Style, Writer, counted, one_line
from tercet.cli.waiting import read_json, say_how_to_go_on, show_waits
from tercet.schema import codec
from tercet.schema.api import Sessions
from tercet.schema.arguments import MAX_PAGE
from tercet.schema.errors import InvalidParams
from tercet.schema.ids import PermissionId, SessionId
from tercet.schema.messages import Message
from tercet.schema.money import write_amount
from tercet.schema.session_handle import SessionHandle
from tercet.schema.values import Event, PermissionReply, PermissionRequest, Session, Status

_STATUS_STYLES: dict[str, Style] = {"idle": "dim", "running": "cyan", "waiting": "yellow", "failed": "red"}
_WAITS = {
    "approval": "approval",
    "signal": "a signal",
    "time": "a time",
    "child": "its subagents",
    "unknown": "someone to settle an unknown call",
}
_AGES = (("d", 86_400), ("h", 3600), ("min", 60))


async def list_sessions(options: Options, status: Status | None, limit: int, as_json: bool) -> None:
    out, notes = Writer(sys.stdout), Writer(sys.stderr)
    found: list[Session] = []
    requests: dict[str, tuple[PermissionRequest, ...]] = {}
    more = is_unattended = False
    try:
        async with open_place(options) as place:
            found, more = await _newest(place.sessions, status, limit)
            for session in found:
                if session.status == "waiting":
                    requests[session.id] = await place.sessions.permission_requests(session.id)
            is_unattended = isinstance(place, Embedded) and options.database is None
    except NoStore:
        # Before the first session there is no store, which is no mistake. These two are.
        if options.tenant is not None or await trio.Path(options.data_path).is_file():
            raise
    if as_json:
        waiting = [request for each in requests.values() for request in each]
        _write_json(out, sessions=found, more=more, requests=waiting)
    elif not found:
        where = "" if options.url or options.database else f" in {options.data_path}"
        notes.line(f"There are no {f'{status} ' if status else ''}sessions{where}.")
    else:
        _write_table(out, found, [_why(each, requests.get(each.id, ()), is_unattended) for each in found])
        if more:
            notes.line((f"These are the newest {len(found):,}: raise --limit for more.", "dim"))


async def show(options: Options, session_id: str, full: bool, as_json: bool) -> None:
    out = Writer(sys.stdout)
    SessionId.check(session_id, "ID")
    async with open_place(options) as place:
        handle = place.sessions.session(session_id)
        session, inputs = await handle.get(), await handle.inputs()
        requests = await place.sessions.permission_requests(session_id)
        waits = [wait for wait in await place.sessions.waits(session_id) if wait.kind != "approval"]
        if as_json:
            messages = await _messages(handle)
            _write_json(out, session=session, messages=messages, inputs=inputs, requests=requests, waits=waits)
            return
        _write_heading(out, session)
        narrator = Narrator(out, out, dialogue=True, full=full)
        for event in standing([each async for each in _events(handle, session.seq)]):
            narrator.tell(event)
        is_unattended = isinstance(place, Embedded) and options.database is None
    out.line()
    for pending in inputs:
        stage = f"for {pending.at[:19]}Z" if pending.at else f"pending {pending.delivery}"
        out.line(("held" if pending.held else stage, "yellow"), "  ", one_line(pending.text, 200))
    show_waits(out, options, waits)
    for request in requests:
        show_request(out, request)
        out.line("  Approve it: ", (options.command("approve", request.id), "cyan"))
    why = _why(session, requests, is_unattended)
    out.line((session.status, _STATUS_STYLES[session.status]), f": {why}" if why else "")
    if session.status == "failed" or any(pending.held for pending in inputs) or (why and not (requests or waits)):
        own = ", with the --app or --config that it ran with" * (options.url is None)
        out.line(f"To carry on{own}: ", (options.command("resume", session_id), "cyan"))


async def _find_request(sessions: Sessions, request_id: str) -> PermissionRequest | None:
    cursor = None
    while True:
        page = await sessions.permission_requests(cursor=cursor)
        found = next((each for each in page if each.id == request_id), None)
        if found or (cursor := page.cursor) is None:
            return found


async def reply(
    options: Options,
    request_id: str,
    answer: PermissionReply,
    message: str | None,
    arguments: str | None = None,
    by: str | None = None,
) -> None:
    notes = Writer(sys.stderr)
    PermissionId.check(request_id, "ID")
    corrected = None if arguments is None else read_json(arguments, "--arguments")
    if arguments is not None and not isinstance(corrected, dict):
        raise InvalidParams("--arguments must be a JSON object, with all of the call's arguments")
    async with open_place(options) as place:
        request = await _find_request(place.sessions, request_id)
        await place.sessions.reply_permission(request_id, answer, message=message, arguments=corrected, by=by)
        notes.line(f"{'Rejected' if answer == 'reject' else 'Approved'} {request.tool if request else request_id}.")
        if corrected is not None and isinstance(place, Embedded):
            notes.line(("With no server, the arguments are checked only when the call runs.", "yellow"))
        if request is not None:
            await say_how_to_go_on(place, options, request.session_id)


async def interrupt(options: Options, session_id: str, drop_pending: bool) -> None:
    SessionId.check(session_id, "ID")
    async with open_place(options) as place:
        handle = place.sessions.session(session_id)
        await handle.get()
        stopped = await handle.interrupt(drop_pending=drop_pending)
    Writer(sys.stderr).line(f"Interrupted {session_id}." if stopped else f"{session_id} was not at work.")


async def _newest(sessions: Sessions, status: Status | None, limit: int) -> tuple[list[Session], bool]:
    found: list[Session] = []
    cursor = None
    with Progress("Listing") as progress:
        while True:
            page = await sessions.list_sessions(cursor=cursor, limit=min(limit - len(found), MAX_PAGE), status=status)
            found += page.sessions
            progress.update(counted(len(found), "session"))
            if (cursor := page.cursor) is None or len(found) >= limit:
                return found, cursor is not None


async def _events(handle: SessionHandle, through_seq: int) -> AsyncIterator[Event]:
    after = 0
    while (
        after < through_seq
        and (page := await handle.events(after=after, limit=min(through_seq - after, MAX_PAGE))).events
    ):
        after = page.events[-1].seq
        for event in page:
            yield event


async def _messages(handle: SessionHandle) -> list[Message]:
    messages: list[Message] = []
    while True:
        page = await handle.messages(after=messages[-1].seq if messages else 0, limit=MAX_PAGE)
        messages += page.messages
        if not page.more:
            return messages


def _why(session: Session, requests: Sequence[PermissionRequest], is_unattended: bool) -> str:
    if session.error is not None:
        return one_line(session.error.message, 500)
    if requests:
        others = f", and {counted(len(requests) - 1, 'other call')}" if len(requests) > 1 else ""
        return f"needs approval for {one_line(requests[0].tool, 80)} ({requests[0].id}){others}"
    if session.rate_limited and not is_unattended:
        return "waits for its model's rate limit"
    if session.waiting_for:
        return f"waits for {' and '.join(_WAITS[kind] for kind in session.waiting_for)}"
    if session.status == "running" and is_unattended:
        return "has work left, and waits for `tercet serve` or `tercet resume`"
    return ""


def _write_table(out: Writer, sessions: Sequence[Session], reasons: Sequence[str]) -> None:
    """The title comes last, so that only its width is unknown. Nothing else is ever cut."""
    rows = [("ID", "STATUS", "UPDATED", "MODEL", "TITLE")]
    for each in sessions:
        updated = _age(each.updated_at) if out.is_terminal else f"{each.updated_at[:19]}Z"
        rows.append((each.id, each.status, updated, one_line(each.model, 256), each.title or ""))
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(4)]
    room = max(out.columns - sum(widths), 16) if out.is_terminal else 200
    for row, reason in zip(rows, ["", *reasons], strict=True):
        status = _STATUS_STYLES.get(row[1], "")
        styles: tuple[Style, ...] = ("bold",) * 5 if row is rows[0] else ("", status, "dim", "dim", "")
        cells = [*map(str.ljust, row, widths), one_line(row[4], room)]
        cells[3] = cells[3] if cells[4] else cells[3].rstrip()
        spans: list[Span] = list(zip(cells, styles, strict=True))
        out.line(*spans)
        if reason:
            out.line((f"  └ {reason}", status))


def _write_heading(out: Writer, session: Session) -> None:
    out.line((session.id, "bold"), f"  {one_line(session.title, 200)}" if session.title else "")
    place = f"{session.workspace}:{session.directory}" if session.workspace else session.directory
    tokens = f"{session.usage.input_tokens:,} tokens in, {session.usage.output_tokens:,} out"
    if session.total_cost:
        tokens += f" · cost {write_amount(session.cost)}"
        tokens += f", {write_amount(session.total_cost)} with subagents" * (session.total_cost != session.cost)
    out.line((one_line(f"agent {session.agent} · {session.model} · {place} · {tokens}", 1000), "dim"))


def _write_json(out: Writer, **fields: object) -> None:
    plain = {
        name: [codec.dump(each) for each in value] if isinstance(value, list | tuple) else codec.dump(value)
        for name, value in fields.items()
    }
    out.json(orjson.dumps(plain).decode())


def _age(time: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds()
    return next((f"{seconds // size:.0f} {unit} ago" for unit, size in _AGES if seconds >= size), "just now")
