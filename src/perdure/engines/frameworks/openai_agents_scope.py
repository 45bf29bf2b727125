"""Where in a task the SDK's code is running. The keys of its steps come from that."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from perdure.core.errors import ConfigError
from perdure.engines.frameworks.guarded import ToolOptions
from perdure.engines.frameworks.history import History
from perdure.engines.frameworks.writes import Writes
from perdure.runtime.port import BuiltInRun

current: ContextVar["Scope | None"] = ContextVar("perdure_openai_agents", default=None)


@dataclass
class Scope:
    """A round, a run of an agent, or a call. Each counts by itself, since those inside one may go side by side."""

    run: BuiltInRun[History]
    tools: ToolOptions
    writes: Writes
    loop: asyncio.AbstractEventLoop
    path: str = ""
    depth: int = 0  # 1 in the run that gives the task's answer
    label: dict[str, str] = field(default_factory=dict)  # what a replay of a run must have in common with the first
    model: Any = None  # that of the turn
    counts: Counter[str] = field(default_factory=Counter)

    def key(self, name: str) -> str:
        """A new one each time. Stored steps have these, so their form never changes."""
        if asyncio.get_running_loop() is not self.loop:
            raise ConfigError("An agent is streamed on another thread's event loop. Use Runner.run or run_sync there.")
        self.counts[name] += 1
        return digest(f"{self.path} {self.counts[name]} {name}")

    @contextmanager
    def entered(self, path: str, **fields: Any) -> Iterator[None]:
        token = current.set(replace(self, path=path, depth=self.depth + 1, counts=Counter(), **fields))
        try:
            yield
        finally:
            current.reset(token)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]
