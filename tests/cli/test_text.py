import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis.strategies import characters, text

from tercet.cli.narrator import Narrator, exact_arguments
from tercet.cli.prose import Prose
from tercet.cli.terminal import Writer, harmless, harmless_json
from tercet.schema.updates import Delta
from tercet.schema.values import Event

BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
hostile = text(characters(categories=["Cc", "Cf", "Zl", "Ll"]) | characters(max_codepoint=127))
quick = settings(derandomize=True, database=None, deadline=None)


def ended(text):
    data = {"message_id": "msg_1", "finish": "stop", "parts": [{"type": "text", "text": text}], "final": True}
    return Event("evt_1", "ses_a", 1, "session.step.ended", "", data)


def streamed(offset, text):
    return Delta("ses_a", "msg_1", "text", offset, text)


def told(*items):
    answers = io.StringIO()
    narrator = Narrator(Writer(answers), Writer(io.StringIO()))
    for item in items:
        narrator.tell(item)
    return answers.getvalue()


@quick
@given(hostile)
def test_no_control_survives(text):
    assert not [c for c in harmless(text + BIDI) if c in BIDI or (unicodedata.category(c) == "Cc" and c not in "\n\t")]


@quick
@given(hostile)
def test_json_keeps_its_value(text):
    assert json.loads(harmless_json(json.dumps(text, ensure_ascii=False))) == text


@quick
@given(hostile, hostile)
def test_arguments_for_approval_hide_nothing(name, value):
    assert all(line.isprintable() for line in exact_arguments({name: value}))


def test_ordinary_text_is_left_alone():
    assert harmless("[bold]naïve[/] 👩‍👧\t日本\r\nשלום") == "[bold]naïve[/] 👩‍👧\t日本\nשלום"


def test_a_command_of_several_lines_is_shown_whole():
    assert list(exact_arguments({"command": "ls\nrm x"})) == ["command:", '  "ls\\n"', '  "rm x"']


@pytest.mark.parametrize(
    "deltas",
    [[], [(0, "one "), (4, "two three")], [(0, "one "), (8, "three")], [(0, "one "), (0, "one two")], [(4, "two")]],
)
def test_an_answer_is_shown_once_whichever_deltas_come(deltas):
    assert told(*(streamed(*delta) for delta in deltas), ended("one two three")) == "one two three\n"


def test_an_answer_that_differs_from_its_deltas_is_shown_whole():
    assert told(streamed(0, "draft"), ended("final")) == "draft\nfinal\n"


def test_prose_wraps_at_words_but_code_does_not():
    prose = Prose(has_colour=False)
    lines = ["- one [red]two[/] <b>three</b>", "```", "a = 'a long line of some code'", "```"]
    assert [prose.lay_out(line, 20) for line in lines] == ["- one [red]two[/]\n  <b>three</b>", *lines[1:]]


@pytest.mark.parametrize(
    ("tool", "shown"), [("shell", "✓ shell  2 passed (after 2 lines)"), ("read", "✓ read  collecting (+2 lines)")]
)
def test_a_command_collapses_to_its_last_line_and_another_tool_to_its_first(tool, shown):
    notes = io.StringIO()
    narrator = Narrator(None, Writer(notes))
    for kind, data in [
        ("called", {"name": tool, "arguments": {}, "position": 0}),
        ("succeeded", {"output": "collecting\n..\n2 passed\n\n"}),
    ]:
        narrator.tell(Event("evt_1", "ses_1", 1, f"session.tool.{kind}", "", {"call_id": "call_1", **data}))
    assert notes.getvalue().splitlines()[-1] == shown
