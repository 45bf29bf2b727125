"""A task's log with its folded state, and the two ways to add to it: as its holder, and from outside."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence

import msgspec

from perdure.core import codec, fold
from perdure.core.codec import BadLog
from perdure.core.errors import NotFound
from perdure.core.events import Event
from perdure.core.state import State
from perdure.core.views import Row, index_of, summary_of
from perdure.runtime.log.history import folded, folded_line, quarantine, with_history
from perdure.runtime.log.process_log import log_commit
from perdure.store import tasks
from perdure.store.dialect import Append, Connection, StoredEvent, Unavailable
from perdure.store.store import Store

# Gives the events that the state calls for. Each is applied as it is yielded, so the next step sees its effect.
# It is called again if the log has moved, and may refuse by raising, but only before its first event.
Decide = Callable[[State], Iterable[Event]]

# They hear of each commit, and how long it took.
OBSERVERS: list[Callable[[State, Sequence[Event], float], None]] = [log_commit]

_encode = msgspec.json.Encoder().encode


class Stopped(BaseException):
    """The work on a task ends here, for now. The runtime reads from the log what comes next.

    It is no Exception, so that an engine's `except Exception` lets it pass.
    """


class _Pending(msgspec.Struct, gc=False):
    event: Event
    stored: StoredEvent
    is_fact: bool


class TaskLog:
    """`state` runs ahead of the store by the events that are not committed yet."""

    def __init__(self, store: Store, row: Row, state: State) -> None:
        self.store = store
        self.row = row
        self.state = state
        self.is_lost = False  # released, or taken by another
        self.on_news: Callable[[], None] = lambda: None
        self.pending: list[_Pending] = []
        self._index = index_of(state)
        self._lock = asyncio.Lock()
        self._has_live_text = False
        self._unanswered: Append | None = None

    @classmethod
    async def load(cls, store: Store, task: str) -> "TaskLog":
        row, logs = await store.read(with_history, task)
        if row is None:
            raise NotFound(f"No task has the id {task}. See them all with: perdure ls")
        try:
            return cls(store, row, folded_line(logs))
        except BadLog as error:
            raise await quarantine(store, task, error) from error

    def stage(self, *facts: Event) -> None:
        """Add events that stay true whatever a control writes meanwhile. The next commit stores them."""
        for fact in facts:
            self._add(fact, True)

    def stream(self, text: str) -> None:
        self._has_live_text = True
        self.store.replies.add(self.row.id, self.row.epoch, self.row.seq, text)

    def end_stream(self) -> str:
        return self.store.replies.end(self.row.id, self.row.epoch)

    async def commit(self, decide: Decide | None = None, release: Callable[[], bool] | None = None) -> None:
        """Store what is staged and what `decide` gives. Raises Stopped if the task is no longer ours."""
        async with self._lock:
            await self._settle_unanswered()
            while not self.is_lost:
                for event in decide(self.state) if decide else ():
                    self._add(event, False)
                is_release = release is not None and release()
                if not self.pending and not is_release:
                    return
                append = self._unanswered = self._as_append(is_release)
                started = time.perf_counter()
                is_applied = await self.store.append(append, self.row.worker)
                self._unanswered = None
                if is_applied:
                    self._committed(append, started)
                    return
                await self._read_news()
        raise Stopped

    async def catch_up(self) -> None:
        async with self._lock:
            await self._settle_unanswered()
            await self._read_news()

    async def _settle_unanswered(self) -> None:
        """A caller that is cancelled in mid-commit leaves behind a write that may have been applied."""
        append = self._unanswered
        if append is not None and await _was_applied(self.store, append):
            self._committed(append, time.perf_counter())
        self._unanswered = None

    async def _read_news(self) -> None:
        row, news = await self.store.read(tasks.get_with_events, self.row.id, self.row.seq)
        if row is None or row.epoch != self.row.epoch:
            self.is_lost = True
        elif news and self.pending:  # the state has events that come too early, and a fold cannot be undone
            fresh = await TaskLog.load(self.store, row.id)
            self.is_lost = fresh.row.epoch != row.epoch
            facts = [each.event for each in self.pending if each.is_fact and not self.is_lost]
            self.row.seq, self.state, self._index, self.pending = fresh.row.seq, fresh.state, fresh._index, []
            self.stage(*facts)
        elif news:
            self._take(row, news)
        self.on_news()

    def _take(self, row: Row, news: Sequence[StoredEvent]) -> None:
        folded(row.id, row.seq, news, self.state)
        self.row, self._index = row, index_of(self.state)

    def _add(self, event: Event, is_fact: bool) -> None:
        self.pending.append(_Pending(*applied(self.state, event, self.store.now()), is_fact))

    def _as_append(self, release: bool) -> Append:
        row, index = self.row, index_of(self.state)
        return Append(
            row.id,
            row.seq,
            row.epoch,
            [each.stored for each in self.pending],
            _encode(summary_of(self.state)),
            index,
            self.store.now(),
            reindex=index != self._index or row.quarantine is not None,
            release=release,
            clear_live=release or (self._has_live_text and row.id not in self.store.replies),
        )

    def _committed(self, append: Append, started: float) -> None:
        events = [each.event for each in self.pending[: len(append.events)]]
        del self.pending[: len(events)]
        self.row.seq += len(events)
        self.row.quarantine, self._index = None, append.index
        self._has_live_text = self._has_live_text and (not append.clear_live or self.row.id in self.store.replies)
        if append.release:
            self.row.worker, self.is_lost = None, True
        took_s = time.perf_counter() - started
        for observe in OBSERVERS:
            observe(self.state, events, took_s)


async def amend(
    store: Store, task: str, decide: Callable[[State, Row], Iterable[Event]], *, taking_from: str | None = None
) -> TaskLog:
    """Add to the log of a task that this process does not hold, and release it if it is `taking_from` a worker.

    The decision is made under the row's lock. A compare-and-set alone could lose to a busy holder for ever.
    """
    attempt: Append | None = None

    def decide_and_append(connection: Connection, log: TaskLog) -> None:
        nonlocal attempt
        with connection.transaction():
            row, news = tasks.get_with_events(connection, task, log.row.seq, lock=True)
            if row is None:
                raise NotFound(f"Task {task} has just been deleted.")
            log._take(row, news)
            if taking_from not in (None, row.worker):
                return
            for event in decide(log.state, row):
                log._add(event, False)
            if log.pending or taking_from or row.quarantine:
                attempt = log._as_append(release=taking_from is not None)
                tasks.append(connection, [attempt])

    while True:
        log, attempt, started = await TaskLog.load(store, task), None, time.perf_counter()
        try:
            await store.write_once(decide_and_append, log, announce=True)
        except Unavailable as error:
            await store.wait_out(error)
            if attempt is None or not await _was_applied(store, attempt):
                continue
        except BadLog as error:
            raise await quarantine(store, task, error) from error
        if attempt is not None:
            store.appended(attempt, log.row.worker)
            log._committed(attempt, started)
            store.hint()
        return log


async def _was_applied(store: Store, append: Append) -> bool:
    return await store.write(tasks.holds, append.events[-1]) if append.events else False


def applied(state: State, event: Event, at: float) -> tuple[Event, StoredEvent]:
    """Fold a new event in, and give it as it will be stored."""
    event, data = codec.storable(event)
    fold.apply(state, event, at)
    return event, StoredEvent(state.id, state.seq, at, state.status.value, codec.EVENT_VERSION, data)
