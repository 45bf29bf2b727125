"""Finds the Pydantic AI agents that a tool runs, so that their replies and calls are steps inside the tool's own."""

import asyncio
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pydantic_ai
from pydantic_ai.usage import RunUsage

from perdure.core.effects import Effect
from perdure.core.errors import ConfigError
from perdure.core.scrubbing import scrubbed
from perdure.core.state import State


class Inside:
    """One attempt at a call. The key of each step in it is the call's key, the inner run's name, and its own."""

    def __init__(
        self,
        key: str,
        effect: Effect,
        run_usage: RunUsage,
        guard: "Callable[[Inside, str], list[object]]",
        is_strict: bool,
    ) -> None:
        self.key = key
        self.effect = effect
        self.run_usage = run_usage  # of the agent that made the call
        self.usage = RunUsage()  # what inner agents have added to that
        self._guard = guard
        self._is_strict = is_strict  # whether to refuse an agent that cannot be guarded
        self._loop = asyncio.get_running_loop()
        self._counts = Counter[str]()
        self._begun: set[str] = set()
        self.is_over = False

    def capabilities(self, prompt: object) -> list[object]:
        if self.is_over:
            return []
        if not self._is_on_loop():
            if self._is_strict:
                raise ConfigError(
                    "A tool runs an agent on an event loop of its own, where its calls and tokens cannot be guarded. "
                    "Make the tool async, and await the agent in it."
                )
            return []
        # Runs that a tool starts side by side may start in another order next time, so each is known by its prompt.
        texts = [it for it in (prompt if isinstance(prompt, list | tuple) else [prompt]) if isinstance(it, str)]
        name = hashlib.sha256(ascii(scrubbed(texts, True)).encode()).hexdigest()[:12]
        self._counts[name] += 1
        self._begun.add(prefix := f"{self.key}/{name}.{self._counts[name]}/")
        return self._guard(self, prefix)

    def has_gone_astray(self, task: State, prefix: str) -> bool:
        """Whether this run is new, while one that acted in an earlier attempt has not been taken up again."""
        is_new = not any(step.key and step.key.startswith(prefix) for step in task.steps.recorded)
        return is_new and any(not key.startswith(tuple(self._begun)) for key in inner_acts(task, self.key))

    def _is_on_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False


_inside: ContextVar[Inside | None] = ContextVar("perdure_pydantic_call", default=None)


@contextmanager
def within(call: Inside | None) -> Iterator[None]:
    _hook_in()
    token = _inside.set(call)
    try:
        yield
    finally:
        _inside.reset(token)
        if call is not None:
            call.is_over = True


def inner_acts(task: State, key: str) -> list[str]:
    """The keys of the calls inside this one that are no reads, and have started or may be about to."""
    steps = (step for step in task.steps.recorded if step.parent and step.key and step.key.startswith(f"{key}/"))
    return [
        str(step.key)
        for step in steps
        if (call := task.operation(step.operation)).tool != "model" and call.effect is not Effect.READ
    ]


@functools.cache
def _hook_in() -> None:
    """Every way to run an agent goes through `iter`."""
    original: Any = pydantic_ai.Agent.iter

    @functools.wraps(original)
    def guarded(self: object, user_prompt: object = None, **options: Any) -> Any:
        if (call := _inside.get()) is not None and (ours := call.capabilities(user_prompt)):
            options["capabilities"] = [*ours, *(options.get("capabilities") or ())]
        return original(self, user_prompt, **options)

    pydantic_ai.Agent.iter = guarded  # type: ignore[method-assign]
