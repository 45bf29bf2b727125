"""The routes on schedules."""

from typing import Any

from fastapi import APIRouter, Response

from perdure.core.shapes import Page
from perdure.server import shapes
from perdure.server.routes import TheAccess, TheCaller, TheNode, reply
from perdure.service import scheduling

router = APIRouter(prefix="/schedules")


@router.get("", response_model=Page[dict[str, Any]])
async def list_schedules(node: TheNode, caller: TheCaller) -> Response:
    return reply({"items": await scheduling.every(node, caller), "next": None})


@router.post("", status_code=201, response_model=dict[str, Any])
async def add_schedule(body: shapes.Timetable, node: TheNode, caller: TheCaller, access: TheAccess) -> Response:
    """Adding under the same `name` replaces the schedule."""
    access.count_submission(caller)
    return reply(await scheduling.add(node, caller, **dict(body)), 201)


@router.post("/{id}/pause", response_model=dict[str, Any])
async def pause_schedule(id: str, node: TheNode, caller: TheCaller) -> Response:
    return reply(await scheduling.pause(node, caller, id))


@router.post("/{id}/resume", response_model=dict[str, Any])
async def resume_schedule(id: str, node: TheNode, caller: TheCaller) -> Response:
    return reply(await scheduling.resume(node, caller, id))


@router.delete("/{id}", status_code=204)
async def remove_schedule(id: str, node: TheNode, caller: TheCaller) -> None:
    await scheduling.remove(node, caller, id)
