"""What commands read from their arguments and from standard input."""

import json
import sys
from typing import Any

from perdure.core import checks
from perdure.core.errors import ConfigError


def text_from(argument: str) -> str:
    """The argument or, for "-", standard input."""
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace") if argument == "-" else argument


def json_from(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{what} is {text!r:.100}, which is not JSON: {error}. "
            """Put text in double quotes, and the whole in single ones, as in '{"shop": "north"}'."""
        ) from None


def context_from(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    value = json_from(text, "--context")
    return checks.context(text if value is None else value)  # null would pass for no context, and match every task
