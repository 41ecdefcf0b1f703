"""A chat page, as its requests look on the wire."""

import json
from contextlib import asynccontextmanager

import trio

import tercet
from support.agents import Hold


async def by_name(headers):
    name = headers.get("authorization", "").partition("user-")[2]
    return tercet.User(name, may_approve=name != "plain") if name else None


class Web:
    def __init__(self, site, http):
        self.site, self.http = site, http

    async def events(self, method, path, body=None, user="one"):
        response = await self.http.request(method, path, json=body, headers={"Authorization": f"Bearer user-{user}"})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    async def chat(self, *messages, user="one", **more):
        return await self.events("POST", "ai-sdk/default", {"id": "x7", "messages": messages, **more}, user)

    async def run(self, *messages, run="r1", **more):
        return await self.events(
            "POST", "ag-ui/default", {"threadId": "x7", "runId": run, "messages": messages, **more}
        )

    @asynccontextmanager
    async def started(self, until, user="one"):
        """A stream that is read up to some text."""
        body, headers = {"id": "x7", "messages": [says("go")]}, {"Authorization": f"Bearer user-{user}"}
        async with self.http.stream("POST", "ai-sdk/default", json=body, headers=headers) as response:
            lines = response.aiter_lines()
            while until not in await anext(lines):
                pass
            yield lines
            await lines.aclose()

    async def session(self):
        [only] = await self.site.runtime.list_sessions()
        return self.site.runtime.session(only.id)


class CutOff(Hold):
    """A step that fails once a page has had time to show its text, or its reasoning."""

    def __init__(self, text):
        super().__init__(tercet.ModelError("server", "lost"), text=text)

    async def wait(self):
        await trio.sleep(0.3)


def says(text, id="m1", *parts):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}, *parts], "content": text}


def kinds(events):
    return " ".join(each["type"] for each in events)


def text_of(events):
    return "".join(each["delta"] for each in events if each["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))


def first(events, kind):
    return next(each for each in events if each["type"] == kind)
