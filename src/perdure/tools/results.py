"""Turns what a tool returns into content. The tool has acted by then, so only work left undone is an error."""

import dataclasses
import json
from collections.abc import Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from enum import Enum
from typing import Any

import msgspec

from perdure.core.content import Content, Data
from perdure.core.errors import ConfigError
from perdure.core.files import File, check_limits
from perdure.core.text import shorten
from perdure.tools.failures import ToolError
from perdure.tools.lazy import MAX_ITEMS, Yielded, refuse_if_undone
from perdure.tools.waiting import WaitFor

MAX_PRINTED = 4000

# How tables, arrays and records give all their data. A series goes by its frame, since its labels may repeat.
_EXPORTS = ("to_dicts", "to_pylist", "to_frame", "to_dict", "tolist")


class NotHappened(Enum):
    NOT_HAPPENED = "NOT_HAPPENED"

    def __repr__(self) -> str:
        return self.name


NOT_HAPPENED = NotHappened.NOT_HAPPENED
"""What a reconcile hook returns when it is sure that the interrupted call did nothing."""


def render(value: object) -> Content:
    if type(value) is str:
        return Content(value)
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
        return pydantic_core.to_json(value, inf_nan_mode="strings", fallback=_data).decode()
    try:  # lone surrogates, or bytes that are not UTF-8
        return json.dumps(value, default=_data, allow_nan=False, separators=(",", ":"))
    except ToolError:
        raise
    except Exception:
        return json.dumps(_text(value))


def render_finding(value: object) -> Content | WaitFor | NotHappened | None:
    """What a reconcile hook found. False could mean "not found" as well as a result, so it settles nothing."""
    if value is None or value is False:
        return None
    if isinstance(value, Yielded) and all(it is None or it is False or it is NOT_HAPPENED for it in value):
        return None
    return value if isinstance(value, NotHappened) else render_result(value)


def _data(value: Any) -> object:
    """What stands for a value that the encoder does not know."""
    import pydantic

    refuse_if_undone(value)
    with suppress(Exception):
        if isinstance(value, bytes | bytearray):
            return value.decode(errors="backslashreplace")
        if isinstance(value, pydantic.BaseModel):
            return value.model_dump()
        if isinstance(value, msgspec.Struct):
            return msgspec.structs.asdict(value)
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if export := next((name for name in _EXPORTS if hasattr(type(value), name)), None):
            if export == "to_dict" and hasattr(type(value), "iloc"):
                # By default pandas drops rows whose labels repeat, and marks gaps with values that have no JSON form.
                return value.astype(object).where(value.notna(), None).to_dict(orient="split")
            return getattr(value, export)()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Sequence | Set | ValuesView) and len(value) <= MAX_ITEMS and str(value) == repr(value):
            return list(value)
    return _text(value)


def _text(value: object) -> str:
    """Text that the value's class wrote for readers is its data, unless it looks shortened. A repr is not."""
    text = ""
    with suppress(Exception):
        text = str(value)
        if text != repr(value) and "..." not in text and "…" not in text:
            return text
    printed = shorten(text, MAX_PRINTED)
    return f"[The data of this {type(value).__name__} is missing, since it has no JSON form. It prints as: {printed}]"
