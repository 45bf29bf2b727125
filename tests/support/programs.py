"""Other programs that tests need, and waiting."""

import asyncio
import inspect
import os
import shutil
import socket
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


def lacking(what):
    """In CI, nothing is skipped."""
    (pytest.fail if os.environ.get("PERDURE_TEST_ALL") else pytest.skip)(f"needs {what}")


def program(name, how):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or lacking(f"{name} ({how})")


def node_program(name):
    return shutil.which(name, path=ROOT / "node_modules/.bin") or lacking(f"{name} (install Node.js and npm)")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=60):
    """It looks less often as it waits longer, to leave the processor to what it is waiting for."""
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s: {inspect.getsource(condition).strip()}"
        time.sleep(min(0.01 + waited / 8, 0.2))
    return found


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while True:
            found = condition()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await asyncio.sleep(0.01)
