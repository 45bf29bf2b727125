"""The agent of `perdure demo`. It pays invoices into a ledger file in the current folder."""

import os
import time
from pathlib import Path

from perdure import NOT_HAPPENED, Agent, ToolContext, tool
from perdure.testing import Call, ScriptedModel

INVOICES = {"INV-101": 120, "INV-102": 75, "INV-103": 310}
LEDGER, SLOW_BANK = Path("ledger.txt"), Path("slow-bank")


@tool(effect="read")
def list_invoices() -> dict[str, int]:
    """List the unpaid invoices, with their amounts in dollars."""
    return INVOICES


@tool
def pay(invoice: str, dollars: int, ctx: ToolContext) -> str:
    """Pay one invoice."""
    with LEDGER.open("a") as ledger:
        ledger.write(f"{invoice} ${dollars} {ctx.operation_id}\n")
    while SLOW_BANK.exists() and len(LEDGER.read_text().splitlines()) >= int(SLOW_BANK.read_text()):
        time.sleep(0.05)  # the money has gone, and nothing has recorded that yet: here the worker is killed
    return f"paid {invoice}"


@pay.reconcile
def find_payment(invoice: str, ctx: ToolContext) -> object:
    has_paid = LEDGER.exists() and ctx.operation_id in LEDGER.read_text().split()
    return f"paid {invoice} (found in the ledger)" if has_paid else NOT_HAPPENED


_script = ScriptedModel(
    [
        Call("list_invoices"),
        *(Call("pay", invoice=invoice, dollars=dollars) for invoice, dollars in INVOICES.items()),
        "All three invoices are paid, $505 in total.",
    ],
    delay=0.03,
)
agent = Agent(
    "payer",
    model=os.environ.get("PERDURE_MODEL") or _script,
    instructions="List the invoices, then pay each of them once with the pay tool.",
    tools=[list_invoices, pay],
    temperature=0,
    ask_user=False,
)
