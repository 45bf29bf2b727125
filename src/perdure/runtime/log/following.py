"""A task as it happens: its events in order and without gaps, and between them the text that is being streamed."""

import asyncio
from collections.abc import AsyncGenerator

from perdure.core.errors import NotFound
from perdure.core.events import Chunk, Record
from perdure.core.status import ENDED
from perdure.runtime.log.history import records
from perdure.store.partial_replies import PartialReply
from perdure.store.store import Store
from perdure.store.task_poller import GONE

PAGE = 500
CHUNK_S = 0.03  # a fast model's tokens go out together


async def pages(
    store: Store, task: str, after: int, *, live: bool = True, seen: tuple[int, int] = (0, 0)
) -> AsyncGenerator[list[Record] | Chunk, None]:
    """Ends when the task has. `seen` is the stream and offset that the reader already has.

    Nothing is queued for a reader: it takes what it lacks from the store when it is ready, so it slows nobody.
    """

    def unseen() -> PartialReply | None:
        text = store.replies.get(task) or watched.reply
        if not live or text is None or text.stream > after or watched.mark.seq < after:
            return None  # the events before it come first, and a poll older than the reader may show a closed stream
        return text if (text.stream, text.length) > seen else None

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
                offset = seen[1] if seen[0] == text.stream else 0
                seen = (text.stream, text.length)
                yield Chunk(text.stream, offset, text.since(offset))
                await asyncio.sleep(CHUNK_S)
            elif mark.status in ENDED:
                return
