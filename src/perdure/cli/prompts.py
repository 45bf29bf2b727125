"""Asks the person at the terminal for a decision. Only a typed yes approves; there is no default."""

import asyncio
import os
import sys
import termios

from perdure.cli import describe
from perdure.cli.output import say
from perdure.core.events import Decision
from perdure.core.shapes import Request

_YES: dict[str, Decision] = dict.fromkeys(("y", "yes"), "approve")
_NO: dict[str, Decision] = dict.fromkeys(("n", "no"), "reject")
_DID: dict[str, Decision] = {"y": "happened", "yes": "happened", "n": "not_happened", "no": "not_happened"}


async def decision_on(request: Request) -> tuple[Decision, str | None]:
    """Raises EOFError on Ctrl-D."""
    say()
    for line in describe.request_lines(request):
        say(*line)
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the request was shown is no answer to it
    while True:
        say((f"{_prompt(request)} ", "bold"), end="")
        if (typed := (await _read_line()).strip()) and (decided := _parse_decision(request, typed)):
            return decided


def _prompt(request: Request) -> str:
    return {
        "approval": "Approve? [y, or n and a reason]",
        "plan": "Approve? [y, n to cancel the task, or say what to change]",
        "spec": "Approve? [y, n to cancel the task, or say what to change]",
        "unknown_outcome": "Did it happen? [y/n]",
        "question": "Your answer (a number, or your own words):" if request["options"] else "Your answer:",
    }.get(request["kind"], "Which?")


def _parse_decision(request: Request, typed: str) -> tuple[Decision, str | None] | None:
    kind, options, lower = request["kind"], request["options"], typed.lower()
    if kind == "unknown_outcome":
        return (_DID[lower], None) if lower in _DID else None
    if kind in ("approval", "plan", "spec") and lower in _YES | _NO:
        return (_YES | _NO)[lower], None
    if kind == "approval":
        word, _, reason = typed.partition(" ")
        return ("reject", reason) if word.lower().rstrip(",.:") in _NO else None
    numbered = {str(number): option for number, option in enumerate(options, 1)}
    option = next((each for each in options if each.lower() == lower), None) or numbered.get(typed)
    return None if option is None and kind == "recovery" else ("answer", option or typed)


async def _read_line() -> str:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    if not (data := os.read(sys.stdin.fileno(), 65536)):
        raise EOFError
    return data.decode(errors="replace")
