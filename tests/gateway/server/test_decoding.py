import json

import pytest
import trio
from hypothesis import given, settings, strategies

from tercet.gateway.protocol import rpc
from tercet.gateway.server.methods import METHODS
from tercet.schema import codec
from tercet.schema.errors import InvalidParams, LimitExceeded

quick = settings(max_examples=80, derandomize=True, database=None, deadline=None)
texts = strategies.text(strategies.sampled_from('ab"\\[]{},:\0é\ud800😀'), max_size=8)
scalars = strategies.none() | strategies.booleans() | strategies.integers() | strategies.floats() | texts
values = strategies.recursive(
    scalars,
    lambda inner: strategies.lists(inner, max_size=3) | strategies.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def read(text, max_depth):
    return trio.run(rpc.read_request, text, max_depth)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_slice_may_end_inside_a_string_or_an_escape(monkeypatch, size):
    monkeypatch.setattr(rpc, "SLICE_CHARACTERS", size)
    monkeypatch.setattr(rpc, "SPARE_DEPTH", 0)
    params = {"a": ['\\"[[[[', "\\", "[[[[\\\\", '"""{{{{']}
    text = json.dumps({"jsonrpc": "2.0", "method": "m", "params": params})
    assert read(text, 3).params == params
    with pytest.raises(rpc.BadRequest, match="nested"):
        read(text, 2)


def refusal(text, max_depth=64):
    with pytest.raises(rpc.BadRequest) as raised:
        read(text, max_depth)
    return json.loads(rpc.write_error(raised.value.id, raised.value.error))


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@quick
@given(strategies.data())
def test_a_mangled_request_is_read_or_refused_with_a_valid_reply(data):
    fields = {"jsonrpc": strategies.just("2.0") | scalars, "id": values, "method": scalars, "params": values}
    text = json.dumps(data.draw(strategies.fixed_dictionaries({}, optional=fields)))
    if data.draw(strategies.booleans()):
        cut = data.draw(strategies.integers(0, len(text)))
        text = text[:cut] + data.draw(texts) + text[cut + 1 :]
    try:
        id = read(text, 2).id
    except rpc.BadRequest as bad:
        assert json.loads(rpc.write_error(bad.id, bad.error))["error"]["code"] in (-32700, -32600, -32000)
    else:
        assert json.loads(rpc.write_result(id or rpc.NO_ID, {}))["id"] == json.loads(text).get("id")


@quick
@given(strategies.sampled_from(sorted(METHODS)), strategies.data())
def test_any_parameters_parse_or_are_invalid(name, data):
    kind = METHODS[name].params
    names = strategies.sampled_from([field.name for field in kind.__attrs_attrs__] + ["\ud800"])
    try:
        assert isinstance(codec.parse(data.draw(strategies.dictionaries(names, values)), kind), kind)
    except InvalidParams as error:
        assert json.loads(rpc.write_error("1", error))["error"]["code"] == -32602


@quick
@given(values)
def test_nesting_is_measured_outside_strings_only(value):
    padding = rpc.SPARE_DEPTH - 1
    text = f'{{"jsonrpc":"2.0","id":1,"method":"m","params":{"[" * padding}{json.dumps(value)}{"]" * padding}}}'
    try:
        read(text, 1)
    except rpc.BadRequest as bad:
        assert isinstance(bad.error, LimitExceeded) == (depth_of(value) > 1)
    else:
        assert depth_of(value) <= 1


@pytest.mark.parametrize("params", ["[" * 100_000 + "]" * 100_000, "[" + "[]," * 10**6 + "0]"], ids=["deep", "wide"])
@pytest.mark.parametrize(
    "template", ['{"jsonrpc":"2.0","id":"mine","method":"m","params":%s}', '{"params":%s, "id": "mine", "method": "m"}']
)
def test_a_request_too_big_to_parse_is_refused_under_its_id(template, params):
    reply = refusal(template % params)
    assert (reply["id"], reply["error"]["data"]["type"]) == ("mine", "limit_exceeded")


@pytest.mark.parametrize("id", ["true", "[1]", "{}", "1e999", json.dumps("x" * 300), "9" * 300])
def test_an_id_that_cannot_be_echoed_is_an_invalid_request(id):
    reply = refusal(f'{{"jsonrpc": "2.0", "id": {id}, "method": "m"}}')
    assert (reply["id"], reply["error"]["code"]) == (None, -32600)


@pytest.mark.parametrize("text", ["", "{", "NaN", '{"id": Infinity}', "9" * 5000, "{} {}"])
def test_what_is_not_json_is_a_parse_error(text):
    assert refusal(text)["error"]["code"] == -32700
