"""A Pydantic AI agent as it was, with only the last line added. It needs the extra `pydantic-ai`.

perdure run --app examples/pydantic_ai_agent.py "Invite team@example.com to the launch."
"""

import os

import pydantic_ai
from pydantic import BaseModel

from perdure import Agent
from perdure.engines import PydanticAI


class Outcome(BaseModel):
    mails: int


existing = pydantic_ai.Agent(os.environ.get("PERDURE_MODEL"), output_type=Outcome)


@existing.tool_plain(requires_approval=True)
def send_mail(to: str) -> str:
    """Send the invitation."""
    with open("outbox.txt", "a") as outbox:
        print(to, file=outbox)
    return "Sent."


mailer = Agent("mailer", engine=PydanticAI(existing))
