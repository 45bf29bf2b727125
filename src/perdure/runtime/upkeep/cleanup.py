"""Deletes the tasks that ended long ago, but never one that a kept task refers to."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, time, timedelta
from pathlib import Path

from perdure.core.errors import ConfigError, FromNewerRelease, NotFound, PerdureError, Quarantined, Refused
from perdure.runtime.upkeep import archive
from perdure.store import kin, removal, tasks
from perdure.store.dialect import Connection
from perdure.store.removal import Kin
from perdure.store.store import Store

DAILY_AT = time(3)  # on the worker's own clock
AT_ONCE = 50  # so that other writers are not kept waiting
PURGE_TRIES = 5

_log = logging.getLogger("perdure.worker")


async def clean_up(store: Store, retention_s: float, folder: Path | None, *, dry_run: bool = False) -> list[str]:
    """Gives the tasks that were, or would be, deleted. With a folder, each is archived there first."""
    doomed = unneeded(*await store.read(removal.old, store.now() - retention_s))
    if dry_run:
        return [task.id for task in doomed]
    deleted = []
    for start in range(0, len(doomed), AT_ONCE):
        batch = doomed[start : start + AT_ONCE]
        if folder is not None:
            batch = [task for task in batch if await _archived(store, task.id, folder)]
        deleted += await store.write(removal.delete, batch)
    if deleted:
        await _purge(store)
    return deleted


async def delete(store: Store, task: str) -> None:
    await store.write(_delete_with_children, task)
    await _purge(store)


async def erase(store: Store, user: str) -> list[str]:
    """Delete those of the user's tasks that have ended, and that no task which is left builds on."""
    deleted: list[str] = []
    while True:
        rows = await store.read(tasks.of_user, user)
        doomed = [
            Kin(row.id, row.seq, None, None) for row in rows if row.quarantine or (row.finished_at and not row.worker)
        ]
        count = len(deleted)
        for start in range(0, len(doomed), AT_ONCE):
            deleted += await store.write(removal.delete, doomed[start : start + AT_ONCE])
        if len(deleted) == count:  # else a task may have been freed by one that came after it
            await _purge(store)
            return deleted


async def _purge(store: Store) -> None:
    for _ in range(PURGE_TRIES):
        if await store.write(lambda connection: connection.purge()):
            return
    _log.warning("Deleted text stays in the WAL of %s until a program that is reading it has finished.", store.label)


def _delete_with_children(connection: Connection, task: str) -> None:
    with connection.transaction(exclusive="delete"):
        rows = tasks.get_many(connection, [task, *kin.descendants(connection, task)])
        for row in rows:
            if (row.finished_at is None or row.worker) and not row.quarantine:
                raise Refused(f"Task {row.id} is {row.status}, so nothing was deleted. Cancel it first.")
            if row.id == task and row.relation == "child" and tasks.get(connection, row.parent or ""):
                raise Refused(f"Task {task} is part of task {row.parent}. Delete that one, and both go.")
        rows.sort(key=lambda row: row.created_at, reverse=True)
        if len(removal.delete(connection, [Kin(row.id, row.seq, None, None) for row in rows])) < len(rows):
            raise Refused(f"A follow-up or a fork builds on task {task}, so nothing was deleted. Delete that first.")


def unneeded(old: Sequence[Kin], pinned: Collection[str]) -> list[Kin]:
    """A task needs its parent, and the children that it started."""
    needs = defaultdict(list)
    for task in old:
        if task.parent is not None:
            needs[task.id].append(task.parent)
            needs[task.parent] += [task.id] * (task.relation == "child")
    kept, reached = set(), list(pinned)
    while reached:
        if (name := reached.pop()) not in kept:
            kept.add(name)
            reached += needs[name]
    return [task for task in old if task.id not in kept]


async def daily(store: Store, retention_s: float, folder: Path | None) -> None:
    while True:
        now = datetime.fromtimestamp(store.now())
        due = datetime.combine(now.date() + timedelta(days=now.time() >= DAILY_AT), DAILY_AT).timestamp()
        while (left_s := due - store.now()) > 0:
            await asyncio.sleep(min(left_s, 60))  # timers stand still while a machine sleeps
        try:
            _log.info("The clean-up deleted %d tasks.", len(await clean_up(store, retention_s, folder)))
        except PerdureError as error:
            _log.error("The clean-up stopped: %s", error)


async def _archived(store: Store, task: str, folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        await archive.export(store, task, folder / f"{task}.json")
    except OSError as error:
        raise ConfigError(f"The archive folder cannot be made: {error}. Choose another.") from error
    except (NotFound, Quarantined, FromNewerRelease):  # another worker was first, or it must be kept
        return False
    return True
