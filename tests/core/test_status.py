import itertools

import pytest

from perdure.core import events as e
from perdure.core import fold
from perdure.core.codec import BadLog
from perdure.core.content import Content
from perdure.core.settings import Settings
from perdure.core.status import Status

ORDER = "PENDING PLANNING RUNNING WAITING_USER PAUSED CANCELLING RECOVERING RETRYING FAILED COMPLETED CANCELLED"
ALLOWED = """
    . x x . . . . . x . x
    . . x x x x x . x . x
    . x . x x x x . x x .
    . . x . x x x . x . .
    . . x . . x x . x . .
    . . . . . . . . x . x
    . . x . . x . . x . .
    . . x . . x . . x . .
    . . . . . . . x . . x
    . . . . . . . . . . .
    . . . . . . . . . . .
"""
MOVES = [e.Planning(), e.Running(), e.WaitingUser(), e.Paused(), e.Cancelling(), e.Cancelled(), e.Completed("")]
MOVES += [e.Failed("loop", ""), e.Recovered("w"), e.RetryStarted()]


def test_all_121_pairs_of_statuses():
    pairs = list(itertools.product(map(Status, ORDER.split()), repeat=2))
    assert len(set(pairs)) == len(Status) ** 2 == 121
    for (source, target), mark in zip(pairs, ALLOWED.split(), strict=True):
        event = next((move for move in MOVES if move.to is target), None)
        state = fold.begin("t", e.TaskCreated("agent", Content("go"), Settings()), 0)
        state.lifecycle.status = source
        if event is None:
            assert (target, mark) == (Status.PENDING, ".")
        elif mark == "x":
            fold.apply(state, event, 1)
            assert state.status is target
        else:
            with pytest.raises(BadLog):
                fold.apply(state, event, 1)
            assert (state.status, state.seq) == (source, 1)
