"""The examples run with no key, and print what they promise."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name):
        done = subprocess.run([sys.executable, EXAMPLES / name], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert list(tmp_path.iterdir()) == []
        return done.stdout.splitlines()

    return run


def test_embedding_calls_its_tool_and_recognises_the_retry(run):
    lines = run("embedding.py")
    assert (lines[0].startswith("completed"), lines[-1]) == (True, "duplicate: True")
    assert "Refunded 250 cents for order 17." in lines


def test_the_steer_overtakes_the_queued_prompt(run):
    assert run("steering.py") == [
        "user: Book a flight",
        "assistant: (calls a tool)",
        "user: Make it a window seat",
        "assistant: Done: Make it a window seat",
        "user: Then book a hotel",
        "assistant: Done: Then book a hotel",
    ]


def test_the_supervised_actor_answers_again_after_its_crash(run):
    assert run("supervised_actor.py") == [
        "started after 0 restarts",
        "2.0",
        "calculator ended before it answered: the outcome is unknown",
        "started after 1 restarts",
        "4.5",
    ]


def test_three_coding_tasks_outlive_a_kill_and_each_ends_with_its_own_diff(run, bubblewrap):
    killed, *lines = run("coding_agent.py")
    assert killed == "killed by signal 9"
    assert [line for line in lines if line.startswith("+echo")] == [f"+echo $(($1 {sign} $2))" for sign in "+*/"]
    assert sum(line.endswith("its check passes.") for line in lines) == 3


def test_the_approval_outlives_its_runtime_and_the_tool_runs_once(run):
    assert run("approval_across_restart.py") == [
        "first runtime: waiting",
        "second runtime: approving deploy {'version': '1.4'}",
        "deploying 1.4",
        "completed",
    ]


def test_the_pipeline_goes_on_from_its_kill_and_pays_what_the_review_allows(run):
    killed, going_on, review, result = run("pipeline.py")
    assert (killed, 16 <= int(going_on.split()[3]) < 40) == ("killed by signal 9", True)
    assert review == "a person reviews [38, 39, 40] and rejects the last"
    assert result == "{'read': 40, 'payable': 39, 'euros': 78000}"


def test_the_research_team_finishes_after_its_kill_and_buys_each_report_once(run):
    *bought, killed, answer = run("research_team.py")
    assert (len(bought), len(set(bought)), killed) == (5, 5, "killed by signal 9")
    assert [each.partition(" read ")[2] for each in answer.split("; ")] == ["before the kill"] * 2 + ["after it"] * 3
