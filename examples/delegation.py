"""An agent that hands parts of its work to another. They run side by side, within its budget.

perdure run --app examples/delegation.py "Review api.py and store.py."
"""

import os
from pathlib import Path

from perdure import Agent, tool

MODEL = os.environ.get("PERDURE_MODEL")


@tool(effect="read")
def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


reviewer = Agent("reviewer", model=MODEL, instructions="Review one file for bugs.", tools=[read_file])

lead = Agent(
    "lead",
    model=MODEL,
    instructions="Give each file to a reviewer, then rank what they found.",
    delegates=[reviewer],
    max_total_tokens=500_000,
)
