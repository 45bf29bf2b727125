"""The replies that this process is receiving: in memory for its own viewers, and in scratch rows for the others."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from perdure.core.live_secrets import LiveScrubber
from perdure.store import partial_replies
from perdure.store.database import Database
from perdure.store.partial_replies import REASONING, LiveText, PartialReply, Piece
from perdure.store.task_poller import TaskPoller

SAVE_S = 0.1
MAX_REASONING = 200_000  # characters of one reply
CUT = "\n[The rest of the reasoning is not shown.]"


@dataclass(slots=True)
class _Part:
    """The answer or the reasoning."""

    text: LiveText
    first: int  # its position in the rows
    saved: int = 0  # how much of the text is in the store
    scrubber: LiveScrubber = field(default_factory=LiveScrubber)


class _Buffer:
    def __init__(self, epoch: int, seq: int) -> None:
        self.epoch = epoch
        self.reply = PartialReply(seq)
        self.answer, self.reasoning = _Part(self.reply, 0), _Part(self.reply.reasoning, REASONING)
        self.given: list[str] = []  # the answer as it came, with any end that viewers have not been shown yet

    def add(self, text: str, is_reasoning: bool) -> None:
        if not is_reasoning:
            self.given.append(text)
            self.reply.add(self.answer.scrubber.scrub(text))
        elif (room := MAX_REASONING - self.reply.reasoning.length) >= 0:
            text = self.reasoning.scrubber.scrub(text)
            self.reply.reasoning.add(text if len(text) <= room else text[:room] + CUT)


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
        return self._open[task].reply if task in self._open else None

    def add(self, task: str, epoch: int, seq: int, text: str, *, is_reasoning: bool = False) -> None:
        stream = self._open.get(task)
        if stream is None or stream.epoch < epoch:
            stream = self._open[task] = _Buffer(epoch, seq)
        if stream.epoch == epoch:
            stream.add(text.encode(errors="replace").decode(), is_reasoning)
            self._poller.streamed(task)
            self._save_soon()

    def end(self, task: str, epoch: int) -> str:
        """Close the stream, if there is one, and give its answer. The task's next append clears its rows."""
        if task in self._open and self._open[task].epoch == epoch:
            return "".join(self._open.pop(task).given)
        return ""

    def _unsaved(self) -> Iterator[tuple[str, _Buffer, _Part]]:
        for task, stream in self._open.items():
            for part in (stream.reasoning, stream.answer):
                if part.saved < part.text.length:
                    yield task, stream, part

    def _save_soon(self) -> None:
        if not self._is_saving and any(self._unsaved()):
            self._is_saving = True
            asyncio.get_running_loop().call_later(SAVE_S, self._save)

    def _save(self) -> None:
        if not (behind := list(self._unsaved())):
            self._is_saving = False
            return
        pieces = [
            (Piece(task, stream.reply.stream, it.first + it.saved, it.text.since(it.saved).encode()), stream.epoch)
            for task, stream, it in behind
        ]
        reached = [(part, part.text.length) for _, _, part in behind]
        self._database.write(partial_replies.save, pieces, announce=False).add_done_callback(
            partial(self._saved, reached)
        )

    def _saved(self, reached: list[tuple[_Part, int]], write: asyncio.Future[None]) -> None:
        if not write.cancelled() and write.exception() is None:
            for part, length in reached:
                part.saved = length
        self._is_saving = False
        self._save_soon()
