"""A model that follows a script, for testing agents without a provider."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from perdure.core.errors import ConfigError
from perdure.core.messages import ModelRequest, Reply, ToolCall, Usage
from perdure.core.text import tokens_in
from perdure.models.protocol import ModelError

KEPT_REQUESTS = 1000
_fields_of = attrgetter(*(field.name for field in fields(ModelRequest)))


class Call:
    """A call of the tool with this name."""

    def __init__(self, tool: str, /, **arguments: Any) -> None:
        self.tool = tool
        self.arguments = arguments

    def __repr__(self) -> str:
        return f"Call({', '.join([repr(self.tool), *(f'{name}={value!r}' for name, value in self.arguments.items())])})"


Entry = str | Call | Sequence[str | Call]


class ScriptedModel:
    """Gives a task's nth request the nth entry: text, a call, or a list of calls with or without text.

    The count comes from the task's log, so it is right in any process, after any crash, and for any number of tasks.
    """

    name = "scripted"
    has_price = True

    def __init__(self, script: Iterable[Entry], *, delay: float = 0) -> None:
        """`delay` is the seconds between streamed words."""
        self._replies = [_reply(entry) for entry in ([script] if isinstance(script, str) else script)]
        self._delay = delay
        self.requests: list[ModelRequest] = []  # the last 1,000 that it was asked in this process

    def options(self) -> dict[str, Any]:
        return {}

    def check(self) -> None:
        """It needs no key."""

    async def reply(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reply:
        self.requests.append(kept := ModelRequest(*_fields_of(request)))
        kept.messages = tuple(request.messages)  # the conversation goes on in the same list
        kept.on_thinking = lambda text: None  # the task's own would keep its whole state in memory
        del self.requests[:-KEPT_REQUESTS]
        if request.number is not None and request.number >= len(self._replies):
            raise ModelError("fatal", f"The script has {len(self._replies)} entries, and the task asked for one more.")
        text, calls = ("Earlier turns were done.", ()) if request.number is None else self._replies[request.number]
        if self._delay:
            for number, word in enumerate(text.split(" ")):
                await asyncio.sleep(self._delay)
                on_text(f" {word}" if number else word)
        elif text:
            on_text(text)
        said = tokens_in(text + "".join(call.arguments for call in calls))
        return Reply(text, calls, usage=Usage(request.estimate, said, 0.0))

    async def aclose(self) -> None:
        """It has no connection."""


def _reply(entry: Entry) -> tuple[str, tuple[ToolCall, ...]]:
    parts = entry if isinstance(entry, list | tuple) else [entry]
    if not all(isinstance(part, str | Call) for part in parts):
        raise ConfigError(f"The script has the entry {entry!r:.100}. Give text, a Call, or a list of those.")
    calls = tuple(ToolCall("", it.tool, json.dumps(it.arguments)) for it in parts if isinstance(it, Call))
    return "".join(part for part in parts if isinstance(part, str)), calls
