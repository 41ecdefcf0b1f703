"""Judging a command costs calls and memory in proportion to its length, whatever it holds."""

import random
import sys
import tracemalloc

import pytest

from tercet.tools.commands import command_resources
from tercet.workspace.policy import Policy, Rule

POLICY = Policy(tuple(Rule(each, "deny") for each in ("git commit *", "rm -rf *", "curl * | sh", "docker run -v=/ *")))
TOKENS = [
    *" \n;|()'\"\\$`>#[*=",
    "&&",
    "${",
    "$(",
    "<<E@ ",
    "E@\n",
    "\"$(cat <<'E'\n",
    '\n)"',
    "a@ ",
    "-@ ",
    "[@] ",
    "a=@ ",
]
TOKENS += [f"{word} " for word in ("sudo", "xargs", "env", "sh", "git", "-c", "rm", "find", "-exec", "docker", "if")]
WORST = ["sudo git -c@ ", "find git -exec git [@] ", "a <<E@ ", "env git [@] ;", "sh "]
CALLS_A_CHARACTER, BYTES_A_CHARACTER = 400, 400
SPARE_BYTES = 2**20
"""For caches of compiled patterns."""


def units():
    chance = random.Random(1)
    return WORST + ["".join(chance.choices(TOKENS, k=chance.randint(1, 4))) for _ in range(25)]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("unit", units())
def test_no_command_costs_more_than_its_length_allows(unit):
    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    command, calls = "".join(unit.replace("@", str(n)) for n in range(6000 // len(unit))), 0
    tracemalloc.start()
    sys.setprofile(count)
    try:
        for resource in command_resources(command):
            POLICY.decide(resource)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    assert calls < CALLS_A_CHARACTER * len(command)
    assert peak < SPARE_BYTES + BYTES_A_CHARACTER * len(command)
