"""The text of replies that are still streaming. It is stored only for other processes to show, never for recovery."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from perdure.store.dialect import Connection


class PartialReply:
    """One reply so far. `stream` is the task's `seq` when it began, and offsets count code points."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.length = 0
        self._text = io.StringIO(newline="")

    def add(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def since(self, offset: int) -> str:
        self._text.seek(offset)
        return self._text.read()


class Piece(NamedTuple):
    task: str
    stream: int
    start: int
    data: bytes


def save(connection: Connection, batches: Sequence[Sequence[tuple[Piece, int]]]) -> list[None]:
    """Store pieces, each only while its task has the epoch that comes with it."""
    with connection.transaction(durable=False):
        connection.many(
            "INSERT INTO perdure_live SELECT id, ?, ?, ? FROM perdure_tasks WHERE id = ? AND epoch = ? "
            "ON CONFLICT (task, stream, start) DO UPDATE SET data = excluded.data",
            [(*piece[1:], piece.task, epoch) for batch in batches for piece, epoch in batch],
        )
    return [None] * len(batches)


def read(connection: Connection, known: Mapping[str, tuple[int, int]]) -> dict[str, list[Piece]]:
    """For each task that has a partial reply, its pieces from the one that holds the known stream's offset."""
    found = {}
    for task, stream in connection.run(
        "SELECT task, max(stream) FROM perdure_live WHERE task = ANY(?) GROUP BY task", list(known)
    ):
        rows = connection.run(
            "SELECT * FROM perdure_live WHERE task = ? AND stream = ? AND start >= "
            "(SELECT max(start) FROM perdure_live WHERE task = ? AND stream = ? AND start <= ?) ORDER BY start",
            *(task, stream, task, stream, known[task][1] if known[task][0] == stream else 0),
        )
        if rows:
            found[task] = list(map(Piece._make, rows))
    return found


def extended(reply: PartialReply | None, pieces: Sequence[Piece]) -> PartialReply | None:
    if not pieces:
        return None
    if reply is None or reply.stream != pieces[0].stream:
        reply = PartialReply(pieces[0].stream)
    for piece in pieces:
        if piece.start <= reply.length:
            reply.add(piece.data.decode()[reply.length - piece.start :])
    return reply
