"""How a worker shows that it is alive: a heartbeat from a thread, and locks that die with its process.

The lock file is also held by the guardians of the worker's commands. So a file that exists and is free proves that
the worker and all that it started are gone. Neither a lapsed lease nor a free session lock proves that.
"""

import fcntl
import logging
import os
import threading
from contextlib import suppress

from perdure.core.errors import StoreError
from perdure.store import workers
from perdure.store.dialect import Connection, Dialect, Unavailable
from perdure.store.forks import link_to
from perdure.store.workers import WorkerRow

CHECK_S = 0.4  # how soon a lost connection, and with it the session lock, is restored

_log = logging.getLogger("perdure.worker")
_held: set[int] = set()


def _let_go_in_child() -> None:
    """A tool's forked child must not make a dead worker look alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)


class Presence:
    def __init__(self, dialect: Dialect) -> None:
        self.hold_fds: tuple[int, ...] = ()
        self.beat_at = 0.0  # the time of the latest heartbeat that was stored
        self._dialect = dialect
        self._link = link_to(dialect)
        self._ended = threading.Event()
        self._beating = threading.Lock()

    def begin(self, worker: WorkerRow, heartbeat_s: float) -> None:
        folder = self._dialect.lock_folder
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            fd = os.open(folder / worker.id, os.O_CREAT | os.O_EXCL | os.O_RDONLY, 0o600)
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:
            raise StoreError(f"A worker cannot make its lock file: {error}. Make {folder} writable.") from error
        _held.add(fd)
        self.hold_fds = (fd,)
        threading.Thread(target=self._beat, args=(worker, heartbeat_s), name="perdure-heartbeat", daemon=True).start()

    def end(self, *, is_clean: bool) -> None:
        """Stop the heartbeat. Unless all work has ended (`is_clean`), the lock is kept until the process exits."""
        self._ended.set()
        if self._beating.acquire(timeout=2):  # a heartbeat in flight would recreate the worker's deleted row
            self._beating.release()
        for fd in _held.intersection(self.hold_fds if is_clean else ()):
            _held.remove(fd)
            os.close(fd)

    def is_gone(self, worker: str) -> bool | None:
        """Whether that worker's processes have ended, or None if this host cannot see them."""
        try:
            with open(self._dialect.lock_folder / worker, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            return None
        return True

    def forget(self, worker: str) -> None:
        """Remove the lock file of a worker that is gone."""
        with suppress(OSError):
            os.unlink(self._dialect.lock_folder / worker)

    def _beat(self, worker: WorkerRow, heartbeat_s: float) -> None:
        def beat(connection: Connection, is_overdue: bool) -> None:
            worker.session_lock = connection.hold_session_lock(worker.id)
            now = self._dialect.now()
            if is_overdue or not 0 <= now - self.beat_at < heartbeat_s:
                workers.beat(connection, worker, now)
                self.beat_at = now

        failed = False
        while not self._ended.wait(min(CHECK_S, heartbeat_s / 4) if self.beat_at or failed else 0):
            try:
                with self._beating:
                    self._link.call(beat, failed)
                failed = False
            except (Unavailable, StoreError) as error:
                _log.debug("The heartbeat of worker %s was not stored: %s", worker.id, error)
                failed = True
        self._link.close()
