"""One process of a program: JSON lines both ways, until it has answered or the task must stop."""

import asyncio
import json
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any, ClassVar

from perdure.core import events as e
from perdure.core.engine_state import EngineState
from perdure.core.errors import TaskFailed
from perdure.core.secrets import mask
from perdure.core.shapes import Json
from perdure.core.state import State
from perdure.core.status import Status
from perdure.core.transitions import delivering
from perdure.process.output import Output, ending
from perdure.process.supervisor import MAX_LINE_BYTES, Process, supervised
from perdure.runtime.port import BuiltInRun

SILENT_S = 60
TICK_S = 0.1
EXIT_S = 2  # for a program that has been told to go, before it is made to
FINISH_S = 60  # for a running call, once the task is to pause
SESSION_LOST = " The session is on another machine's disk, or was deleted. Retry the task where it began."
_WITHHELD = ("PERDURE_DB", "PERDURE_TOKEN", "CLAUDECODE")  # the last tells Claude Code that it runs inside another


class Session(EngineState):
    """What a task remembers of its program from one of the program's processes to the next."""

    session: str | None = None  # the program's own id for the session
    owner: str | None = None  # the task that began the session; a follow-up works on a copy
    told: int = 0  # how many messages of the conversation the program has received
    spent: tuple[int, int, float | None] = (0, 0, None)  # input tokens, output tokens and dollars, as in `Usage`
    answer: str | None = None


class Talk(ABC):
    title: ClassVar[str]
    install_advice: ClassVar[str]

    def __init__(self, run: BuiltInRun[Session]) -> None:
        self.run = run
        self.options = run.task.settings.engine_options
        self.calls = run.reported_calls()
        # A session that was never heard from may not exist, and has done nothing.
        self.session: str | None = run.state.session if run.state.told else None
        self.is_inherited = self.session is not None and run.state.owner != run.task.id
        self.told: int = run.state.told
        self._has_spoken = False
        self._hung_up_at = math.inf
        self._aside: set[asyncio.Task[None]] = set()
        self._process: Process

    @abstractmethod
    async def command(self) -> tuple[list[str], Mapping[str, str]]:
        """Its arguments, and the variables to add."""

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    async def hear(self, message: Json, size: int) -> None: ...

    @abstractmethod
    def interrupt(self) -> None: ...

    @abstractmethod
    def verdict(self) -> str:
        """The answer, once the program has gone. Raises TaskFailed."""

    @property
    def has_background_work(self) -> bool:
        return False

    async def hold(self) -> str:
        run, errors = self.run, Output(4000)
        words, variables = await self.command()
        argv = [*self.options["command"], *words]
        env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        try:
            async with AsyncExitStack() as stack:
                try:
                    self._process = process = await stack.enter_async_context(
                        supervised(
                            argv,
                            cwd=run.folder,
                            env=env | dict(variables),
                            stdin=True,
                            holds_stdin=True,
                            hold_fds=self.calls.hold_fds,
                        )
                    )
                except OSError as error:
                    advice = (
                        self.install_advice if run.folder.is_dir() else "Make its folder on this machine, and retry."
                    )
                    raise failure(f"{self.title} cannot be started: {error}. {advice}") from error
                draining = asyncio.create_task(errors.read(process.stderr))
                await self._attend()
            await draining
            return self.verdict()
        except TaskFailed as failed:
            tail = mask(re.sub(r"\x1b\[[\d;]*m", "", str(errors))).strip()[-1500:]
            raise TaskFailed(failed.reason, failed.error + f" Its standard error ends: {tail}" * bool(tail)) from None
        finally:
            self.calls.cut_off(f"{self.title} was ended while it ran", ended=True)

    def send(self, message: Json) -> None:
        if self._hung_up_at == math.inf and not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def hang_up(self) -> None:
        self._hung_up_at = min(self._hung_up_at, time.monotonic())
        with suppress(OSError):
            self._process.stdin.write_eof()

    def aside(self, work: Coroutine[Any, Any, None]) -> None:
        """For an answer that may have to wait for a person, while the program goes on talking."""
        self._aside.add(asyncio.create_task(work))

    def news(self) -> str:
        """What the program has not been sent yet."""
        entries = self.run.task.conversation.entries
        fresh, self.told = entries[self.told :], len(entries)
        return "\n\n".join(entry.message.text for entry in fresh if entry.kind in ("user", "note"))

    async def steering(self) -> str:
        await self.calls.commit(lambda state: delivering(state, answer_has_ended=False))
        return self.news()

    def confirm(self) -> None:
        """The program has shown that it has all that it was sent."""
        if self.run.state.told != self.told:
            self.run.report(e.EngineNoted({"told": self.told}))

    def record_session(self) -> None:
        self.run.report(e.EngineNoted({"session": self.session, "owner": self.run.task.id}))

    def ended_early(self) -> TaskFailed:
        return failure(f"{self.title} ended with no result ({ending(self._process.returncode or 0)}).")

    async def _attend(self) -> None:
        run, clock = self.run, time.monotonic
        self.open()
        reading, began, working_at = asyncio.create_task(self._read()), clock(), clock()
        try:
            while not reading.done():
                await self.calls.until(self.calls.must_abort, reading, TICK_S)
                for done in [work for work in self._aside if work.done()]:
                    self._aside.remove(done)
                    done.result()
                await self.calls.commit(self._waiting)
                working_at = working_at if self._must_leave() else clock()
                if self.calls.must_abort() or (
                    self._must_leave() and not (self.calls.is_acting and clock() - working_at < FINISH_S)
                ):
                    self.calls.stop()
                if clock() - self._hung_up_at > EXIT_S:  # it waits for a command that it left in the background
                    return
                if not self._has_spoken and clock() - began > SILENT_S:
                    raise failure(
                        f"{self.title} said nothing for {SILENT_S} s. Run it by hand, to see what it waits for."
                    )
                if clock() - began > self.options["timeout"]:
                    raise TaskFailed("timeout", f"{self.title} ran past its timeout of {self.options['timeout']:g} s.")
            reading.result()
        finally:
            for work in (reading, *self._aside):
                work.cancel()
            await asyncio.gather(reading, *self._aside, return_exceptions=True)
            if is_cancelled := run.task.status is Status.CANCELLING:
                self.interrupt()
            if is_cancelled or not reading.cancelled():
                self.hang_up()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._process.wait(), EXIT_S)

    def _must_leave(self) -> bool:
        run, state = self.run, self.run.task
        if state.status is not Status.WAITING_USER:
            return self.calls.must_stop()
        has_waited = run.now() - state.lifecycle.status_since > self.options["patience"]
        return self.calls.is_leaving or (has_waited and not self.has_background_work)

    def _waiting(self, state: State) -> Iterator[e.Event]:
        kinds = {request.opened.is_async for request in state.waits.unanswered()}
        if kinds == {False} and not self.calls.is_acting and not self.calls.must_stop():
            yield e.WaitingUser()

    async def _read(self) -> None:
        while True:
            try:
                line = await self._process.stdout.readline()
            except ValueError:
                raise failure(
                    f"{self.title} sent a message of over {MAX_LINE_BYTES:,} bytes, the fixed limit."
                ) from None
            if not line:
                return
            try:
                message = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(message, dict):
                self._has_spoken = True
                with suppress(KeyError, TypeError, AttributeError):  # a known type in a shape that we do not know
                    await self.hear(message, len(line))
                await self.calls.commit()


def failure(text: str) -> TaskFailed:
    return TaskFailed("runtime_error", text)
