"""Writes what a program does into the task's log, and holds its calls until they may start."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from perdure.core import events as e
from perdure.core.effects import Effect
from perdure.core.errors import ConfigError
from perdure.core.events import Outcome
from perdure.core.messages import Usage
from perdure.core.operations import Operation, given_up
from perdure.core.requests import opening
from perdure.core.state import State
from perdure.core.status import WORKING
from perdure.core.text import one_line
from perdure.models import prices
from perdure.runtime.calls import admission
from perdure.runtime.calls.actions import answer_in
from perdure.runtime.calls.invocation import succeeded
from perdure.runtime.calls.replies import check_budget
from perdure.runtime.run import Run
from perdure.tools.failures import ToolError
from perdure.tools.tool import MAX_NAME


class Journal:
    """It lasts as long as one process of the program."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._calls: dict[str, tuple[str, Effect]] = {}  # by the program's id: the operation
        self._open: set[str] = set()
        self._left = [operation.id for operation in _undecided(run.state)]  # by an earlier process
        self._applied: set[str] = set()  # requests: a decision counts once
        self._pricers: dict[str, prices.Pricer | None] = {}

    @property
    def is_acting(self) -> bool:
        self._open = {call for call in self._open if self.operation(call).output is None}
        return any(
            it.status is Outcome.RUNNING and it.effect is Effect.UNSAFE for it in map(self.operation, self._open)
        )

    def __contains__(self, call: str) -> bool:
        return call in self._calls

    def operation(self, call: str) -> Operation:
        return self._run.state.operations[self._calls[call][0]]

    def add(self, call: str, tool: str, arguments: object, effect: Effect) -> None:
        """An identical call that an earlier process left waiting is this one, so a decision on it holds."""
        if call in self._calls:
            return
        state, text = self._run.state, json.dumps(arguments, ensure_ascii=False, sort_keys=True)
        tool = re.sub(r"[^\w-]", "_", tool, flags=re.ASCII)[:MAX_NAME] or "_"
        name = next((it for it in self._left if (state.find(it).tool, state.find(it).arguments) == (tool, text)), None)
        if name is None:
            self._run.stage(e.ToolCallAdded(e.Call(name := state.operation_id(), call, tool, text)))
        else:
            self._left.remove(name)
        self._calls[call] = name, effect
        self._open.add(call)

    def started(self, call: str) -> None:
        """For a call that began without asking."""
        self._run.stage(*self._starting(call))

    def finished(self, call: str, output: str, *, is_error: bool) -> None:
        if call in self._calls and self.operation(call).output is None:
            result = succeeded(self.operation(call).id, output)
            self._run.stage(e.ToolCallFinished(result.operation, Outcome.FAILED, result.output) if is_error else result)

    async def admit(self, call: str, question: str | None = None, shown: Any = None) -> str | None:
        """Return when the call is recorded as RUNNING, or say why it must not run. A `question` asks for approval."""
        run, operation = self._run, self.operation(call)
        check_budget(run.state)
        while isinstance(
            found := admission.obstacle_as_recorded(run.state, run.now(), self.operation(call)), e.RequestOpened
        ):
            await self._decided(found)
        if found is None and question is not None and not run.state.settings.auto_approve:
            decision = await self._ask(call, "approval", question, shown)
            found = None if decision.decision == "approve" else admission.refused(operation, decision)
        if found is not None:
            await run.record(found)
            return found.output
        while self.operation(call).status is Outcome.NOT_STARTED:
            await run.wait(lambda: not run.must_stop())
            await run.log.commit(lambda _: () if run.must_stop() else self._starting(call))
        await run.log.commit()
        return None

    async def answer(self, call: str, question: str, options: Sequence[str]) -> str:
        shown = {"question": question, "options": list(options)}
        try:
            return answer_in(await self._ask(call, "question", question, shown, tuple(options)))
        except ToolError as refusal:
            return str(refusal)

    def ask_meanwhile(self, question: str, options: Sequence[str]) -> None:
        """The program goes on, and the user's next message is the answer."""
        run = self._run
        run.stage(opening(run.state, run.now(), "question", question, options=tuple(options), is_async=True))

    def said(self, text: str) -> None:
        self._run.log.end_stream()
        self._run.stage(e.ModelReplied(text))

    async def used(self, model: str, provider: str, tokens: prices.Tokens) -> Usage:
        if model not in self._pricers:
            self._pricers[model] = await asyncio.to_thread(prices.listed, model, provider, None)
        pricer = self._pricers[model]
        if pricer is None and self._run.state.settings.max_cost_usd is not None:
            raise ConfigError(f"The task has max_cost_usd, but the price of {model} is unknown. Use max_total_tokens.")
        usage = Usage(tokens.input_tokens, tokens.output_tokens, pricer and pricer(tokens))
        self._run.stage(e.UsageAdded(usage))
        return usage

    def _starting(self, call: str) -> Iterator[e.Event]:
        if self.operation(call).status is Outcome.NOT_STARTED:
            yield e.ToolCallStarted(*self._calls[call])

    async def _ask(
        self, call: str, kind: e.RequestKind, text: str, shown: Any, options: tuple[str, ...] = ()
    ) -> e.RequestSettled:
        run, operation = self._run, self.operation(call)
        same = (it for it in operation.requests if (it.opened.kind, it.opened.arguments) == (kind, shown))
        kept = next((it.settled for it in same if it.settled and it.opened.request not in self._applied), None)
        decision = kept or await self._decided(
            opening(run.state, run.now(), kind, text, options=options, operation=operation.id, arguments=shown)
        )
        self._applied.add(decision.request)
        return decision

    async def _decided(self, request: e.RequestOpened) -> e.RequestSettled:
        run = self._run
        await run.record(request)
        await run.wait(lambda: run.state.requests[request.request].settled and run.state.status in WORKING)
        settled = run.state.requests[request.request].settled
        assert settled is not None
        return settled


def cut_off(state: State, cause: str, *, ended: bool) -> Iterator[e.Event]:
    """Nothing can be asked of a call whose program has gone."""
    for operation in [it for it in state.operations.values() if it.status is Outcome.RUNNING]:
        if operation.interruption is None:
            yield e.ToolCallInterrupted(operation.id, cause, ended)
        yield given_up(operation, operation.interruption.cause if operation.interruption else cause)


def dropped(state: State) -> Iterator[e.Event]:
    """At the end of an answer, an approval that was not used lapses."""
    for operation in _undecided(state):
        yield e.ToolCallFinished(operation.id, Outcome.FAILED, "Not executed: the program did not ask for it again.")


def decisions(state: State) -> Iterator[str]:
    """What people decided while no program was there to hear it."""
    for operation in _undecided(state):
        yield f"This call did not run: {operation.tool}({one_line(operation.arguments, 2000)})"
        for request in operation.requests:
            if settled := request.settled:
                ways = {"approve": "It is approved: make exactly the same call again.", "answer": "The answer:"}
                how = ways.get(settled.decision, f"A person's decision: {settled.decision.replace('_', ' ')}.")
                yield f"{request.opened.text} {how} {settled.text or ''}"


def _undecided(state: State) -> list[Operation]:
    return [operation for operation in state.operations.values() if operation.status is Outcome.NOT_STARTED]
