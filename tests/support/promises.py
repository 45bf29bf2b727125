"""A world of side effects for simulated tasks to act on, and the promises checked against it."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from perdure import NOT_HAPPENED, Refused, ToolContext, tool
from perdure.core.messages import Reply, Turn
from perdure.core.status import Status, allows

from support.running import Recording


class Office:
    """Each tool takes a moment before its effect and a moment after, so that a crash can fall on either side."""

    def __init__(self, pause=lambda: 0.01):
        self.effects = Counter()  # by task and key
        self.starts = defaultdict(list)  # by operation
        self.acted_at = {}
        self.clock = lambda: asyncio.get_running_loop().time()

        async def act(key, ctx):
            self.starts[ctx.operation_id].append(self.clock())
            await asyncio.sleep(pause())
            self.effects[ctx.task_id, key] += 1
            self.acted_at[ctx.task_id] = 0 if key.startswith("look") else self.clock()
            await asyncio.sleep(pause())
            return f"did {key}"

        @tool(effect="read")
        async def look(key: str, size: int = 0, *, ctx: ToolContext) -> str:
            return await act(f"look {key}", ctx) + " and so on" * size

        @tool(effect="idempotent")
        async def put(key: str, ctx: ToolContext) -> str:
            return await act(f"put {key}", ctx)

        @tool
        async def pay(key: str, ctx: ToolContext) -> str:
            return await act(f"pay {key}", ctx)

        @tool(approval=True)
        async def refund(key: str, ctx: ToolContext) -> str:
            return await act(f"refund {key}", ctx)

        @refund.reconcile
        async def find_refund(key: str, ctx: ToolContext):
            return "found" if self.effects[ctx.task_id, f"refund {key}"] else NOT_HAPPENED

        self.tools = [look, put, pay, refund]

    def repeated(self):
        return [key for key, count in self.effects.items() if count > 1 and key[1].startswith(("pay", "refund"))]

    async def decide(self, task, request):
        """What an honest person would say."""
        try:
            if request["kind"] == "unknown_outcome" and "agent" in request["arguments"]:  # a child acted, in part
                await task.resolve(happened=True, request=request["id"])
            elif request["kind"] == "unknown_outcome":
                happened = any(
                    self.effects[task.id, f"{name} {request['arguments']['key']}"] for name in ("pay", "refund")
                )
                await task.resolve(happened=happened, request=request["id"])
            elif request["kind"] == "question":
                await task.answer("blue", request=request["id"])
            else:
                await task.approve(request=request["id"])
        except Refused:
            pass  # a control came first

    async def see_through(self, task):
        while requests := (shown := await task.wait())["requests"]:
            await self.decide(task, requests[0])
        return shown


class Obstinate(Recording):
    """Follows its script, but repeats any call whose outcome it is told is UNKNOWN, as real models do."""

    async def reply(self, request, on_text):
        turns = [message for message in request.messages if isinstance(message, Turn)]
        doubted = [
            [it for it, result in zip(t.calls, t.results, strict=True) if "UNKNOWN" in result.text] for t in turns
        ]
        if doubted and doubted[-1]:
            return Reply(calls=(doubted[-1][0],))
        number = min(request.number - sum(map(bool, doubted)), len(self._replies) - 1)
        return await super().reply(replace(request, number=number), on_text)


def check_log(events):
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    for before, after in pairwise(Status(event["status"]) for event in events):
        assert before == after or allows(before, after)
    done = set()
    for event in events:
        assert event["type"] != "tool_call_started" or event["operation"] not in done, "a finished call was rerun"
        if event["type"] == "tool_call_finished" and event["outcome"] == "SUCCEEDED":
            done.add(event["operation"])


def check_requests(requests):
    for turn in (message for request in requests for message in request.messages if isinstance(message, Turn)):
        assert len(turn.results) == len(turn.calls)
