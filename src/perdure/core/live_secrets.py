"""Takes secrets out of text that arrives in pieces, where one may be split between any two."""

import re

from perdure.core import secrets

# An end that is this short is not held back, or every word that ends as some secret begins would lag.
SHOWN = 3
_UNFINISHED_TOKEN = re.compile(rf"{secrets.TOKEN_PREFIX}[0-9a-f]*\Z")


class LiveScrubber:
    def __init__(self) -> None:
        self._shown = ""  # the last few characters that were let through
        self._held = ""

    def scrub(self, piece: str) -> str:
        """What can be shown now. An end that may turn out to be a secret waits for the next piece."""
        text = secrets.scrub(self._shown + self._held + piece)
        start = max(size for size in range(len(self._shown) + 1) if text.startswith(self._shown[:size]))
        end = max(start, _start_of_unfinished(text))
        self._shown, self._held = text[:end][-SHOWN:], text[end:]
        return text[start:end]


def _start_of_unfinished(text: str) -> int:
    first = token.start() if (token := _UNFINISHED_TOKEN.search(text)) else len(text)
    for secret in secrets.known():
        place = text.find(secret[: SHOWN + 1], -len(secret))
        while place >= 0 and not secret.startswith(text[place:]):
            place = text.find(secret[: SHOWN + 1], place + 1)
        first = first if place < 0 else min(first, place)
    return first
