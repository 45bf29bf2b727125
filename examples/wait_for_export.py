"""An agent that sleeps between looks. While it sleeps, no process need be running.

perdure submit --app examples/wait_for_export.py --at 18:00 "Tell me when export.csv has stopped growing."
perdure worker --app examples/wait_for_export.py
"""

import os

from perdure import Agent, tool


@tool(effect="read", polling=True)
def size_of(path: str) -> int | None:
    """A file's size in bytes, or null if it is not there."""
    return os.path.getsize(path) if os.path.exists(path) else None


watcher = Agent(
    "watcher",
    model=os.environ.get("PERDURE_MODEL"),
    instructions="Sleep for ten minutes between looks.",
    tools=[size_of],
    sleep=True,
    max_iterations=200,
)
