"""The routes under /v1, other than the streams."""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Response
from starlette.requests import HTTPConnection

from perdure.api.runtime import filter_of, requests_of
from perdure.api.task import Task
from perdure.core.errors import ConfigError, StopTimeout
from perdure.core.views import Json, Row, row_json
from perdure.server import shapes
from perdure.server.access import Access, Caller
from perdure.store import partial_replies
from perdure.store.tasks import Filter

router = APIRouter()


async def _access(connection: HTTPConnection) -> Access:
    return connection.app.state.access  # type: ignore[no-any-return]


async def _caller(connection: HTTPConnection) -> Caller:
    return connection.state.caller  # type: ignore[no-any-return]


TheAccess = Annotated[Access, Depends(_access)]
TheCaller = Annotated[Caller, Depends(_caller)]


async def _task(id: str, access: TheAccess, caller: TheCaller) -> Task:
    return await access.task(caller, id)


TheTask = Annotated[Task, Depends(_task)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]
_NOT_YET: dict[int | str, dict[str, Any]] = {202: {"model": shapes.Task, "description": "Recorded, not yet in effect"}}


def reply(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), status, media_type="application/json")


@router.post("/tasks", status_code=201, response_model=shapes.Task)
async def submit(body: shapes.Submission, access: TheAccess, caller: TheCaller) -> Response:
    """The same `key` gives the same task. Only an admin may name another `user`."""
    access.count_submission(caller)
    user = owner_for(caller, body.user)
    task = await access.runtime.submit(body.agent, body.prompt, key=body.key, user=user, mode=body.mode, at=body.at)
    return reply(await task.show(), 201)


@router.get("/tasks", response_model=shapes.Page[shapes.Task])
async def tasks(
    access: TheAccess,
    caller: TheCaller,
    status: Annotated[list[str], Query(default_factory=list)],
    agent: str | None = None,
    user: str | None = None,
    parent: str | None = None,
    search: str | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Response:
    """The newest first."""
    rows, following = await _page(
        access, filter_of(status, agent, owner_for(caller, user), parent, search), limit, cursor
    )
    return reply({"items": list(map(row_json, rows)), "next": following})


@router.get("/inbox", response_model=shapes.Page[shapes.Request])
async def inbox(access: TheAccess, caller: TheCaller, limit: Limit = 50, cursor: Cursor = None) -> Response:
    """The open requests of `limit` tasks."""
    rows, following = await _page(access, Filter(user=caller.owner, asking=True), limit, cursor)
    return reply({"items": requests_of(rows), "next": following})


@router.get("/agents", response_model=shapes.Page[dict[str, Any]])
async def agents(access: TheAccess) -> Response:
    items = [
        {
            "name": agent.name,
            "engine": agent.settings.engine,
            "model": agent.model and agent.model.name,
            "mode": agent.settings.mode,
            "tools": [*agent.tools, *agent.toolsets],
        }
        for agent in access.runtime._agents.values()
    ]
    return reply({"items": items, "next": None})


@router.get("/workers", response_model=shapes.Page[dict[str, Any]])
async def workers(access: TheAccess, caller: TheCaller) -> Response:
    hidden = {} if caller.owner is None else {"attached_to": None}
    return reply({"items": [worker | hidden for worker in await access.runtime.workers()], "next": None})


@router.get("/tasks/{id}", response_model=shapes.Task)
async def show(task: TheTask) -> Response:
    return reply(await task.show())


@router.delete("/tasks/{id}", status_code=204)
async def delete(task: TheTask) -> None:
    """Only a task that has ended."""
    await task.delete()


@router.get("/tasks/{id}/runtime", response_model=shapes.Check)
async def check(task: TheTask) -> Response:
    """Status and cursors, with no text."""
    row, store = await task._row(), task._store
    text = store.replies.get(row.id) or partial_replies.extended(
        None, (await store.read(partial_replies.read, {row.id: (0, 0)})).get(row.id, ())
    )
    stream = {"id": text.stream, "cursor": text.length} if text and row.worker else None
    return reply({"status": row.status, "seq": row.seq, "asking": bool(row_json(row)["requests"]), "stream": stream})


@router.post("/tasks/{id}/pause", response_model=shapes.Task, responses=_NOT_YET)
async def pause(task: TheTask) -> Response:
    return await _stopped(task, Task.pause)


@router.post("/tasks/{id}/cancel", response_model=shapes.Task, responses=_NOT_YET)
async def cancel(task: TheTask) -> Response:
    return await _stopped(task, Task.cancel)


@router.post("/tasks/{id}/resume", response_model=shapes.Task)
async def resume(task: TheTask) -> Response:
    return reply(await task.resume())


@router.post("/tasks/{id}/retry", response_model=shapes.Task)
async def retry(task: TheTask) -> Response:
    return reply(await task.retry())


@router.post("/tasks/{id}/messages", response_model=shapes.Task)
async def send(task: TheTask, body: shapes.Message, access: TheAccess, caller: TheCaller) -> Response:
    """Gives the task that will read it: this one, or a follow-up if this one has completed or was cancelled."""
    access.count_submission(caller)
    return reply(await (await task.send(body.text, steer=body.steer)).show())


@router.post("/tasks/{id}/fork", response_model=shapes.Task)
async def fork(task: TheTask, access: TheAccess, caller: TheCaller, body: shapes.Fork | None = None) -> Response:
    """Gives the new task. Only an admin may choose another `model`."""
    access.count_submission(caller)
    if body and body.model and caller.owner is not None:
        raise HTTPException(403, "Only an admin may choose a model, since the workers' keys pay for it.")
    return reply(await (await task.fork(**dict(body or {}))).show())


@router.post("/tasks/{id}/requests/{request}", response_model=shapes.Task)
async def decide(task: TheTask, request: str, body: shapes.Verdict) -> Response:
    return reply(await task._settle(request, body.decision, body.text))


def owner_for(caller: Caller, named: str | None) -> str | None:
    if caller.owner is not None and (named or "").strip() not in ("", caller.owner):
        raise HTTPException(403, "Only an admin may name another user.")
    return caller.owner or named


async def _stopped(task: Task, control: Callable[[Task], Awaitable[Json]]) -> Response:
    try:
        return reply(await control(task))
    except StopTimeout as timeout:
        return reply(await task.show() | {"code": timeout.code}, 202)


async def _page(access: Access, only: Filter, limit: int, cursor: str | None) -> tuple[list[Row], str | None]:
    try:
        before = msgspec.json.decode(bytes.fromhex(cursor), type=tuple[float, shapes.Id]) if cursor else None
    except (ValueError, msgspec.DecodeError):
        raise ConfigError("The cursor is not one that this server gave. Pass the `next` of a page as it is.") from None
    rows = await access.runtime._rows(msgspec.structs.replace(only, before=before), limit + 1)
    if len(rows) <= limit:
        return rows, None
    return rows[:limit], msgspec.json.encode((rows[-2].created_at, rows[-2].id)).hex()
