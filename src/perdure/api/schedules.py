"""A runtime's schedules."""

from typing import TYPE_CHECKING

import msgspec

from perdure.api.agent import Agent
from perdure.core import checks, secrets
from perdure.core.errors import ConfigError, NotFound, Refused
from perdure.core.views import Json, iso
from perdure.runtime.log import creation
from perdure.runtime.upkeep.schedules import Order, next_after, read_cron, read_zone
from perdure.store import schedules
from perdure.store.schedules import Schedule

if TYPE_CHECKING:
    from perdure.api.runtime import Runtime

MAX_SCHEDULES = 1000  # of one user


class Schedules:
    """A schedule is named by its id, the beginning of that, or its name."""

    def __init__(self, runtime: "Runtime", *, owner: str | None = None, pins_settings: bool = False) -> None:
        self._runtime = runtime
        self._owner = owner
        self._pins_settings = pins_settings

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
    ) -> Json:
        """Submit the prompt at each time of the cron line. Adding under the same `name` replaces the schedule."""
        runtime, store = self._runtime, self._runtime._store
        found, name, user = runtime._agent(agent), checks.label(name, "name"), checks.label(user, "user")
        settings, cron, zone = found.snapshot(mode), read_cron(cron), read_zone(zone)
        text = secrets.scrub(checks.text(prompt, "prompt")).encode(errors="replace").decode()
        order = msgspec.json.encode(Order(text, mode, settings if self._pins_settings else None))
        id = creation.id_from(f"{user or ''}\n{name}") if name else creation.new_id(runtime._chance)
        if sum(it.user == user and it.id != id for it in await store.read(schedules.every, user)) >= MAX_SCHEDULES:
            raise Refused(f"A user may have {MAX_SCHEDULES} schedules. Remove one.")
        await store.write(
            schedules.put, Schedule(id, name, found.name, user, cron, zone, order, next_after(cron, zone, store.now()))
        )
        return _json(await self._find(id))

    async def list(self) -> list[Json]:
        return [_json(each) for each in await self._runtime._store.read(schedules.every, self._owner)]

    async def pause(self, schedule: str) -> Json:
        found = await self._find(schedule)
        await self._runtime._store.write(schedules.set_next, found.id, None)
        return _json(await self._find(found.id))

    async def resume(self, schedule: str) -> Json:
        """The times that passed while it was paused are left out."""
        found, store = await self._find(schedule), self._runtime._store
        if found.next_at is None:
            await store.write(schedules.set_next, found.id, next_after(found.cron, found.zone, store.now()))
        return _json(await self._find(found.id))

    async def remove(self, schedule: str) -> Json:
        """The tasks that it has made stay."""
        found = await self._find(schedule)
        await self._runtime._store.write(schedules.remove, found.id)
        return _json(found)

    async def _find(self, given: str) -> Schedule:
        every, text = await self._runtime._store.read(schedules.every, self._owner), given.strip()
        found = [it for it in every if text in (it.id, it.name)] or [
            it for it in every if it.id.startswith(text.lower())
        ]
        if not found or not text:
            raise NotFound(f"There is no schedule {text!r:.100}. See them all with: perdure schedule list")
        if len(found) > 1:
            raise ConfigError(f"{text} could be any of {', '.join(it.id for it in found[:5])}. Give a whole id.")
        return found[0]


def _json(schedule: Schedule) -> Json:
    order = msgspec.json.decode(schedule.order, type=Order)
    fields = {name: value for name, value in msgspec.structs.asdict(schedule).items() if name != "order"}
    return fields | {"prompt": order.prompt, "next_at": iso(schedule.next_at), "paused": schedule.next_at is None}
