"""JSON-RPC 2.0 envelopes. Reading one does no I/O, and ends in a `Request` or a `BadRequest` whatever the text."""

import json
import math
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import NoReturn

import orjson
import trio
from attrs import frozen

from tercet.schema.errors import Conflict, Forbidden, InvalidParams, LimitExceeded, NotFound, TercetError, Unavailable
from tercet.schema.json import Json, JsonObject, valid_text

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
SERVER_ERROR = -32000
NO_ID = "null"
MAX_ID_CHARACTERS = 256
MAX_VALUES = 250_000
SLICE_CHARACTERS = 2**16
SPARE_DEPTH = 200
"""Levels past the limit that are still parsed, so that the method can refuse the field by name."""

ERRORS: dict[str, type[TercetError]] = {
    kind.type: kind for kind in (NotFound, Conflict, Forbidden, InvalidParams, LimitExceeded, Unavailable)
}

_ID = r'\s*"id"\s*:\s*(-?(?:0|[1-9][0-9]{0,18})|"[ !#-\[\]-~]{0,200}")\s*'
_NEIGHBOUR = r'\s*"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*'
_leading_id = re.compile(rf"\s*\{{(?:{_NEIGHBOUR},)*{_ID},").match
_trailing_id = re.compile(rf",{_ID}(?:,{_NEIGHBOUR})*\}}\s*\Z").search
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


@frozen
class Request:
    """`id` is JSON text, so that it goes back as it came. A notification has none."""

    id: str | None
    method: str
    params: JsonObject | list[Json]


class RpcError(InvalidParams):
    """An error with one of JSON-RPC's own codes."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class BadRequest(Exception):
    """A message that is no request, with the id to refuse it under."""

    def __init__(self, id: str, error: TercetError) -> None:
        super().__init__(str(error))
        self.id, self.error = id, error


async def read_request(text: str, max_depth: int) -> Request:
    """`max_depth` is the nesting that a parameter may have. Only for a long text does it let other tasks run."""
    try:
        message = await read_json(text, max_depth)
    except LimitExceeded as error:
        raise BadRequest(_find_id(text), error) from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(NO_ID, RpcError(PARSE_ERROR, f"the message is not JSON: {error}")) from None
    if isinstance(message, list):
        _refuse(NO_ID, "batches are not supported: send each request as a message of its own")
    if not isinstance(message, dict):
        _refuse(NO_ID, "a request must be an object")
    id = write_id(message["id"]) if "id" in message else None
    if id is None and "id" in message:
        _refuse(NO_ID, f"id must be a number or a string, of at most {MAX_ID_CHARACTERS} characters")
    method, params = message.get("method"), message.get("params", {})
    if message.get("jsonrpc") != "2.0":
        _refuse(id, 'jsonrpc must be "2.0"')
    if not isinstance(method, str):
        _refuse(id, "method must be a string")
    if not isinstance(params, dict | list):
        _refuse(id, "params must be an object, or be left out")
    return Request(id, method, params)


async def read_json(text: str, max_depth: int) -> Json:
    """Raises `LimitExceeded` before it builds too many or too deep values, and `ValueError` for what is no JSON."""
    for _ in _check_shape(text, max_depth):
        await trio.lowlevel.cancel_shielded_checkpoint()
    value: Json = _decode(text)
    return value


def write_id(id: Json) -> str | None:
    """An id as JSON text, or `None` if it cannot be one."""
    if type(id) is int:
        return str(id) if id.bit_length() <= 3 * MAX_ID_CHARACTERS else None
    if id is None or (type(id) is str and len(id) <= MAX_ID_CHARACTERS) or (type(id) is float and math.isfinite(id)):
        return json.dumps(id)
    return None


def write_request(id: int, method: str, params: JsonObject) -> str:
    return orjson.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).decode()


def write_notification(method: str, params: JsonObject) -> str:
    return orjson.dumps({"jsonrpc": "2.0", "method": method, "params": params}).decode()


def write_result(id: str, result: Json) -> str:
    return orjson.dumps({"jsonrpc": "2.0", "id": orjson.Fragment(id), "result": result}).decode()


def write_error(id: str, error: TercetError) -> str:
    body: JsonObject = {"message": valid_text(str(error))}
    if isinstance(error, RpcError):
        body["code"] = error.code
    else:
        body["code"] = INVALID_PARAMS if isinstance(error, InvalidParams) else SERVER_ERROR
        body["data"] = {"type": error.type}
    return orjson.dumps({"jsonrpc": "2.0", "id": orjson.Fragment(id), "error": body}).decode()


def read_error(body: JsonObject) -> TercetError:
    """The exception for a reply's `error`."""
    fallback = Unavailable if body["code"] in (INTERNAL_ERROR, SERVER_ERROR) else InvalidParams
    return ERRORS.get(body.get("data", {}).get("type"), fallback)(body["message"])


def _refuse(id: str | None, reason: str) -> NoReturn:
    raise BadRequest(id or NO_ID, RpcError(INVALID_REQUEST, reason))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")


# Not orjson, which rounds a big integer without a word, and cannot say which request held a lone surrogate.
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def _check_shape(text: str, max_depth: int) -> Iterator[None]:
    """Measures nesting and the number of values before any is built: 16 MiB of `[],` would take 400 MB.

    It yields after each slice.
    """
    if len(text) <= MAX_VALUES and text.count("[") + text.count("{") <= max_depth:
        return
    quotes = commas = brackets = depth = 0
    carried = b""
    for start in range(0, len(text), SLICE_CHARACTERS):
        data = carried + text[start : start + SLICE_CHARACTERS].encode("utf-8", "replace")
        if b"\\" in data:
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        carried, pieces = b"\\" * data.endswith(b"\\"), data.split(b'"')
        outline = b"".join(pieces[quotes % 2 :: 2])
        steps = outline.translate(_STEPS, _NOT_BRACKETS)
        quotes, commas, brackets = quotes + len(pieces) - 1, commas + outline.count(b","), brackets + len(steps)
        if quotes >= 4 * MAX_VALUES or commas + brackets // 2 > MAX_VALUES:
            raise LimitExceeded(f"the message holds more than {MAX_VALUES:,} JSON values")
        depths = list(accumulate(array("b", steps), initial=depth))
        if max(depths) > max_depth + SPARE_DEPTH:
            raise LimitExceeded(f"params is nested more than {max_depth} levels deep")
        depth = depths[-1]
        yield


def _find_id(text: str) -> str:
    """The id of a request that is too big to parse, if it stands before or after `params`."""
    found = _leading_id(text[:1024]) or _trailing_id(text[-1024:])
    return found[1] if found else NO_ID
