"""The orchestrator's own fold of the log: which stage it is in, and what it counts to notice a model that is stuck."""

import zlib
from typing import Self

from msgspec import Struct

from perdure.core import events as e
from perdure.core.engine_state import EngineState
from perdure.core.events import Outcome
from perdure.core.journal import Operation
from perdure.core.state import State

SKIPPED = "Not executed: an earlier action in this turn failed."
WAYS_OUT = ("try again", "skip", "stop")  # what a person may say when the plan is stuck
RECENT_TURNS = 10


class MadeCall(Struct, array_like=True, gc=False):
    tool: str
    arguments: str
    result: int  # a checksum


class RecentTurn(Struct, array_like=True):
    text: str
    calls: dict[str, MadeCall]  # by operation; those that were skipped are left out


class LoopState(EngineState):
    stage: str = "work"  # `modes.py` lists them
    entered: dict[str, int] = {}  # how often each stage has begun
    stage_turns: int = 0
    corrections: int = 0  # in this stage
    bad_outputs: int = 0  # final answers that went back to the model, since they did not fit the output type
    batch: list[str] = []  # the operations of the stage's latest turn
    answer: str | None = None  # the reply that ended the stage, if one has
    is_cut_off: bool = False  # the latest reply hit the output limit
    token_counts: tuple[int, int] = (0, 0)  # of the latest request: as estimated, and as reported

    goal: str | None = None
    criteria: tuple[str, ...] = ()
    step: int = 0  # the latest that started, counted from 1
    is_step_retried: bool = False
    trouble: e.RequestOpened | None = None  # the latest request about a plan that is stuck
    way_out: e.Decision | None = None  # what was decided on it

    recent_turns: list[RecentTurn] = []  # since the last note about a loop
    checksums: list[int] = []  # of the results of those turns, to tell quickly that none is a repeat
    loop_notes: int = 0
    failed_turns: int = 0  # in a row, before the latest

    def _inherited(self) -> Self:
        return type(self)()

    def _apply(self, event: e.Event, task: State) -> None:
        if type(event) is e.ModelReplied:
            self._replied(event, task)
        elif type(event) is e.ToolCallFinished:
            if self.recent_turns and event.operation in self.batch and event.output.text != SKIPPED:
                call, checksum = task.operation(event.operation), zlib.crc32(event.output.text.encode())
                self.recent_turns[-1].calls[call.id] = MadeCall(call.tool, call.arguments, checksum)
                self.checksums.append(checksum)
        elif type(event) is not e.ToolCallStarted:
            self._apply_rare(event, task)

    def _replied(self, reply: e.ModelReplied, task: State) -> None:
        has_failed = self.batch and Outcome.SUCCEEDED not in [task.journal.operations[it].status for it in self.batch]
        self.failed_turns = self.failed_turns + 1 if has_failed else 0
        self.batch = [call.operation for call in reply.calls]
        self.recent_turns.append(RecentTurn(reply.text, {}))
        if len(self.recent_turns) > RECENT_TURNS:
            del self.checksums[: len(self.recent_turns.pop(0).calls)]
        elif len(self.recent_turns) == 1:
            self.checksums = []
        self.is_cut_off = reply.finish == "length"
        self.answer = None if reply.calls or self.is_cut_off else reply.text
        self.token_counts = (reply.estimate, reply.usage.input_tokens)
        self.stage_turns += 1

    def _apply_rare(self, event: e.Event, task: State) -> None:
        match event:
            case e.NoteAdded(kind="loop"):
                self.loop_notes, self.recent_turns = self.loop_notes + 1, []
            case e.NoteAdded(kind="correction"):
                self.corrections, self.answer, self.is_cut_off = self.corrections + 1, None, False
            case e.NoteAdded(kind="output"):
                self.bad_outputs, self.answer, self.recent_turns = self.bad_outputs + 1, None, []
                self.stage_turns -= 1  # an answer in the last turn may be corrected too
            case e.MessageDelivered():
                self.answer = None
                self._renew_allowances()
            case e.Parked(wakes_after=int()):
                self.recent_turns = []  # to look again after a sleep is no loop
            case e.RetryStarted(automatic=False):
                self.corrections = 0
                self._renew_allowances()
                if self.stage == "stopped":  # to retry a plan that was stopped is to try again what had failed
                    self.stage, self.is_step_retried = "between", task.outline.steps[self.step - 1].status == "FAILED"
            case e.StageStarted():
                self._enter(event.stage)
            case e.PlanConfirmed():
                self.goal, self.criteria = event.goal, event.criteria or self.criteria
                self._enter("between")
            case e.StepStarted():
                self.step = event.step
                self._enter("step")
            case e.StepFinished():
                self._enter("between")
            case e.RequestOpened(kind="recovery") if event.options == WAYS_OUT:
                self.trouble, self.way_out = event, None
            case e.RequestSettled() if self.trouble and event.request == self.trouble.request:
                self.way_out = event.decision

    def _enter(self, stage: str) -> None:
        self.stage, self.entered[stage] = stage, self.entered.get(stage, 0) + 1
        self.answer, self.batch, self.recent_turns, self.is_step_retried = None, [], [], False
        self.stage_turns = self.corrections = 0

    def _renew_allowances(self) -> None:
        self.recent_turns = []
        self.stage_turns = self.loop_notes = self.failed_turns = self.bad_outputs = 0


def loop_of(task: State) -> LoopState:
    return task.work.engine  # type: ignore[no-any-return,union-attr]


def batch_of(task: State) -> list[Operation]:
    return list(map(task.journal.operations.__getitem__, loop_of(task).batch))


def is_drafting(task: State) -> bool:
    if task.settings.mode not in ("plan", "spec"):
        return False
    return (loop := loop_of(task)).goal is None or loop.stage in ("draft", "redraft")
