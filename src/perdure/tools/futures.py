"""Futures that are done only when their work has really ended, so that a call reported as stopped has stopped."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from perdure.tools.failures import ToolError, describe, may_have_acted
from perdure.tools.lazy import awaited, run_out

T = TypeVar("T")

IDLE_THREAD_S = 30

_Job = Callable[[], Callable[[], None]]  # does the work, and returns the step that reports it
_idle: list[queue.SimpleQueue[_Job]] = []  # the inboxes of idle threads; append, pop and remove are atomic
os.register_at_fork(after_in_child=_idle.clear)


class _Work(asyncio.Future[T]):
    """A future that only the end of its work settles. `cancel` is forwarded to `stoppable`, if there is one."""

    stoppable: asyncio.Future[T] | None = None
    follows: asyncio.Future[T] | None = None  # the loop holds its tasks only weakly

    def cancel(self, msg: Any = None) -> bool:
        return self.stoppable is not None and self.stoppable.cancel(msg)

    def follow(self, task: asyncio.Future[T]) -> None:
        self.follows = task
        task.add_done_callback(self._copy)

    def _copy(self, task: asyncio.Future[T]) -> None:
        if task.cancelled():
            super().cancel()
        elif (error := task.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(task.result())


def on_loop(call: Callable[[], Awaitable[Any]], finish: Callable[[Any], T]) -> asyncio.Future[T]:
    """Await `call()` in a task of its own, and give `finish` of its value."""
    return asyncio.create_task(_await_safely(call, finish))


def unstoppable(task: asyncio.Future[T]) -> asyncio.Future[T]:
    """The task's outcome, in a future that cannot be cancelled."""
    work: _Work[T] = _Work()
    work.follow(task)
    return work


def on_thread(call: Callable[[], Any], finish: Callable[[Any], T]) -> asyncio.Future[T]:
    """Run `call` on a daemon thread, at once, and give `finish` of its value.

    The standard executors would not do: they queue work behind a stuck call, and wait for it at exit.
    """
    loop = asyncio.get_running_loop()
    work: _Work[T] = _Work(loop=loop)
    context = contextvars.copy_context()

    def await_on_loop(awaitable: Awaitable[Any]) -> None:
        work.stoppable = loop.create_task(_await_safely(lambda: awaitable, finish), context=context)
        work.follow(work.stoppable)

    def job() -> Callable[[], None]:
        settle: Callable[[Any], None]
        try:
            value = context.run(lambda: run_out(call()))
            # A plain decorator around an async function looks synchronous until it is called.
            settle, value = (await_on_loop, value) if inspect.iscoroutine(value) else (work.set_result, finish(value))
        except BaseException as error:
            settle, value = work.set_exception, _as_exception(error)

        def report() -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(settle, value)

        return report

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="perdure-tool", daemon=True).start()
        except RuntimeError as error:
            work.set_exception(ToolError(f"The tool was not run: {error}.", transient=True))
    inbox.put(job)
    return work


def _serve(inbox: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            report = inbox.get(timeout=IDLE_THREAD_S)()
        except queue.Empty:
            with suppress(ValueError):  # a caller took this inbox just now, and its job is on the way
                _idle.remove(inbox)
                return
        else:
            _idle.append(inbox)  # before reporting, so that the caller's next call finds this thread
            report()
            del report


async def _await_safely(call: Callable[[], Awaitable[Any]], finish: Callable[[Any], T]) -> T:
    try:
        return finish(await awaited(call()))
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise _as_exception(error) from error
    except GeneratorExit:  # the task is being collected
        raise
    except BaseException as error:
        if (ordinary := _as_exception(error)) is error:
            raise
        raise ordinary from error


def _as_exception(error: BaseException) -> Exception:
    """Wrap SystemExit and KeyboardInterrupt, which would stop the event loop, and StopIteration, which futures ban."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    cut_short = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
    ordinary = ToolError(describe(error), may_have_acted=cut_short or may_have_acted(error))
    ordinary.__cause__ = error
    return ordinary
