"""Shares a worker's free slots among the lanes that have work, within the limits that hold across workers."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from perdure.store.workers import Lane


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
