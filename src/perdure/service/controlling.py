"""Changing a task from outside. Each control gives the task as `show` does, or raises Refused."""

from perdure.core import checks
from perdure.core.events import Decision
from perdure.core.shapes import TaskDetails
from perdure.runtime import controls
from perdure.service import reading
from perdure.service.authority import Caller, visible_task
from perdure.service.node import Node


async def pause(node: Node, caller: Caller, task: str, *, wait_s: float | None = None) -> TaskDetails:
    await controls.pause(node.store, task := await visible_task(node, caller, task), caller.user or None, wait_s)
    return await reading.show(node, caller, task)


async def resume(node: Node, caller: Caller, task: str) -> TaskDetails:
    await controls.resume(node.store, task := await visible_task(node, caller, task), caller.user or None)
    return await reading.show(node, caller, task)


async def cancel(node: Node, caller: Caller, task: str) -> TaskDetails:
    await controls.cancel(node.store, task := await visible_task(node, caller, task), caller.user or None)
    return await reading.show(node, caller, task)


async def retry(node: Node, caller: Caller, task: str) -> TaskDetails:
    await controls.retry(node.store, task := await visible_task(node, caller, task))
    return await reading.show(node, caller, task)


async def decide(
    node: Node, caller: Caller, task: str, request: str | None, decision: Decision, text: str | None
) -> TaskDetails:
    """Settle a request; the task's only one, if `request` is None."""
    task, has_text = await visible_task(node, caller, task), decision == "answer" or (text or "").strip()
    text = checks.text(text, "answer" if decision == "answer" else "note") if has_text else None
    await controls.settle(node.store, task, request, decision, text, caller.user or None)
    return await reading.show(node, caller, task)
