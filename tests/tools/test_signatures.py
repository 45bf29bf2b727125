"""What the model is told of a function: all of its docstring, and none of the parameters that are fixed."""

import json
from functools import partial, update_wrapper, wraps
from typing import Annotated

import pydantic
import pytest

from perdure import ToolContext, tool
from perdure.testing import Call

from support.running import results, run, scripted

GOOGLE = """Refund an order.

Args:
    cents (int): The amount,
        with tax.
    ctx: Hidden.

Ask first.

Returns:
    str: A receipt.

Raises:
    KeyError: No such order.

Note:
    Never twice.

Examples:
    cents: 500
"""
NUMPY = """Refund an order.

Ask first.

Parameters
----------
cents : int, optional
    The amount,
    with tax.
ctx
    Hidden.

Returns
-------
str
    A receipt.

Raises
------
KeyError
    No such order.

Notes
-----
Never twice.

Examples
--------
cents: 500
"""
REST = """Refund an order.

:param cents: The amount,
    with tax.
:type cents: int
:param ToolContext ctx: Hidden.
:returns: A receipt.
:raises KeyError: No such order.

Ask first.

.. note:: Never twice.

cents: 500
"""


def documented(text):
    def refund(cents: int, ctx: ToolContext) -> str: ...

    refund.__doc__ = text
    return tool(refund).spec


@pytest.mark.parametrize("text", [GOOGLE, NUMPY, REST], ids=["Google", "NumPy", "reST"])
def test_the_model_reads_each_part_of_a_docstring_once(text):
    spec = documented(text)
    assert spec.schema["properties"]["cents"]["description"].split() == ["The", "amount,", "with", "tax."]
    parts = ["Refund an order.", "Ask first.", "A receipt.", "KeyError", "No such order.", "Never twice.", "cents: 500"]
    assert [part for part in parts if part not in spec.description] == []
    assert [it for it in ("amount", "Hidden", "Args", "Parameters", ":type") if it in spec.description] == []


@pytest.mark.parametrize(
    "text",
    [
        "Refund.\n\nArgs:\n    cents: The amount.\n    others: Keep this.",
        "Refund.\n\nArgs:\n    cents (Keep this): The amount.",
        "Refund.\n\nParameters\n----------\ncents : {'Keep this', 5}\n    The amount.",
        "Refund.\n\nArgs:\n    cents: Keep this.\n\nAttributes:\n    cents: The amount.",
        "Refund.\n\n:param cents: The amount.\nKeep this.",
    ],
)
def test_what_fits_no_parameter_is_not_lost(text):
    spec = documented(text)
    assert all(part in spec.description + json.dumps(spec.schema) for part in ("Keep this", "The amount."))


def test_a_parameter_that_is_described_twice_keeps_both():
    def refund(cents: Annotated[int, pydantic.Field(description="In euros.")]) -> None:
        """Refund.

        Args:
            cents: With tax.
        """

    assert tool(refund).spec.schema["properties"]["cents"]["description"] == "In euros.\nWith tax."


def convert(bank: str, cents: int, currency: str) -> str:
    return f"{bank} {cents} {currency}"


def test_a_callable_is_described_by_its_authors_words_only():
    class Refund:
        """Refund an order."""

        def __call__(self) -> None: ...

    class Careful:
        """Refund an order."""

        def __call__(self) -> None:
            """Never twice."""

    in_euros = partial(convert, currency="EUR")
    described = [tool(it).spec.description for it in (Refund(), Careful(), in_euros)]
    assert described == ["Refund an order.", "Refund an order.\n\nNever twice.", ""]
    in_euros.__doc__ = "In euros."
    assert tool(in_euros).spec.description == "In euros."


def logged(function):
    return wraps(function)(lambda *given, **named: function(*given, **named))


def named(function):
    return update_wrapper(function, convert)


@pytest.mark.parametrize(
    "function",
    [
        partial(convert, "ECB", currency="EUR"),
        named(partial(convert, "ECB", currency="EUR")),
        partial(named(partial(convert, "ECB")), currency="EUR"),
        logged(named(partial(convert, "ECB", currency="EUR"))),
        logged(partial(convert, "ECB", currency="EUR")),
        named(partial(logged(convert), "ECB", currency="EUR")),
    ],
)
async def test_what_a_partial_has_fixed_is_not_asked_of_the_model(sqlite, function):
    made = tool(function, name="convert")
    assert list(made.spec.schema["properties"]) == ["cents"]
    await run(agent := scripted(Call("convert", cents=5), "done", tools=[made]), sqlite)
    assert results(agent) == ["ECB 5 EUR"]


async def test_a_hook_may_be_a_partial_with_a_fixed_argument(sqlite):
    @tool
    def pay(cents: int, currency: str) -> None:
        raise TimeoutError

    pay.reconcile(named(partial(convert, "ECB")))
    await run(agent := scripted(Call("pay", cents=5, currency="EUR"), "done", tools=[pay]), sqlite)
    assert results(agent) == ["ECB 5 EUR"]
