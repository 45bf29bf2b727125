"""Events as stored bytes."""

import re
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any

import msgspec

from perdure.core import format_1, scrubbing, secrets
from perdure.core.content import from_stored, to_stored
from perdure.core.errors import ConfigError
from perdure.core.events import Event, ToolCallFinished, ToolCallStarted

EVENT_VERSION = 2
MAX_NESTING = 200  # far below where a parser's stack ends, so that what one process wrote every other can read
# UPGRADES[n] turns the fields of a version n event into those of version n + 1.
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: format_1.upgraded}

_KINDS = Event.__subclasses__()
_TYPES = {kind.__struct_config__.tag for kind in _KINDS}
_ANY_EVENT: Any = reduce(or_, _KINDS)
_encode = msgspec.json.Encoder(enc_hook=to_stored).encode
_decode: Callable[[bytes], Event] = msgspec.json.Decoder(_ANY_EVENT, dec_hook=from_stored).decode
_NOT_A_BRACKET = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[^"\[\]{}]++')
_FLAT = (ToolCallStarted, ToolCallFinished)  # frequent and often long, but they hold JSON only as text
_FAILURES = (msgspec.MsgspecError, KeyError, TypeError, ValueError, OverflowError, RecursionError)


class BadLog(Exception):
    """A log that does not decode, or whose events do not follow from one another."""


class NewerEvent(Exception):
    """An event that a newer release wrote. Its log is sound, but not for this release to read or add to."""

    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version


class BadEvent(ConfigError):
    """An event that was refused, because it could not have been read back."""


def storable(event: Event, version: int = EVENT_VERSION) -> tuple[Event, bytes]:
    """The event as it will be read back, without secrets or lone surrogates, and its bytes. Raises BadEvent."""
    if version < EVENT_VERSION:
        event = format_1.downgraded(event)
    try:
        try:
            data = _encode(event)
            if secrets.may_be_in(data):
                data = _encode(scrubbing.scrubbed(event))
        except UnicodeEncodeError:
            data = _encode(scrubbing.scrubbed(event))
        if type(event) not in _FLAT:
            check_nesting(data)
        return _decode(data), data
    except _FAILURES as error:
        raise BadEvent(f"Its `{event.__struct_config__.tag}` event cannot be stored: {error}.") from error


def decode(version: int, data: bytes, *, upgrade: bool = True) -> Event:
    """The fold takes events upgraded. People see them as they were written, since a released type stays for good."""
    if version > EVENT_VERSION:
        raise NewerEvent(version)
    try:
        if version < EVENT_VERSION and upgrade:
            fields = msgspec.json.decode(data)
            for step in range(version, EVENT_VERSION):
                fields = UPGRADES[step](fields)
            data = _encode(fields)
        return _decode(data)
    except _FAILURES as error:
        if (named := re.match(rb'\{\s*"type":\s*"(\w+)"', data)) and named[1].decode() not in _TYPES:
            raise NewerEvent(EVENT_VERSION + 1) from None
        raise BadLog(str(error)) from error


def check_nesting(data: bytes, most: int = MAX_NESTING) -> None:
    """Raises ValueError."""
    if len(data) <= 2 * most or data.count(b"[") + data.count(b"{") <= most:
        return
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in _NOT_A_BRACKET.sub(b"", data))
    if max(depths) > most:
        raise ValueError(f"it is nested more than {most} deep")
