"""Ollama drops the oldest messages of a request that is too long, and says nothing. Its own API tells the window."""

from contextlib import suppress

import httpx2
import trio

from tercet.models.model import ModelError
from tercet.models.providers.connections import Connections
from tercet.models.providers.wire import as_count, as_object, as_objects, loads

_SECONDS = 3
_MAX_BYTES = 2**20
UNKNOWN_WINDOW = (
    "%s: Ollama did not tell this model's window, and silently drops what does not fit: "
    "set --context-window to what `ollama ps` shows"
)


async def window_of_loaded(
    connections: Connections, chat: httpx2.URL, headers: dict[str, str], model: str
) -> int | None:
    """`/api/ps` lists a model only once a request has loaded it."""
    url, body = chat.copy_with(path=chat.path.removesuffix("/v1/chat/completions") + "/api/ps"), b""
    with trio.move_on_after(_SECONDS), suppress(ModelError):
        async with connections.send(connections.route("GET", url, headers), []) as reception:
            body = await reception.read_rest(_MAX_BYTES, _SECONDS)
    for loaded in as_objects(as_object(loads(body)).get("models")):
        if str(loaded.get("name") or loaded.get("model")).lower() in (model.lower(), f"{model.lower()}:latest"):
            return as_count(loaded.get("context_length")) or None
    return None
