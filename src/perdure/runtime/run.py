"""One worker's hold on one task, and all that an engine may do with it."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from perdure.core.errors import ConfigError
from perdure.core.events import Event, Parked, RequestKind
from perdure.core.requests import opening
from perdure.core.state import State
from perdure.core.status import WORKING, Status
from perdure.runtime.agent import AgentSpec
from perdure.runtime.calls.failures import Breaker
from perdure.runtime.log.task_log import Decide, Stopped, TaskLog
from perdure.tools.tool import Tool

T = TypeVar("T")


@dataclass(slots=True)
class Shared:
    """What the runs of one worker have in common."""

    chance: random.Random
    hold_fds: tuple[int, ...] = ()
    breakers: defaultdict[object, Breaker] = field(default_factory=lambda: defaultdict(Breaker))


class Run:
    def __init__(self, log: TaskLog, agent: AgentSpec, shared: Shared) -> None:
        self.log = log
        self.agent = agent
        self.shared = shared
        self.now = log.store.now
        self.stage = log.stage
        self.stream = log.stream
        self.folder = Path(log.state.settings.folder or ".").absolute()
        self.is_leaving = False  # the worker wants the task off its hands
        self.is_evicted = False  # and can wait no longer
        self.is_overdue = False
        self.stragglers: dict[asyncio.Future[Any], bool] = {}  # work that outlived its call: whether it may act
        self._loop = asyncio.get_running_loop()
        self._checks: list[Callable[[], None]] = []
        self._tools: dict[str, Tool] | None = None
        log.on_news = self.notify

    @property
    def state(self) -> State:
        """Read this anew after every await: a control's write can replace it, with all that is in it."""
        return self.log.state

    def must_let_go(self) -> bool:
        return self.log.is_lost or self.is_evicted

    def must_abort(self) -> bool:
        """Whether even a running tool is to be interrupted."""
        return self.log.is_lost or self.is_evicted or self.is_overdue or self.log.state.status is Status.CANCELLING

    def must_stop(self) -> bool:
        """Whether nothing more may start."""
        state = self.log.state
        return self.must_abort() or self.is_leaving or state.pause_requested or state.status not in WORKING

    async def tools(self) -> dict[str, Tool]:
        """Those that the snapshot names and the code still has."""
        if self._tools is None:
            settings, agent, found = self.state.settings, self.agent, dict[str, Tool]()
            for toolset in (agent.toolsets[name] for name in settings.toolsets if name in agent.toolsets):
                for tool in await self.interruptibly(partial(toolset.tools, self.shared.hold_fds)):
                    if found.setdefault(tool.name, tool) is not tool or tool.name in agent.tools:
                        raise ConfigError(f"Two tools are named {tool.name}. Give {toolset.name} a prefix, and retry.")
            self._tools = found | {name: agent.tools[name] for name in settings.tools if name in agent.tools}
        return self._tools

    async def record(self, *facts: Event) -> None:
        """Store what has happened, whatever else has."""
        self.stage(*facts)
        await self.log.commit()

    async def decide(self, decide: Decide) -> None:
        """Store a decision, unless a stop was recorded first: then raise Stopped."""

        def unless_stopped(state: State) -> Iterable[Event]:
            if self.must_stop():
                raise Stopped
            return decide(state)

        await self.log.commit(unless_stopped)

    def ask(self, kind: RequestKind, text: str, **fields: Any) -> NoReturn:
        """Let go of the task until a person has decided. The engine then finds the decision in the state."""
        self.stage(opening(self.state, self.now(), kind, text, **fields))
        raise Stopped

    def park(self, wake_at: float, why: str, wakes_after: int | None = None) -> NoReturn:
        """Let go of the task until then."""
        self.stage(Parked(wake_at, why, wakes_after))
        raise Stopped

    async def interruptibly(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Do work that may be dropped at any point, as it is when the task must stop."""
        if self.log.pending:
            await self.log.commit()
        if self.must_stop():
            raise Stopped

        def check() -> None:
            if self.must_stop() and not stop.expired():
                stop.reschedule(0)

        try:
            async with asyncio.timeout(None) as stop:
                self._checks.append(check)
                try:
                    return await start()
                finally:
                    self._checks.remove(check)
        except TimeoutError:
            if stop.expired():
                raise Stopped from None
            raise

    async def sleep(self, seconds: float) -> None:
        await self.interruptibly(lambda: asyncio.sleep(seconds))

    async def wait(
        self, until: Callable[[], object], work: asyncio.Future[Any] | None = None, timeout_s: float | None = None
    ) -> None:
        """Return when the condition holds, the work is done or the time is up."""
        woken = self._loop.create_future()

        def wake(_: object = None) -> None:
            if not woken.done():
                woken.set_result(None)

        def check() -> None:
            if until():
                wake()

        check()
        timer = None if timeout_s is None else self._loop.call_later(timeout_s, wake)
        self._checks.append(check)
        if work is not None:
            work.add_done_callback(wake)
        try:
            await woken
        finally:
            self._checks.remove(check)
            if timer is not None:
                timer.cancel()
            if work is not None:
                work.remove_done_callback(wake)

    def adopt(self, straggler: asyncio.Future[Any], may_act: bool) -> None:
        def ended(_: object) -> None:
            del self.stragglers[straggler]
            if not straggler.cancelled():
                straggler.exception()  # whoever cared has recorded it
            self.notify()

        self.stragglers[straggler] = may_act
        straggler.add_done_callback(ended)

    def leave(self, grace_s: float) -> None:
        def evict() -> None:
            self.is_evicted = True
            self.notify()

        self.is_leaving = True
        self._loop.call_later(grace_s, evict)
        self.notify()

    def notify(self) -> None:
        for check in self._checks:
            check()
