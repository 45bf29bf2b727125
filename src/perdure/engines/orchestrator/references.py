"""`{n}` in a string argument: the output of call n of the same turn."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from perdure.core.journal import Operation, parse_arguments

MAX_BYTES = 4096
EXPLANATION = (
    "When you make several calls in one turn, {n} in a string argument is replaced by the output of call n of that "
    "turn, counted from 0. A call can refer only to those before it."
)

_REFERENCE = re.compile(r"\{([0-9]{1,9})\}")


def needs(operation: Operation) -> set[int]:
    """The calls that this one refers to. Once it has started, its arguments are filled in, and are only text."""
    found: set[int] = set()

    def note(number: int) -> str:
        found.add(number)
        return ""

    if not operation.attempts and _REFERENCE.search(operation.arguments):
        _replaced(parse_arguments(operation.arguments), note)
    return found


def flaw(batch: Sequence[Operation]) -> str | None:
    for position, operation in enumerate(batch):
        if (number := max(needs(operation), default=-1)) >= position:
            return f"call {position} refers to {{{number}}}, but a call can refer only to those before it, from {{0}}"
    return None


def filled(operation: Operation, batch: Sequence[Operation]) -> str:
    def output(number: int) -> str:
        return batch[number].text[:MAX_BYTES].encode()[:MAX_BYTES].decode(errors="ignore")

    if not needs(operation):
        return operation.arguments
    return msgspec.json.encode(_replaced(parse_arguments(operation.arguments), output)).decode()


def _replaced(value: Any, text_for: Callable[[int], str]) -> Any:
    if isinstance(value, str):
        return _REFERENCE.sub(lambda found: text_for(int(found[1])), value)
    if isinstance(value, dict):
        return {name: _replaced(item, text_for) for name, item in value.items()}
    return [_replaced(item, text_for) for item in value] if isinstance(value, list) else value
