"""The store as the runtime uses it: statements run off the event loop, and an outage is waited out."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, Literal, TypeVar

from perdure.core.codec import EVENT_VERSION
from perdure.core.errors import StoreError
from perdure.core.format_1 import not_yet
from perdure.store import schema, tasks
from perdure.store.database import Database, GroupWork, ThreadedDatabase
from perdure.store.dialect import Append, Connection, Dialect, StoredEvent, Unavailable
from perdure.store.forks import link_to
from perdure.store.location import dialect_for
from perdure.store.reply_buffers import ReplyBuffers
from perdure.store.sqlite import SQLite
from perdure.store.task_poller import TaskPoller
from perdure.store.tasks import Mark, NewTask

T = TypeVar("T")
A = TypeVar("A")

AGAIN_S = 0.1
REPORT_S = 30

_log = logging.getLogger("perdure.store")


class Store:
    def __init__(self, database: Database, dialect: Dialect | None = None) -> None:
        self.database = database
        self.label = database.label
        self.now = database.now
        self.presence = database.presence()  # only to look at others'
        self.format = EVENT_VERSION  # lower while the store waits for its upgrade: events are written in this version
        self.poller = TaskPoller(self.read, self.on_hint)
        self.replies = ReplyBuffers(database, self.poller)
        self.outages = 0  # counts failed statements, so that a caller can tell whether it has seen without a break
        self._dialect = dialect
        self._reported_at = 0.0
        self._hinted: list[Callable[[], None]] = []

    @classmethod
    async def open(cls, db: str | os.PathLike[str] | Database | SQLite | None) -> "Store":
        if isinstance(db, Database):
            return cls(db)
        dialect = db if isinstance(db, SQLite) else dialect_for(db)
        store = cls(ThreadedDatabase(dialect), dialect)

        def prepare(connection: Connection) -> None:
            """A store that is newer, read-only or no store at all is refused before any write."""
            schema.format_of(connection, dialect.label)
            dialect.prepare(connection)

        # A file that is locked will be free again. A server that does not answer at start is likely a wrong URL.
        write = store.write if isinstance(dialect, SQLite) else store.write_once
        try:
            await write(prepare)
            await store.upgrade()
        except BaseException as error:
            await store.close()
            if isinstance(error, Unavailable):
                cause = str(error).partition(" Is the server running")[0].rstrip(".?")  # libpq's own advice
                raise StoreError(
                    f"The store {store.label} cannot be reached: {cause}. "
                    "Check that its server runs, and the address, user and password in --db or PERDURE_DB."
                ) from None
            raise
        return store

    async def upgrade(self) -> bool:
        """Migrate the store, unless workers of an older release are registered in it. Say whether it is up to date."""
        self.format = min(await self.write(schema.migrate, self.label), EVENT_VERSION)
        return self.format == EVENT_VERSION

    async def is_current(self) -> bool:
        """Whether the store has been upgraded by now, by any process."""
        if self.format < EVENT_VERSION:
            self.format = await self.read(schema.format_of, self.label)
        return self.format == EVENT_VERSION

    async def require_current(self, what: str) -> None:
        if not await self.is_current():
            raise not_yet(what)

    async def close(self) -> None:
        self.poller.close(StoreError("The runtime was closed while this waited for a task."))
        await self.database.close()

    async def read(self, work: Callable[..., T], *arguments: Any) -> T:
        while True:
            try:
                return await self.database.read(lambda connection: work(connection, *arguments))
            except Unavailable as error:
                await self.wait_out(error)

    def read_blocking(self, work: Callable[..., T], *arguments: Any) -> T:
        """On the calling thread, with a connection of its own: for a user's code, which may not be async."""
        assert self._dialect is not None
        with closing(link_to(self._dialect)) as link:
            return link.call(work, *arguments)

    async def write(self, work: Callable[..., T], *arguments: Any, announce: bool = False) -> T:
        """For work that may safely be done twice, as it is when a commit's acknowledgement is lost."""
        while True:
            try:
                return await self.write_once(work, *arguments, announce=announce)
            except Unavailable as error:
                await self.wait_out(error)

    async def write_once(self, work: Callable[..., T], *arguments: Any, announce: bool = False) -> T:
        return await self.database.write(lambda connection, _: [work(connection, *arguments)], None, announce=announce)

    async def create(self, task: NewTask) -> str | None:
        """See `tasks.create`."""
        stored = await self._write_in_group(tasks.create, task, task.events, True)
        self.hint()
        return task.row.id if stored is True else stored

    async def append(self, append: Append, worker: str | None) -> bool:
        """Apply it once, or say that the log or the epoch has moved."""
        applied = await self._write_in_group(tasks.append, append, append.events, append.release)
        if applied:
            self.appended(append, worker)
        return applied

    async def _write_in_group(
        self, work: GroupWork[A, T], argument: A, events: Sequence[StoredEvent], announce: bool
    ) -> T | Literal[True]:
        """True where a repeat was refused only because the first try, which seemed to fail, had been committed."""
        is_repeat = False
        while True:
            try:
                result = await self.database.write(work, argument, announce=announce)
            except Unavailable as error:
                is_repeat = True
                await self.wait_out(error)
            else:
                if not result and is_repeat and events and await self.write(tasks.holds, events[-1]):
                    return True
                return result

    def appended(self, append: Append, worker: str | None) -> None:
        seq, epoch = append.after + len(append.events), append.epoch + append.release
        self.poller.moved(append.task, Mark(seq, epoch, append.index.status, None if append.release else worker))

    def on_hint(self, callback: Callable[[], None]) -> None:
        """Call back when there may be something new. Hints can be lost, so poll as well."""
        if not self._hinted:
            self.database.listen(self.hint)
        if callback not in self._hinted:
            self._hinted.append(callback)

    def hint(self) -> None:
        for callback in self._hinted:
            callback()

    async def wait_out(self, error: Unavailable) -> None:
        self.outages += 1
        now = self.now()
        if now - self._reported_at > REPORT_S:
            self._reported_at = now
            _log.warning("The store %s is not available: %s. Waiting for it; nothing is lost.", self.label, error)
        await asyncio.sleep(AGAIN_S)
