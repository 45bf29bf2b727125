"""The orchestrator's loop. Every decision is made anew from the folded log, so it goes on from wherever that ends."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from perdure.core.errors import TaskFailed
from perdure.core.events import Event, NoteAdded
from perdure.core.state import State
from perdure.core.text import tokens_in
from perdure.core.transitions import delivering
from perdure.engines.orchestrator import circles, compaction, modes
from perdure.engines.orchestrator.batches import run_batch
from perdure.engines.orchestrator.offer import Offers
from perdure.engines.orchestrator.state import LoopState
from perdure.runtime.port import ATTEMPTS, BadOutput, BuiltInRun, Overflow

MAX_OVERFLOWS = 4  # of one request, each answered by a harder compaction


class Orchestrator:
    name = "orchestrator"
    state = LoopState

    def options(self) -> dict[str, Any]:
        return {}

    async def run(self, run: BuiltInRun[LoopState]) -> Any:
        offers = Offers(run, await run.tools())
        guide = await run.toolset_instructions()
        while True:
            if run.task.waits.open_requests:
                await run.wait_for_people()
            if run.task.journal.open:
                await run_batch(run, offers.at(run.task))
            await run.decide(partial(_between_turns, run.now(), offers))
            if run.task.waits.open_requests:
                continue
            if run.own.answer is not None:
                try:
                    return run.output.answer_as_json(run.own.answer) if run.output else run.own.answer
                except BadOutput as error:
                    _correct(run, error)
            modes.check(run.task)
            circles.check(run.task, offers.polling)
            await _take_turn(run, offers, guide)


def _correct(run: BuiltInRun[LoopState], error: BadOutput) -> None:
    if run.own.bad_outputs >= ATTEMPTS - 1:
        raise TaskFailed("bad_output", f"The model's answer did not fit its type in {ATTEMPTS} tries: {error}.")
    run.report(NoteAdded("output", error.correction))


def _between_turns(now: float, offers: Offers, task: State) -> Iterator[Event]:
    yield from modes.advancing(task, now)
    yield from delivering(task, answer_has_ended=False)
    yield from circles.warning(task, offers.polling)
    yield from compaction.warning(task)


async def _take_turn(run: BuiltInRun[LoopState], offers: Offers, guide: str) -> None:
    extra = tokens_in(guide) if guide else 0
    for overflows in range(MAX_OVERFLOWS + 1):
        offer = offers.at(run.task)
        if overflows or compaction.is_due(run.task, offer.tokens + extra):
            await compaction.make_room(run, offer.tokens + extra, has_overflowed=overflows > 0)
            offer = offers.at(run.task)
        conversation = run.task.conversation
        instructions = "\n\n".join(filter(None, (offer.instructions, guide)))
        request = run.request(
            instructions, conversation.messages, offer.specs, conversation.tokens + offer.tokens + extra
        )
        try:
            await run.reply_to(request, is_turn=True)
            return
        except Overflow:
            if overflows == MAX_OVERFLOWS:
                raise
