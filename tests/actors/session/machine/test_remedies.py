import pytest

from tercet.actors.session.machine.remedies import MAX_REMEDIES, Item, Refused, remedy_for
from tercet.schema.messages import Failure

OLD = (Item("old text", "text", 900, False), Item("old result", "result", 900, False))
NEW = (Item("arguments", "arguments", 20, True), Item("result", "result", 50, True), Item("image", "file", 99, True))
TASK = Item("prompt", "text", 10, True, is_task=True)


def course(items, message="no", kind="invalid_request", withheld=None):
    """Each remedy, if none helps."""
    taken, withheld, can_compact = [], withheld or {}, True
    while not taken or taken[-1][0] != "fail":
        remedy = remedy_for(Refused(Failure(kind, message), items, withheld, len(taken), can_compact))
        withheld, can_compact = remedy.withheld, can_compact and remedy.action != "compact"
        taken.append((remedy.action, dict(withheld)))
    return taken


def test_what_is_new_is_withheld_then_the_rest_is_compacted_and_then_it_all_comes_back():
    earlier = {"old result": 0}
    assert course((*OLD, *NEW[1:], TASK), withheld=earlier)[:3] == [
        ("send", earlier | {"image": 0}),
        ("send", earlier | {"image": 0, "result": 0}),
        ("compact", earlier),
    ]
    taken = course((*OLD, *NEW, TASK), withheld=earlier)
    assert taken[-1] == ("fail", earlier) and len(taken) <= MAX_REMEDIES + 1
    assert not any("prompt" in withheld or "old text" in withheld for _, withheld in taken)


@pytest.mark.parametrize(
    "message",
    [
        "this model does not support tools",
        "Invalid schema for function 'refund'",
        "tools.3.input_schema: Field required",
        "Unsupported parameter: 'temperature'",
        "answered HTTP 404: no such model",
    ],
)
def test_a_refused_tool_or_setting_has_no_remedy(message):
    assert course((*OLD, *NEW, TASK), message) == [("fail", {})]


def test_an_overflow_withholds_nothing_on_suspicion():
    assert course((*OLD, *NEW, TASK), kind="context_overflow") == [("compact", {}), ("fail", {})]


def test_words_of_size_compact_before_anything_is_withheld():
    assert course((*OLD, *NEW, TASK), "more tokens in request than allowed")[0] == ("compact", {})


def test_many_large_files_are_brought_within_the_bound_in_one_remedy():
    files = tuple(Item(f"file {n}", "file", 14 * 2**20, False, is_task=n == 29) for n in range(30))
    assert set(course(files, kind="context_overflow")[0][1]) == {f"file {n}" for n in range(29)}
