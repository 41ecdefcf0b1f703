"""Tools that move money through a bank which honours keys. There are few labels, so that most calls repeat another."""

from collections.abc import Callable

from attrs import define, frozen

import tercet
from support.waiting import together

LABELS = 2
LONGEST_WAIT_SECONDS = 3
VERSIONS = ("first", "second", "without")
"""Of `changing`. The second has a new step at its start and has renamed its last, and the third has no such tool."""
PLAIN_TOOLS = {"charge": {}, "charge_or_ask": {"on_unknown": "ask"}, "charge_firmly": {"interruptible": False}}
DURABLE_TOOLS = {
    "order": {},
    "order_or_undo": {},
    "order_or_ask": {"on_unknown": "ask"},
    "order_or_undo_or_ask": {"on_unknown": "ask"},
    "order_firmly": {"interruptible": False},
    "order_in_tasks": {},
    "order_in_tasks_or_undo": {},
    "changing": {},
    "changing_or_undo": {},
}
TOOLS = PLAIN_TOOLS | DURABLE_TOOLS


@define
class Payment:
    """The bank makes one for each key. `call_id` is the call that first sent that key."""

    session_id: str
    call_id: str
    call_key: str
    refunded_by: str | None = None


@frozen
class Shop:
    """`act(context, effect, may_outlast)` takes a while, and has the effect unless its process is dead."""

    world: object
    act: Callable

    def tools(self):
        plain = [self._charge(name, options) for name, options in PLAIN_TOOLS.items()]
        return plain + [self._order(name, options) for name, options in DURABLE_TOOLS.items()]

    def _charge(self, name, options):
        async def charge(label: int, context: tercet.ToolContext) -> str:
            """Pays."""
            return await self._pay(context, context.idempotency_key, True, "firmly" in name)

        return tercet.tool(charge, name=name, **options)

    def _order(self, name, options):
        async def order(label: int, context: tercet.ToolContext) -> str:
            """Pays, waits and ships."""
            is_second = "changing" in name and self.world.process.version == "second"
            is_firm = "firmly" in name

            async def take(step):
                await context.step(step, self._work, context, is_firm)

            if is_second:
                await take("audit")
            receipt = await context.step("pay", self._pay, context, context.idempotency_key, label == 1, is_firm)
            try:
                if "tasks" in name:
                    await together(lambda: in_turn(take, "pack", "label"), lambda: in_turn(take, "book", "mail"))
                await confirmation(context, label)
                await take("send" if is_second else "ship")
            except (tercet.Interrupted, Exception, BaseExceptionGroup) as error:
                if "undo" in name and is_stop_or_failure(error):
                    await context.step("refund", self._refund, context, receipt, idempotent=True)
                raise
            return "ordered"

        async def in_turn(take, first, second):
            await take(first)
            await self.world.pause(0.5)
            await take(second)

        return tercet.tool(order, name=name, durable=True, **options)

    async def _pay(self, context, given_key, uses_it, is_firm):
        """Under the call's key, which it is given, or under the step's own."""
        world, key = self.world, given_key if uses_it else context.idempotency_key
        call_key = given_key.partition("-")[0]

        def pay():
            world.payments.setdefault(key, Payment(context.session_id, context.call_id, call_key))
            world.note(f"{context.session_id} pays {key} for {context.call_id}")

        if world.chance(0.05):
            raise ValueError("the bank is closed")
        await self.act(context, pay, is_firm)
        if world.chance(0.15):
            raise TimeoutError("the bank did not answer")
        return key

    async def _refund(self, context, receipt):
        def refund():
            self.world.payments[receipt].refunded_by = context.call_id
            self.world.note(f"{context.session_id} refunds {receipt} for {context.call_id}")

        await self.act(context, refund, True)
        if self.world.chance(0.2):
            raise TimeoutError("the bank did not answer")

    async def _work(self, context, is_firm):
        await self.act(context, lambda: None, is_firm)
        if self.world.chance(0.15):
            raise self.world.random.choice((ValueError, ValueError, TimeoutError))("the warehouse broke")


async def confirmation(context, label):
    if label % 2:
        await context.sleep(LONGEST_WAIT_SECONDS / 2)
        return
    try:
        await context.wait_for("left", timeout=LONGEST_WAIT_SECONDS)
    except tercet.WaitEnded:
        return


def is_stop_or_failure(error):
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_stop_or_failure, error.exceptions))
    return isinstance(error, tercet.Interrupted | Exception)
