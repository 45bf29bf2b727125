"""A forked child has a copy of an open runtime, but none of the threads that serve it."""

import asyncio
import os
import selectors
from typing import Any
from weakref import WeakSet

from perdure.core.errors import StoreError

_loops: WeakSet[Any] = WeakSet()


def check_not_forked(opened_by: int) -> None:
    if os.getpid() != opened_by:
        raise StoreError(
            f"This runtime was opened by process {opened_by}, and cannot be used after a fork. Open one in each "
            "process: under gunicorn, in the post_fork hook or without --preload."
        )


def leak(*inherited: object) -> None:
    """Keep the parent's objects for good, even at exit: collecting them would run their clean-up in the child."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def keep_from_children(loop: asyncio.AbstractEventLoop) -> None:
    """Keep a forked child that exits through `asyncio.run` from winding up the parent's work.

    It would cancel its copies of the tasks, which stops the parent's commands. It would also take the wake-up pipe
    out of the selector that both share, and the parent would no longer hear from its threads.
    """
    if isinstance(loop, asyncio.SelectorEventLoop):
        _loops.add(loop)


def _empty_loops() -> None:
    """asyncio has no public way to disown a loop."""
    for loop in [loop for loop in _loops if loop.is_running()]:
        tasks = asyncio.all_tasks(loop)
        leak(tasks, loop._selector, loop._ssock, loop._csock, *loop._asyncgens)
        loop._asyncgens.clear()
        for handle in (*loop._ready, *loop._scheduled):
            handle.cancel()
        for task in tasks:
            asyncio.tasks._unregister_task(task)
        loop._selector = selectors.DefaultSelector()
        loop._make_self_pipe()


os.register_at_fork(after_in_child=_empty_loops)
