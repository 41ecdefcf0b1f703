"""What a node does with the database that it is given."""

import socket

import pytest

import tercet
from support.process import Server
from support.waiting import together
from tercet.actors.storage.migrations import MIGRATIONS


async def refusal(tmp_path, url):
    with pytest.raises(tercet.TercetError) as caught:
        async with tercet.open_runtime(tmp_path / "data", database=url):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def test_nodes_that_start_together_migrate_once(start, postgres, postgres_url):
    nodes = await together(*[start] * 4)
    assert [(await node.runtime.list_sessions()).sessions for node in nodes] == [()] * 4
    assert postgres.execute("SELECT count(*) FROM migration", postgres_url) == [(len(MIGRATIONS),)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://tercet:hush-hush@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://tercet:hush-hush@127.0.0.1:{closed}/postgres", "Connection refused"),
        ("postgresql://tercet:hush@hush@127.0.0.1:{port}/postgres", "%40"),
        ("postgresql://tercet:hush/hush@127.0.0.1:{port}/postgres", "%2F"),
        ("postgresql://tercet:hush%zzhush@127.0.0.1:{port}/postgres", "must be a URL"),
        ("postgresql://127.0.0.1:hush/postgres", "must be a URL"),
        ("postgresql://tercet:hush@127.0.0.1:{port}/postgres?colour=red", "must be a URL"),
        ("postgresql://tercet:hush@127.0.0.1:{port}/postgres?connect_timeout=soon", "connect_timeout"),
        ("postgresql://tercet:hush@127.0.0.1:{port}/postgres?sslmode=maybe", "sslmode"),
        ("postgresql://tercet:hush\udcff@127.0.0.1:{port}/postgres", "must be a URL"),
        ("mysql://tercet:hush@127.0.0.1:{port}/postgres", "must be a URL"),
        ("", "must be a URL"),
    ],
)
async def test_a_wrong_url_is_one_line_without_the_password(postgres, tmp_path, url, cause):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        line = await refusal(tmp_path, url.format(port=postgres.port, closed=unused.getsockname()[1]))
    assert cause in line
    assert "hush" not in line


async def test_a_role_that_may_not_create_tables_is_told_so(postgres, postgres_url, tmp_path):
    postgres.execute("DROP ROLE IF EXISTS visitor; CREATE ROLE visitor LOGIN PASSWORD 'hush'")
    postgres.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC", postgres_url)
    url = f"postgresql://visitor:hush@{postgres_url.partition('@')[2]}"
    assert "permission denied" in await refusal(tmp_path, url)


def test_serve_names_a_missing_database_in_one_line(postgres, tmp_path):
    url = postgres.url("absent")
    done = Server(tmp_path).run("serve", "--port", 0, "--database", url)
    [line] = done.stderr.splitlines()
    assert done.returncode != 0
    assert 'database "absent" does not exist' in line
    assert url.partition("@")[0].rpartition(":")[2] not in line


async def test_a_command_is_not_given_the_way_into_the_database(postgres_url, tmp_path, monkeypatch):
    for name, value in {"DATABASE_URL": postgres_url, "PGPASSWORD": "hush", "KEPT": "text"}.items():
        monkeypatch.setenv(name, value)
    agent = tercet.Agent(model="demo", tools=tercet.builtin_tools, permissions={"shell": "allow"})
    async with tercet.open_runtime(tmp_path / "data", [agent], database=postgres_url, directory=tmp_path) as runtime:
        session = await runtime.create_session()
        await session.wait((await session.prompt("run echo $DATABASE_URL$PGPASSWORD$KEPT")).id)
        parts = [part for message in await session.messages() for part in message.parts]
    assert [part.output for part in parts if part.type == "tool"] == ["text\n"]
