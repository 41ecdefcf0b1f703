"""The support desk, on a real uvicorn, through a SIGKILL and a SIGTERM."""

import contextlib
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

import tercet.blocking
from support.process import until

FOLDER = Path(__file__).parents[1] / "examples" / "support_desk"


@pytest.fixture
def desk(tmp_path):
    """Its address, and a function that starts it. The port outlives each process."""

    def start():
        command = [sys.executable, "-B", "-m", "uvicorn", "app:app", "--app-dir", FOLDER, "--fd", str(port.fileno())]
        process = subprocess.Popen(command, cwd=tmp_path, pass_fds=[port.fileno()], stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert any("startup complete" in line for line in process.stderr)
        return process

    with socket.create_server(("127.0.0.1", 0)) as port, contextlib.ExitStack() as stack:
        yield f"http://127.0.0.1:{port.getsockname()[1]}", start


def test_a_refund_a_question_and_a_reminder_wait_through_a_kill_and_happen_once(desk, tmp_path):
    url, start = desk
    process = start()
    with (
        tercet.blocking.connect(f"{url}/chat", token="key-of-customer-1") as one,
        tercet.blocking.connect(f"{url}/chat", token="key-of-customer-2") as two,
        httpx2.Client(base_url=f"{url}/staff", headers={"Authorization": "Bearer key-of-staff"}) as staff,
    ):
        session = one.create_session()
        orders = session.wait(session.prompt("call my_orders {}").id).text
        assert "kettle" in orders and "lamp" not in orders
        assert "[card number]" in session.wait(session.prompt("It is 4111 1111 1111 1111.").id).text
        sorted_as = staff.post("/triage", json={"text": 'call final_answer {"topic": "refund", "urgent": true}'})
        assert sorted_as.json() == {"topic": "refund", "urgent": True}
        receipt = session.prompt('call refund {"order_id": "17"}')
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
        assert staff.get("/refunds", headers={"Authorization": "Bearer key-of-customer-1"}).status_code == 403
        assert [each["arguments"] for each in staff.get("/refunds").json()] == [{"order_id": "17"}]
        assert [staff.post(f"/refunds/{request.id}/approve").status_code for _ in range(2)] == [204, 409]
        assert "Refunded order 17" in session.wait(receipt.id).text

        with session.subscribe():
            process.terminate()
            log = process.communicate(timeout=15)[1]
        assert "shutdown complete" in log and "Traceback" not in log
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.sqlite3")) as shop:
        assert shop.execute("SELECT order_id FROM refunds").fetchall() == [("17",)]
