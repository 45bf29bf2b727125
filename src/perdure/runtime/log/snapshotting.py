"""When snapshots are taken. They ride on appends, so whoever only reads a task never writes one.

Brief snapshots are small and are all kept, since `show` starts from one that is old enough for the events after it to
hold the latest operations. Of full ones, a line of tasks keeps only the newest.
"""

from functools import partial

from perdure.core import snapshots
from perdure.core.state import State
from perdure.store import snapshots as stored
from perdure.store.dialect import Rider
from perdure.store.snapshots import Snapshot

# The cost of reading is counted in events.
BRIEF_EVERY = 128
FULL_AFTER = 256  # when a worker takes a task or lets go of it: the next one should not pay as much again
FULL_AT_LATEST = 4096  # in between, when only a crash would make anyone read it
COST_OF_A_TASK = 32  # each task in a line takes queries of its own
# A larger state is snapshotted less often, so that the snapshots never outgrow the log.
BRIEF_BYTES_AN_EVENT, FULL_BYTES_AN_EVENT = 64, 512
MAX_STEPS = 1000  # replay goes through every step since the checkpoint anyway, so past this a snapshot saves little


class Snapshotter:
    def __init__(self, task: str, base: Snapshot | None, brief: Snapshot | None, *, is_on: bool) -> None:
        """`base` is the snapshot that the state was read from, and `brief` the newest brief one."""
        self.is_on = is_on
        self._task = task
        self._full = base and base.is_full and base._replace(data=b"")
        self._full_bytes = len(base.data) if base and base.is_full else 0
        self._cost = 0  # of reading the state, from `_full` on
        self._brief_seq = brief.seq if brief and brief.task == task else 0
        self._next_brief_seq = self._brief_seq + (len(brief.data) // BRIEF_BYTES_AN_EVENT if brief else 0)
        self._is_first_append = True
        self._riders: list[Rider] = []

    def note(self, state: State) -> None:
        """Call this after every event that is folded."""
        seq = state.seq
        self._cost += 1 if seq > 1 else COST_OF_A_TASK
        # The first spares readers all the tasks that this one builds on. A queued task lacks those, so it gets none.
        is_first = seq == state.first_seq and state.relation in ("follow_up", "fork")
        is_due = is_first or (seq % BRIEF_EVERY == 0 and state.first_seq)
        if is_due and self.is_on and state.id == self._task and seq > self._brief_seq and seq >= self._next_brief_seq:
            snapshot = _taken(state, is_full=False)
            self._brief_seq, self._next_brief_seq = seq, seq + len(snapshot.data) // BRIEF_BYTES_AN_EVENT
            self._riders.append(partial(stored.put, snapshot))

    def riders(self, state: State, *, is_release: bool) -> list[Rider]:
        """What the append that stores this state takes along."""
        is_turning_point = self._is_first_append or (is_release and self._full)
        self._is_first_append = False
        if self._cost >= (FULL_AFTER if is_turning_point else FULL_AT_LATEST) and self._is_worth_a_full_one(state):
            snapshot = _taken(state, is_full=True)
            # A fork leaves its parent's snapshot to the other forks.
            outdated = {self._task, self._full.task if self._full and state.relation != "fork" else self._task}
            self._riders += [
                *(partial(stored.remove_full, it) for it in sorted(outdated)),
                partial(stored.put, snapshot),
            ]
            self._full, self._full_bytes, self._cost = snapshot._replace(data=b""), len(snapshot.data), 0
        riders, self._riders = self._riders, []
        return riders if self.is_on else []

    def _is_worth_a_full_one(self, state: State) -> bool:
        work = state.work
        is_sound = self.is_on and state.first_seq > 0 and work is not None and work.engine_error is None
        return (
            is_sound and self._cost * FULL_BYTES_AN_EVENT >= self._full_bytes and len(state.steps.recorded) <= MAX_STEPS
        )


def _taken(state: State, *, is_full: bool) -> Snapshot:
    data = snapshots.encode(state, full=is_full)
    return Snapshot(state.id, is_full, state.seq, state.journal.count, snapshots.VERSION, data)
