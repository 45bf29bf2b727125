"""The part of a task's state that an engine fills in for viewers: the steps of its plan, and its warnings.

It is here and not in an engine because `show` must give it in a process that has no agents.
"""

from msgspec import Struct

from perdure.core import events as e


class PlanStep(Struct, gc=False):
    title: str
    status: e.StepStatus = "PENDING"


class Outline(Struct, omit_defaults=True):
    steps: list[PlanStep] = []
    running: int | None = None  # the step that is being worked on, counted from 1
    warnings: dict[str, str] = {}  # by their codes

    def apply(self, event: e.Event) -> None:
        match event:
            case e.PlanConfirmed():
                for step in self.steps:
                    if step.status == "PENDING":
                        step.status = "SKIPPED"
                self.steps += map(PlanStep, event.steps)
            case e.StepStarted():
                self.steps[event.step - 1].status, self.running = "RUNNING", event.step
            case e.StepFinished():
                self.steps[event.step - 1].status, self.running = event.outcome, None
            case e.Warned():
                self.warnings[event.code] = event.text
