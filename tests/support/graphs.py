"""LangGraph graphs on the scripted server, and what they told it."""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from perdure import Agent
from perdure.engines import LangGraph

from support.model_server import KEY

os.environ["LANGSMITH_TRACING"] = "false"


def chat(server, name="m", **options):
    """It keeps no connection, since one that a closed runtime has left would cost a request more."""
    options = {"use_responses_api": False, "max_retries": 0, "default_headers": {"connection": "close"}, **options}
    return ChatOpenAI(model=name, base_url=server.url, api_key=KEY, **options)


def agent_on(server, *tools, **options):
    return create_agent(chat(server), tools, **options)


def line_of(*nodes, state=MessagesState, **options):
    graph = StateGraph(state)
    for node in nodes:
        graph.add_node(node, **options)
    for before, after in zip([START, *(it.__name__ for it in nodes)], nodes, strict=False):
        graph.add_edge(before, after.__name__)
    return graph.compile()


def on_perdure(graph, settings=None, **options):
    return Agent("subject", engine=LangGraph(graph, **options), **settings or {})


def told(server):
    """The results of calls in the latest request."""
    return [it["content"] for it in server.requests[-1].body["messages"] if it["role"] == "tool"]


def calls_of(task):
    return [(it["tool"], it["status"]) for it in task["operations"] if it["tool"] != "model"]
