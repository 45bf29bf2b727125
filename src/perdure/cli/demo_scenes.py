"""The tasks of `perdure demo --serve`. The models are scripted and the tools only pretend; all else is real."""

import asyncio

from perdure import Agent, Runtime, tool
from perdure.testing import Call, ScriptedModel
from perdure.testing.scripted import Entry


@tool(effect="read")
async def look_up(what: str) -> str:
    await asyncio.sleep(0.2)
    return f"Found {what}."


@tool(effect="read", polling=True)
async def read_metrics(service: str) -> dict[str, float]:
    await asyncio.sleep(4)
    return {"errors_percent": 0.02, "p99_ms": 182}


@tool(approval=True)
def refund(order: str, cents: int, reason: str) -> str:
    return f"Refunded {cents} cents."


@tool
async def run_step(name: str) -> str:
    await asyncio.sleep(0.4)
    return f"{name}: done"


@tool(on_unknown="ask")
def send_mail(to: str, subject: str) -> str:
    raise TimeoutError("the mail server did not answer")


_ROLLOUT = Call(
    "propose_plan",
    goal="Release 4.2 with no downtime",
    steps=["Run the migration", "Deploy to one canary", "Deploy to the rest"],
    risk="The migration locks the orders table for about two seconds.",
)
_RELEASE: list[Entry] = [
    [
        "I will read the release notes and the migration first.",
        *(Call("look_up", what=it) for it in ("notes", "0042.sql")),
    ],
    _ROLLOUT,
    Call("run_step", name="migrate"),
    "The migration took 1.4 s.",
    [Call("run_step", name="deploy canary"), Call("look_up", what="canary health")],
    "The canary is healthy.",
    Call("run_step", name="deploy all"),
    "All hosts run 4.2.",
    "**4.2 is live.**\n\n| Hosts | Errors | p99 |\n|---|---|---|\n| 12 of 12 | 0.02% | 182 ms |",
]
_WATCH: Entry = [
    "Errors and latency are both inside their usual range, so I will keep watching and look again in a moment.",
    Call("read_metrics", service="checkout"),
]
_SCENES: dict[str, tuple[str, list[Entry]]] = {
    "reports": ("Summarise last week's support tickets", [Call("look_up", what="the tickets")] * 20),
    "monitor": (
        "Watch checkout after the release",
        [*[_WATCH] * 200, "All quiet."],
    ),
    "billing": (
        "Send the overdue reminder for invoice 2291",
        [
            Call("send_mail", to="accounts@example.com", subject="Invoice 2291 is overdue"),
            "The reminder is dealt with.",
        ],
    ),
    "triage": (
        "Triage the flaky checkout test",
        [
            Call(
                "ask_user",
                question="It fails one run in ten. What should I do?",
                options=["Quarantine it", "Fix it now"],
            ),
            "Noted.",
        ],
    ),
    "release": ("Roll out release 4.2", _RELEASE),
    "support": (
        "Order 1187 arrived broken",
        [
            Call("look_up", what="order 1187"),
            Call("refund", order="1187", cents=6400, reason="Damaged in transit"),
            "Done.",
        ],
    ),
}
AGENTS = [
    Agent(
        name,
        model=ScriptedModel(script, delay=0.04),
        tools=[look_up, read_metrics, refund, run_step, send_mail],
        mode="plan" if name == "release" else "build",
        max_iterations=999,
    )
    for name, (_, script) in _SCENES.items()
]


async def stage(runtime: Runtime) -> None:
    earlier = await runtime.submit("release", "Roll out release 4.2 to staging")
    for name, (prompt, _) in _SCENES.items():
        await runtime.submit(name, prompt)
    await earlier.wait()
    await earlier.approve()
