"""Runs on the last release. It leaves a store in `data` with work of each kind waiting, and dies in a tool."""

import trio
from app import agent, until

import tercet


async def main():
    async with tercet.open_runtime("data", agents=[agent]) as runtime:
        await runtime.state.set("app", "greeting", "hello")
        done = await runtime.create_session("ses_done", title="Marmalade")
        await done.wait((await done.prompt("call flood", id="msg_done")).id)
        await (await runtime.create_session("ses_held")).prompt("later", id="msg_held", resume=False)
        asking = await runtime.create_session("ses_asking")
        await asking.prompt('call pay {"cents": 5}', id="msg_pay")
        await until(asking, "session.permission.asked")
        await asking.prompt("and then", id="msg_queued", delivery="queue")
        await (await runtime.create_session("ses_crashed")).prompt("call crash", id="msg_crash")
        await trio.sleep_forever()


trio.run(main)
