"""The commands for what waits: `waits`, `signal`, `resolve` and `schedules`."""

import contextlib
import sys
from collections.abc import Sequence

import orjson

from tercet.cli.access import Embedded, Place, open_place
from tercet.cli.narrator import describe_wait, exact_arguments
from tercet.cli.options import Options
from tercet.cli.terminal import Writer, one_line
from tercet.schema import codec
from tercet.schema.arguments import MAX_PAGE, MAX_VALUE_BYTES
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.ids import SessionId
from tercet.schema.json import Json
from tercet.schema.values import Wait, WaitKind


async def list_waits(
    options: Options, session_id: str | None, kind: WaitKind | None, limit: int, as_json: bool
) -> None:
    out, notes = Writer(sys.stdout), Writer(sys.stderr)
    found: list[Wait] = []
    cursor = None
    async with open_place(options) as place:
        while True:
            page = await place.sessions.waits(
                session_id, kind=kind, cursor=cursor, limit=min(limit - len(found), MAX_PAGE)
            )
            found += page
            if (cursor := page.cursor) is None or len(found) >= limit:
                break
    if as_json:
        out.json(codec.encode({"waits": found, "more": cursor is not None}))
        return
    show_waits(out, options, found)
    if cursor is not None or not found:
        notes.line(f"These are the oldest {len(found):,}: raise --limit for more." if found else "Nothing waits.")


async def signal(
    options: Options, session_id: str, name: str, value: str | None, id: str | None, call_id: str | None
) -> None:
    SessionId.check(session_id, "ID")
    given = None if value is None else read_json(value, "VALUE")
    async with open_place(options) as place:
        delivered = await place.sessions.session(session_id).signal(name, given, id=id, call_id=call_id)
        Writer(sys.stderr).line(
            "Delivered." if delivered else "Nothing waits for it yet, so it is kept for the next wait."
        )
        await say_how_to_go_on(place, options, session_id)


async def resolve(
    options: Options, session_id: str, call_id: str, output: str | None, error: str | None, retry: bool
) -> None:
    SessionId.check(session_id, "ID")
    if (output is not None) + (error is not None) + retry != 1:
        raise InvalidParams("give exactly one of --output, --error and --retry")
    async with open_place(options) as place:
        await place.sessions.session(session_id).resolve_call(call_id, output=output, error=error, retry=retry)
        Writer(sys.stderr).line("It will run again, under the same key." if retry else "Recorded.")
        await say_how_to_go_on(place, options, session_id)


async def list_schedules(options: Options, session_id: str, as_json: bool) -> None:
    out = Writer(sys.stdout)
    SessionId.check(session_id, "ID")
    async with open_place(options) as place:
        found = await place.sessions.session(session_id).schedules()
    if as_json:
        out.json(codec.encode({"schedules": found}))
        return
    for each in found:
        when = "  " + one_line(f"{each.cron} ({each.timezone}), next at {each.next_at[:19]}Z", 700)
        out.line((one_line(each.id, 256), "bold"), (when, "dim"))
        out.line(f"    {one_line(each.text, 200)}")
    if not found:
        Writer(sys.stderr).line(f"{session_id} has no schedules.")


def read_json(text: str, field: str) -> Json:
    """`-` is standard input."""
    try:
        return orjson.loads(sys.stdin.buffer.read(4 * MAX_VALUE_BYTES) if text == "-" else text)
    except orjson.JSONDecodeError as error:
        raise InvalidParams(
            f"""{field} is not JSON ({error.msg}): write it as in '{{"ok": true}}' or '"text"'"""
        ) from None


def show_waits(out: Writer, options: Options, waits: Sequence[Wait]) -> None:
    """Each with the command that ends it."""
    for wait in waits:
        what = one_line(f"{wait.tool} {describe_wait(wait.kind, wait.name, wait.until)}", 600)
        out.line((what, "yellow"), (f"  {wait.session_id} {wait.call_id}", "dim"))
        for line in exact_arguments(wait.arguments):
            out.line(f"    {line}")
        if wait.request is not None:
            label = {"unknown": "It ended with", "code": "What differs"}.get(wait.kind, "It asks")
            out.line(f"  {label}: {one_line(orjson.dumps(wait.request).decode(), 2000)}")
        name = wait.name or ""
        words = {
            "approval": ("approve", name),
            "signal": ("signal", wait.session_id, name, "VALUE", "--call", wait.call_id),
            "unknown": ("resolve", wait.session_id, wait.call_id, "--output", "TEXT"),
        }
        if wait.kind in words:
            out.line("  Answer it: ", (one_line(options.command(*words[wait.kind]), 5000), "cyan"))
        elif wait.kind == "code":
            accept = options.command("resolve", wait.session_id, wait.call_id, "--retry")
            out.line("  Run the earlier code again, or accept this one: ", (one_line(accept, 5000), "cyan"))


async def say_how_to_go_on(place: Place, options: Options, session_id: str) -> None:
    if isinstance(place, Embedded) and options.database is None:
        session = await place.sessions.session(session_id).get()
        if session.status == "running":
            seen = {session.id}
            with contextlib.suppress(NotFound):
                while session.parent_id and session.parent_id not in seen:
                    seen.add(session.parent_id)
                    session = await place.sessions.session(session.parent_id).get()
            Writer(sys.stderr).line(
                "No server is running. To carry on, with the same --app or --config: ",
                (options.command("resume", session.id), "cyan"),
            )
