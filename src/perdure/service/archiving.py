"""Moving tasks between the store and files, and deleting them. The files are on this node, so only an admin may."""

import os
from pathlib import Path

from perdure.core.errors import ConfigError, Refused
from perdure.core.shapes import TaskDetails
from perdure.runtime.upkeep import archive, cleanup
from perdure.service import reading
from perdure.service.authority import Caller, require_admin, visible_task
from perdure.service.node import Node


async def export(node: Node, caller: Caller, task: str, file: str | os.PathLike[str]) -> TaskDetails:
    require_admin(caller, "export a task to a file")
    await archive.export(node.store, task := await visible_task(node, caller, task), Path(file).expanduser())
    return await reading.show(node, caller, task)


async def import_file(node: Node, caller: Caller, file: str | os.PathLike[str]) -> str:
    require_admin(caller, "import a task")
    return await archive.import_file(node.store, Path(file).expanduser())


async def import_folder(node: Node, caller: Caller, folder: Path) -> tuple[list[str], list[ConfigError | Refused]]:
    """The ids of the tasks that were imported, and an error for each file that was not."""
    require_admin(caller, "import tasks")
    return await archive.import_folder(node.store, folder)


async def delete(node: Node, caller: Caller, task: str) -> None:
    await cleanup.delete(node.store, await visible_task(node, caller, task, must_exist=True))


async def clean_up(node: Node, caller: Caller, *, dry_run: bool) -> list[str]:
    require_admin(caller, "clean up the store")
    if node.retention_s is None:
        return []
    return await cleanup.clean_up(node.store, node.retention_s, node.archive, dry_run=dry_run)
