"""The orchestrator's loop. Every decision is made anew from the folded log, so it goes on from wherever that ends."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from perdure.core.errors import TaskFailed
from perdure.core.events import Event, NoteAdded
from perdure.core.state import State
from perdure.core.transitions import delivering
from perdure.engines.orchestrator import circles, compaction, modes
from perdure.engines.orchestrator.batches import run_batch
from perdure.engines.orchestrator.offer import Offer
from perdure.engines.orchestrator.state import LoopState
from perdure.runtime.port import ATTEMPTS, BadOutput, BuiltInRun, Overflow

MAX_OVERFLOWS = 4  # of one request, each answered by a harder compaction


class Orchestrator:
    name = "orchestrator"
    state = LoopState

    def options(self) -> dict[str, Any]:
        return {}

    async def run(self, run: BuiltInRun[LoopState]) -> Any:
        tools, guide = await run.tools(), await run.toolset_instructions()
        schema = run.output.schema if run.output else run.task.settings.output  # the code's type is the judge
        offer = Offer(run.task.settings, tools, run.delegates(), guide, schema)
        while True:
            if run.task.waits.open_requests:
                await run.wait_for_people()
            if run.task.journal.open:
                await run_batch(run, offer)
            await run.decide(partial(_between_turns, run.now(), offer))
            if run.task.waits.open_requests:
                continue
            if run.own.answer is not None:
                try:
                    return run.output.answer_as_json(run.own.answer) if run.output else run.own.answer
                except BadOutput as error:
                    _correct(run, error)
            modes.check(run.task)
            circles.check(run.task, offer.polling)
            await _take_turn(run, offer)


def _correct(run: BuiltInRun[LoopState], error: BadOutput) -> None:
    if run.own.bad_outputs >= ATTEMPTS - 1:
        raise TaskFailed("bad_output", f"The model's answer did not fit its type in {ATTEMPTS} tries: {error}.")
    run.report(NoteAdded("output", error.correction))


def _between_turns(now: float, offer: Offer, task: State) -> Iterator[Event]:
    yield from modes.advancing(task, now)
    yield from delivering(task, answer_has_ended=False)
    yield from circles.warning(task, offer.polling)
    yield from compaction.warning(task)


async def _take_turn(run: BuiltInRun[LoopState], offer: Offer) -> None:
    for overflows in range(MAX_OVERFLOWS + 1):
        if overflows or compaction.is_due(run.task, offer.tokens):
            await compaction.make_room(run, offer.tokens, has_overflowed=overflows > 0)
        conversation = run.task.conversation
        request = run.request(
            offer.instructions, conversation.messages, offer.specs, conversation.tokens + offer.tokens
        )
        try:
            await run.reply_to(request, is_turn=True)
            return
        except Overflow:
            if overflows == MAX_OVERFLOWS:
                raise
