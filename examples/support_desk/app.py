"""A support desk: each customer sees only their own conversations, and staff approve refunds."""

import asyncio
import contextlib
import json
import logging
import os
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from shop import ACCOUNTS, Pool, open_pool

import tercet


@tercet.tool(idempotent=True)
async def my_orders(context: tercet.ToolContext[Pool]) -> list[Any]:
    """List the customer's orders: id, item and price in cents."""
    return await context.deps.fetch("SELECT id, item, cents FROM orders WHERE customer = ?", context.owner)


# The conversation goes on while it waits for staff. Once it has started, no Stop cuts it off between its steps.
@tercet.tool(background=True, durable=True, interruptible=False)
async def refund(order_id: str, context: tercet.ToolContext[Pool]) -> str:
    """Refund one of the customer's orders in full."""
    pool = context.deps

    async def pay() -> None:
        key = context.idempotency_key
        if not await pool.fetch("SELECT 1 FROM orders WHERE id = ? AND customer = ?", order_id, context.owner):
            raise tercet.ToolError(f"This customer has no order {order_id}.")
        await pool.fetch("INSERT OR IGNORE INTO refunds VALUES (?, ?)", key, order_id)
        if not await pool.fetch("SELECT 1 FROM refunds WHERE key = ?", key):
            raise tercet.ToolError(f"Order {order_id} was refunded earlier.")

    await context.step("pay", pay, idempotent=True)
    await context.step("record", pool.fetch, "INSERT OR IGNORE INTO credit_notes VALUES (?)", order_id, idempotent=True)
    return f"Refunded order {order_id}."


@tercet.tool(durable=True)
async def ask_customer(question: str, context: tercet.ToolContext[Pool]) -> Any:
    """Ask the customer a question, and wait up to three days for the answer."""
    return await context.wait_for("answer", request=question, timeout=3 * 86_400, from_user=True, interruptible=True)


@tercet.tool(durable=True)
async def remind_me(note: str, hours: float, context: tercet.ToolContext[Pool]) -> str:
    """Have a note sent to you later, to follow something up."""

    async def send() -> None:
        await context.sessions.session(context.session_id).prompt(note, at=datetime.now(UTC) + timedelta(hours=hours))

    await context.step("send", send)
    return "The reminder is set."


@dataclass
class Ticket:
    topic: Literal["refund", "delivery", "other"]
    urgent: bool


def without_cards(text: str) -> str:
    return re.sub(r"\b\d(?:[ -]?\d){12,18}\b", "[card number]", text)


MODEL = os.environ.get("DESK_MODEL", "demo")
DATA, DATABASE = os.environ.get("DESK_DATA", "data"), os.environ.get("DESK_DATABASE")
CAP = tercet.Budget(tokens=200_000, steps=40)
MONTHLY_CAP = tercet.OwnerLimits(
    budget=tercet.Budget(steps=int(os.environ.get("DESK_MONTHLY_STEPS", "500"))), per="month"
)
triage = tercet.Agent(
    name="triage", model=MODEL, instructions="Sort this message.", output=Ticket, max_steps=3, budget=CAP
)
agent = tercet.Agent(
    model=MODEL,
    budget=CAP,
    instructions="You help a shop's customers with their orders.",
    tools=[my_orders, refund, ask_customer, remind_me],
    permissions={"refund": "ask"},
)


async def who_is(headers: Mapping[str, str]) -> tercet.User | None:
    account = ACCOUNTS.get(headers.get("authorization", "").removeprefix("Bearer "))
    return tercet.User(account) if account else None


async def staff_only(request: Request) -> None:
    if await who_is(request.headers) != tercet.User("staff"):
        raise HTTPException(403, "This is for staff.")


async def fill_queue(runtime: tercet.Runtime, pool: Pool) -> None:
    """Every replica runs this, and they share the notices. One that comes twice makes one row."""
    while True:
        try:
            async for notice in runtime.feed("staff", hold_seconds=10):
                wait, outcome = notice.wait, notice.outcome
                if notice.owner and ((wait and not wait.from_user) or (outcome and outcome.error)):
                    id = wait.name if wait and wait.kind == "approval" else notice.id
                    row = (id, notice.owner, json.dumps(tercet.to_json(notice)))
                    await pool.fetch("INSERT OR IGNORE INTO staff_queue (id, customer, item) VALUES (?, ?, ?)", *row)
        except Exception:
            logging.exception("The staff's queue is behind, and will catch up")
            await asyncio.sleep(1)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with (
        open_pool("shop.sqlite3") as pool,
        tercet.open_runtime(
            DATA, [agent, triage], database=DATABASE, deps=pool, redact=without_cards, owner_limits=MONTHLY_CAP
        ) as runtime,
        gateway.serving(runtime),
        asyncio.TaskGroup() as tasks,
    ):
        await runtime.create_feed("staff")
        filling = tasks.create_task(fill_queue(runtime, pool))
        yield {"runtime": runtime, "pool": pool}
        filling.cancel()


gateway = tercet.AsgiGateway(authenticate=who_is)
staff = APIRouter(prefix="/staff", dependencies=[Depends(staff_only)])


@staff.get("/queue")
async def queue(request: Request) -> Any:
    rows = await request.state.pool.fetch("SELECT id, item FROM staff_queue WHERE NOT done ORDER BY rowid LIMIT 100")
    items = []
    for id, text in rows:
        item = json.loads(text) | {"id": id}
        calls = [wait.call_id for wait in await request.state.runtime.waits(item["session_id"])]
        if "wait" in item and item["wait"]["call_id"] not in calls:  # It has been answered or withdrawn.
            await tick_off(request, id)
        else:
            items.append(item)
    return items


@staff.delete("/queue/{id}", status_code=204)
async def tick_off(request: Request, id: str) -> None:
    await request.state.pool.fetch("UPDATE staff_queue SET done = 1 WHERE id = ?", id)


@staff.post("/refunds/{id}/{decision}", status_code=204)
async def decide(request: Request, id: str, decision: Literal["approve", "decline"]) -> None:
    if decision == "approve":
        await request.state.runtime.reply_permission(id, "once")
    else:
        await request.state.runtime.reply_permission(id, "reject", message="Staff declined the refund.")


@staff.post("/triage")
async def sort_message(request: Request, text: Annotated[str, Body(embed=True)]) -> Ticket:
    session: tercet.SessionHandle = await request.state.runtime.create_session(agent="triage")
    return (await session.wait((await session.prompt(text)).id)).value_as(Ticket)


async def refusal(request: Request, error: Any) -> JSONResponse:
    status = {"not_found": 404, "conflict": 409, "unavailable": 503}.get(error.type, 400)
    return JSONResponse(tercet.to_json(error), status)


app = FastAPI(lifespan=lifespan, exception_handlers={tercet.TercetError: refusal})
app.include_router(staff)
app.mount("/chat", gateway)
