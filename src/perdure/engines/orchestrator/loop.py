"""The orchestrator's loop. It keeps nothing of its own: every decision is made anew from the folded log."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from perdure.core.events import Event
from perdure.core.state import State
from perdure.core.transitions import delivering
from perdure.engines.orchestrator import circles, compaction, modes
from perdure.engines.orchestrator.batches import run_batch
from perdure.engines.orchestrator.offer import Offers
from perdure.runtime.calls.replies import Overflow, get_reply, replied, request_for
from perdure.runtime.log.task_log import Stopped
from perdure.runtime.run import Run

MAX_OVERFLOWS = 4  # of one request, each answered by a harder compaction


class Orchestrator:
    name = "orchestrator"

    def options(self) -> dict[str, Any]:
        return {}

    async def run(self, run: Run) -> str:
        offers = Offers(run, await run.tools())
        while True:
            if run.state.has_open_calls:
                await run_batch(run, offers.at(run.state))
            await run.decide(partial(_between_turns, run.now(), offers))
            if run.state.open_requests:
                raise Stopped
            if run.state.answer is not None:
                return run.state.answer
            modes.check(run.state)
            circles.check(run.state, offers.polling)
            await _take_turn(run, offers)


def _between_turns(now: float, offers: Offers, state: State) -> Iterator[Event]:
    yield from modes.advancing(state, now)
    yield from delivering(state, answer_has_ended=False)
    yield from circles.warning(state, offers.polling)
    yield from compaction.warning(state)


async def _take_turn(run: Run, offers: Offers) -> None:
    for overflows in range(MAX_OVERFLOWS + 1):
        await compaction.make_room(run, offers.at(run.state).tokens, has_overflowed=overflows > 0)
        state = run.state
        offer, conversation = offers.at(state), state.conversation
        size = conversation.tokens + offer.tokens
        request = request_for(state, offer.instructions, conversation.messages, offer.specs, size)
        try:
            reply = await get_reply(run, request)
        except Overflow:
            if overflows == MAX_OVERFLOWS:
                raise
        else:
            # Only staged: it is stored with the intent of its first call, or with whatever else comes next.
            run.stage(replied(run.state, request, reply))
            return
