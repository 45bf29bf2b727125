"""The real runtime, on a scratch store whose clock can be moved on."""

import time
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from perdure.api.agent import Agent
from perdure.api.blocking import BlockingRuntime
from perdure.api.runtime import node_of
from perdure.core.durations import MAX_S, Duration, seconds
from perdure.core.errors import ConfigError
from perdure.store import workers
from perdure.store.sqlite import SQLite


class _Skipping(SQLite):
    skipped_s = 0.0

    def now(self) -> float:
        return time.time() + self.skipped_s


class SimulatedRuntime(BlockingRuntime):
    """A `BlockingRuntime` whose store is deleted when it closes."""

    def __init__(self, agents: Iterable[Agent] = (), **options: Any) -> None:
        if given := sorted(options.keys() & {"db", "worker", "lease"}):
            raise ConfigError(f"A SimulatedRuntime has its own store and worker, so it takes no {given[0]}.")
        self._folder = TemporaryDirectory(prefix="perdure-", ignore_cleanup_errors=True)
        self._clock = _Skipping(Path(self._folder.name, "perdure.db"))
        db: Any = self._clock
        super().__init__(agents, db=db, lease=MAX_S, **options)  # or its worker would look lost after a skip

    def close(self) -> None:
        super().close()
        self._folder.cleanup()

    def skip(self, duration: Duration) -> None:
        """Move the clock on, and return when the work that fell due is done. Each piece is done at its own time."""
        clock, store, length_s = self._clock, node_of(self._target).store, seconds(duration, "duration")
        self.idle()
        end = clock.skipped_s + length_s
        while clock.skipped_s < end:
            due = self._wait(lambda: store.read(workers.next_due, clock.now()))
            clock.skipped_s = end if due is None else min(max(due - time.time(), clock.skipped_s), end)
            self.idle()
