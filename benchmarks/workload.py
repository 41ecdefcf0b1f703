"""The turn that every system runs, and the meters. Peers import this, so it uses only the standard library."""

import json
import os
import signal
import sqlite3
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

Figures: TypeAlias = dict[str, float]

ANSWER = "The task is finished, and its result has been recorded for later. ".ljust(200, ".")
WARM_UP = "warm-up"
MAP_WINDOW = 16


def prompt(number: int) -> str:
    return f"Do task {number}"


def result_of(task: str) -> str:
    return f"{task}: done"


def expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise RuntimeError(f"the measurement is void: {complaint}")


def expect_transcript(session: str, found: Sequence[str], turns: int) -> None:
    """`found` has each turn's prompt, tool result and answer, as read back from the store."""
    wanted = [text for number in range(turns) for text in (prompt(number), result_of(prompt(number)), ANSWER)]
    expect(list(found) == wanted, f"{session} does not hold its {turns} turns: it ends with {found[-3:]}")


def ask_sqlite(path: Path, statement: str) -> Any:
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        return connection.execute(statement).fetchone()[0]


def stored_bytes(path: Path) -> int:
    """The pages in use, wherever they are: a checkpoint changes the files' sizes, but not this."""
    sources = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    return int(ask_sqlite(path, f"SELECT (page_count - freelist_count) * page_size FROM {sources}"))


def peak_megabytes(pid: int | None = None) -> float:
    """`ru_maxrss` would not do: it survives `exec`, so it starts at the parent's."""
    lines = Path(f"/proc/{pid or 'self'}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) * 1024 / 1e6


def arguments() -> dict[str, Any]:
    """A probe's keyword arguments, as `Launcher.run` passed them."""
    given = json.loads(sys.argv[1])
    return {**given, "directory": Path(given["directory"])}


def report(figures: Mapping[str, float]) -> None:
    print(json.dumps(figures), flush=True)


def report_and_die(figures: Mapping[str, float]) -> None:
    report(figures)
    os.kill(os.getpid(), signal.SIGKILL)


def earlier_turns(turns: int) -> list[dict[str, Any]]:
    """As Chat Completions messages."""
    messages: list[dict[str, Any]] = []
    for number in range(turns):
        function = {"name": "perform", "arguments": json.dumps({"task": prompt(number)})}
        messages += [
            {"role": "user", "content": prompt(number)},
            {"role": "assistant", "tool_calls": [{"id": f"old_{number}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"old_{number}", "content": result_of(prompt(number))},
            {"role": "assistant", "content": ANSWER},
        ]
    return messages
