"""One run of a graph, as its hooks see it: the way to the task from any thread, and the key of each step.

LangGraph goes on from a checkpoint, and runs each unfinished node again from its start. So a step is known by its node,
and among the like steps of that node by what it asks for, since those may begin in another order in each run.
"""

import asyncio
import concurrent.futures
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Set
from contextlib import suppress
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from langgraph._internal._constants import CONFIG_KEY_CHECKPOINT_MAP, CONFIG_KEY_DURABILITY, CONFIG_KEY_RUNTIME
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from perdure.core import events as e
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.journal import Operation
from perdure.core.scrubbing import scrubbed
from perdure.core.steps import Step
from perdure.engines.frameworks.guarded import ToolOptions
from perdure.engines.frameworks.langgraph_context import KeptContext
from perdure.engines.frameworks.langgraph_state import GraphState
from perdure.engines.frameworks.langgraph_values import Writer, digest
from perdure.runtime.port import BuiltInRun, as_json

T = TypeVar("T")

PATIENCE_S = 2  # for the other branches of a node to ask for the steps that the log has
REPLY = "reply"  # in a key, in place of a tool's name
SERDE = JsonPlusSerializer()


class Within(NamedTuple):
    """An attempt at a call, whose tool may take steps of its own."""

    key: str
    operation: str
    attempt: int


class Node(NamedTuple):
    name: str  # the same whenever the node is run again
    attempt: int  # under its retry policy


current: ContextVar["Scope | None"] = ContextVar("perdure_graph", default=None)
within: ContextVar[Within | None] = ContextVar("perdure_graph_call", default=None)


class Scope:
    def __init__(self, run: BuiltInRun[GraphState], tools: ToolOptions, names: Set[str], context: object) -> None:
        self.run, self.tools, self.names = run, tools, names
        self.context = KeptContext(run, SERDE, context)
        self.failures: list[tuple[Exception, TaskFailed]] = []  # what a model's error means, if the graph lets it out
        self.is_streaming = False
        self.raised: set[str] = set()  # the keys of the calls whose errors the graph has had
        self.claimed: defaultdict[object, set[str]] = defaultdict(set)  # the keys that each run of a node has used
        self.pure_nodes: Set[str] = set()  # the library's own nodes, which act only through steps
        self.pure_tasks: set[str] = set()  # the runs of those
        self._news = asyncio.Event()
        self._seen: dict[Any, Any] = {}
        self._loop, self._thread, self._task = asyncio.get_running_loop(), threading.get_ident(), asyncio.current_task()

    @property
    def is_over(self) -> bool:
        """A node that was cut short must not be recorded as if it had ended."""
        return self._task is None or self._task.done() or bool(self._task.cancelling())

    def writer(self, serde: SerializerProtocol = SERDE) -> Writer:
        return Writer(serde, self.run.own.pieces, self._seen)

    async def store(self, noted: e.EngineNoted, *, commits: bool = True) -> None:
        """Without `commits`, it goes with the next step, and so it is stored before that step acts."""
        if not self.is_over:
            self.run.report(noted)
            if commits:
                await self.run.decide(lambda _: ())

    def soon(self, call: Callable[[], None]) -> None:
        if threading.get_ident() == self._thread:
            return call()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call)

    def blocking(self, step: Callable[[], Coroutine[Any, Any, T]], what: str) -> T:
        """Take a step for sync code, which runs on a thread."""
        if threading.get_ident() == self._thread:
            raise ConfigError(
                f"Async code of the graph invokes {what} without `await`, which would block the loop that must record "
                "it. Write `await x.ainvoke(...)`, or make that function a plain `def`, and retry the task."
            )
        with suppress(concurrent.futures.CancelledError):  # which `except Exception` would catch
            if not self.is_over:
                return asyncio.run_coroutine_threadsafe(step(), self._loop).result()
        raise asyncio.CancelledError

    async def on_loop(self, step: Coroutine[Any, Any, T]) -> T:
        """Take a step for async code, which a sync node may have given a loop of its own."""
        if threading.get_ident() == self._thread:
            return await step
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(step, self._loop))

    def node(self, config: Mapping[str, Any]) -> Node:
        known, metadata, outer = config.get("configurable", {}), config.get("metadata", {}), within.get()
        place, saved = known.get("checkpoint_ns", ""), self.run.own.checkpoints.get("", {})
        task, graphs = place.rpartition(":")[2], known.get(CONFIG_KEY_CHECKPOINT_MAP, {})
        around = list(takewhile(lambda it: it[1] in saved.get(it[0], ()), graphs.items()))
        if not around or len(around) < len(graphs) or known.get(CONFIG_KEY_DURABILITY) != "sync":
            # A graph that is not saved here starts anew, with new ids, whenever the code around it is run again.
            task = digest(around[: len(graphs) - 1], re.sub(r":[^|]*", "", place), metadata.get("langgraph_step"))
        elif len(graphs) == 1 and metadata.get("langgraph_node") in self.pure_nodes:
            self.pure_tasks.add(task)
        info = getattr(known.get(CONFIG_KEY_RUNTIME), "execution_info", None)
        return Node(digest(outer.key, task) if outer else task, getattr(info, "node_attempt", 1))

    async def key(self, node: Node, kind: str, arguments: object, call_id: str | None = None) -> str:
        """That of the step in the log that this one repeats, or else a new one."""
        if self.is_over:
            raise asyncio.CancelledError
        if node.attempt > 1 and (node, within.get()) not in self.claimed:
            self.forget_replies(node.name)
        claimed, start, end = self.claimed[node, within.get()], f"{node.name} {kind} ", f" {digest(call_id)[:8]}."
        text, is_patient = scrubbed(as_json(arguments, f"The arguments of {kind}"), True), True
        while True:
            left = [it for it in self._steps(start) if it.key not in claimed and (it.key or "").endswith(".")]
            alike = [it for it in left if self.run.task.operation(it.operation).arguments == text]
            same = [it for it in alike if (it.key or "").endswith(end)]
            if same or not is_patient or all(it.is_void for it in left):
                break
            try:
                await asyncio.wait_for(self._news.wait(), PATIENCE_S)
            except TimeoutError:  # the code asks in other words each time. A tool's call then fails the task
                is_patient = False
        step = next(iter(same or alike or left), None)
        key = (step and step.key) or f"{start}{self.run.task.journal.total}-{len(claimed)}{end}"
        claimed.add(key)
        self._news.set()
        self._news = asyncio.Event()
        return key

    def recorded(self, key: str) -> Operation | None:
        step = self._step(key)
        return self.run.task.operation(step.operation) if step and not step.is_void else None

    def inherited(self, key: str) -> e.ToolCallFinished | None:
        """The result of a step that a tool took before it asked its question, and so under an earlier operation."""
        step, outer = self._step(key), within.get()
        if step is None or step.is_void or outer is None or step.parent == outer.operation:
            return None
        return self.run.task.operation(step.operation).told

    def forget_replies(self, node: str) -> None:
        """A node that failed before any call may have failed on a reply, so its next run asks the model anew."""
        steps = self._steps(f"{node} ")
        if steps and not self.is_over and len(steps) == len(self._steps(f"{node} {REPLY} ")):
            kept = tuple(it.operation for it in self.run.task.steps.recorded if it not in steps)
            self.run.report(e.EngineNoted({}, self.run.task.journal.total, kept))

    def _steps(self, start: str) -> list[Step]:
        return [it for it in self.run.task.steps.recorded if it.key and it.key.startswith(start)]

    def _step(self, key: str) -> Step | None:
        return next((it for it in reversed(self.run.task.steps.recorded) if it.key == key), None)
