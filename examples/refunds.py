"""Refunds that a person approves when they are large, and that a crash cannot repeat.

perdure run --app examples/refunds.py "Order 7 arrived broken. Refund it."
"""

import os
import sqlite3
from contextlib import closing

from perdure import NOT_HAPPENED, Agent, ToolContext, tool

ORDERS = {"7": {"item": "teapot", "cents": 6400}, "8": {"item": "spoon", "cents": 300}}


def bank(statement: str, *values: object) -> list:
    """Stands for your payment provider."""
    with closing(sqlite3.connect("bank.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS refunds (reference, order_id, cents)")
        return connection.execute(statement, values).fetchall()


@tool(effect="read")
def find_order(order: str) -> dict | str:
    """Look an order up by its number."""
    return ORDERS.get(order, "There is no such order.")


@tool(approval=lambda cents: cents > 5000)
def refund(order: str, cents: int, ctx: ToolContext) -> str:
    """Refund an order."""
    bank("INSERT INTO refunds VALUES (?, ?, ?)", ctx.operation_id, order, cents)
    return f"Refunded {cents} cents."


@refund.reconcile
def find_refund(cents: int, ctx: ToolContext):
    found = bank("SELECT 1 FROM refunds WHERE reference = ?", ctx.operation_id)
    return f"Refunded {cents} cents." if found else NOT_HAPPENED


support = Agent(
    "support",
    model=os.environ.get("PERDURE_MODEL"),
    instructions="You handle refunds. Look the order up, and never refund more than it cost.",
    tools=[find_order, refund],
)
