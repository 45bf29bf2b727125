"""What a failure means: a refusal by HTTP status or inside a stream, or a request that did not get through."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from perdure.core.secrets import MASK, mask, scrub
from perdure.core.text import one_line
from perdure.models import quirks
from perdure.models.protocol import FailureKind, ModelError

_ADVICE = {401: "Check its API key.", 404: "Check the model's name and the base URL."}
_FETCHED_TOKEN = re.compile(r"\b(eyJ|ya29\.)[\w.-]{12,}")  # Azure's and Google's, which only the client has seen
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=.\\]+|[A-Za-z0-9+/\\]{64,}=*")  # some servers quote the request


class BadRequest(ModelError):
    """The server found fault with the request itself, so its `words` may say what to change."""

    def __init__(self, message: str, words: str) -> None:
        super().__init__("fatal", message)
        self.words = words


def refusal(
    model: str, status: int | None, body: object, headers: Mapping[str, str] | None = None, hidden: Sequence[str] = ()
) -> ModelError:
    """`status` is None for an error inside a stream that began well. The message quotes nothing that is `hidden`."""
    fields, headers = _fields(body), headers or {}
    code = " ".join(_cleaned(fields[name], hidden) for name in ("code", "type", "details") if fields.get(name)).lower()
    said = _cleaned(_message(fields) or code or "no reason given", hidden)
    words = " ".join(f"{fields.get('param') or ''} {said}".lower().split())
    if status is None and (number := re.match(r"[45]\d\d\b", code)):
        status = int(number[0])
    advice = next((text for phrase, text in quirks.ADVICE.items() if phrase in words), _ADVICE.get(status or 0, ""))
    message = one_line(mask(said), 600).rstrip(".")
    text = f"{model} answered with {f'HTTP {status}' if status else 'an error'}: {message}. {advice}".strip()
    kind = _kind(status, code, said.lower())
    if kind in ("fatal", "transient") and (verdict := headers.get("x-should-retry")) in ("true", "false"):
        kind = "transient" if verdict == "true" else "fatal"
    if kind == "fatal" and status in (400, 422, None):
        return BadRequest(text, words)
    return ModelError(kind, text, _retry_after_s(headers))


def disconnection(model: str, url: str, cause: BaseException, idle_s: float) -> ModelError:
    import httpx2

    if isinstance(cause, httpx2.ReadTimeout):
        return ModelError("transient", f"{model} was silent for {idle_s:g} s.")
    was_never_made = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
    host, detail = urlsplit(url).netloc.rpartition("@")[2], scrub(str(cause) or type(cause).__name__)
    kind: FailureKind = "unreachable" if was_never_made else "transient"
    return ModelError(kind, f"The connection to {model} at {host} failed: {detail}.")


def unsent(model: str, cause: Exception) -> ModelError:
    """The client failed before it sent anything, as when it finds no credentials or cannot reach their source."""
    kind: FailureKind = "unreachable" if isinstance(cause, ConnectionError | TimeoutError) else "fatal"
    detail = one_line(mask(scrub(f"{type(cause).__name__}: {cause}")), 600).rstrip(".")
    return ModelError(kind, f"The client of {model} could not make its request ({detail}). Check how it is set up.")


def _fields(body: object) -> dict[str, Any]:
    """An error may come as JSON in a string, as the one item of an array, and under the key "error"."""
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    body = body[0] if isinstance(body, list) and body else body
    inner = body.get("error") or body if isinstance(body, dict) else body
    return inner if isinstance(inner, dict) else {"message": inner}


def _message(fields: dict[str, Any]) -> object:
    """A gateway may give a message of its own, and that of the provider behind it as metadata."""
    message, metadata = fields.get("message") or fields.get("detail"), fields.get("metadata")
    if isinstance(metadata, dict) and (raw := metadata.get("raw")):
        return f"{message or 'the provider said'}: {_fields(raw).get('message') or raw}"
    return message


def _cleaned(field: object, hidden: Sequence[str]) -> str:
    text = scrub(str(field))
    for word in hidden:
        text = text.replace(word, MASK)
    return _BASE64.sub("[data]", _FETCHED_TOKEN.sub(MASK, text))[:4000]


def _kind(status: int | None, code: str, message: str) -> FailureKind:
    # The messages of these two speak of what the model wrote, so no phrase in them says anything of the request.
    if quirks.GARBLED in code:
        return "garbled"
    if "content_filter" in code:
        return "fatal"
    if status == 402 or re.search(quirks.QUOTA, f"{code} {message}"):
        return "quota"
    if status == 413 or "request too large" in message:  # it may come as a rate limit, but no wait makes it fit
        return "overflow"
    if status == 429 or re.search(quirks.RATE_LIMIT, code):
        return "transient"
    if re.search(quirks.OVERFLOW, f"{code} {message}"):
        return "overflow"
    if re.search(quirks.BAD_FILE, f"{code} {message}"):
        return "fatal"
    if status is None:
        return "fatal" if re.search(quirks.PERMANENT, code) else "transient"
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
