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


def refusal(model: str, status: int | None, body: object, headers: Mapping[str, str] | None = None) -> ModelError:
    """`status` is None for an error inside a stream that began well."""
    inner = body.get("error") or body if isinstance(body, dict) else body
    fields = inner if isinstance(inner, dict) else {"message": inner}
    code = " ".join(str(fields[name]) for name in ("code", "type", "details") if fields.get(name)).lower()
    message = one_line(mask(scrub(str(fields.get("message") or code or "no reason given")[:4000])), 600)
    if status is None and (number := re.match(r"[45]\d\d\b", code)):
        status = int(number[0])
    advice = {401: " Check its API key.", 404: " Check the model's name and the base URL."}.get(status or 0, "")
    text = f"{model} answered with {f'HTTP {status}' if status else 'an error'}: {message.rstrip('.')}.{advice}"
    return ModelError(_kind(status, code, message.lower()), text, _retry_after_s(headers or {}))


def _kind(status: int | None, code: str, message: str) -> FailureKind:
    if status == 402 or _QUOTA.search(f"{code} {message}"):
        return "quota"
    if status == 429 or "rate_limit" in code:
        return "transient"
    if status == 413 or _OVERFLOW.search(f"{code} {message}"):
        return "overflow"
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
