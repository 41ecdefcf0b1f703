import pytest

from tercet.schema.calls import FAMILY_MARK
from tercet.tools.families import families_of


@pytest.mark.parametrize(
    ("command", "families"),
    [
        ("pytest -x tests | tail -5", ("pytest *", "tail *")),
        (
            "git status -s && npm run lint && python -m ruff check",
            ("git status *", "npm run lint *", "python -m ruff *"),
        ),
        *[
            (each, ())
            for each in ("rm a", "sudo ls", "python a.py", "git -C a log", "ls > a", "ls $(a)", "A=1 ls", "'l'*")
        ],
    ],
)
def test_a_family_is_offered_only_where_it_is_narrow(command, families):
    assert families_of(command) == families


async def test_a_granted_family_covers_only_plain_commands_that_no_rule_names(bench):
    box = bench(permissions={"shell": {"*": "ask", "git push --force *": "ask", "git push * main": "deny"}})
    box.grants["shell"] = [f"{FAMILY_MARK}git push *", "ls *"]
    commands = ("git push a", "git push; make", "git push > a", "git push -f", "git push a main", "git pushx", "ls a")
    assert [await box.action("shell", command=each) for each in commands] == [
        "allow",
        "ask",
        "ask",
        "ask",
        "deny",
        "ask",
        "ask",
    ]
