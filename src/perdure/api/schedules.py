"""A runtime's schedules."""

from perdure.api.agent import Agent, name_of
from perdure.core.shapes import Schedule
from perdure.service import scheduling
from perdure.service.authority import Caller
from perdure.service.node import Node


class Schedules:
    """A schedule is named by its id, the beginning of that, or its name."""

    def __init__(self, node: Node, caller: Caller) -> None:
        self._node = node
        self._caller = caller

    async def add(
        self,
        agent: str | Agent,
        prompt: str,
        *,
        cron: str,
        zone: str | None = None,
        name: str | None = None,
        user: str | None = None,
        mode: str | None = None,
    ) -> Schedule:
        """Submit the prompt at each time of the cron line. Adding under the same `name` replaces the schedule."""
        return await scheduling.add(
            self._node, self._caller, name_of(agent), prompt, cron=cron, zone=zone, name=name, user=user, mode=mode
        )

    async def list(self) -> list[Schedule]:
        return await scheduling.every(self._node, self._caller)

    async def pause(self, schedule: str) -> Schedule:
        return await scheduling.pause(self._node, self._caller, schedule)

    async def resume(self, schedule: str) -> Schedule:
        """The times that passed while it was paused are left out."""
        return await scheduling.resume(self._node, self._caller, schedule)

    async def remove(self, schedule: str) -> Schedule:
        """The tasks that it has made stay."""
        return await scheduling.remove(self._node, self._caller, schedule)
