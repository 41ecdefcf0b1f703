import os
import shutil
import sys
from pathlib import Path

import pytest
import trio

EXAMPLES = Path(__file__).parents[3] / "examples" / "clients"


@pytest.mark.parametrize(
    ("needs", "command", "answer"),
    [
        (sys.executable, [sys.executable, "with_tercet.py", "Hello"], "completed: Hello"),
        (sys.executable, [sys.executable, "with_asyncio.py", "Hello"], "completed: Hello"),
        ("node", ["node", "--experimental-websocket", "with_node.mjs", "Hello"], "completed: Hello"),
        ("curl", ["sh", "with_curl.sh"], '"status":"completed","text":"Hello"'),
    ],
    ids=["tercet", "asyncio", "node", "curl"],
)
async def test_an_example_client_gets_its_answer(site, needs, command, answer):
    if not shutil.which(needs):
        pytest.skip(f"{needs} is not installed")
    environment = os.environ | {"TERCET_URL": site.gateway.url, "TERCET_TOKEN": site.gateway.token}
    result = await trio.run_process(command, cwd=EXAMPLES, env=environment, capture_stdout=True)
    assert answer in result.stdout.decode()
