"""A desk that works in threads, waits for signals and has effects that happen once; and its promises.

All that it does goes into a ledger outside the store, as lists that begin with their kind. A prompt is a job: a name,
and then what to do, as in "j7 ship:3 wire:4 fail".
"""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

from perdure import NOT_HAPPENED, Agent, ToolContext, ToolError, WaitFor, tool
from perdure.core.messages import Reply, ToolCall, UserMessage
from perdure.models.protocol import ModelError
from perdure.testing import ScriptedModel

from support.promises import check_log

TOOLS = ("ship", "lend", "book", "wire")
POLICIES = ("auto", "manual", "fail")


class Clerk(ScriptedModel):
    """Does the latest job, one call a turn, and writes down which jobs and answers it was shown."""

    def __init__(self, desk):
        super().__init__([])
        self.desk = desk

    async def reply(self, request, on_text):
        messages = request.messages
        jobs = {place: it.text.split() for place, it in enumerate(messages) if isinstance(it, UserMessage)}
        jobs = {place: words for place, words in jobs.items() if words[0].startswith("j")}
        answers = [it.text for it in messages if it.text.startswith("done")]
        self.desk.note("asked", request.task, [words[0] for words in jobs.values()], answers)
        await asyncio.sleep(self.desk.pause())
        name, *moves = jobs[max(jobs)]
        if not (moves := moves[sum(not isinstance(it, UserMessage) for it in messages[max(jobs) :]) :]):
            return Reply(f"done {name}")
        if moves[0] == "fail":
            raise ModelError("fatal", "The job says so.")
        verb, order = moves[0].split(":")
        return Reply(calls=(ToolCall("", verb, json.dumps({"order": order, "job": name})),))


class Desk:
    """`note` adds to the ledger, and `ledger` reads it. `patience_s` is how long it waits for a signal."""

    def __init__(self, note, ledger, chance, pause_s, patience_s):
        self.note, self.pause = note, lambda: chance.random() ** 2 * pause_s

        async def act(verb, order, ctx):
            attempt, luck = [ctx.operation_id, ctx.attempt], chance.random()
            note("began", ctx.task_id, *attempt)
            try:
                await asyncio.sleep(self.pause())
                if luck < 0.1:
                    raise ValueError("declined")
                if luck < 0.3:
                    raise ConnectionResetError("lost on the way there")
                note("acted", ctx.task_id, ctx.operation_id, f"{verb}:{order}")
                await asyncio.sleep(self.pause())
                if luck < 0.45:
                    raise ConnectionResetError("lost on the way back")
            finally:
                note("ended", *attempt)
            return f"{verb}:{order}"

        @tool(once_per="order")
        async def ship(order: str, job: str, ctx: ToolContext):
            return await act("ship", order, ctx)

        @tool(once_per="order", approval=True, on_unknown="ask")
        async def lend(order: str, job: str, ctx: ToolContext):
            return await act("lend", order, ctx)

        @tool(once_per="order")
        async def book(order: str, job: str, ctx: ToolContext):
            return await act("book", order, ctx)

        @book.reconcile
        async def find_booking(order: str, job: str, ctx: ToolContext):
            await asyncio.sleep(self.pause())
            return "found" if has_acted(ledger(), ctx.operation_id) else NOT_HAPPENED

        @tool(once_per="order", on_unknown="ask")
        async def wire(order: str, job: str, ctx: ToolContext):
            await act("wire", order, ctx)
            return WaitFor(f"wired {ctx.operation_id}", timeout=chance.choice([None, patience_s, patience_s / 8]))

        async def batch(ctx):
            """All of a job at once."""
            name, *moves = ctx.prompt.split()

            async def do(verb, order):
                with suppress(ToolError, TimeoutError):
                    if verb == "hear":
                        note("expects", order)
                        note("heard", order, await ctx.wait_for(order, timeout=None if len(moves) % 2 else patience_s))
                    elif verb == "rush":  # the code gives up on its step, at any point of it
                        await asyncio.wait_for(ctx.step("ship", order=order, job=name), self.pause() / 20)
                    else:
                        await ctx.step(verb, order=order, job=name)

            await asyncio.gather(*(do(*move.split(":")) for move in moves))

        tools = [ship, lend, book, wire]
        self.clerks = [Agent(f"clerk-{it}", model=Clerk(self), tools=tools, recovery=it) for it in ("auto", "fail")]
        self.batches = [Agent(f"batch-{it}", engine=batch, tools=tools, recovery=it) for it in POLICIES]
        self.agents = [*self.clerks, *self.batches]


def job(chance, number, agent):
    """Jobs whose numbers are near each other want the same few orders."""
    is_batch = agent.startswith("batch")
    verbs = chance.choices([*TOOLS, *["hear", "rush"] * is_batch], k=chance.randint(1, 3) + is_batch)
    moves = [f"{verb}:{number // 6 + (chance.random() < 0.2)}" for verb in verbs]
    return " ".join([f"j{number}", *moves, *["fail"] * (not is_batch and chance.random() < 0.2)])


def entries(ledger, kind):
    return [entry[1:] for entry in ledger if entry[0] == kind]


def has_acted(ledger, operation):
    return any(name == operation for _, name, _ in entries(ledger, "acted"))


def signals_due(ledger):
    """The names that the world outside has been given a reason to signal."""
    wired = [f"wired {name}" for _, name, key in entries(ledger, "acted") if key.startswith("wire")]
    return list(dict.fromkeys([*wired, *(name for (name,) in entries(ledger, "expects"))]))


