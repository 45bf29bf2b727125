"""A world of side effects for simulated tasks to act on, and the promises checked against it."""

import asyncio
import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from perdure import NOT_HAPPENED, Refused, ToolContext, tool
from perdure.core.conversation import _NO_RESULT
from perdure.core.messages import Reply, Turn, UserMessage
from perdure.core.status import Status, allows
from perdure.testing import ScriptedModel

from support.running import log_of


class Office:
    """Each tool takes a moment before its effect and a moment after, so that a crash can fall on either side."""

    def __init__(self, pause=lambda: 0.01):
        self.effects = Counter()  # by task and key
        self.acts = Counter()  # the same effects, by operation
        self.starts = defaultdict(list)  # by operation
        self.acted_at = {}
        self.clock = lambda: asyncio.get_running_loop().time()

        async def act(key, ctx):
            self.starts[ctx.operation_id].append(self.clock())
            await asyncio.sleep(pause())
            self.effects[ctx.task_id, key] += 1
            self.acts[ctx.operation_id] += 1
            if not key.startswith("look"):
                self.acted_at[ctx.task_id] = self.clock()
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
            return "found" if self.acts[ctx.operation_id] else NOT_HAPPENED

        self.tools = [look, put, pay, refund]

    def repeated(self):
        return [key for key, count in self.effects.items() if count > 1 and key[1].startswith(("pay", "refund"))]

    async def decide(self, task, request):
        """What an honest person would say."""
        try:
            if request["kind"] == "unknown_outcome" and "agent" in request["arguments"]:  # a child acted, in part
                await task.resolve(happened=True, request=request["id"])
            elif request["kind"] == "unknown_outcome":
                [about] = [
                    event["about"]  # it may be a call of a task that this one follows
                    for event in await log_of(task)
                    if event["type"] == "request_opened" and event["request"] == request["id"]
                ]
                await task.resolve(happened=self.acts[about] > 0, request=request["id"])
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


class Obstinate(ScriptedModel):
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
    assert events[0]["type"] == "task_created"
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    for before, after in pairwise(Status(event["status"]) for event in events):
        assert before == after or allows(before, after)
    done = set()
    for event in events:
        assert event["type"] != "tool_call_started" or event["operation"] not in done, "a finished call was rerun"
        if event["type"] == "tool_call_finished" and event["outcome"] != "UNKNOWN":
            done.add(event["operation"])


def check_effects(office, logs):
    """Each payment and refund took effect at most once, and exactly once if a log says that it succeeded.

    A deed is what a script asks for once, with all the operations that try it. In one task, equal calls are one deed.
    A follow-up has the script anew, so its calls are new deeds, but for one that tries a deed which was left UNKNOWN.
    Two follow-ups of one task know nothing of each other, so each is counted with its own forebears only.
    """
    counted = set()
    for task in logs:
        line = [task]
        while logs[line[0]][0]["relation"] == "follow_up":
            line.insert(0, logs[line[0]][0]["parent"])
        deed_of, in_doubt, succeeded = {}, {}, set()  # a deed is the task that first asked for it, and the call
        for owner, event in ((each, it) for each in line for it in logs[each]):
            for call in event.get("calls", ()):
                if call["tool"] in ("pay", "refund"):
                    what = f"{call['tool']}({call['arguments']})"
                    deed_of[call["operation"]] = in_doubt.get(what, (owner, what))
            if event["type"] == "tool_call_finished" and (deed := deed_of.get(event["operation"])):
                if event["outcome"] == "UNKNOWN":
                    in_doubt[deed[1]] = deed
                elif event["outcome"] == "SUCCEEDED":
                    succeeded.add(deed)
                    if not event["late"]:  # else the model still believes it UNKNOWN
                        in_doubt.pop(deed[1], None)
        for deed in dict.fromkeys(deed_of.values()):
            acts = {name: office.acts[name] for name in deed_of if deed_of[name] == deed}
            assert sum(acts.values()) <= 1, f"a side effect was repeated: {deed[1]}, by {acts}"
            assert deed not in succeeded or any(acts.values()), f"{deed[1]} succeeded, and had no effect: {acts}"
        counted |= deed_of.keys()
    made = sum(count for (_, key), count in office.effects.items() if key.startswith(("pay", "refund")))
    assert sum(office.acts[name] for name in counted) == made, "a side effect belongs to no call in a log"


def check_requests(requests, ran=()):
    """Each request could be sent to any provider. `ran` has the operations that are known to have started."""
    requests = list(requests)
    assert requests, "there is no request to check"
    for request in requests:
        first, last = request.messages[0], request.messages[-1]
        assert isinstance(first, UserMessage), "a request begins with the model's own words"
        assert isinstance(last, UserMessage) or last.calls, "a request ends with nothing to answer"
        ids = set()
        for message in request.messages:
            pairs = list(zip(message.calls, message.results, strict=True)) if isinstance(message, Turn) else []
            assert pairs or message.text.strip(), "a message is empty"
            for call, result in pairs:
                assert call.id and call.id not in ids, f"a call's id is missing or repeated: {call}"
                assert _is_json_object(call.arguments), f"a call's arguments are no JSON object: {call}"
                ids.add(call.id)
                if result == _NO_RESULT:  # a scripted call's id is its operation's
                    assert call.id not in ran, f"a call that ran is shown as not executed: {call}"
                    assert not call.id.startswith(request.task), f"a task went on without its call's result: {call}"


def _is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
