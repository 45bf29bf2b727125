"""The runtime for code that is not async. It has an event loop of its own, so it also works inside a notebook's."""

import atexit
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Self

from perdure.api.agent import Agent
from perdure.api.runtime import Runtime
from perdure.api.schedules import Schedules
from perdure.api.task import Task
from perdure.core.errors import StoreError

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal


class _Blocking:
    """Has the public methods of its target, each of which blocks until it is done."""

    def __init__(self, target: Runtime | Task | Schedules, portal: "BlockingPortal") -> None:
        self._target = target
        self._portal = portal

    def __repr__(self) -> str:
        return repr(self._target)

    def __dir__(self) -> list[str]:
        return [name for name in {*dir(self._target), *super().__dir__()} if not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._target, name)
        if not inspect.ismethod(member):
            return _Blocking(member, self._portal) if isinstance(member, Schedules) else member

        @wraps(member)
        def call(*args: Any, **kwargs: Any) -> Any:
            if inspect.isasyncgenfunction(member):
                return self._iterate(member(*args, **kwargs))
            value = self._wait(partial(member, *args, **kwargs))
            return _Blocking(value, self._portal) if isinstance(value, Task) else value

        return call

    def _wait(self, start: Callable[[], Awaitable[Any]]) -> Any:
        async def run() -> Any:
            return await start()

        try:
            future = self._portal.start_task_soon(run)
        except RuntimeError:
            raise StoreError("The runtime is closed, or is called from one of its own async tools.") from None
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C ends the wait, and not the task

    def _iterate(self, items: AsyncGenerator[Any, None]) -> Iterator[Any]:
        try:
            while (item := self._wait(lambda: anext(items, None))) is not None:
                yield item
        finally:
            with suppress(StoreError, RuntimeError):
                self._wait(items.aclose)


class BlockingRuntime(_Blocking):
    """`Runtime`, with the same arguments and methods and no `await`. It is open from the start until `close`."""

    def __init__(self, agents: Iterable[Agent] = (), **options: Any) -> None:
        from anyio.from_thread import start_blocking_portal

        with ExitStack() as closing:
            portal = closing.enter_context(start_blocking_portal())
            runtime = closing.enter_context(portal.wrap_async_context_manager(Runtime(agents, **options)))
            self._closing = closing.pop_all()
        super().__init__(runtime, portal)
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Let running calls finish, and hand their tasks back."""
        atexit.unregister(self.close)
        self._closing.close()