def subject_of(request, log):
    """The operation that a request of kind `unknown_outcome` asks about."""
    [opened] = [it for it in log if it["type"] == "request_opened" and it["request"] == request["id"]]
    return opened["holder"]["operation"] if opened["holder"] else opened["about"]


def attempt_to_judge(operation, log):
    """The call's latest attempt; or None if it is running, or if its signal will tell. A deleted task's log is []."""
    started = [it["seq"] for it in log if it.get("operation") == operation and it["type"] == "tool_call_started"]
    since = log[started[-1] :] if started else []
    is_over = any(it["type"] == "tool_call_finished" and it["operation"] == operation for it in since)
    is_running = log and not is_over and log[-1]["status"] != "FAILED"
    is_awaited = any(it["operation"] == operation for it in _waits_for_signals(log))
    return None if is_running or is_awaited else (operation, len(started))


def check(ledger, logs, deleted=()):
    """`deleted` has the logs of deleted tasks, as they were last seen."""
    check_keys(ledger, logs | dict(deleted))
    check_threads(ledger, logs)
    check_signals(ledger, logs)
    for log in logs.values():
        check_log(log)
        assert {it.get("reason") for it in log} <= {None, "crash_loop", "worker_lost", "model_error"}


def check_keys(ledger, logs):
    """No key acted twice, and one whose call succeeded has acted."""
    acts = Counter(key for _, _, key in entries(ledger, "acted"))
    assert set(acts.values()) <= {1}, f"a key acted twice: {[key for key in acts if acts[key] > 1]}"
    events = [event for log in logs.values() for event in log]  # a late signal also ends a call that was inherited
    calls = [call for it in events for call in it.get("calls") or filter(None, [it.get("call")])]
    keys = {it["operation"]: f"{it['tool']}:{json.loads(it['arguments']).get('order')}" for it in calls}
    for event in events:
        if event["type"] == "tool_call_finished" and event["outcome"] == "SUCCEEDED":
            key = keys[event["operation"]]
            assert acts[key] or not key.startswith(TOOLS), f"{event['operation']} succeeded, and never acted"


def check_threads(ledger, logs):
    """Each thread is one line, whose tasks worked one after another, and each of them saw all before it."""
    threads, work, views = defaultdict(list), defaultdict(list), defaultdict(list)
    for task, thread in entries(ledger, "joined"):
        threads[thread] += [task] * (task not in threads[thread])
    for place, (kind, task, *rest) in enumerate(ledger):
        work[task] += [place] * (kind in ("asked", "began", "acted"))
        views[task] += [rest] * (kind == "asked")
    for thread, tasks in threads.items():
        after = {logs[it][0]["parent"] if logs[it][0]["relation"] == "follow_up" else None: it for it in tasks}
        line, jobs, answers = [after[None]], [], set()
        while line[-1] in after:
            line.append(after[line[-1]])
        assert sorted(line) == sorted(tasks), f"the thread {thread} has branched"
        # A worker that is taken for lost may wake up, and make the one call that it had recorded.
        worked = [work[task] for task in line if work[task] and not _lost_a_worker(logs[task])]
        assert all(one[-1] < other[0] for one, other in pairwise(worked)), f"two tasks of {thread} worked at once"
        for task in line:
            log = logs[task]
            jobs.append(log[0]["prompt"].split()[0])
            assert all(answers <= set(its) for _, its in views[task]), f"{task} did not see all of {answers}"
            answers |= {it["result"] for it in log if it["type"] == "completed"}
            seen = [its[its.index(jobs[0]) :] if jobs[0] in its else [] for its, _ in views[task]]  # a fork has more
            assert all(view[: len(jobs)] == jobs for view in seen), f"{task} did not see all of {jobs}"
            sent = {it["message"]: it["text"].split()[0] for it in log if it["type"] == "message_queued"}
            jobs += [sent.pop(it["message"]) for it in log if it["type"] == "message_delivered"]
            jobs += sent.values()  # what the task never read goes on to the next
            assert log[-1]["type"] != "completed" or jobs in seen, f"{task} did not see all of {jobs}"


def check_signals(ledger, logs):
    """A name has one value, and every wait for it got that, unless it had ended in another way first."""
    values, sent_at = {}, {}
    for name, value, at in entries(ledger, "signalled"):
        assert values.setdefault(name, value) == value, f"the signal {name} fired twice"
        sent_at.setdefault(name, at)
    assert all(values[name] == value for name, value in entries(ledger, "heard"))
    for log in logs.values():
        for opened in _waits_for_signals(log):
            operation, name = opened["operation"], opened["wait"]["name"]
            later = [it for it in log[opened["seq"] :] if it.get("operation") == operation]
            told = [it for it in later if it["type"] == "tool_call_finished" and it["outcome"] != "UNKNOWN"]
            is_late = not name.startswith("wired") and sent_at[name] > opened["wait"].get("until", float("inf"))
            assert is_late or [it["output"] for it in told] == [values[name]], f"{operation} lost the signal {name}"
            assert all(it["type"] != "tool_call_started" for it in later), f"{operation} was run again"


def _waits_for_signals(log):
    return [it for it in log if it["type"] == "wait_opened" and it["wait"]["kind"] == "signal"]


def _lost_a_worker(log):
    return any(it["type"] == "recovered" or it.get("unconfirmed") for it in log)
