"""What the engines share that run a user's code, which knows nothing of crashes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from perdure.core.errors import TaskFailed
from perdure.runtime.port import BuiltInRun

T = TypeVar("T")


class OneAtATime:
    """Takes the code's steps in the order in which it asks for them, each after the one before has its result."""

    def __init__(self, run: BuiltInRun[Any]) -> None:
        self._run = run
        self._lock = asyncio.Lock()

    async def __call__(self, step: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            await asyncio.sleep(0)  # as a step that is not replayed would, or branches would take other turns
            try:
                return await step()
            except TaskFailed as failure:  # such as a spent budget, which the code must not be able to catch
                await self._run.stop(failure)


def as_result(value: object) -> Any:
    import pydantic_core

    return pydantic_core.to_jsonable_python(value, inf_nan_mode="strings")
