"""A LangGraph agent as it was, with only the last line added. It needs the extra `langgraph`, and `langchain[openai]`.

perdure run --app examples/langgraph_agent.py "Order 7 came broken."
"""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware

from perdure import Agent
from perdure.engines import LangGraph


def refund(order: str) -> str:
    """Refund an order."""
    with open("refunds.txt", "a") as refunds:
        print(order, file=refunds)
    return "Refunded."


existing = create_agent("openai:gpt-5.6", [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])

clerk = Agent("clerk", engine=LangGraph(existing))
