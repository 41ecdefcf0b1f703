import pytest

import tercet
from support.bodies import on_both_loops
from tercet.testing import Call, ScriptedModel, crash_everywhere


class Airline:
    """Its seats can be reached only while a scenario has it open."""

    def __init__(self, *, compensates=True, **options):
        self.seats, self.is_open, self.left = [], False, set()

        async def put(*seats):
            assert self.is_open
            self.seats = list(seats)

        async def book(context: tercet.ToolContext) -> None:
            """Holds a seat, and confirms it."""
            try:
                await context.step("hold", put, "held", idempotent=True)
                await context.step("confirm", put, "booked", idempotent=True)
            except tercet.Interrupted:
                if compensates:
                    await context.step("release", put, idempotent=True)
                raise

        model = ScriptedModel(lambda request: "Done." if self.seats == ["booked"] else Call("book"))
        self.agents = [tercet.Agent(model=model, tools=[tercet.tool(book, durable=True, **options)])]

    async def scenario(self, runtime):
        self.seats, self.is_open = [], True
        try:
            session = await runtime.create_session("ses_1")
            assert (await session.wait((await session.prompt("Go")).id)).text == "Done."
        finally:
            self.is_open = False

    async def after_stop(self, runtime):
        assert (await runtime.session("ses_1").get()).status == "idle"
        assert self.seats != ["held"]
        self.left.add(tuple(self.seats))


@on_both_loops
def test_a_tool_that_compensates_passes_with_a_stop_at_every_commit(loop):
    airline = Airline()
    assert crash_everywhere(airline.agents, airline.scenario, after_stop=airline.after_stop, loop=loop) >= 15
    assert airline.left == {(), ("booked",)}


def test_a_tool_that_does_not_compensate_is_found_and_the_place_is_named():
    airline = Airline(compensates=False)
    with pytest.raises(AssertionError, match="held") as failure:
        crash_everywhere(airline.agents, airline.scenario, after_stop=airline.after_stop)
    assert "was stopped just after" in failure.value.__notes__[0] and "tool.step_" in failure.value.__notes__[0]


def test_an_uninterruptible_call_has_ended_before_the_check():
    airline = Airline(compensates=False, interruptible=False)
    crash_everywhere(airline.agents, airline.scenario, after_stop=airline.after_stop)
    assert airline.left == {(), ("booked",)}


def test_a_check_must_be_an_async_function():
    airline = Airline()
    with pytest.raises(tercet.InvalidParams, match="after_stop must be"):
        crash_everywhere(airline.agents, airline.scenario, after_stop=True)
