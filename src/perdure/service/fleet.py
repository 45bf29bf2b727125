"""The installation as a whole: its workers, its agents and its health."""

from typing import TYPE_CHECKING

from perdure.core.shapes import AgentSummary, Worker
from perdure.core.views import iso
from perdure.service.authority import Caller
from perdure.service.node import Node
from perdure.store import workers

if TYPE_CHECKING:
    from perdure.runtime.metrics import Metrics


async def list_workers(node: Node, caller: Caller) -> list[Worker]:
    store = node.store
    rows, load = await store.read(lambda connection: (workers.every(connection), workers.load(connection)))
    return [
        {
            "id": row.id,
            "host": row.host,
            "pid": row.pid,
            "agents": [name for name in row.agents.split() if not name.startswith("#")],
            "attached_to": row.agents[1:] if row.agents.startswith("#") and caller.admin else None,
            "concurrency": row.concurrency,
            "tasks": load.get(row.id, 0),
            "started_at": iso(row.started_at),
            "beat_at": iso(row.beat_at),
            "alive": store.now() - row.beat_at <= row.lease_s and not store.presence.is_gone(row.id),
        }
        for row in rows
    ]


def list_agents(node: Node) -> list[AgentSummary]:
    return [
        {
            "name": agent.name,
            "engine": agent.settings.engine,
            "model": agent.model.name if agent.model else None,
            "mode": agent.settings.mode,
            "tools": [*agent.tools, *agent.toolsets],
        }
        for agent in node.agents.values()
    ]


async def ping(node: Node) -> None:
    """Return when the store has answered."""
    await node.store.read(workers.every)


def metrics(node: Node) -> "Metrics":
    from perdure.runtime.metrics import Metrics

    return Metrics(node.store)
