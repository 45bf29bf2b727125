"""What to do about a failure: how long to back off, when to stop calling, and which move comes next."""

import random
from dataclasses import dataclass
from typing import Literal

from perdure.core.errors import TaskFailed
from perdure.models.protocol import ModelError

CALL_RETRIES = 2
AUTOMATIC_RETRIES = 3
MAX_RETRY_AFTER_S = 60  # a longer wait is not worth a slot

_OPEN_AFTER = 5
_FIRST_PROBE_S, _LAST_PROBE_S = 15.0, 120.0

Move = Literal["retry", "park", "fallback", "compact", "fail"]


class PassingFailure(TaskFailed):
    """Its cause may pass, so the task is retried by itself."""

    def __init__(self, reason: str, error: str, passes_in_s: float = 0) -> None:
        super().__init__(reason, error)
        self.passes_in_s = passes_in_s


def backoff_s(attempt: int, chance: random.Random) -> float:
    """Full jitter, so that tasks which failed together do not come back together."""
    return chance.uniform(0, min(8, 0.5 * 2**attempt))


def task_backoff_s(retries: int, chance: random.Random) -> float:
    return chance.uniform(1, 2) * 4.0**retries


def after_model_failure(error: ModelError, attempt: int, has_fallback: bool) -> Move:
    if error.kind == "overflow":
        return "compact"
    if error.kind == "transient" and (error.retry_after_s or 0) > MAX_RETRY_AFTER_S:
        return "park"
    if error.kind == "transient" and attempt < CALL_RETRIES:
        return "retry"
    return "fallback" if has_fallback else "fail"


@dataclass(slots=True)
class Breaker:
    """Spares a tool or a model that keeps failing. Each process has its own."""

    failures: int = 0  # transient ones, in a row
    probe_at: float = 0
    _pause_s: float = _FIRST_PROBE_S
    _is_probing: bool = False

    @property
    def is_open(self) -> bool:
        return self.failures >= _OPEN_AFTER

    def admits(self, now: float) -> bool:
        if not self.is_open:
            return True
        if now < self.probe_at:
            return False
        self._is_probing, self.probe_at = True, now + self._pause_s  # one probe, even if it never reports
        return True

    def report(self, now: float, *, failed: bool) -> None:
        if not failed:
            self.failures, self._pause_s = 0, _FIRST_PROBE_S
        else:
            self.failures += 1
            if self._is_probing:
                self._pause_s = min(2 * self._pause_s, _LAST_PROBE_S)
            if self._is_probing or self.failures == _OPEN_AFTER:
                self.probe_at = now + self._pause_s
        self._is_probing = False
