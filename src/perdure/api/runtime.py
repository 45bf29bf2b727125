"""The runtime: one store, the agents that this process knows, and a worker unless it is told not to have one."""

import asyncio
import getpass
import os
import random
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn, Self

from perdure.api.agent import Agent, by_name, definitions_of
from perdure.api.definition import Definition
from perdure.api.schedules import Schedules
from perdure.api.task import Task
from perdure.core import checks, secrets
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError, StoreError
from perdure.core.events import TaskCreated
from perdure.core.moments import Moment, timestamp
from perdure.core.status import Status
from perdure.core.views import Json, Row, iso, row_json
from perdure.runtime.log import creation
from perdure.runtime.upkeep import cleanup
from perdure.runtime.upkeep.archive import import_file
from perdure.runtime.worker.worker import Limits, Worker
from perdure.store import tasks, workers
from perdure.store.store import Store
from perdure.store.tasks import Filter

MAX_LISTED = 100_000


class Runtime:
    def __init__(
        self,
        agents: Iterable[Agent] = (),
        *,
        db: str | os.PathLike[str] | None = None,
        worker: bool = True,
        concurrency: int = 64,
        user_concurrency: int | None = None,
        heartbeat: Duration = 10,
        lease: Duration = 30,
        retention: Duration | None = None,
        archive: str | os.PathLike[str] | None = None,
        metrics: int | str | None = None,
    ) -> None:
        """Use it with `async with`. Leaving the block lets running calls finish, and hands their tasks back."""
        self._agents = by_name(each for agent in definitions_of(agents) for each in agent.family())
        self.schedules = Schedules(self)
        self._db = db
        self._has_worker = worker
        self._limits = Limits(
            checks.whole(concurrency, "concurrency", 1),
            None if user_concurrency is None else checks.whole(user_concurrency, "user_concurrency", 1),
            seconds(heartbeat, "heartbeat"),
            seconds(lease, "lease"),
        )
        if self._limits.lease_s <= self._limits.heartbeat_s:
            raise ConfigError(
                f"The lease ({self._limits.lease_s:g} s) is no longer than the heartbeat "
                f"({self._limits.heartbeat_s:g} s), so living workers would look dead. Make it three times as long."
            )
        self._retention_s = None if retention is None else _retention_s(retention)
        self._archive = None if archive is None else Path(archive).expanduser().absolute()
        self._metrics = metrics
        self._chance: random.Random = random.SystemRandom()
        self._opened: Store | None = None
        self._workers: list[Worker] = []
        self._closing = AsyncExitStack()
        self._by: str | None = None
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._by = getpass.getuser()

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise ConfigError("This runtime is open already. Enter it once, and share it.")
        secrets.remember_environment(os.environ)
        for agent in self._agents.values() if self._has_worker else ():
            agent.check_keys()
        async with AsyncExitStack() as closing:
            self._opened = await Store.open(self._db)
            closing.callback(setattr, self, "_opened", None)
            closing.push_async_callback(self._opened.close)
            for agent in self._agents.values():
                closing.push_async_callback(agent.close)
            if self._metrics is not None:
                from perdure.runtime.metrics import Metrics

                closing.enter_context(Metrics(self._opened).served(self._metrics))
            if self._has_worker:
                await closing.enter_async_context(self._working())
            if self._has_worker and self._retention_s is not None:
                daily = asyncio.create_task(cleanup.daily(self._opened, self._retention_s, self._archive))
                closing.callback(daily.cancel)
            self._closing = closing.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._closing.aclose()

    def __enter__(self) -> NoReturn:
        raise ConfigError("A Runtime needs `async with`. Outside async code, use perdure.BlockingRuntime.")

    def __exit__(self, *error: object) -> None:
        """Never reached, but Python looks for it before it calls `__enter__`."""

    async def submit(
        self,
        agent: str | Agent,
        prompt: str,
        *,
        key: str | None = None,
        user: str | None = None,
        mode: str | None = None,
        at: Moment | None = None,
    ) -> Task:
        """Store a task, to start now or `at` a time. The same `key`, for the same `user`, gives the same task."""
        found = self._agent(agent)
        created = TaskCreated(
            found.name, checks.text(prompt, "prompt"), found.snapshot(mode), checks.label(user, "user")
        )
        created.start_at = None if at is None else timestamp(at, self._store.now(), "at")
        task = await creation.submit(self._store, self._chance, created, checks.label(key, "key"))
        return Task(self, task, is_whole=True)

    def task(self, id: str) -> Task:
        """A handle on the task that has this id or this unique prefix. Await it to look the task up at once."""
        return Task(self, id)

    async def tasks(
        self,
        *,
        status: str | Iterable[str] = (),
        agent: str | None = None,
        user: str | None = None,
        parent: str | None = None,
        search: str | None = None,
        limit: int = 50,
    ) -> list[Json]:
        """The newest tasks that match. `search` looks in titles."""
        only = filter_of(status, agent, user, parent, search)
        return list(map(row_json, await self._rows(only, checks.whole(limit, "limit", 1, MAX_LISTED))))

    async def inbox(self, *, user: str | None = None, limit: int = 1000) -> list[Json]:
        """The open requests of the newest `limit` tasks that have any."""
        only = Filter(user=checks.label(user, "user"), asking=True)
        return requests_of(await self._rows(only, checks.whole(limit, "limit", 1, MAX_LISTED)))

    async def workers(self) -> list[Json]:
        """The workers that the store knows, with whether each seems to be alive."""
        store = self._store
        rows, load = await store.read(lambda connection: (workers.every(connection), workers.load(connection)))
        return [
            {
                "id": row.id,
                "host": row.host,
                "pid": row.pid,
                "agents": [name for name in row.agents.split() if not name.startswith("#")],
                "attached_to": row.agents[1:] if row.agents.startswith("#") else None,
                "concurrency": row.concurrency,
                "tasks": load.get(row.id, 0),
                "started_at": iso(row.started_at),
                "beat_at": iso(row.beat_at),
                "alive": store.now() - row.beat_at <= row.lease_s and not store.presence.is_gone(row.id),
            }
            for row in rows
        ]

    async def import_task(self, file: str | os.PathLike[str]) -> Task:
        """Store an exported task under its own id. If it had not ended, it goes on here."""
        return Task(self, await import_file(self._store, Path(file).expanduser()), is_whole=True)

    async def gc(self, *, dry_run: bool = False) -> list[str]:
        """Delete the tasks that ended longer ago than `retention`, and give their ids. Without one, none is."""
        if self._retention_s is None:
            return []
        return await cleanup.clean_up(self._store, self._retention_s, self._archive, dry_run=dry_run)

    async def idle(self) -> None:
        """Return when this runtime's worker holds no task, and none is due."""
        if not self._has_worker or self._opened is None:
            raise ConfigError("Only a runtime that is open and has a worker can wait for it to be idle.")
        await self._workers[0].idle()

    @property
    def _store(self) -> Store:
        if self._opened is None:
            raise StoreError("The runtime is not open. Use it and its tasks inside `async with Runtime(...)`.")
        return self._opened

    @asynccontextmanager
    async def _working(self, only: str | None = None) -> AsyncIterator[Worker]:
        worker = Worker(self._store, self._agents, self._limits, self._chance, only=only)
        await worker.start()
        self._workers.append(worker)
        try:
            yield worker
        finally:
            await worker.stop()
            self._workers.remove(worker)

    def _agent(self, agent: str | Agent) -> Definition:
        name = agent.name if isinstance(agent, Agent) else str(agent).strip()
        alike = [each for each in self._agents.values() if each.name.lower() == name.lower()]
        if name not in self._agents and len(alike) != 1:
            raise ConfigError(f"There is no agent {name!r:.100}. The agents are: {', '.join(self._agents) or 'none'}.")
        return self._agents.get(name) or alike[0]

    async def _rows(self, only: Filter, limit: int) -> list[Row]:
        return await self._store.read(tasks.newest, only, limit)


def filter_of(
    status: str | Iterable[str], agent: str | None, user: str | None, parent: str | None, search: str | None
) -> Filter:
    words = [word for each in ([status] if isinstance(status, str) else status) for word in each.split(",")]
    statuses = [checks.choice(word, "status", [it.value for it in Status]) for word in words if word.strip()]
    given = {"agent": agent, "user": user, "parent": parent, "search": search}
    labels = {name: checks.label(value, name) for name, value in given.items() if value and value.strip()}
    return Filter(statuses, *map(labels.get, given))  # type: ignore[arg-type]


def requests_of(rows: Iterable[Row]) -> list[Json]:
    return [
        {**request, "agent": row.agent, "title": row.title} for row in rows for request in row_json(row)["requests"]
    ]


def _retention_s(value: Duration) -> float:
    if isinstance(value, str) and value.strip().replace(".", "").isdigit():  # 30 is more likely days than seconds
        raise ConfigError(f"retention is {value!r}, with no unit. Say which, as in {value.strip()}d.")
    return seconds(value, "retention")
