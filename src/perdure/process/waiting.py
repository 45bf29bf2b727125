"""Waiting for asyncio work so that none of it is left running behind the caller."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def first(*works: Coroutine[Any, Any, object]) -> None:
    """Run these until one has ended, and stop the others."""
    running = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    done.pop().result()


async def outlast(*futures: asyncio.Future[Any]) -> None:
    """Wait for the futures however often the caller is cancelled, and only then pass a cancellation on."""
    cancellation = None
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation
