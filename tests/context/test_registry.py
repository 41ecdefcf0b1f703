import asyncio
import sys
import threading

import pytest
import trio

from tercet.context.registry import MAX_VALUE_CHARACTERS, ContextChange, ContextRegistry
from tercet.context.source import ContextScope, ContextSource
from tercet.schema.errors import InvalidParams, Unavailable

SCOPE = ContextScope("ses_1", "/project", None, state=None, _files=None)


def source(key, value, **renderers):
    async def load(scope):
        if isinstance(value, BaseException):
            raise value
        return value

    return ContextSource(key, load, **renderers)


async def observe(previous, *sources, rebase=False):
    return await ContextRegistry(sources).observe(SCOPE, previous, rebase=rebase)


async def test_the_baseline_follows_the_order_of_the_sources_whichever_loads_first(autojump_clock):
    async def slow(scope):
        await trio.sleep(1)
        return "one"

    change = await observe(None, ContextSource("z", slow, baseline=str.upper), source("a", "two", baseline=str.title))
    assert change == ContextChange({"z": "one", "a": "two"}, baseline="ONE\n\nTwo")


@pytest.mark.parametrize("value", [None, "", " \n"])
async def test_an_absent_source_says_nothing(value):
    assert await observe(None, source("a", value)) == ContextChange({}, baseline="")


async def test_the_same_values_are_no_change_in_any_order_or_wording():
    assert await observe({"b": "2", "a": "1"}, source("a", "1", baseline=str.upper), source("b", "2")) is None


async def test_one_text_tells_every_change():
    wording = {"baseline": "new {}".format, "update": "now {}".format, "removal": lambda: "gone"}
    values = {"same": "s", "changed": "c2", "removed": None, "added": "a"}
    previous = {"same": "s", "changed": "c1", "removed": "r", "retired": "x"}
    assert await observe(previous, *(source(key, value, **wording) for key, value in values.items())) == ContextChange(
        {"same": "s", "changed": "c2", "added": "a"},
        text='now c2\n\ngone\n\nnew a\n\nThe context "retired" no longer applies.',
    )


async def test_an_update_has_the_new_text_once_and_not_the_old():
    change = await observe({"style": "Use tabs."}, source("style", "Use spaces."))
    assert (change.text.count("Use spaces."), "Use tabs." in change.text) == (1, False)


async def test_the_default_update_uses_the_source_s_own_baseline():
    assert (await observe({"a": "old"}, source("a", "new", baseline=str.upper))).text.endswith("\nNEW")


async def test_an_empty_registry_is_false_and_withdraws_what_was_said():
    assert not ContextRegistry([])
    assert await observe({"a": "1"}) == ContextChange({}, text='The context "a" no longer applies.')


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (OSError("disk\ngone"), "OSError: disk gone"),
        (ExceptionGroup("tasks", [Unavailable("offline")]), "offline"),
        (SystemExit(3), "SystemExit: 3"),
        (asyncio.CancelledError("by the SDK"), "CancelledError: by the SDK"),
        (17, "its loader must return a string or None, not int"),
    ],
)
async def test_an_unavailable_source_fails_the_first_step_with_its_name_and_cause(value, cause):
    with pytest.raises(Unavailable) as raised:
        await observe(None, source("fine", "1"), source("plan", value))
    assert str(raised.value) == f"the context source 'plan' is unavailable: {cause}"


async def test_an_unavailable_source_keeps_its_last_value():
    down = [source("known", OSError()), source("never-seen", OSError())]
    assert await observe({"known": "1"}, *down) is None
    assert await observe({"known": "1"}, *down, source("b", "2", baseline=str)) == ContextChange(
        {"known": "1", "b": "2"}, text="2"
    )


async def test_a_rebase_states_everything_afresh():
    sources = source("down", OSError(), baseline=str), source("b", "new", baseline=str)
    change = await observe({"down": "last", "b": "old", "retired": "x"}, *sources, rebase=True)
    assert change == ContextChange({"down": "last", "b": "new"}, baseline="last\n\nnew")


async def test_a_loader_that_hangs_is_unavailable(autojump_clock):
    async def hang(scope):
        await trio.sleep_forever()

    with pytest.raises(Unavailable, match="'slow' is unavailable: it gave no answer in 10 s"):
        await observe(None, ContextSource("slow", hang))


async def test_a_plain_loader_runs_off_the_event_loop():
    change = await observe(None, ContextSource("a", lambda scope: f"{scope.session_id} {threading.get_ident()}"))
    session_id, thread = change.values["a"].split()
    assert session_id == "ses_1" and int(thread) != threading.get_ident()


async def test_a_lambda_may_return_a_coroutine():
    inner = source("a", "1")
    assert (await observe(None, ContextSource("a", lambda scope: inner.load(scope)))).values == {"a": "1"}


async def test_a_huge_value_is_cut_and_says_so():
    huge = source("a", "x" * 5 * MAX_VALUE_CHARACTERS)
    change = await observe(None, huge)
    assert len(change.baseline) < MAX_VALUE_CHARACTERS + 200 and "The rest is left out" in change.baseline
    assert await observe(change.values, huge) is None


async def test_values_and_wording_become_valid_unicode():
    change = await observe(None, source("a", "x\ud83d", baseline=lambda value: value + "\udc00"))
    assert change == ContextChange({"a": "x\ufffd"}, baseline="x\ufffd\ufffd")


@pytest.mark.parametrize("broken", [lambda *_: sys.exit(1), lambda *_: 1 / 0, lambda *_: None, lambda *_: " "])
@pytest.mark.parametrize(("previous", "value"), [(None, "new"), ({"a": "old"}, "new"), ({"a": "old"}, None)])
async def test_a_broken_renderer_gives_way_to_the_default(broken, previous, value, caplog):
    change = await observe(previous, source("a", value, baseline=broken, update=broken, removal=broken))
    assert change == await observe(previous, source("a", value))
    assert "renderer of the context source 'a'" in caplog.text


def test_keys_are_unique():
    with pytest.raises(InvalidParams, match="two context sources have the key 'a'"):
        ContextRegistry([source("a", "1"), source("a", "2")])


@pytest.mark.parametrize(("key", "load", "message"), [('a"b', str, "context key"), ("a", "text", "must be a function")])
def test_a_malformed_source_is_refused(key, load, message):
    with pytest.raises(InvalidParams, match=message):
        ContextSource(key, load)
