"""A hand-written loop as an engine: draft, ask, revise, publish. It can wait for days between any two lines.

perdure run --app examples/function_engine.py "Announce that the office moves in May."
"""

import os

from perdure import Agent, TaskContext, tool


@tool
def publish(text: str) -> str:
    """Add an item to the news."""
    with open("news.txt", "a") as news:
        print(text, file=news)
    return "Published."


async def announce(ctx: TaskContext) -> str:
    messages = ctx.checkpoint or [{"role": "user", "text": ctx.prompt}]
    while True:
        draft = await ctx.model(messages)
        verdict = await ctx.ask(f"{draft['text']}\n\nPublish this, or say what to change.", ["publish"])
        if verdict == "publish":
            return await ctx.call(publish, text=draft["text"])
        messages += [draft, {"role": "user", "text": verdict}]
        await ctx.save(messages)


editor = Agent("editor", model=os.environ.get("PERDURE_MODEL"), tools=[publish], engine=announce)
