"""No model or hook is handed a request without a bound, whatever is attached."""

import base64

import tercet
from tercet.actors.session import exchange


async def test_a_file_that_is_attached_thirty_times_is_held_once_and_sent_as_often_as_fits(host, stage, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_REQUEST_BYTES", 500_000)
    file = tercet.FilePart("application/pdf", base64.b64encode(b"%PDF-" + 30_000 * b"a").decode(), "a.pdf")
    async with host.open() as session:
        for _ in range(30):
            await session.prompt("Read this", files=[file], resume=False)
        assert (await session.resume()).status == "completed"
    request = stage.requests[-1]
    sent = [each.data for message in request.messages for each in message.files]
    assert 0 < sum(map(len, sent)) <= 500_000 and len(set(map(id, sent))) == 1
