"""A graph's tool calls, each as an operation.

An operation's result is the text that the model reads. Whatever else a call gives, such as a `Command`, an artifact or
the class of its error, is noted just before that, so that a replay has it too.
"""

import asyncio
import json
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import pydantic_core
from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields
from langgraph._internal._constants import (
    CONFIG_KEY_RESUME_MAP,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
)
from langgraph.errors import GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from perdure.core import events as e
from perdure.core.content import Content, value_of
from perdure.core.effects import Effect
from perdure.core.errors import TaskFailed
from perdure.core.files import File
from perdure.core.journal import Operation
from perdure.engines.frameworks.guarded import guarded
from perdure.engines.frameworks.langgraph_files import without_bytes
from perdure.engines.frameworks.langgraph_questions import AGAIN, answer_to, as_asked, mark_of
from perdure.engines.frameworks.langgraph_scope import SERDE, Scope, Within, within
from perdure.engines.frameworks.langgraph_values import digest, mended, read
from perdure.tools.failures import ToolError, describe, may_have_acted
from perdure.tools.futures import on_thread
from perdure.tools.lazy import awaited
from perdure.tools.results import render
from perdure.tools.tool import MAX_NAME, NOT_HAPPENED, Tool, expect_wait
from perdure.tools.waiting import WaitFor

_ASKS = "It stopped to ask a person, and is called again with the answer."

_Invoke = Callable[[Any, dict[str, Any]], Awaitable[Any]]


def run(scope: Scope, original: Any, tool: BaseTool, tool_input: Any, *rest: Any, **options: Any) -> Any:
    async def invoke(given: Any, options: dict[str, Any]) -> Any:
        def outcome() -> tuple[Any, Exception | None]:
            try:
                return original(tool, given, *rest, **options), None
            except Exception as error:
                return None, error

        value, error = await asyncio.shield(on_thread(lambda: [outcome()], lambda it: it[0]))
        if error is not None:
            raise error
        return value

    return scope.blocking(lambda: _Call(scope, tool, tool_input, options, invoke).result(), f"the tool {tool.name}")


async def arun(scope: Scope, original: Any, tool: BaseTool, tool_input: Any, *rest: Any, **options: Any) -> Any:
    def invoke(given: Any, options: dict[str, Any]) -> Any:
        return original(tool, given, *rest, **options)

    return await _Call(scope, tool, tool_input, options, invoke).result()


def format_output(scope: Scope, original: Any, content: Any, *rest: Any, **options: Any) -> Any:
    """LangChain would make text of Perdure's own results, and of work that has yet to be done."""
    is_lazy = hasattr(content, "__await__") or hasattr(content, "__next__") or hasattr(content, "__anext__")
    return content if is_lazy or _is_ours(content) else original(content, *rest, **options)


def handle_tool_error(scope: Scope, original: Any, error: Exception, *rest: Any, **options: Any) -> Any:
    """A tool's `handle_tool_error` would word a timeout like any failure, and the model would try again."""
    if may_have_acted(error):
        raise error
    return original(error, *rest, **options)


def parameters_of(tool: BaseTool) -> dict[str, Any]:
    """Those that the model gives, without what is injected."""
    schema = tool.tool_call_schema
    if tool.args_schema is None:
        return dict(tool.args)
    return dict(schema.get("properties", {}) if isinstance(schema, dict) else get_fields(schema))


