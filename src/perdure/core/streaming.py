"""A task's events with its live text in between, for a reader that keeps no offsets and only adds pieces up."""

from collections.abc import Iterator, Sequence

from perdure.core import events as e
from perdure.core import shapes
from perdure.core.status import ENDED
from perdure.core.views import event_json

_BREAKS = (e.FailureHandled, e.Recovered, e.ReplyInterrupted, e.PauseRequested, e.Paused, e.Cancelling)


class Thought(e.Chunk):
    """A piece of the reasoning for a reply. Its offset counts the reasoning alone."""


class Stream:
    """The text chunks that no reset takes back are exactly the texts of the `model_replied` events."""

    def __init__(self) -> None:
        self._stream = 0
        self._open: list[shapes.Chunk] = []  # those since the last event

    def live(self, piece: e.Chunk) -> Iterator[shapes.StreamItem]:
        if piece.stream != self._stream and self._text:
            yield from self._reset()
        self._stream = piece.stream
        kind: shapes.ChunkKind = "thinking" if isinstance(piece, Thought) else "text"
        self._open.append(shapes.Chunk(type="chunk", kind=kind, text=piece.text))
        yield self._open[-1].copy()

    def logged(self, page: Sequence[e.Record]) -> Iterator[shapes.StreamItem]:
        again: list[shapes.Chunk] = []
        for record in page:
            if isinstance(event := record.event, e.ModelReplied):
                if not event.text.startswith(self._text):
                    yield from self._reset()
                if rest := event.text[len(self._text) :]:
                    yield shapes.Chunk(type="chunk", kind="text", text=rest)
                again = []
            elif isinstance(event, _BREAKS) or record.status in ENDED:
                yield from self._reset()
                again = []
            elif self._text:
                # A reset reaches back only to the last event, and this reply may yet break off. So its chunks move
                # behind the events that come in the middle of it.
                again = self._open
                yield from self._reset()
            self._open = []
            yield event_json(record)
        self._open = again
        yield from (chunk.copy() for chunk in again)

    @property
    def _text(self) -> str:
        return "".join(chunk["text"] for chunk in self._open if chunk["kind"] == "text")

    def _reset(self) -> Iterator[shapes.Reset]:
        if self._open:
            self._open = []
            yield shapes.Reset(type="reset")
