"""The commands for a session's history: `fork`, `revert` and `search`."""

import sys

from tercet.cli.access import open_place
from tercet.cli.options import Options
from tercet.cli.terminal import Writer, one_line
from tercet.schema import codec
from tercet.schema.errors import Conflict
from tercet.schema.history import Restoration
from tercet.schema.ids import SessionId


async def fork(options: Options, session_id: str, before: str | None, id: str | None) -> None:
    SessionId.check(session_id, "ID")
    async with open_place(options) as place:
        made = await place.sessions.session(session_id).fork(before=before, id=id)
    Writer(sys.stdout).line(made.id)


async def revert(options: Options, session_id: str, before: str, files: bool, as_json: bool) -> None:
    out = Writer(sys.stdout)
    SessionId.check(session_id, "ID")
    async with open_place(options) as place:
        result = await place.sessions.session(session_id).revert(before=before, files=files)
    if as_json:
        out.json(codec.encode(result))
    else:
        out.line(f"Reverted {session_id} to before {before}.")
        show_restoration(out, result)
    if result.skipped:
        raise Conflict("the history is reverted, but what was skipped is not undone: see to that by hand")


def show_restoration(out: Writer, result: Restoration) -> None:
    for path in result.restored:
        out.line(("restored  ", "green"), one_line(path, 4096))
    for each in result.skipped:
        what = each.path or " ".join(filter(None, (each.tool, each.call_id)))
        out.line(("skipped   ", "yellow"), one_line(f"{what}: {each.reason}".removeprefix(": "), 5000))


async def search(options: Options, text: str, owner: str | None, limit: int, as_json: bool) -> None:
    out, notes = Writer(sys.stdout), Writer(sys.stderr)
    async with open_place(options) as place:
        found = await place.sessions.search(text, owner=owner, limit=limit)
    if as_json:
        out.json(codec.encode({"matches": list(found), "more": found.cursor is not None}))
        return
    for each in found:
        out.line(
            (each.session_id, "bold"), (f"  {each.message_id or 'title'}  ", "dim"), one_line(each.title or "", 80)
        )
        out.line(f"    {one_line(each.snippet, 200)}")
    if found.cursor or not found:
        notes.line(f"These are the newest {len(found):,}: raise --limit for more." if found else "Nothing was found.")
