"""The part of a task's state that has its status, how it ended, and how often it restarted."""

from typing import Any

from msgspec import Struct

from perdure.core import events as e
from perdure.core.codec import BadLog
from perdure.core.status import ENDED, WORKING, Status, allows

ON_THE_CLOCK = WORKING | {Status.RETRYING}  # the statuses whose time counts against a task's `timeout`


class Outage(Struct, frozen=True, gc=False):
    """The task's model is failing, and the task waits for it."""

    since: float
    cause: str


class Lifecycle(Struct, omit_defaults=True):
    status_since: float
    start_at: float | None = None
    status: Status = Status.PENDING
    worked_s: float = 0  # up to `status_since`
    pause_requested: bool = False
    paused_by: str | None = None  # who last asked for a pause: a person, or the parent task
    result: Any = None
    failure: e.Failed | None = None
    retries: int = 0  # by a person
    automatic_retries: int = 0  # in a row
    recoveries: int = 0
    crashes: int = 0  # since the task last made progress
    outage: Outage | None = None

    def deadline(self, timeout_s: float | None) -> float | None:
        """When the task's time is up, if its clock is running."""
        if timeout_s is None or self.status not in ON_THE_CLOCK:
            return None
        return self._clock_since + timeout_s - self.worked_s

    def move(self, status: Status, at: float) -> None:
        if not allows(self.status, status):
            raise BadLog(f"a task cannot go from {self.status} to {status}")
        if self.status in ON_THE_CLOCK:
            self.worked_s += max(at - self._clock_since, 0)
        self.status, self.status_since = status, at
        if status not in WORKING and status is not Status.RECOVERING:
            self.pause_requested = False
        if status in (*ENDED, Status.PAUSED):
            self.outage = None

    def apply(self, event: e.Event, at: float) -> None:
        if type(event) is e.ModelReplied:
            self.crashes, self.automatic_retries, self.outage = 0, 0, None
        elif type(event) is e.ToolCallFinished:
            if event.outcome is not e.Outcome.UNKNOWN and not event.late:
                self.crashes = 0
        elif type(event) is e.PauseRequested:
            self.pause_requested, self.paused_by = True, event.by
        elif type(event) is e.Completed:
            self.result = event.result
        elif type(event) is e.Failed:
            self.failure = event
        elif type(event) is e.Recovered:
            self.recoveries += 1
            self.crashes += 1
        elif type(event) is e.RetryStarted:
            self._retry(event)
        elif type(event) is e.FailureHandled and event.move == "park":
            self.outage = Outage(self.outage.since if self.outage else at, event.error)
            self.crashes = 0  # an outage may outlast many deploys, and a task that gets this far crashes no worker
        elif type(event) is e.SettingsChanged:
            self.outage = None

    def begin_clock(self, at: float) -> None:
        """The time for which a task was queued in its thread does not count, even if it was resumed meanwhile."""
        self.worked_s, self.start_at = 0, max(self.start_at or 0, at)

    def _retry(self, event: e.RetryStarted) -> None:
        self.failure = None
        if event.automatic:
            self.automatic_retries += 1
        else:  # a person's retry renews every allowance but tokens and money, or the task would fail again at once
            self.retries += 1
            self.automatic_retries = self.crashes = 0
            self.worked_s = 0

    @property
    def _clock_since(self) -> float:
        """A task that is resumed before its start time is RUNNING, but has not begun."""
        return max(self.status_since, self.start_at or 0)
