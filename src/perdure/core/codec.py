"""Events as stored bytes."""

import json
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import msgspec

from perdure.core import secrets
from perdure.core.events import Event

EVENT_VERSION = 1
# UPGRADES[n] turns the fields of a version n event into those of version n + 1.
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}

_ANY_EVENT: Any = reduce(or_, Event.__subclasses__())
_encode = msgspec.json.Encoder().encode
_decode: Callable[[bytes], Event] = msgspec.json.Decoder(_ANY_EVENT).decode


class BadLog(Exception):
    """A log that does not decode, or whose events do not follow from one another."""


def storable(event: Event) -> tuple[Event, bytes]:
    """The event as it will be read back, without secrets or lone surrogates, and its bytes."""
    try:
        data = _encode(event)
        if not secrets.may_be_in(data):
            return event, data
    except UnicodeEncodeError:
        pass
    text = json.dumps(msgspec.to_builtins(event), ensure_ascii=False, separators=(",", ":"))
    data = secrets.scrub(text).encode(errors="replace")
    return _decode(data), data


def decode(version: int, data: bytes) -> Event:
    if version > EVENT_VERSION:
        raise BadLog(f"it has version {version}, from a newer release of Perdure")
    try:
        if version < EVENT_VERSION:
            fields = msgspec.json.decode(data)
            for step in range(version, EVENT_VERSION):
                fields = UPGRADES[step](fields)
            data = _encode(fields)
        return _decode(data)
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadLog(str(error)) from error
