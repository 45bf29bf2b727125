"""Shares a worker's free slots among the lanes that have work, within the limits that hold across workers."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from perdure.store import claims
from perdure.store.claims import Lane
from perdure.store.dialect import Connection

SPARE_LANES = 32  # looked at beyond the free slots, so that a user who has fewer running can go first


class Rota:
    """Whose turn it is. Where an agent has more lanes than one look reads, its turns go round in the order of names."""

    def __init__(self) -> None:
        self._served: dict[Lane | str, float] = {}  # when a lane, or an agent whose turns go round, last got a slot
        self._cursors: dict[str, Lane | None] = {}  # the lane after which that agent's next look begins

    def look(self, connection: Connection, agents: Sequence[str], free: int) -> list[Lane]:
        """Lanes that have due tasks, with the one whose turn it is first."""
        limit, ranks, cursors = free + SPARE_LANES, dict[Lane, tuple[float, float]](), dict[str, Lane | None]()
        for agent in agents:
            after = self._cursors.get(agent)
            lanes = claims.lanes(connection, agent, after, limit)
            if after is not None and len(lanes) < limit:
                lanes |= claims.lanes(connection, agent, None, limit - len(lanes))
            if len(lanes) < limit:  # these are all: first the one that has waited longest for a slot, then the oldest
                ranks |= {lane: (self._served.get(lane, 0), ready_at) for lane, ready_at in lanes.items()}
            else:
                ranks |= {lane: (self._served.get(agent, 0), place) for place, lane in enumerate(lanes)}
                cursors[agent] = after
        self._cursors = cursors
        self._served = {name: at for name, at in self._served.items() if name in ranks or name in cursors}
        return sorted(ranks, key=ranks.__getitem__)

    def serve(self, lanes: Sequence[Lane], served: Collection[Lane], now: float, *, has_slots_left: bool) -> None:
        """Note which lanes of the latest look got a slot. If slots are left, the others could take none."""
        for lane in lanes:
            if lane in served:
                self._served[lane] = self._served[lane.agent] = now
            if lane.agent in self._cursors and (lane in served or has_slots_left):
                self._cursors[lane.agent] = lane


def allot(
    lanes: Sequence[Lane], free: int, agent_limits: Mapping[str, int], user_limit: int | None, busy: Counter[Lane]
) -> Counter[Lane]:
    """Each slot goes to the user who has the fewest; among equals, to the lane that comes first."""
    agents: Counter[str] = Counter()
    users: Counter[str] = Counter()
    for lane, count in busy.items():
        agents[lane.agent] += count
        users[lane.user] += count
    given: Counter[Lane] = Counter()
    turns = [(users[lane.user], 0, place, lane) for place, lane in enumerate(lanes)]
    heapq.heapify(turns)
    while turns and free > 0:
        had, _, place, lane = heapq.heappop(turns)
        is_user_full = lane.user and user_limit is not None and users[lane.user] >= user_limit
        if is_user_full or agents[lane.agent] >= agent_limits.get(lane.agent, agents[lane.agent] + 1):
            continue
        if had == users[lane.user]:  # else another lane of this user has been served since
            given[lane] += 1
            agents[lane.agent] += 1
            users[lane.user] += 1
            free -= 1
        heapq.heappush(turns, (users[lane.user], given[lane], place, lane))
    return given
