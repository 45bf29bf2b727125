"""Getting an answer from providers that may be failing: quick retries, the fallback, and waiting out an outage.

A task that waits holds no worker. It wakes by its own timer, and asks only if the breaker lets it, so one request finds
the recovery and the other tasks follow, spread out in time.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from perdure.core import events as e
from perdure.core.errors import TaskFailed
from perdure.core.views import iso
from perdure.models.protocol import ModelError
from perdure.runtime.failures import CALL_RETRIES, Breaker, PassingFailure, backoff_s, outage_spread_s
from perdure.runtime.hold import Hold

T = TypeVar("T")

MAX_HELD_S = 5  # a longer Retry-After is not worth a worker's slot
MAX_PARK_S = 7 * 86400
_DOWN = ("transient", "unreachable")


class Overflow(TaskFailed):
    """The provider found the request too long. An engine that can shorten it catches this."""


@dataclass(slots=True)
class Source(Generic[T]):
    name: str
    breaker: Breaker
    ask: Callable[[], Awaitable[T]]  # one attempt, which raises ModelError
    retries: int = CALL_RETRIES


@dataclass(slots=True)
class _Setback:
    source: str
    error: ModelError | None  # None if the breaker let no request through
    is_outage: bool
    not_before: float

    def __str__(self) -> str:
        return str(self.error or f"{self.source} keeps failing, so its circuit is open.")


async def first_answer(hold: Hold, sources: Sequence[Source[T]]) -> T:
    """From the first source that gives one. Raises TaskFailed when none will, or the outage has lasted too long."""
    while True:
        outages: list[_Setback] = []
        for source in sources:
            has_next = source is not sources[-1]
            if not isinstance(answer := await _ask(hold, source, source is sources[0], has_next), _Setback):
                return answer
            setback: _Setback = answer
            error, outage = setback.error, hold.state.lifecycle.outage
            if setback.is_outage:
                outages.append(setback)
            if error and error.kind == "overflow":
                hold.add(e.FailureHandled(source.name, str(error), "compact"))
                raise Overflow("model_error", str(error)) from error
            # A provider that names a time to come back is taken at its word, once, before the fallback is paid for.
            if not has_next or (setback.is_outage and error and _names_a_wait(error) and outage is None):
                break
            hold.add(e.FailureHandled(source.name, str(setback), "fallback"))
        if not outages:
            hold.add(e.FailureHandled(setback.source, str(setback), "fail"))
            raise _failure(setback.error) from setback.error
        if not setback.is_outage:  # the fallback is of no use, but the model itself may come back
            hold.add(e.Warned("fallback_failed", f"The fallback model failed: {setback}"))
        await _wait_out(hold, min(outages, key=lambda it: it.not_before))


async def _ask(hold: Hold, source: Source[T], is_first: bool, has_next: bool) -> T | _Setback:
    breaker, error, state = source.breaker, None, hold.state
    is_waiting = state.lifecycle.outage is not None
    has_answered_task = is_waiting or (is_first and state.journal.replies > 0)
    for attempt in range(1 if is_waiting else source.retries + 1):
        # A host that has never answered is not waited for, so the task needs a cause of its own to fail with.
        must_try = not (has_next or has_answered_task or breaker.has_answered)
        if not (must_try or hold.state.waits.retried_at > breaker.failed_at or breaker.admits(hold.now())):
            break
        if error is not None:
            hold.add(e.FailureHandled(source.name, str(error), "retry"))
            await hold.back_off((error.retry_after_s or 0) + backoff_s(attempt - 1, hold.shared.chance))
        try:
            answer = await source.ask()
        except ModelError as raised:
            error = raised
            breaker.has_answered |= error.kind != "unreachable"
            breaker.report(hold.now(), failed=error.kind in _DOWN, retry_after_s=error.retry_after_s)
            if error.kind not in (*_DOWN, "garbled") or _names_a_wait(error):
                break
        else:
            breaker.has_answered = True
            breaker.report(hold.now(), failed=False)
            return answer
    is_outage = (error is None or error.kind in _DOWN) and (has_answered_task or breaker.has_answered)
    named = hold.now() + min((error and error.retry_after_s) or 0, MAX_PARK_S)
    return _Setback(source.name, error, is_outage, max(named, breaker.shut_until))


def _names_a_wait(error: ModelError) -> bool:
    return (error.retry_after_s or 0) > MAX_HELD_S


async def _wait_out(hold: Hold, setback: _Setback) -> None:
    now, outage = hold.now(), hold.state.lifecycle.outage
    since = outage.since if outage else now
    end = since + hold.state.settings.outage_timeout
    if outage and now >= end:
        cause = setback.error or outage.cause
        hold.add(e.FailureHandled(setback.source, str(setback), "fail"))
        text = f"{cause} The task had waited for it since {iso(since)} (outage_timeout)."
        raise TaskFailed("model_error" if setback.error else "circuit_open", text)
    if setback.error or not outage:
        hold.add(e.FailureHandled(setback.source, str(setback), "park"))
    until = setback.not_before + outage_spread_s(now - since, hold.shared.chance)
    if not (setback.error and _names_a_wait(setback.error)):
        until = min(until, end)
    await hold.wait_for(e.Wait("time", until=until, name=setback.source, since=now))


def _failure(error: ModelError | None) -> TaskFailed:
    assert error is not None  # the last source is always asked, unless it is waited for
    if error.kind == "garbled":
        return PassingFailure("model_error", str(error))
    advice = " It has never answered this worker: check the address, and retry." if error.kind == "unreachable" else ""
    return TaskFailed("quota" if error.kind == "quota" else "model_error", f"{error}{advice}")
