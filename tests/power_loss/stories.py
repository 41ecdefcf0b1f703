"""The runs that are recorded. Each is a process of its own, under the recorder, whose working directory is the root."""

import ctypes
import json
import logging
import os
from pathlib import Path

import trio

from power_loss.app import BACKUP, DATA, OLD_TEXT, SAMPLE_SESSIONS, WORK, User, open_runtime
from support.stores import Place
from tercet.actors.storage.upkeep.backup import backup

ROOT = Path.cwd()


def prepare(name, root):
    """What is on the disk before a story starts."""
    for folder in (WORK, BACKUP.parent):
        (root / folder).mkdir(parents=True)
    (root / WORK / "old.txt").write_text(OLD_TEXT)
    if name == "upgrade":
        (root / DATA).mkdir(parents=True)
        Place(root / DATA).load_sample()


def note(*entry):
    ctypes.CDLL(None).record_note(json.dumps(entry).encode())


def prompts(name, *texts):
    return {f"msg_{name}-{number}": text for number, text in enumerate(texts)}


async def fresh():
    """A new store does all kinds of work at once, is backed up meanwhile, stops cleanly and starts again."""
    async with open_runtime(ROOT, note) as runtime, trio.open_nursery() as nursery:
        user = User(runtime, note)
        nursery.start_soon(user.converse, "ses_a", prompts("a", "call charge 1", "call refund 2"))
        nursery.start_soon(user.converse, "ses_b", prompts("b", "call ship 3"))
        nursery.start_soon(_write_files, user)
        # These are large enough to make SQLite checkpoint its log, and start it again.
        for number in range(8):
            await user.set(f"key-{number % 3}", str(number) * 100_000)
        note("backing up")
        await trio.to_thread.run_sync(backup, ROOT / DATA, ROOT / BACKUP)
        note("backed up")
    async with open_runtime(ROOT, note) as runtime:
        user = User(runtime, note)
        await user.set("key-0", "after the restart")
        await user.converse("ses_a", prompts("again", "call charge 4"))


async def _write_files(user):
    await user.converse("ses_files", prompts("files", "call write old.txt", "call write new/deep/file.txt"))
    await user.converse("ses_undone", prompts("undone", "call write undone.txt"))
    note("reverting", "ses_undone", "undone.txt")
    await user.runtime.session("ses_undone").revert(before="msg_undone-0", files=True)
    note("reverted", "undone.txt")


async def upgrade():
    """The last release's store is migrated, and its unfinished work is recovered."""
    async with open_runtime(ROOT, note) as runtime, trio.open_nursery() as nursery:
        user = User(runtime, note)
        for session_id in SAMPLE_SESSIONS:
            nursery.start_soon(user.converse, session_id, {})
        await user.set("key-0", "migrated")
        await user.converse("ses_new", prompts("new", "call charge 1"))


async def killed(*, dies=False):
    """A process dies between a commit's write and its sync. The next one is sent the same prompt again."""
    async with open_runtime(ROOT, note) as runtime:
        await runtime.create_session("ses_held")
        if dies:
            ctypes.CDLL(None).exit_at_next_sync()
        await User(runtime, note).hold("ses_held", "msg_held")


STORIES = {story.__name__: story for story in (fresh, upgrade, killed)}


def main(name):
    logging.disable(logging.WARNING)
    if name == "killed":
        if (child := os.fork()) == 0:
            trio.run(lambda: killed(dies=True))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0, "the first process reached no sync"
    trio.run(STORIES[name])
