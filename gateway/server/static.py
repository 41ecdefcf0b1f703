"""The console's files."""

import functools
from importlib import resources
from urllib.parse import quote, unquote

from attrs import evolve

from tercet.gateway.server.http import Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def console_file(route: str, whole_path: str) -> Response | None:
    """The page names its files relative to itself, so that it works under any prefix."""
    found = _files().get(route)
    if found is None or route != "/" or whole_path.endswith("/"):
        return found
    folder = quote(unquote(whole_path.rpartition("/")[2]))
    return evolve(found, body=found.body.replace(b'"console/', f'"./{folder}/console/'.encode()))


@functools.cache
def _files() -> dict[str, Response]:
    """By path. A request's path is only ever a key here, and never reaches the filesystem."""
    files = {}
    for file in resources.files("tercet.gateway.console").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            files[path] = Response(200, file.read_bytes(), f"{kind}; charset=utf-8")
    return files
