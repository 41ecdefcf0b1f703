"""A support desk: each customer sees only their own conversations, and staff approve refunds."""

import contextlib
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


# Once staff have approved it and it has started, a customer's Stop does not cut it off between its steps.
@tercet.tool(durable=True, interruptible=False)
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


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with (
        open_pool("shop.sqlite3") as pool,
        tercet.open_runtime(DATA, [agent, triage], database=DATABASE, deps=pool, redact=without_cards) as runtime,
        gateway.serving(runtime),
    ):
        yield {"runtime": runtime}


gateway = tercet.AsgiGateway(authenticate=who_is)
staff = APIRouter(prefix="/staff", dependencies=[Depends(staff_only)])


@staff.get("/refunds")
async def waiting_refunds(request: Request) -> Any:
    return tercet.to_json(await request.state.runtime.permission_requests())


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
