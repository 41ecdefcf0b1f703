"""The benchmarks still run, and do their work. Their speed is not judged here."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HALVES = (
    (
        "single",
        "many",
        "growth",
        "websocket",
        "streams",
        "parked",
        "fork",
        "search",
        "served",
        "steps",
        "sandbox",
        "neighbours",
    ),
    (
        "asyncio",
        "owners",
        "caps",
        "restart",
        "recovery",
        "timers",
        "state",
        "actors",
        "scale",
        "frames",
        "capacity",
        "maps",
    ),
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=400)


@pytest.mark.slow
def test_every_row_does_its_work_at_a_tiny_size(tmp_path):
    def run(rows):
        raw = tmp_path / f"{rows[0]}.json"
        done = bench(*rows, "--tiny", "--no-peers", "--rounds=1", f"--json={raw}", f"--scratch={tmp_path}")
        assert done.returncode == 0, done.stderr
        return done.stdout, json.loads(raw.read_text())

    with ThreadPoolExecutor() as pool:
        tables, halves = zip(*pool.map(run, HALVES), strict=True)
    figures = {row: only for half in halves for row, [only] in half.items()}

    assert figures["capacity"]["tercet"]["is_whole"]
    assert figures["single"]["tercet"]["commits"] >= 4
    assert figures["growth"]["tercet"]["late_bytes"] > 0
    assert figures["streams"]["tercet"]["failures"] == 0
    assert figures["streams"]["tercet"]["deltas"] == 12
    assert list(figures["actors"]) == ["tercet", "channel"]
    text = "".join(tables)
    assert text.count("| not judged") == 8
    assert text.count("| held") + text.count("| **missed**") == 28
    assert not list(tmp_path.glob("bench-*"))


@pytest.mark.parametrize("guess", [1, 40, 400, 4000])
@pytest.mark.parametrize("limit", [0, 1, 7, 450, 9000])
def test_the_search_finds_the_largest_load_from_any_guess(limit, guess, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.live.search import MOST_USERS, STEP, most_users

    found = most_users(lambda users: {"users": users, "is_carried": users <= limit}, guess)["users"]
    assert min(limit, MOST_USERS) / STEP <= found <= limit


def test_a_partial_run_may_not_rewrite_the_page():
    done = bench("state", "--write")

    assert done.returncode == 2
    assert "--write needs every row" in done.stderr
