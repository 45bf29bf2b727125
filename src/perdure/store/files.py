"""The SQL for files. The bytes are stored once, under their digest, for as long as any task refers to them."""

from collections.abc import Sequence

from perdure.core.files import File, FileRef, bytes_to_store, ref_of
from perdure.store.dialect import Connection


def add(task: str, files: Sequence[File | FileRef], connection: Connection) -> None:
    """Store the files as the task's. A bare reference counts only if its bytes are still there."""
    for name in sorted({ref_of(file).file for file in files}):
        connection.lock(name)  # against `release`, which would take bytes that are about to be referred to
    for file in files:
        ref = ref_of(file)
        if not connection.run("SELECT 1 FROM perdure_files WHERE id = ?", ref.file):
            if isinstance(file, FileRef):
                continue
            connection.run("INSERT INTO perdure_files VALUES (?, ?)", ref.file, bytes_to_store(file))
        connection.run(
            "INSERT INTO perdure_task_files SELECT ?, ?, ?, ?, ?, count(*) FROM perdure_task_files WHERE task = ? "
            "ON CONFLICT DO NOTHING",
            *(task, ref.file, ref.media_type, ref.name or "", ref.size, task),
        )


def read(connection: Connection, file: str) -> bytes | None:
    return next((data for (data,) in connection.run("SELECT data FROM perdure_files WHERE id = ?", file)), None)


def of_tasks(connection: Connection, tasks: Sequence[str]) -> list[tuple[str, FileRef]]:
    rows = connection.run(
        "SELECT task, file, media_type, name, size FROM perdure_task_files WHERE task = ANY(?) ORDER BY task, place",
        list(tasks),
    )
    return [(task, FileRef(file, media_type, name or None, size)) for task, file, media_type, name, size in rows]


def release(connection: Connection, task: str) -> None:
    """The task is being deleted. Its files go with it, unless another task has them too."""
    for (file,) in sorted(set(connection.run("DELETE FROM perdure_task_files WHERE task = ? RETURNING file", task))):
        connection.lock(file)
        connection.run(
            "DELETE FROM perdure_files WHERE id = ? AND NOT EXISTS (SELECT 1 FROM perdure_task_files WHERE file = ?)",
            *(file, file),
        )