class _Call:
    """One invocation. It takes a further operation after each question that its tool asks, and for each retry."""

    def __init__(self, scope: Scope, tool: BaseTool, given: Any, options: dict[str, Any], invoke: _Invoke) -> None:
        self._scope, self._tool, self._given, self._options, self._invoke = scope, tool, given, options, invoke
        self._id: str | None = options.get("tool_call_id")
        self._name = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:MAX_NAME]
        self._parameters = parameters_of(tool)
        self._config = ensure_config(options.get("config"))
        self._key = ""
        self._answers: list[Any] = []  # to the tool's own questions
        self._inner_answers: dict[str, Any] = {}  # to those of graphs that it invokes, by their ids
        self._fresh: dict[str, Any] = {}  # what the latest attempt gave, if it was made in this run

    async def result(self) -> Any:
        scope = self._scope
        try:
            arguments = self._arguments()
        except ValueError:
            if self._tool.handle_validation_error:  # it fails in the same way again, and words the error
                return await self._invoke(self._given, self._options)
            raise
        self._key = await scope.key(scope.node(self._config), f"call-{self._name}", arguments, self._id)
        asked: dict[str, Any] = {}
        for number in count():
            key = f"{self._key}{number or ''}"
            try:
                return self._value(key, await self._step(key, arguments))
            except ToolError as error:
                told = error
            noted = {} if told.may_have_acted else self._noted(key)
            if "asks" in noted or "misfit" in noted:
                asked = noted if "asks" in noted else asked
                try:
                    await self._ask(key, asked, is_again="misfit" in noted)
                except ToolError as error:
                    return self._refusal(error)
            elif "error" not in noted:
                return noted["value"] if "value" in noted else self._refusal(told)
            elif key not in scope.raised:  # else the node is run again by its retry policy
                scope.raised.add(key)
                raise self._fresh.get("raised") or _rebuilt(*noted["error"]) from told

    def _arguments(self) -> dict[str, Any]:
        """As the function will get them, so that a rule or a key cannot be misled by how the model spelled them."""
        given, fields = self._given, self._parameters
        parsed = self._tool._parse_input(dict(given) if isinstance(given, dict) else given, self._id)  # noqa: SLF001
        if not isinstance(parsed, dict):
            parsed = given = {next(iter(fields), "input"): parsed}
        elif self._tool.args_schema is not None and not isinstance(self._tool.args_schema, dict):
            # A default that is made anew for each call, such as an id, would make a replay look like another call.
            steady = {name for name, it in fields.items() if name in given or not getattr(it, "default_factory", None)}
            parsed = {name: value for name, value in parsed.items() if name in steady}
        plain = mended({name: value for name, value in parsed.items() if not isinstance(value, ToolRuntime)})
        values: dict[str, Any] = pydantic_core.to_jsonable_python(
            plain, inf_nan_mode="strings", bytes_mode="base64", fallback=lambda it: f"<{type(it).__name__}>"
        )
        return values | {name: sorted(values[name], key=repr) for name, it in plain.items() if isinstance(it, set)}

    async def _step(self, key: str, arguments: dict[str, Any]) -> Content:
        scope, self._fresh = self._scope, {}
        if told := scope.inherited(key):
            if told.outcome is e.Outcome.SUCCEEDED:
                return told.output
            raise ToolError(told.output.text, may_have_acted=told.outcome is e.Outcome.UNKNOWN)
        was_over = (before := scope.recorded(key)) is not None and before.told is not None
        try:
            return await scope.run.call(self._guarded(key), arguments, key=key)
        finally:
            if scope.run.own.held.get(self._tool.name) and not was_over and key == self._key:
                self._release(key)

    def _guarded(self, key: str) -> Tool:
        scope, tool = self._scope, self._tool
        options, has_asked = dict(scope.tools.get(tool.name, {})), bool(self._answers or self._inner_answers)
        if has_asked or scope.run.own.held.get(tool.name):  # a call that has got as far as asking was let through
            options["approval"] = not has_asked
        if waits := self._waits_inside(key):
            # It was stopped at a step of its own, and can go on only by running from its start. Whoever calls
            # interrupt() has written the tool for that. In any other case a person must say so.
            options.setdefault("on_unknown", "ask")
            if has_asked or "ask_user" in waits:
                options.setdefault("reconcile", lambda: NOT_HAPPENED)
        found = guarded(self._name, self._parameters, lambda: self._attempt(key), options)
        function = getattr(tool, "coroutine", None) or getattr(tool, "func", None) or tool._run  # noqa: SLF001
        if "WaitFor" in str(getattr(function, "__annotations__", {}).get("return")):
            expect_wait(found)
        return found

    def _waits_inside(self, key: str) -> set[str]:
        pending = filter(self._scope.run.task.is_pending, self._inner(key))
        return {it.tool for it in pending if it.signal or (it.requests and not it.attempts)}

    def _inner(self, key: str) -> list[Operation]:
        """The steps that were taken inside the operations whose keys begin so."""
        task = self._scope.run.task
        outer = {it.operation for it in task.steps.recorded if it.key and it.key.startswith(key)}
        return [task.operation(it.operation) for it in task.steps.recorded if it.parent in outer]

    def _release(self, key: str) -> None:
        """Later calls of the tool need no approval on account of this one."""
        run, name, operation = self._scope.run, self._tool.name, self._scope.recorded(key)
        given = self._given if isinstance(self._given, dict) else {}
        held, mark = list(run.own.held[name]), mark_of({it: given[it] for it in given if it in self._parameters})
        if mark in held and operation and operation.told and not self._scope.is_over:
            held.remove(mark)
            run.report(e.EngineNoted({"held": {name: held}}))

    async def _attempt(self, key: str) -> object:
        operation, questions = self._scope.recorded(key), count()
        assert operation is not None
        within.set(Within(self._key, operation.id, operation.attempts))
        config = self._own_config(questions.__next__, is_again=key != self._key or operation.attempts > 1)
        if operation.effect is Effect.UNSAFE:
            self._scope.run.shelter()
        given = self._given
        if isinstance(given, dict):
            given = {
                name: replace(it, config=config) if isinstance(it, ToolRuntime) else it for name, it in given.items()
            }
        try:
            value = await awaited(self._invoke(given, {**self._options, "config": config}))
        except GraphInterrupt as stop:
            asks = json.dumps(list(map(as_asked, stop.args[0])))
            self._note(key, asks=asks, is_own=next(questions) > len(self._answers))
            raise ToolError(_ASKS, may_have_acted=False) from None
        except ParentCommand as order:
            self._note(key, order=order.args[0])
            return _text_of(order.args[0])
        except Exception as error:
            if is_invalid_resume(error):
                self._note(key, misfit=True)
                raise ToolError(_ASKS, may_have_acted=False) from None
            kind = type(error)
            self._note(key, error=[kind.__module__, kind.__qualname__, describe(error)])
            self._fresh["raised"] = error
            if operation.effect is Effect.UNSAFE and any(map(_has_acted, self._inner(self._key))):
                raise ToolError(f"{describe(error)}, after a call inside it had acted", may_have_acted=True) from error
            raise
        is_bare = type(value) is ToolMessage and type(value.content) is str and value.status == "success"
        is_bare = is_bare and not (value.artifact is not None or value.additional_kwargs or value.response_metadata)
        if is_bare or type(value) is str or _is_ours(value):
            self._note(key)
            return value.content if is_bare else value
        if self._id is not None and not _parts_of(value):  # what lazy work has given
            self._note(key)
            return value
        self._note(key, value=value)
        if isinstance(value, ToolMessage) and value.status == "error":
            raise ToolError(_text_of(value), may_have_acted=False)
        return _text_of(value) if _parts_of(value) else render(value)

    def _own_config(self, next_question: Callable[[], int], *, is_again: bool) -> Any:
        """LangGraph numbers questions and inner graphs by node. A finished call takes no number when its node is run
        again, so each call has numbers of its own."""
        known = self._config.get("configurable", {})
        if (pad := known.get(CONFIG_KEY_SCRATCHPAD)) is None:
            return self._config
        own = {
            CONFIG_KEY_SCRATCHPAD: replace(
                pad,
                resume=list(self._answers),
                interrupt_counter=next_question,
                get_null_resume=lambda consume=False: None,
                subgraph_counter=count(int(digest(self._key)[:12], 16)).__next__,
            ),
            CONFIG_KEY_RESUME_MAP: self._inner_answers,
            CONFIG_KEY_RESUMING: is_again,
            CONFIG_KEY_SEND: lambda writes: known[CONFIG_KEY_SEND]([it for it in writes if it[0] != "__resume__"]),
        }
        return {**self._config, "configurable": known | own}

    async def _ask(self, key: str, noted: Mapping[str, Any], *, is_again: bool) -> None:
        if is_again and noted["is_own"]:
            self._answers.pop()
        self._inner_answers = {}  # a graph keeps the answers that it has had
        for place, asked in enumerate(json.loads(noted["asks"])):
            answer = await answer_to(self._scope, asked, f"{key}?{place}", AGAIN if is_again else "")
            if noted["is_own"]:
                self._answers.append(answer)
            else:
                self._inner_answers[asked["id"]] = answer

    def _note(self, key: str, **outputs: Any) -> None:
        scope, self._fresh = self._scope, outputs
        scope.context.note()
        if outputs or scope.run.own.outputs.get(key):
            writer = scope.writer()
            try:
                stored = writer.write(outputs)
            except (TypeError, RecursionError):
                stored = {"lost": True}
            scope.run.report(e.EngineNoted({"pieces": writer.new, "outputs": {key: stored}}))

    def _noted(self, key: str) -> dict[str, Any]:
        own = self._scope.run.own
        noted: dict[str, Any] = self._fresh or read(SERDE, own.outputs.get(key) or {}, own.pieces)
        return noted

    def _value(self, key: str, result: Content) -> Any:
        noted = self._noted(key)
        if "lost" in noted:
            raise TaskFailed(
                "runtime_error",
                f"The tool {self._tool.name} gave a value that LangGraph cannot serialize, and its node cannot go on "
                "without it. Let the tool return data, and start a new task.",
            )
        if "order" in noted:
            raise ParentCommand(noted["order"])
        if "value" in noted:
            return mended(noted["value"])
        if self._id is None:
            return without_bytes(result) if result.has_files else value_of(result)
        return ToolMessage(without_bytes(result), name=self._tool.name, tool_call_id=self._id)

    def _refusal(self, error: ToolError) -> ToolMessage:
        """Code that invokes a tool by itself would take a text for the tool's result, so it gets the error."""
        if self._id is None:
            raise error
        return ToolMessage(str(error), name=self._tool.name, tool_call_id=self._id, status="error")


