"""What a provider's refusal means, whether it came as an HTTP status or inside a stream."""

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from perdure.core.secrets import mask, scrub
from perdure.core.text import one_line
from perdure.models.protocol import FailureKind, ModelError

_QUOTA = re.compile(
    r"insufficient_quota|billing_(error|hard_limit|not_active)|credit[ _]balance|(spend|usage)_limit|api usage limits"
)
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|request_too_large|too many (input )?tokens"
)
_PERMANENT = re.compile(r"invalid|authentication|permission|not_found|policy|content_filter")
# llama.cpp and Ollama refuse a file with a 500, and Responses with a code inside the stream.
_BAD_FILE = re.compile(
    r"image[ _](input|parse|too[ _]|file)|(process|decode|load|identify|unsupported|empty)[ _](the )?(image|pdf)"
    r"|failed to process inputs|unsupported content part"
)
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=.\\]+|[A-Za-z0-9+/\\]{64,}=*")  # some servers quote the request


def refusal(model: str, status: int | None, body: object, headers: Mapping[str, str] | None = None) -> ModelError:
    """`status` is None for an error inside a stream that began well."""
    inner = body.get("error") or body if isinstance(body, dict) else body
    fields = inner if isinstance(inner, dict) else {"message": inner}
    code = " ".join(_cleaned(fields[name]) for name in ("code", "type", "details") if fields.get(name)).lower()
    message = one_line(mask(_cleaned(fields.get("message") or code or "no reason given")), 600)
    if status is None and (number := re.match(r"[45]\d\d\b", code)):
        status = int(number[0])
    advice = {401: " Check its API key.", 404: " Check the model's name and the base URL."}.get(status or 0, "")
    text = f"{model} answered with {f'HTTP {status}' if status else 'an error'}: {message.rstrip('.')}.{advice}"
    return ModelError(_kind(status, code, message.lower()), text, _retry_after_s(headers or {}))


def _cleaned(field: object) -> str:
    return _BASE64.sub("[data]", scrub(str(field)))[:4000]


def _kind(status: int | None, code: str, message: str) -> FailureKind:
    if status == 402 or _QUOTA.search(f"{code} {message}"):
        return "quota"
    if status == 413 or "request too large" in message:  # it may come as a rate limit, but no wait makes it fit
        return "overflow"
    if status == 429 or "rate_limit" in code:
        return "transient"
    if _OVERFLOW.search(f"{code} {message}"):
        return "overflow"
    if _BAD_FILE.search(f"{code} {message}"):
        return "fatal"
    if status is None:
        return "fatal" if _PERMANENT.search(code) else "transient"
    return "transient" if status in (408, 409) or status >= 500 else "fatal"


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(KeyError, ValueError):
            if math.isfinite(wait_s := read()):
                return max(wait_s, 0)
    return None
