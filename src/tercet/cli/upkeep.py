"""`tercet check`, `backup`, `prune`, `export` and `import`."""

import contextlib
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import orjson
import trio

from tercet.actors.storage.upkeep.backup import backup
from tercet.actors.storage.upkeep.log_format import read_log
from tercet.cli.access import check_tenant_option, has_store, open_place
from tercet.cli.options import Options
from tercet.cli.progress import Progress
from tercet.cli.terminal import Writer, counted, harmless_json, one_line
from tercet.schema import codec
from tercet.schema.errors import InvalidParams
from tercet.schema.ids import SessionId
from tercet.schema.maintenance import MAX_LOG_BYTES, Maintenance, check_log_size

MAX_PROBLEMS = 1000


async def check(options: Options, as_json: bool) -> int:
    out = Writer(sys.stdout)
    problems: list[str] = []
    sessions, events, cursor = 0, 0, None
    with Progress("Checking") as progress:
        async with open_place(options) as place:
            while len(problems) < MAX_PROBLEMS:
                page = await Maintenance(place.sessions).check(cursor=cursor)
                problems += page.problems
                sessions, events = sessions + page.sessions, events + page.events
                progress.update(f"{counted(sessions, 'session')}, {counted(events, 'event')}")
                if (cursor := page.cursor) is None:
                    break
    extent = f"{counted(sessions, 'session')} and {counted(events, 'event')}"
    if as_json:
        report = {"sound": not problems, "problems": problems, "sessions": sessions, "events": events}
        out.json(orjson.dumps(report).decode())
    elif problems:
        for problem in problems:
            out.line(one_line(problem, 1000))
        found = f"{counted(len(problems), 'problem')} in {'the first ' if cursor else ''}{extent}"
        Writer(sys.stderr).line(
            ("error: ", "red"), f"{found}: `tercet rebuild` mends a session whose log is whole, or restore a backup"
        )
    else:
        out.line(("The store is sound", "green"), f": {extent}, and every projection equals its replay.")
    return 1 if problems else 0


async def rebuild(options: Options, session_id: str) -> None:
    async with open_place(options) as place:
        session = await Maintenance(place.sessions).rebuild(session_id)
    Writer(sys.stderr).line(f"Rebuilt {session.id} from {counted(session.seq, 'event')}. It is {session.status}.")


def back_up(options: Options, file: str) -> None:
    if options.database is not None:
        raise InvalidParams("backup copies the embedded store: for PostgreSQL, use pg_dump")
    check_tenant_option(options)
    target = Path(os.path.expanduser(file)).absolute()
    with Progress("Copying"):
        size = backup(options.data_path, target)
    Writer(sys.stdout).line(f"Copied the store to {target} ({size:,} bytes).")


async def prune(options: Options, age: timedelta, dry_run: bool, as_json: bool) -> None:
    out, before = Writer(sys.stdout), (datetime.now(UTC) - age).isoformat()
    deleted: list[str] = []
    kept, cursor = 0, None
    with Progress("Looking" if dry_run else "Deleting") as progress:
        async with open_place(options) as place:
            while True:
                page = await Maintenance(place.sessions).prune(before, dry_run=dry_run, cursor=cursor)
                deleted += page.deleted
                kept += page.kept
                progress.update(counted(len(deleted), "session"))
                if (cursor := page.cursor) is None:
                    break
    if as_json:
        out.json(orjson.dumps({"deleted": deleted, "kept": kept, "dry_run": dry_run}).decode())
        return
    for session_id in deleted if dry_run else ():
        out.line(session_id)
    spared = f" Kept {counted(kept, 'old session')} with work or inputs left in their trees." if kept else ""
    out.line(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(deleted), 'session')}.{spared}")


async def export(options: Options, session_id: str) -> None:
    SessionId.check(session_id, "ID")
    is_shown, size, cursor = sys.stdout.isatty(), 0, None
    progress = Progress("Exporting")
    with contextlib.nullcontext() if is_shown else progress:
        async with open_place(options) as place:
            while True:
                page = await Maintenance(place.sessions).export_log(session_id, cursor=cursor)
                size += sys.stdout.buffer.write(harmless_json(page.text).encode())
                sys.stdout.buffer.flush()
                progress.update(f"{size:,} bytes")
                if (cursor := page.cursor) is None:
                    break


async def import_log(options: Options, file: str, as_json: bool) -> None:
    out = Writer(sys.stdout)
    log = await trio.to_thread.run_sync(_read, file, abandon_on_cancel=True)
    with Progress("Importing"):
        if not (options.url or options.database or has_store(options)):
            # A bad file must not leave a new store behind.
            read_log(log)
        async with open_place(options, creates=True) as place:
            imported = await Maintenance(place.sessions).import_log(log)
    if as_json:
        out.json(codec.encode(imported))
    elif not imported.added:
        out.line(f"{imported.session_id} already has all {counted(imported.events, 'event')}.")
    else:
        out.line(f"Imported {counted(imported.added, 'event')} into {imported.session_id}.")
        if imported.interrupted:
            out.line(
                "Its unfinished work is interrupted. To carry on: ", options.command("resume", imported.session_id)
            )


def _read(file: str) -> bytes:
    try:
        with open(sys.stdin.fileno() if file == "-" else os.path.expanduser(file), "rb", closefd=file != "-") as source:
            log = source.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise InvalidParams(f"cannot read {file} ({error.strerror}): give a file that `tercet export` wrote") from None
    check_log_size(len(log))
    return log
