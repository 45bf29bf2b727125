"""The replies that this process is receiving: in memory for its own viewers, and in scratch rows for the others."""

import asyncio
from dataclasses import dataclass
from functools import partial

from perdure.store import partial_replies
from perdure.store.database import Database
from perdure.store.partial_replies import PartialReply, Piece
from perdure.store.task_poller import TaskPoller

SAVE_S = 0.1


@dataclass(slots=True)
class _Buffer:
    epoch: int
    text: PartialReply
    saved: int = 0  # how much of the text is in the store


class ReplyBuffers:
    def __init__(self, database: Database, poller: TaskPoller) -> None:
        self._database = database
        self._poller = poller
        poller.is_local = self.__contains__
        self._open: dict[str, _Buffer] = {}
        self._is_saving = False

    def __contains__(self, task: str) -> bool:
        return task in self._open

    def get(self, task: str) -> PartialReply | None:
        return self._open[task].text if task in self._open else None

    def add(self, task: str, epoch: int, seq: int, text: str) -> None:
        stream = self._open.get(task)
        if stream is None or stream.epoch < epoch:
            stream = self._open[task] = _Buffer(epoch, PartialReply(seq))
        if stream.epoch == epoch:
            stream.text.add(text.encode(errors="replace").decode())
            self._poller.streamed(task)
            self._save_soon()

    def end(self, task: str, epoch: int) -> str:
        """Close the stream, if there is one, and give its text. The task's next append clears its rows."""
        if task in self._open and self._open[task].epoch == epoch:
            return self._open.pop(task).text.since(0)
        return ""

    def _save_soon(self) -> None:
        if not self._is_saving and any(stream.saved < stream.text.length for stream in self._open.values()):
            self._is_saving = True
            asyncio.get_running_loop().call_later(SAVE_S, self._save)

    def _save(self) -> None:
        behind = {task: stream for task, stream in self._open.items() if stream.saved < stream.text.length}
        if not behind:
            self._is_saving = False
            return
        pieces = [
            (Piece(task, stream.text.stream, stream.saved, stream.text.since(stream.saved).encode()), stream.epoch)
            for task, stream in behind.items()
        ]
        reached = [(stream, stream.text.length) for stream in behind.values()]
        self._database.write(partial_replies.save, pieces, announce=False).add_done_callback(
            partial(self._saved, reached)
        )

    def _saved(self, reached: list[tuple[_Buffer, int]], write: asyncio.Future[None]) -> None:
        if not write.cancelled() and write.exception() is None:
            for stream, length in reached:
                stream.saved = length
        self._is_saving = False
        self._save_soon()
