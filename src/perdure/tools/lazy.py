"""Runs the work that a function hands back undone, as a decorator does that hides a generator or a coroutine."""

import asyncio
import functools
import inspect
from concurrent.futures import Future
from itertools import islice
from types import AsyncGeneratorType, FunctionType, GeneratorType, MethodType
from typing import Any, NoReturn

from perdure.process.waiting import outlast
from perdure.tools.failures import ToolError

MAX_ITEMS = 1_000_000

# Not every iterator: reading a file or a cursor may fail although the tool has done its work.
_GENERATORS = (GeneratorType, map, filter)
_PLAIN = frozenset({str, dict, list, int, bool, type(None)})  # nearly every result, which is spared the checks


class Yielded(list[Any]):
    """The items of a generator."""


def run_out(value: Any) -> Any:
    """The value, with the work in it done. If that takes an event loop, a coroutine that does it."""
    return awaited(value) if _needs_loop(value) else _without_loop(value)


async def awaited(value: Any) -> Any:
    while _needs_loop(value):
        if inspect.isawaitable(value):
            awaitable, value = value, await value
            if value is awaitable:  # as a pool or a database's record gives itself
                break
        elif isinstance(value, Future):
            await outlast(future := asyncio.wrap_future(value))  # nothing can stop its thread
            value = future.result()
        elif inspect.isasyncgen(value):
            items = Yielded()
            async for item in value:
                items.append(item)
                _check_length(items)
            return items
        else:
            async with value as entered:
                return await awaited(entered)
    return _without_loop(value)


def refuse_if_undone(part: object) -> None:
    """For a part of a result, where it is too late to run anything."""
    if inspect.iscoroutine(part) or isinstance(part, (*_GENERATORS, AsyncGeneratorType)) or _generator_in(part):
        _refuse(f"Its result holds work that was not done ({type(part).__name__})")


def _needs_loop(value: object) -> bool:
    return type(value) not in _PLAIN and (
        inspect.isawaitable(value)
        or isinstance(value, (Future, AsyncGeneratorType))
        or inspect.isasyncgen(_generator_in(value))
    )


def _without_loop(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, _GENERATORS):
        _check_length(items := Yielded(islice(value, MAX_ITEMS + 1)))
        return items
    if _generator_in(value):
        with value as entered:
            return _without_loop(entered)
    if isinstance(value, (FunctionType, MethodType, functools.partial)):
        _refuse("It returned a function in place of a result, as a decorator does that lacks its parentheses")
    return value


def _generator_in(value: Any) -> object:
    """The body of a context manager that contextlib made. Others, such as a response, are results as they are."""
    return getattr(value, "gen", None) if type(value).__module__ == "contextlib" else None


def _check_length(items: Yielded) -> None:
    if len(items) > MAX_ITEMS:
        _refuse(f"It yielded more than {MAX_ITEMS} items, and was not run to its end")


def _refuse(why: str) -> NoReturn:
    raise ToolError(f"{why}. The function must do its work before it returns.", may_have_acted=True)