def _has_acted(operation: Operation) -> bool:
    return operation.effect is Effect.UNSAFE and operation.status is not e.Outcome.FAILED


def _is_ours(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return isinstance(value, WaitFor) or any(isinstance(it, File) for it in parts)


def _parts_of(value: object) -> list[Any]:
    return [it for it in (value if isinstance(value, list) else [value]) if isinstance(it, ToolMessage | Command)]


def _text_of(value: Any) -> str:
    texts = []
    for part in _parts_of(value):
        update = getattr(part, "update", None) if isinstance(part, Command) else {"messages": [part]}
        messages = update.get("messages") if isinstance(update, dict) else None
        texts += [str(it.text) for it in _parts_of(messages) if isinstance(it, ToolMessage)]
    return "\n\n".join(texts) or "Done."


def _rebuilt(module: str, name: str, text: str) -> Exception:
    """An error of the class that the tool raised, since the graph may handle it by its class."""
    with suppress(Exception):
        kind: Any = sys.modules[module]
        for part in name.split("."):
            kind = getattr(kind, part)
        if issubclass(kind, Exception):
            error: Exception = kind.__new__(kind)
            error.args = (text.removeprefix(f"{kind.__name__}: "),)
            str(error)
            return error
    return ToolError(text, may_have_acted=False)
