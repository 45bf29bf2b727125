"""Turns what a tool returns into content. The tool has acted by then, so nothing here may fail."""

import json
from contextlib import suppress
from enum import Enum

from perdure.core.content import Content, Data
from perdure.core.errors import ConfigError
from perdure.core.files import File, check_limits
from perdure.tools.waiting import WaitFor


class NotHappened(Enum):
    NOT_HAPPENED = "NOT_HAPPENED"

    def __repr__(self) -> str:
        return self.name


NOT_HAPPENED = NotHappened.NOT_HAPPENED
"""What a reconcile hook returns when it is sure that the interrupted call did nothing."""


def render(value: object) -> Content:
    if isinstance(value, Content):
        return value
    parts = list(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, File) for part in parts):
        return _with_files(parts)
    # A subclass of str, such as an enum, becomes a plain string.
    return Content(str.__str__(value) if isinstance(value, str) else Data(_as_json(value)))


def render_result(value: object) -> Content | WaitFor:
    return value if isinstance(value, WaitFor) else render(value)


def _with_files(parts: list[object]) -> Content:
    content = Content(*(it for part in parts for it in ((part,) if isinstance(part, File) else render(part).parts)))
    try:
        check_limits([file.size for file in content.files], "result")
    except ConfigError as error:
        return Content(f"The call succeeded, but its files were dropped. {error}", content.text)
    return content


def _as_json(value: object) -> str:
    import pydantic_core

    with suppress(Exception):
        return pydantic_core.to_json(value, inf_nan_mode="strings", fallback=_text).decode()
    with suppress(Exception):  # lone surrogates, or bytes that are not UTF-8
        return json.dumps(value, default=_text, allow_nan=False, separators=(",", ":"))
    return json.dumps(_text(value))


def render_finding(value: object) -> Content | WaitFor | NotHappened | None:
    """What a reconcile hook found. False could mean "not found" as well as a result, so it settles nothing."""
    if value is None or value is False:
        return None
    return value if isinstance(value, NotHappened) else render_result(value)


def _text(value: object) -> str:
    try:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else str(value)
    except Exception:
        return f"<{type(value).__name__}>"
