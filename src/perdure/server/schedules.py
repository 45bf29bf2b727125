"""The routes on schedules."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from perdure.api.schedules import Schedules
from perdure.server import shapes
from perdure.server.routes import TheAccess, TheCaller, owner_for, reply

router = APIRouter(prefix="/schedules")


async def _own(access: TheAccess, caller: TheCaller) -> Schedules:
    return Schedules(access.runtime, owner=caller.owner, pins_settings=access.runtime.schedules._pins_settings)


Own = Annotated[Schedules, Depends(_own)]


@router.get("", response_model=shapes.Page[dict[str, Any]])
async def list_schedules(own: Own) -> Response:
    return reply({"items": await own.list(), "next": None})


@router.post("", status_code=201, response_model=dict[str, Any])
async def add_schedule(body: shapes.Timetable, own: Own, access: TheAccess, caller: TheCaller) -> Response:
    """Adding under the same `name` replaces the schedule."""
    access.count_submission(caller)
    body.user = owner_for(caller, body.user)
    return reply(await own.add(**dict(body)), 201)


@router.post("/{id}/pause", response_model=dict[str, Any])
async def pause_schedule(id: str, own: Own) -> Response:
    return reply(await own.pause(id))


@router.post("/{id}/resume", response_model=dict[str, Any])
async def resume_schedule(id: str, own: Own) -> Response:
    return reply(await own.resume(id))


@router.delete("/{id}", status_code=204)
async def remove_schedule(id: str, own: Own) -> None:
    await own.remove(id)
