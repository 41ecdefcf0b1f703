"""The support desk, on a real uvicorn, through a SIGKILL, a Stop and a rolling deploy."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

import tercet.blocking
from support.process import until
from tercet.actors.storage.leases.lease import TAKES_NO_WORK

FOLDER = Path(__file__).parents[1] / "examples" / "support_desk"
STAFF = {"Authorization": "Bearer key-of-staff"}


@contextlib.contextmanager
def machine(cwd, folder=FOLDER, **environment):
    """Its address, and a function that starts the desk there. The port outlives each process."""

    def start():
        command = [sys.executable, "-B", "-m", "uvicorn", "app:app", "--app-dir", folder, "--fd", str(port.fileno())]
        options = {"cwd": cwd, "env": os.environ | environment, "pass_fds": [port.fileno()]}
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert any("startup complete" in line for line in process.stderr)
        return process

    with socket.create_server(("127.0.0.1", 0)) as port, contextlib.ExitStack() as stack:
        yield f"http://127.0.0.1:{port.getsockname()[1]}", start


@pytest.fixture
def desk(tmp_path):
    with machine(tmp_path) as desk:
        yield desk


@pytest.fixture
def shop(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.sqlite3", isolation_level=None)) as connection:
        yield connection


def customer(url):
    return tercet.blocking.connect(f"{url}/chat", token="key-of-customer-1")


def has(session, type):
    return any(event.type == f"session.{type}" for event in session.events())


def queue(url):
    return httpx2.get(f"{url}/staff/queue", headers=STAFF).json()


def hears(session, words):
    return until(lambda: any(words in each.text for each in session.messages() if each.role == "assistant"))


@contextlib.contextmanager
def in_mid_payment(url, shop):
    """Gives an approved refund's session, whose first step waits for the shop's database until the block ends."""
    with customer(url) as client:
        client.create_session("ses_refund").prompt('call refund {"order_id": "17"}')
        [item] = until(lambda: queue(url))
        session = client.session(item["session_id"])
        shop.execute("BEGIN IMMEDIATE")
        approval = httpx2.post(f"{url}/staff/refunds/{item['id']}/approve", headers=STAFF)
        assert approval.status_code == 204 and until(lambda: has(session, "tool.step_started"))
        yield session
        shop.rollback()


def books(shop):
    return [shop.execute(f"SELECT order_id FROM {table}").fetchall() for table in ("refunds", "credit_notes")]


def test_a_stop_in_mid_refund_leaves_it_paid_and_recorded(desk, shop):
    url, start = desk
    start()
    with ThreadPoolExecutor(1) as thread, customer(url) as client:
        with in_mid_payment(url, shop) as session:
            stop = thread.submit(client.session(session.id).interrupt)
            until(lambda: has(session, "stop.requested"))
        session = client.session(session.id)
        assert stop.result() and session.wait()
        assert session.messages()[-1].parts[-1].output == "Refunded order 17."
    assert books(shop) == [[("17",)]] * 2


def test_a_rolling_deploy_in_mid_refund_pays_once_and_the_new_code_goes_on(tmp_path, shop, postgres, postgres_url):
    new = shutil.copytree(FOLDER, tmp_path / "new", ignore=shutil.ignore_patterns("web"))
    ending = 'return f"Refunded order {order_id}."'
    mailing = 'return await context.step("mail", str, "Refunded, and mailed.")'
    (new / "app.py").write_text((FOLDER / "app.py").read_text().replace(ending, mailing))
    with (
        machine(tmp_path, DESK_DATABASE=postgres_url, DESK_DATA="a") as (old_url, start_old),
        machine(tmp_path, new, DESK_DATABASE=postgres_url, DESK_DATA="b") as (new_url, start_new),
    ):
        old, _ = start_old(), start_new()
        with in_mid_payment(old_url, shop) as child:
            old.terminate()
            until(lambda: postgres.execute(f"SELECT 1 FROM lease WHERE drains = {TAKES_NO_WORK}", postgres_url))
        with customer(new_url) as client:
            assert hears(client.session("ses_refund"), "Refunded, and mailed.")
            session = client.session(child.id)
            steps = [each.data["name"] for each in session.events() if each.type == "session.tool.step_started"]
        assert "Traceback" not in old.communicate(timeout=15)[1]
    assert (steps, books(shop)) == (["pay", "record", "mail"], [[("17",)]] * 2)


def test_a_customers_monthly_cap_holds_on_two_replicas_and_staff_hear_of_it(tmp_path, postgres_url):
    shared = {"DESK_DATABASE": postgres_url, "DESK_MONTHLY_STEPS": "3"}
    with (
        machine(tmp_path, DESK_DATA="a", **shared) as (first_url, start_first),
        machine(tmp_path, DESK_DATA="b", **shared) as (second_url, start_second),
    ):
        start_first(), start_second()
        with customer(first_url) as first, customer(second_url) as second:
            sessions = [client.create_session() for client in (first, second) * 4]
            receipts = [session.prompt("Hello") for session in sessions]
            outcomes = {each.id: session.wait(each.id) for session, each in zip(sessions, receipts, strict=True)}
        refused = sorted(id for id, each in outcomes.items() if each.error and each.error.type == "budget_exhausted")
        assert len(refused) == 5 and until(lambda: len(queue(second_url)) >= 5)
        assert sorted(each["input_id"] for each in queue(first_url)) == refused
        with tercet.blocking.connect(f"{second_url}/chat", token="key-of-customer-2") as other:
            session = other.create_session()
            assert session.wait(session.prompt("Hello").id).status == "completed"


def test_a_refund_a_question_and_a_reminder_wait_through_a_kill_and_happen_once(desk, shop):
    url, start = desk
    process = start()
    with (
        tercet.blocking.connect(f"{url}/chat", token="key-of-customer-1") as one,
        tercet.blocking.connect(f"{url}/chat", token="key-of-customer-2") as two,
        httpx2.Client(base_url=f"{url}/staff", headers=STAFF) as staff,
    ):
        session = one.create_session()
        orders = session.wait(session.prompt("call my_orders {}").id).text
        assert "kettle" in orders and "lamp" not in orders
        assert "[card number]" in session.wait(session.prompt("It is 4111 1111 1111 1111.").id).text
        sorted_as = staff.post("/triage", json={"text": 'call final_answer {"topic": "refund", "urgent": true}'})
        assert sorted_as.json() == {"topic": "refund", "urgent": True}
        assert session.wait(session.prompt('call refund {"order_id": "17"}').id).status == "completed"
        [request] = until(one.permission_requests)
        with pytest.raises(tercet.Forbidden):
            one.reply_permission(request.id, "once")

        asking, reminded = one.create_session(), one.create_session()
        question = asking.prompt('call ask_customer {"question": "Which colour?"}')
        assert [wait.request for wait in until(lambda: one.waits(asking.id))] == ["Which colour?"]
        reminded.wait(reminded.prompt('call remind_me {"note": "Follow up", "hours": 0.0001}').id)

        process.kill()
        process.wait()
        process = start()
        assert asking.signal("answer", "Blue") and "Blue" in asking.wait(question.id).text
        assert until(lambda: [each.text for each in reminded.messages() if each.scheduled]) == ["Follow up"]
        assert not two.list_sessions() and not two.permission_requests()
        assert staff.get("/queue", headers={"Authorization": "Bearer key-of-customer-1"}).status_code == 403
        assert [each["wait"]["arguments"] for each in until(lambda: queue(url))] == [{"order_id": "17"}]
        assert [staff.post(f"/refunds/{request.id}/approve").status_code for _ in range(2)] == [204, 409]
        assert hears(session, "Refunded order 17") and queue(url) == []

        with session.subscribe():
            process.terminate()
            log = process.communicate(timeout=15)[1]
        assert "shutdown complete" in log and "Traceback" not in log
    assert books(shop) == [[("17",)]] * 2
