"""Agents of the OpenAI Agents SDK as they were, with only the last line added. It needs the extra `openai-agents`.

perdure run --app examples/openai_agents_agent.py "Order 7 came broken. Refund its 6400 cents."
"""

import agents

from perdure import Agent
from perdure.engines import OpenAIAgents


@agents.function_tool(needs_approval=True)
def refund(order: str, cents: int) -> str:
    """Refund an order."""
    with open("refunds.txt", "a") as refunds:
        print(order, cents, file=refunds)
    return "Refunded."


billing = agents.Agent("billing", instructions="You refund orders that came broken.", tools=[refund])
triage = agents.Agent("triage", instructions="Hand questions of money to billing.", handoffs=[billing])

support = Agent("support", engine=OpenAIAgents(triage, tools={"refund": {"once_per": "order"}}))
