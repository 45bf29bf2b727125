"""The agent that the command-line tests run. Its side effects are lines in a file named ledger."""

import json
import os
import signal
import time
from pathlib import Path

from perdure import NOT_HAPPENED, Agent, ToolContext, WaitFor, tool


def effect(line):
    """Act; then die if the test has left a file named kill, and linger while there is one named hold."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{line}\n")
    if Path("kill").exists() and line.startswith(Path("kill").read_text()):
        Path("kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    while Path("hold").exists():
        time.sleep(0.01)
    return f"did {line}"


@tool
def pay(invoice: str) -> str:
    """Pay an invoice."""
    return effect(f"pay {invoice}")


@tool
def refund(order: str) -> str:
    """Refund an order."""
    return effect(f"refund {order}")


@refund.reconcile
def find_refund(order: str):
    return "found it" if f"refund {order}" in Path("ledger").read_text().splitlines() else NOT_HAPPENED


@tool(approval=True)
def deploy(target: str) -> str:
    """Deploy."""
    return effect(f"deploy {target}")


@tool(effect="read")
def echo(text: str) -> str:
    """Return the text, and print it."""
    print(text)
    return text


@tool
async def sh(script: str, ctx: ToolContext) -> str:
    """Run a script."""
    return str(await ctx.run(["sh", "-c", script]))


@tool(isolated=True)
def spin() -> str:
    """Never return."""
    effect(os.getpid())
    while True:
        time.sleep(1)


@tool(once_per="order")
def ship(order: str, ctx: ToolContext) -> str:
    """Ship an order."""
    return effect(f"ship {order} from {ctx.context.get('shop')}")


@tool
def transfer(order: str) -> WaitFor:
    """Start a transfer, which the bank confirms later."""
    effect(f"transfer {order}")
    return WaitFor(f"bank:{order}")


settings = {"model": "openai-chat:m", **json.loads(os.environ.get("AGENT_SETTINGS", "{}"))}
if settings.pop("is_typed", False):
    settings["output"] = dict[str, int]
if settings.pop("has_deputy", False):
    settings["delegates"] = [Agent("deputy", model="openai-chat:deputy", tools=[deploy])]

agent = Agent("clerk", tools=[pay, refund, deploy, echo, sh, spin, ship, transfer], **settings)
