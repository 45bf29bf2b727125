"""An operation's wait for a signal. `upkeep/waiters.py` brings the value to a task that no worker holds."""

import json

from perdure.core import events as e
from perdure.core.content import content_of
from perdure.core.journal import OPEN, succeeded
from perdure.runtime.hold import Hold
from perdure.store import signals


def opened(operation: str, name: str, timeout_s: float | None, now: float) -> e.WaitOpened:
    until = None if timeout_s is None else now + timeout_s
    return e.WaitOpened(operation, e.Wait("signal", operations=(operation,), until=until, name=name, since=now))


async def wait(hold: Hold, operation: str) -> bool:
    """Return when the operation has the value as its result, or else, with False, when its deadline has passed."""
    if not await _has_value(hold, operation):
        wait = hold.state.operation(operation).wait
        assert wait is not None
        await hold.wait_for(wait)
    return await _has_value(hold, operation)


async def _has_value(hold: Hold, name: str) -> bool:
    """Looks at the signal itself too, since the sweep may not have come round to this task yet."""
    await hold.log.commit()
    operation = hold.state.operation(name)
    if operation.status in OPEN and (wait := operation.wait):
        signal = await hold.log.store.read(signals.get, wait.name, (wait.since or 0) - signals.KEPT_S)
        if signal and operation.takes_signal_at(signal.at):
            result = succeeded(name, content_of(json.loads(signal.value)))
            await hold.log.commit(lambda state: [result] if name in state.journal.open else [])
    return name not in hold.state.journal.open
