"""Tools that are known only after connecting to something."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from perdure.tools.tool import Tool


@runtime_checkable
class Toolset(Protocol):
    name: str

    async def tools(self, hold_fds: Sequence[int] = ()) -> Sequence[Tool]:
        """Connects on first use, and is cheap afterwards. A process that it starts keeps `hold_fds` open."""

    async def aclose(self) -> None:
        """End the connection. Using the toolset again makes a new one."""
