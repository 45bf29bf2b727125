"""Checks on what callers pass in. Each error names the setting."""

import math
import re
from collections.abc import Sequence
from typing import Any

from perdure.core.errors import ConfigError

MAX_TEXT = 1_000_000  # characters of a prompt, a message or an answer
MAX_LABEL = 200

_NAME = re.compile(r"\w[\w.-]{0,63}")


def name(value: object, setting: str) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise ConfigError(f'{setting} is {value!r}. Give up to 64 letters, digits, "_", "." or "-".')
    return value


def label(value: object, setting: str) -> str | None:
    """A key or a user's name."""
    if value is None:
        return None
    if not isinstance(value, str) or not 0 < len(value.strip()) <= MAX_LABEL or not value.strip().isprintable():
        raise ConfigError(f"{setting} is {value!r:.100}. Give 1 to {MAX_LABEL} printable characters.")
    return value.strip()


def signal_name(value: object) -> str:
    return label("" if value is None else value, "A signal's name") or ""


def text(value: object, what: str) -> str:
    if not isinstance(value, str) or not (cleaned := value.lstrip("\ufeff").replace("\r\n", "\n").strip()):
        raise ConfigError(f"The {what} is empty. Give it some text.")
    if len(cleaned) > MAX_TEXT:
        raise ConfigError(
            f"The {what} has {len(cleaned):,} characters. The limit is {MAX_TEXT:,}: put the rest in a file."
        )
    return cleaned


def choice(value: object, setting: str, choices: Sequence[str]) -> Any:
    typed = value.strip().lower().replace("-", "_") if isinstance(value, str) else value
    if (found := next((each for each in choices if each.lower().replace("-", "_") == typed), None)) is None:
        raise ConfigError(f"{setting} is {value!r:.100}. Give one of: {', '.join(choices)}.")
    return found


def whole(value: object, setting: str, least: int, most: int = 10**15) -> int:
    if type(value) is not int or not least <= value <= most:
        bounds = f"from {least:,} to {most:,}" if most < 10**15 else f"of {least:,} or more"
        raise ConfigError(f"{setting} is {value!r:.100}. Give a whole number {bounds}.")
    return value


def number(value: object, setting: str, least: float, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or math.isinf(value):
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise ConfigError(f"{setting} is {value!r:.100}. Give a number {bounds}.")
    return value


def flag(value: object, setting: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{setting} is {value!r:.100}. Give True or False.")
    return value
