"""The text of replies that are still streaming. It is stored only for other processes to show, never for recovery."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from perdure.store.dialect import Connection

# A reply's reasoning is in the same rows as its answer, from this position on. Release 1 takes only the pieces that
# join on to the answer, so it passes over these.
REASONING = 2**40


class LiveText:
    """Text that grows at its end. Offsets count code points."""

    def __init__(self) -> None:
        self.length = 0
        self._text = io.StringIO(newline="")

    def add(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def since(self, offset: int) -> str:
        self._text.seek(min(offset, self.length))
        return self._text.read()


class PartialReply(LiveText):
    """One answer so far, with its reasoning. `stream` is the task's `seq` when the first of the two began."""

    def __init__(self, stream: int) -> None:
        super().__init__()
        self.stream = stream
        self.reasoning = LiveText()

    @property
    def cursor(self) -> tuple[int, int, int]:
        return self.stream, self.length, self.reasoning.length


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


def read(connection: Connection, known: Mapping[str, Sequence[int]]) -> dict[str, list[Piece]]:
    """For each task that has a partial reply, its pieces from those that hold the known `cursor`, or its beginning."""
    found = {}
    for task, stream in connection.run(
        "SELECT task, max(stream) FROM perdure_live WHERE task = ANY(?) GROUP BY task", list(known)
    ):
        answer, reasoning, *_ = (*known[task][1:], 0) if known[task][0] == stream else (0, 0)
        pieces = [
            Piece._make(row)
            for first, offset in ((0, answer), (REASONING, reasoning))
            for row in connection.run(
                "SELECT * FROM perdure_live WHERE task = ? AND stream = ? AND start < ? AND start >= (SELECT "
                "max(start) FROM perdure_live WHERE task = ? AND stream = ? AND start BETWEEN ? AND ?) ORDER BY start",
                *(task, stream, first + REASONING, task, stream, first, first + offset),
            )
        ]
        if pieces:
            found[task] = pieces
    return found


def extended(reply: PartialReply | None, pieces: Sequence[Piece]) -> PartialReply | None:
    if not pieces:
        return None
    if reply is None or reply.stream != pieces[0].stream:
        reply = PartialReply(pieces[0].stream)
    for piece in pieces:
        text, start = reply if piece.start < REASONING else reply.reasoning, piece.start % REASONING
        if start <= text.length:
            text.add(piece.data.decode()[text.length - start :])
    return reply
