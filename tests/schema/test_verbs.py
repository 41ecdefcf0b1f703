"""A verb is declared once, and all else follows from that."""

import inspect

import attrs
import pytest

import tercet
from tercet.gateway.server.methods import METHODS
from tercet.runtime.handlers import handler_of
from tercet.schema.verbs import VERBS


@pytest.mark.parametrize("name", VERBS)
def test_what_serves_a_verb_takes_its_parameters(name):
    assert list(inspect.signature(handler_of(name)).parameters)[1:] == list(attrs.fields_dict(VERBS[name].params))
    assert METHODS[name].params is VERBS[name].params and METHODS[name].summary


async def test_an_embedded_and_a_remote_handle_are_one_class(tmp_path, nursery):
    async with tercet.open_runtime(tmp_path) as runtime:
        gateway = await nursery.start(tercet.serve, runtime)
        async with tercet.connect(gateway.url, token=gateway.token) as client:
            assert type(await client.create_session()) is type(await runtime.create_session())


async def test_a_wrong_argument_names_the_method(tmp_path):
    async with tercet.open_runtime(tmp_path) as runtime:
        with pytest.raises(TypeError, match=r"SessionHandle\.prompt\(\) got an unexpected keyword argument 'txt'"):
            await runtime.session("ses_1").prompt(txt="hello")
