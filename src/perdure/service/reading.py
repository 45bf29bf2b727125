"""Looking at tasks as they are now. Nothing here writes to the store."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from perdure.core import checks
from perdure.core.errors import ConfigError, NotFound
from perdure.core.shapes import Check, Page, Request, Stream, TaskDetails, TaskSummary
from perdure.core.status import Status
from perdure.core.views import JOURNAL_LENGTH, Row, row_json, task_json
from perdure.runtime.log import history
from perdure.service.authority import Caller, user_for, visible_task
from perdure.service.node import Node
from perdure.store import kin, partial_replies, tasks
from perdure.store.tasks import Filter

MAX_LISTED = 100_000

_Cursor = tuple[float, Annotated[str, msgspec.Meta(pattern="^[a-z0-9]{1,64}$")]]


async def show(node: Node, caller: Caller, task: str) -> TaskDetails:
    task = await visible_task(node, caller, task)
    try:
        row, state, _ = await history.load(node.store, task, history.Reading(operations=JOURNAL_LENGTH))
        return task_json(row, state)
    except history.Damaged as error:  # shown as quarantined; only the next writer marks its row so
        row = await row_of(node, caller, task)
        listed, warnings = row_json(msgspec.structs.replace(row, quarantine=error.cause)), []
    except history.TooNew as error:
        listed, warnings = await summary(node, caller, task), [str(error)]
    return {**listed, "config": None, "steps": [], "operations": [], "queued": [], "warnings": warnings}


async def summary(node: Node, caller: Caller, task: str) -> TaskSummary:
    """The task as a list gives it, which takes one row and none of its log."""
    return row_json(await row_of(node, caller, task))


async def row_of(node: Node, caller: Caller, task: str) -> Row:
    if (row := await node.store.read(tasks.get, await visible_task(node, caller, task))) is None:
        raise NotFound(f"No task has the id {task}, or it has been deleted. See them all with: perdure ls")
    return row


async def check(node: Node, caller: Caller, task: str) -> Check:
    row, store = await row_of(node, caller, task), node.store
    reply = store.replies.get(row.id) or partial_replies.extended(
        None, (await store.read(partial_replies.read, {row.id: (0, 0)})).get(row.id, ())
    )
    stream: Stream | None = {"id": reply.stream, "cursor": reply.length} if reply and row.worker else None
    listed = row_json(row)
    return {"status": listed["status"], "seq": row.seq, "asking": bool(listed["requests"]), "stream": stream}


async def descendants(node: Node, caller: Caller, task: str) -> list[TaskSummary]:
    task = await visible_task(node, caller, task)
    rows = await node.store.read(lambda connection: tasks.get_many(connection, kin.descendants(connection, task)))
    return list(map(row_json, rows))


async def find(
    node: Node,
    caller: Caller,
    *,
    status: str | Iterable[str] = (),
    agent: str | None = None,
    user: str | None = None,
    parent: str | None = None,
    search: str | None = None,
    limit: int,
    cursor: str | None = None,
) -> Page[TaskSummary]:
    """The newest tasks that match."""
    words = [word for each in ([status] if isinstance(status, str) else status) for word in each.split(",")]
    only = Filter(
        statuses=[checks.choice(word, "status", [it.value for it in Status]) for word in words if word.strip()],
        agent=checks.label(_unless_blank(agent), "agent"),
        user=user_for(caller, _unless_blank(user)),
        parent=checks.label(_unless_blank(parent), "parent"),
        search=checks.label(_unless_blank(search), "search"),
    )
    return await _page(node, only, limit, cursor)


async def inbox(
    node: Node, caller: Caller, *, user: str | None = None, limit: int, cursor: str | None = None
) -> Page[Request]:
    """The open requests of the newest `limit` tasks that have any."""
    page = await _page(node, Filter(user=user_for(caller, user), asking=True), limit, cursor)
    requests: list[Request] = [
        {**request, "agent": task["agent"], "title": task["title"]}
        for task in page["items"]
        for request in task["requests"]
    ]
    return {"items": requests, "next": page["next"]}


async def _page(node: Node, only: Filter, limit: int, cursor: str | None) -> Page[TaskSummary]:
    limit = checks.whole(limit, "limit", 1, MAX_LISTED)
    try:
        before = msgspec.json.decode(bytes.fromhex(cursor), type=_Cursor) if cursor else None
    except (ValueError, msgspec.DecodeError):
        raise ConfigError("The cursor is not one that this server gave. Pass the `next` of a page as it is.") from None
    rows = await node.store.read(tasks.newest, msgspec.structs.replace(only, before=before), limit + 1)
    following = msgspec.json.encode((rows[-2].created_at, rows[-2].id)).hex() if len(rows) > limit else None
    return {"items": list(map(row_json, rows[:limit])), "next": following}


def _unless_blank(text: str | None) -> str | None:
    return text if text and text.strip() else None
