"""A task from its claim to its release: run the engine, and decide what its ending means."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from perdure.core import events as e
from perdure.core import transitions
from perdure.core.errors import ConfigError, PerdureError, StoreError, TaskFailed
from perdure.core.state import State
from perdure.core.status import CLAIMABLE, WORKING, Status
from perdure.runtime.calls.failures import AUTOMATIC_RETRIES, PassingFailure, task_backoff_s
from perdure.runtime.log.task_log import Stopped
from perdure.runtime.run import Run
from perdure.runtime.upkeep.deadlines import timed_out
from perdure.tools.failures import describe

Verdict = e.Completed | TaskFailed | None  # None: the engine was stopped, or has let go

_log = logging.getLogger("perdure.task")


async def execute(run: Run) -> None:
    log = run.log
    with _hearing_controls(run), suppress(Stopped):
        while not log.is_lost:
            verdict = None
            if _can_work(run):
                await log.commit(lambda state: transitions.starting(state, run.now()))
                verdict = await _run_engine(run)
            elif run.state.status not in WORKING or run.state.wake_at or run.state.awaits_children or run.is_leaving:
                await run.wait(lambda: _can_work(run) or not _lingers(run))
            await log.commit(partial(_ending, run, verdict), release=lambda: not (_can_work(run) or _lingers(run)))


def _can_work(run: Run) -> bool:
    state = run.state
    is_waiting = state.open_requests or state.awaits_children or (state.wake_at or 0) > run.now()
    return state.status in CLAIMABLE and not (is_waiting or state.pause_requested or run.is_leaving)


def _lingers(run: Run) -> bool:
    """A task is held while a call of it may still act, so that its result is recorded and a cancel waits for it."""
    if run.must_let_go():
        return False
    return bool(run.stragglers) if run.state.status is Status.CANCELLING else any(run.stragglers.values())


async def _run_engine(run: Run) -> Verdict:
    try:
        with _time_limit(run):
            if run.must_stop():
                return None
            return e.Completed(await run.agent.engine_for(run.state.settings).run(run))
    except Stopped:
        return None
    except TaskFailed as failure:
        return failure
    except (StoreError, asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        if isinstance(error, BaseExceptionGroup) and error.subgroup(Stopped):
            return None
        if isinstance(error, ConfigError):
            return TaskFailed("runtime_error", str(error))
        # The message may quote a payload, so it goes to the task's log, and the process's gets only the place.
        _log.error("The engine of task %s raised %s.", run.state.id, _origin(error), extra={"task": run.state.id})
        return TaskFailed("runtime_error", describe(error))
    finally:
        if text := run.log.end_stream():
            run.stage(e.ReplyInterrupted(text))


def _ending(run: Run, verdict: Verdict, state: State) -> Iterator[e.Event]:
    """A recorded cancel stands; then pause goes over failure, and failure over completion."""
    if state.status is Status.CANCELLING:
        if not _lingers(run):
            yield from transitions.cancelled(state, unconfirmed=bool(run.stragglers))
    elif state.status not in WORKING:
        return
    elif state.pause_requested:
        yield e.Paused()
    elif isinstance(verdict, TaskFailed):
        yield e.Failed(verdict.reason, verdict.error)
        if isinstance(verdict, PassingFailure) and state.automatic_retries < AUTOMATIC_RETRIES:
            wait_s = verdict.passes_in_s + task_backoff_s(state.automatic_retries, run.shared.chance)
            yield e.RetryStarted(automatic=True, wake_at=run.now() + wait_s)
    elif verdict is not None and state.queue:
        yield from transitions.delivering(state, answer_has_ended=True)
    elif verdict is not None:
        if state.status is Status.PLANNING:
            yield e.Running()
        yield verdict
    elif run.is_overdue:
        yield timed_out(state)
    elif state.open_requests:
        yield e.WaitingUser()


@contextmanager
def _time_limit(run: Run) -> Iterator[None]:
    timer: asyncio.TimerHandle | None = None

    def check() -> None:
        nonlocal timer
        deadline = run.state.deadline  # it moves if the task has waited for a person meanwhile
        run.is_overdue = deadline is not None and deadline <= run.now()
        if run.is_overdue:
            run.notify()
        elif run.state.settings.timeout is not None:
            timer = asyncio.get_running_loop().call_later(max(deadline - run.now(), 0.001) if deadline else 1, check)

    check()
    try:
        yield
    finally:
        if timer is not None:
            timer.cancel()


@contextmanager
def _hearing_controls(run: Run) -> Iterator[None]:
    log = run.log
    reader: asyncio.Task[None] | None = None

    def is_behind() -> bool:
        return not log.is_lost and (watched.mark.seq > log.state.seq or watched.mark.epoch > log.row.epoch)

    async def read() -> None:
        with suppress(PerdureError):  # the next commit meets the same trouble, and reports it
            while is_behind():
                await log.catch_up()

    def on_move() -> None:
        nonlocal reader
        if is_behind() and (reader is None or reader.done()):
            reader = asyncio.create_task(read())

    with log.store.poller.of(log.row.id) as watched:
        watched.callbacks.append(on_move)
        on_move()
        try:
            yield
        finally:
            watched.callbacks.remove(on_move)
            if reader is not None:
                reader.cancel()


def _origin(error: BaseException) -> str:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return type(error).__name__ + (f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else "")
