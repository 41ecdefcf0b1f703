"""Decides what kind of failure a provider reported, and words it safely."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz

from tercet.models.model import ModelError, ModelErrorType
from tercet.models.providers.wire import as_object, as_objects, as_text, dumps
from tercet.schema.json import Json, valid_text

_MAX_READ = 16_000
_MAX_SHOWN = 600

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|context_window_exceeded|request_too_large"
    r"|(prompt|input) (is )?too long|reduce the length of the messages|exceeded model token limit"
    r"|maximum (context|prompt|model) length|range of input length"
    r"|(exceed|greater than|longer than|larger than|too large).{0,60}context (window|size|length|limit)"
    r"|context (window|size|length).{0,30}exceed|(input|prompt) token count.{0,40}exceeds"
)
_SAFETY_STOP = re.compile(r"misalignment_policy_violation|\b(cyber|bio)_policy")
_QUOTA = re.compile(
    r"insufficient[_ ](quota|balance|credits|funds)|billing_(error|hard_limit|not_active)|credit balance"
    r"|exceeded your current quota|exceeded_current_quota|usage_limit_reached|api usage limits|spend(ing)?[_ ]limit"
    r"|usage_limit_exceeded|credit_balance_exhausted"
)
# Gemini words its limit per minute as an exceeded quota.
_PASSING = re.compile(r"per ?minute|retry in \d|retrydelay")
# It names a short delay for a daily quota too, and for a model that the plan does not include. OpenRouter's are daily.
_SPENT = re.compile(r'quotaid": ?"\w*perday|\blimit: 0\b|free-models-per-day')
_STATUS_OF_WORDS = (
    (re.compile(r"rate[_ ]?limit|too[_ ]many[_ ]requests|resource_exhausted|throttl"), 429),
    (re.compile(r"authentication|permission_(error|denied)|invalid_api_key|unauthenticated"), 401),
    (re.compile(r"invalid_|not_found|bad_?request|content_(filter|policy)|_policy"), 400),
    (re.compile(r"unsupported|not[_ ]supported|inspection|moderation|image_\w+|validation_?(error|exception)"), 400),
)
_OF_CONTENT = re.compile(r"flagged|moderation|sensitive.words|inappropriate|content.(filter|policy)|have been blocked")
_OF_ONE_SAMPLE = re.compile(r"tool_use_failed|failed_generation|(output_parse|json_validate)_failed|malformed_function")
_WAIT = re.compile(r'(?:retry_?delay"?: ?"|retry_after"?: ?|(?:retry|try again) (?:in|after) )((?:[\d.]++ ?[a-z]*+)++)')
_UNIT_SECONDS = {"": 1, "s": 1, "sec": 1, "ms": 0.001, "mil": 0.001, "m": 60, "min": 60, "h": 3600, "hou": 3600}


def reported(body: Json, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """The failure that `body` describes. Without `status`, it came inside a successful response."""
    outer = as_object(next(iter(as_objects(body)), body))
    error = as_object(outer.get("error")) or outer
    said = error.get("message") or error.get("detail") or error.get("error") or body or "no reason given"
    message = said if isinstance(said, str) else dumps(said).decode()
    if upstream := as_text(as_object(error.get("metadata")).get("raw")):
        message = f"{message}: {upstream}"
    words = f"{dumps(body)[:_MAX_READ].decode(errors='replace')} {message[:_MAX_READ]}".lower()
    kind = _kind(status or _implied_status(error.get("code") or error.get("status"), words), words)
    lead = f"answered HTTP {status}" if status else "reported an error"
    headers, code = headers or {}, as_text(error.get("code"))[:100]
    if headers.get("x-should-retry") == "true" and kind == "invalid_request":
        kind = "server"
    wait = _retry_after(headers)
    wait = _wait_in(words) if wait is None and kind in ("rate_limit", "server") else wait
    code = f" ({code})" if kind in ("invalid_request", "policy") and code and code not in message else ""
    failure = ModelError(kind, f"{lead}{code}: {message[:_MAX_READ]}", retry_after_seconds=wait)
    failure._is_lasting = headers.get("x-should-retry") == "false"
    return failure


def one_safe_line(text: str, secrets: Iterable[str]) -> str:
    """`text` made short and printable. Providers echo a key, whole or with its middle starred out."""
    for secret in secrets:
        if len(secret) < 8:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", "[hidden]", text)
        else:
            ends = "|".join(re.escape(end) for end in (secret[:8], secret[-8:]))
            text = re.sub(rf"[\w*-]{{0,200}}({ends})[\w*.-]*", "[hidden]", text.replace(secret, "[hidden]"))
    line = " ".join("".join(c if c.isprintable() else " " for c in valid_text(text)).split())
    return line if len(line) <= _MAX_SHOWN else f"{line[:_MAX_SHOWN]}…"


def _implied_status(code: Json, words: str) -> int:
    if re.fullmatch(r"[45][0-9][0-9]", str(code)):
        return int(code)
    return next((status for pattern, status in _STATUS_OF_WORDS if pattern.search(words)), 500)


def _kind(status: int, words: str) -> ModelErrorType:
    if _SAFETY_STOP.search(words):
        return "policy"
    if (
        status == 402
        or (status == 429 and _SPENT.search(words))
        or (_QUOTA.search(words) and not _PASSING.search(words))
    ):
        return "quota"
    if status == 429:
        return "context_overflow" if re.search(r"request too large|tokens must be reduced", words) else "rate_limit"
    if status in (403, 500) and _OF_CONTENT.search(words):
        return "invalid_request"
    if _OF_ONE_SAMPLE.search(words):
        return "server"
    if status == 413 or _OVERFLOW.search(words):
        return "context_overflow"
    if status in (401, 403, 407) or "api_key_invalid" in words:
        return "authentication"
    return "server" if status in (408, 409, 425) or (status >= 500 and status != 501) else "invalid_request"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit_seconds in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit_seconds
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    if (until := _timestamp(headers.get("retry-after", ""))) is None:
        return None
    # The server's own clock, where it is given, makes the wait independent of this host's.
    return max(until - (_timestamp(headers.get("date", "")) or time.time()), 0.0)


def _wait_in(words: str) -> float | None:
    """Such as `"retryDelay": "7s"`, or `try again in 1m3.5s`."""
    found = _WAIT.search(words)
    amounts = re.findall(r"(\d+(?:\.\d+)?) ?([a-z]*)", found[1]) if found else []
    return sum(float(number) * _UNIT_SECONDS.get(unit[:3], 0) for number, unit in amounts) or None


def _timestamp(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None
