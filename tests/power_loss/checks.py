"""What must be true of an image, given the notes that came before its cut. Each fault is a line that names its rule."""

import logging
import logging.handlers
import shutil
from collections import defaultdict
from pathlib import Path

import trio

import tercet
from power_loss.app import BACKUP, DATA, NEW_TEXT, OLD_TEXT, SAMPLE_SESSIONS, WORK, User, open_runtime
from support.ledger import read_log
from support.stores import FORMAT, export, parse, problems
from tercet.actors.storage.engines.sqlite import FILE_NAME

PATIENCE_SECONDS = 30
RESTORED = Path("restored")
# The event that stands behind each kind of acknowledgement, and the field that has its id.
EVENTS = {
    "session.prompt.admitted": ("prompt", "id"),
    "session.permission.replied": ("approval", "id"),
    "session.signal.received": ("signal", "signal_id"),
}


class Notes(defaultdict):
    """The notes of each kind, in order."""

    def __init__(self, entries=()):
        super().__init__(list)
        for entry in entries:
            self.add(*entry)

    def add(self, kind, *fields):
        self[kind].append(fields)


async def faults(trace, cut):
    """Checks the image that is at the trace's root, and changes it."""
    found, errors = [], logging.handlers.BufferingHandler(1000)
    errors.setLevel(logging.ERROR)
    logging.getLogger("tercet").addHandler(errors)
    try:
        with trio.fail_after(PATIENCE_SECONDS):
            await _check_store(trace, Notes(trace.notes(cut)), found)
            await _check_backup(trace, Notes(trace.notes(cut)), found)
    except Exception as error:
        found.append(f"stuck: {error!r}")
    finally:
        logging.getLogger("tercet").removeHandler(errors)
    return found + [f"logged: {error.getMessage()}" for error in errors.buffer]


async def _check_store(trace, notes, found):
    work, since = trace.root / WORK, Notes()
    files = {str(path.relative_to(work)): path.read_text() for path in work.rglob("*.txt")}
    has_sample = DATA / FILE_NAME in trace.before
    async with open_runtime(trace.root, since.add) as runtime:
        found += [f"unsound: {problem}" for problem in await problems(runtime)]
        events = await _read_events(runtime)
        found += await _lost(runtime, events, notes)
        found += _wrong_files(files, _recorded_writes(events, Notes(trace.notes())), notes)
        if has_sample and parse(await export(runtime, "ses_history")) != _sample_log():
            found.append("lost: the sample's history has changed")
        await _carry_on(User(runtime, since.add), notes, SAMPLE_SESSIONS if has_sample else ())
        found += [f"unsound: after carrying on, {problem}" for problem in await problems(runtime)]
    # The sample was stored while this call ran.
    effects = [("ses_tool", "")] * has_sample + notes["effect"] + since["effect"]
    found += [f"repeated: the effect {effect}" for effect in sorted(set(effects)) if effects.count(effect) > 1]


async def _check_backup(trace, notes, found):
    """A backup that is there at all must hold what was acknowledged before it began."""
    if not (trace.root / BACKUP).exists():
        found += ["lost: the backup"] * len(notes["backed up"])
        return
    (trace.root / RESTORED).mkdir()
    shutil.copy(trace.root / BACKUP, trace.root / RESTORED / FILE_NAME)
    entries = trace.notes()
    earlier = Notes(entries[: entries.index(["backing up"])])
    async with open_runtime(trace.root, Notes().add, RESTORED) as runtime:
        wrong = await problems(runtime) + await _lost(runtime, await _read_events(runtime), earlier)
    found += [f"backup: {each}" for each in wrong]


async def _read_events(runtime):
    logs = [await read_log(runtime.session(session.id)) for session in await runtime.list_sessions()]
    return [event for log in logs for event in log.events]


async def _lost(runtime, events, notes):
    held = Notes()
    for event in events:
        held.add("session", event.session_id)
        held.add("event", event.session_id, event.id)
        if event.type in EVENTS:
            kind, field = EVENTS[event.type]
            held.add(kind, event.session_id, event.data.get(field))
    kinds = ("session", "prompt", "approval", "signal", "event")
    lost = [f"lost: the {kind} {each}" for kind in kinds for each in notes[kind] if each not in held[kind]]
    for key, (version, value) in {key: rest for key, *rest in notes["state"]}.items():
        entry = await runtime.state.entry("app", key)
        if entry.version < version or (entry.version == version and entry.value != value):
            lost.append(f"lost: the state {key} at version {version}")
        # The read came from LMDB, and SQL decides this write.
        try:
            await runtime.state.set("app", key, "checked", if_version=entry.version)
        except tercet.Conflict:
            lost.append(f"stale: LMDB has {key} at version {entry.version}, and SQL does not")
    return lost


def _recorded_writes(events, whole_run):
    """The paths whose success the image itself has. The ids tell its events from those made since it was opened."""
    ids = {id for _, id in whole_run["event"]}
    done = {event.data["call_id"] for event in events if event.type == "session.tool.succeeded" and event.id in ids}
    calls = [event.data for event in events if event.type == "session.tool.called"]
    return {call["arguments"]["path"] for call in calls if call["name"] == "write" and call["call_id"] in done}


def _wrong_files(files, recorded, notes):
    before = {"old.txt": OLD_TEXT}
    reverting = {path for _, path in notes["reverting"]}
    torn = [path for path in sorted({*files, *before}) if files.get(path) not in (before.get(path), NEW_TEXT)]
    return [
        *(f"torn: the file {path}" for path in torn),
        *(f"lost: the write of {path}" for path in sorted(recorded - reverting) if files.get(path) != NEW_TEXT),
        *(f"lost: the revert of {path}" for (path,) in notes["reverted"] if path in files),
    ]


async def _carry_on(user, notes, unfinished):
    """Sends again all that was sent, as a client that is unsure would, and sees it through. Then does new work."""
    conversations = defaultdict(dict, {session_id: {} for session_id in unfinished})
    for session_id, id, text in notes["sending"]:
        conversations[session_id][id] = text
    for session_id, _ in notes["reverting"]:
        del conversations[session_id]
    conversations["ses_after"] = {"msg_after": "hello"}
    async with trio.open_nursery() as nursery:
        for session_id, prompts in conversations.items():
            nursery.start_soon(user.converse, session_id, prompts)


def _sample_log():
    return parse((FORMAT / "ses_history.jsonl").read_bytes())
