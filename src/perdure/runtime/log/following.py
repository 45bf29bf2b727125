"""A task as it happens: its events in order and without gaps, and between them the text that is being streamed."""

import asyncio
from collections.abc import AsyncGenerator

from perdure.core.errors import NotFound
from perdure.core.events import Chunk, Record
from perdure.core.status import ENDED
from perdure.core.streaming import Thought
from perdure.runtime.log.history import records
from perdure.store.partial_replies import PartialReply
from perdure.store.store import Store
from perdure.store.task_poller import GONE

PAGE = 500
CHUNK_S = 0.03  # a fast model's tokens go out together

# The stream that a reader has, with its offsets in the answer and in the reasoning. With None it gets no reasoning.
Seen = tuple[int, int, int | None]
NOTHING: Seen = (0, 0, None)


async def pages(
    store: Store, task: str, after: int, *, live: bool = True, seen: Seen = NOTHING
) -> AsyncGenerator[list[Record] | Chunk, None]:
    """Ends when the task has.

    Nothing is queued for a reader: it takes what it lacks from the store when it is ready, so it slows nobody.
    """

    def offsets_in(text: PartialReply) -> tuple[int, int | None]:
        return seen[1:] if seen[0] == text.stream else (0, None if seen[2] is None else 0)

    def unseen() -> PartialReply | None:
        text = store.replies.get(task) or watched.reply
        if not live or text is None or text.stream > after or watched.mark.seq < after:
            return None  # the events before it come first, and a poll older than the reader may show a closed stream
        answer, reasoning = offsets_in(text)
        has_more = text.length > answer or (reasoning is not None and text.reasoning.length > reasoning)
        return text if has_more and text.stream >= seen[0] else None

    def has_news() -> object:
        return watched.mark.seq > after or watched.mark.status in ENDED or unseen()

    with store.poller.of(task, viewer=True) as watched:
        while True:
            await watched.until(has_news)
            mark = watched.mark
            if mark.seq > after:
                page = [] if mark is GONE else await records(store, task, after, min(mark.seq, after + PAGE))
                if not page:
                    raise NotFound(f"Task {task} has been deleted.")
                yield page
                after = page[-1].seq
            elif text := unseen():
                answer, reasoning = offsets_in(text)
                thought = "" if reasoning is None else text.reasoning.since(reasoning)
                said = text.since(answer)
                seen = (text.stream, answer + len(said), None if reasoning is None else reasoning + len(thought))
                if thought:
                    yield Thought(text.stream, reasoning or 0, thought)
                if said:
                    yield Chunk(text.stream, answer, said)
                await asyncio.sleep(CHUNK_S)
            elif mark.status in ENDED:
                return
