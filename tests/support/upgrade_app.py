"""The agents of the upgrade tests. Release 1 imports this file too, so it uses only what that release had."""

from pathlib import Path

import pydantic_ai
from ledger import deploy, effect, pay
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from perdure import Agent, tool
from perdure.engines import PydanticAI
from perdure.testing import Call, ScriptedModel


@tool
def post() -> str:
    if not Path("online").exists():
        raise ValueError("offline")
    return effect("post")


async def flow(ctx):
    if ctx.checkpoint is None:
        await ctx.call(pay, invoice=f"{ctx.prompt} early")
        await ctx.save({"drafted": (await ctx.model("Draft it."))["text"]})
        return await rest(ctx, "draft")
    return await rest(ctx, ctx.checkpoint["drafted"])


async def rest(ctx, draft):
    await ctx.call(pay, invoice=f"{ctx.prompt} late")
    await ctx.call(post) if ctx.prompt == "failing" else await ctx.model("Check it.")
    await ctx.sleep("1d")
    return [draft, await ctx.messages(), ctx.previous]


def reply(messages, info):
    prompts = [part.content for message in messages for part in message.parts if part.part_kind == "user-prompt"]
    if messages[-1].parts[-1].part_kind == "user-prompt":
        return ModelResponse([ToolCallPart("ship", {"order": prompts[-1]})])
    return ModelResponse([TextPart(" then ".join(prompts))])


theirs = pydantic_ai.Agent(FunctionModel(reply))


@theirs.tool_plain(requires_approval=True)
def ship(order: str) -> str:
    return effect(f"ship {order}")


def scripted(name, *script, **settings):
    return Agent(name, model=ScriptedModel([*script, "done"]), tools=[pay, deploy], **settings)


payer = scripted("payer", Call("pay", invoice="1"), Call("pay", invoice="2"))
deployer = scripted("deployer", Call("deploy", target="prod"))
napper = scripted("napper", Call("sleep", duration="1d"), sleep=True)
boss = scripted("boss", Call("delegate", agent="napper", prompt="a child"), delegates=[napper])
planner = scripted(
    "planner",
    Call("propose_plan", goal="g", steps=["a", "b"]),
    "did a",
    Call("ask_user", question="b?"),
    "did b",
    mode="plan",
)
function = Agent("function", model=ScriptedModel(["draft", "checked"]), tools=[pay, post], engine=flow)
wrapped = Agent("wrapped", engine=PydanticAI(theirs))
