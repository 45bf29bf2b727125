"""The capability that takes a Pydantic AI agent's model requests and tool calls through the log."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import pydantic_core
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.capabilities._pending_messages import PendingMessageDrainCapability
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.usage import RunUsage

from perdure.core.content import Content
from perdure.core.effects import Effect
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.events import Outcome
from perdure.core.messages import Usage
from perdure.core.shapes import Json
from perdure.engines.frameworks.guarded import ToolOptions
from perdure.engines.frameworks.history import History
from perdure.engines.frameworks.pydantic_files import Files
from perdure.engines.frameworks.pydantic_nesting import Inside, inner_acts, within
from perdure.engines.frameworks.pydantic_outputs import DepsRule, Outputs, as_returned, usage_in
from perdure.engines.frameworks.pydantic_replies import DOWN, dumped, failure_in, usage_of
from perdure.engines.frameworks.pydantic_streams import Streamed, can_stream
from perdure.engines.frameworks.pydantic_tools import Listing, check_names, tool_for, values_of, wait_for
from perdure.engines.frameworks.repeats import REPEATS_A_FAILURE, ReplyCalls
from perdure.runtime.port import REPEATED, BuiltInRun, OneAtATime
from perdure.tools.context import ToolContext
from perdure.tools.failures import ToolError, describe, may_have_acted
from perdure.tools.tool import Tool, expect_wait

_WANTS_APPROVAL, _WANTS_RETRY = "Not executed: it asks for approval first.", "Try again: "
_OUTPUT = "The output: "
_DELIBERATE = (
    exceptions.ModelRetry,
    exceptions.ToolRetryError,
    exceptions.ToolFailed,
    exceptions.ToolFailedError,
    ToolError,
)


@dataclass
class Rules:
    """What holds for an agent, and for those that run inside its tools."""

    tools: ToolOptions
    own: Listing
    inner: Listing
    deps: DepsRule
    unstreamed: set[str] | None  # the models that have refused to stream; None if none is to be asked


class Journaled(AbstractCapability[Any]):
    """For one run of one agent. With `by_position` its steps have no keys and do not overlap, as in release 1."""

    def __init__(
        self,
        run: BuiltInRun[History],
        rules: Rules,
        *,
        by_position: bool = False,
        outer: Inside | None = None,
        prefix: str = "",
    ) -> None:
        self._run = run
        self._steps = OneAtATime(run) if by_position else run
        self._rules = rules
        self._outer = outer
        self._prefix = prefix
        self._counts = Counter[str]()
        self._calls = ReplyCalls(self._steps, unmade=_WANTS_APPROVAL)
        self._call_ids: list[str] = []  # those of the latest reply
        self._offered: set[str] = set()
        self._claimed: set[str] = set()
        self._is_live = False  # it has come past the replies that the log has

    def get_instructions(self) -> str | None:
        return None if self._outer else self._run.instructions or None

    def get_wrapper_model(self, model: Any) -> Streamed | None:
        if self._outer or self._rules.unstreamed is None or not can_stream(model):
            return None
        return Streamed(model, self._run, self._rules.unstreamed)

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> ModelResponse:
        fresh: list[ModelResponse] = []
        was_asked = False

        async def ask() -> tuple[str, Usage, str]:
            nonlocal was_asked
            if was_asked:  # an outage has passed while other calls ran, but the library takes one request to a step
                await self._run.stop()
            was_asked = True
            await self._check_none_skipped()
            try:
                reply = await handler(request_context)
            except exceptions.ModelRetry as retry:  # a hook has turned the reply down, and a replay must do the same
                return "", Usage(), _WANTS_RETRY + retry.message
            except Exception as error:
                # A wait would cut an unsafe tool short. That gets its agent's failures itself, to handle or to fail by.
                failure, outer = failure_in(error), self._outer
                if failure is None or (outer and not (failure.kind in DOWN and outer.effect.is_repeatable)):
                    raise
                raise failure from error
            record = json.dumps(data := dumped([reply]), ensure_ascii=False, separators=(",", ":"))
            is_changed = "\\ud" in ascii(reply.parts)  # or else the agent gets its own object, with all that JSON drops
            fresh.extend(ModelMessagesTypeAdapter.validate_python(data) if is_changed else [reply])  # type: ignore[arg-type]
            return "" if self._outer else fresh[0].text or "", usage_of(self._run.task, reply), record

        if self._outer and not self._counts and self._outer.has_gone_astray(self._run.task, self._prefix):
            why = "A tool was run again, and gave another prompt to an agent that had acted. Make it give the same."
            await self._run.stop(TaskFailed("runtime_error", why))
        name, key = request_context.model.model_name, self._key(ctx, "reply")
        record = await self._run.uncatchably(
            self._steps.own_model(name, {"turn": ctx.run_step}, ask, key=self._in_log(key))
        )
        if not was_asked:  # the library delivers enqueued messages inside the request
            await PendingMessageDrainCapability().before_model_request(ctx, request_context)
        if record.startswith(_WANTS_RETRY):
            raise exceptions.ModelRetry(record.removeprefix(_WANTS_RETRY))
        [reply] = fresh or ModelMessagesTypeAdapter.validate_json(record)
        assert isinstance(reply, ModelResponse)
        self._calls = ReplyCalls(self._steps, unmade=_WANTS_APPROVAL)
        self._call_ids = [call.tool_call_id for call in reply.tool_calls]
        self._offered.update(ctx.tool_manager.tools or () if ctx.tool_manager else ())
        self._count(ctx, RunUsage(requests=1) + reply.usage)
        return reply

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        has_counted = False

        async def execute() -> object:
            nonlocal has_counted
            value = await handler(args)
            has_counted = True
            return outputs.result(value)

        name, outputs = tool_def.name, Outputs(ctx, self._rules.deps, self._claimed)
        options = {**self._rules.tools.get(name, {}), **({"approval": True} if ctx.tool_call_approved else {})}
        properties, written = tool_def.parameters_json_schema.get("properties", {}), call.args_as_dict()
        values = values_of(properties, written, args)
        try:
            result, note = await self._call(outputs, name, properties, written, values, execute, options)
        except ToolError as error:
            raise exceptions.ToolFailed(str(error)) from None
        ctx.usage.tool_calls += not has_counted  # the library counts only a call that it has seen run
        self._count(ctx, RunUsage(tool_calls=1))
        return as_returned(result, note)

    async def wrap_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any) -> Any:
        """An output function may have side effects, so it is recorded as a tool call."""

        async def execute() -> str:
            made.append(await handler(output))
            return _OUTPUT + pydantic_core.to_json(made[-1], inf_nan_mode="strings").decode()

        if not output_context.has_function:
            return await handler(output)
        made: list[object] = []
        outputs = Outputs(ctx, self._rules.deps, self._claimed)
        try:
            text = (await self._call(outputs, "output", {}, {"output": output}, {}, execute, {}))[0].text
        except ToolError as error:
            if str(error) not in (REPEATED, REPEATS_A_FAILURE):
                raise
            raise exceptions.ModelRetry(str(error)) from None
        if self._outer and made:  # a tool's code expects the function's own type, which only a replay cannot give
            return made[-1]
        return json.loads(text.removeprefix(_OUTPUT)) if text.startswith(_OUTPUT) else text

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        """This only lets the calls through to `wrap_tool_execute`, which then waits for a person."""
        return DeferredToolResults(approvals={call.tool_call_id: True for call in requests.approvals})

    async def _call(
        self,
        outputs: Outputs,
        name: str,
        properties: Json,
        arguments: Json,
        values: Json,
        execute: Callable[[], Awaitable[object]],
        options: Json,
    ) -> tuple[Content, Json]:
        """The call's result, and the note of its other outputs."""
        run, ctx, attempts = self._run, outputs.ctx, list[Inside]()
        is_in_reply = ctx.tool_call_id in self._call_ids
        key = self._key(ctx, f"{name} {self._call_ids.index(str(ctx.tool_call_id))}" if is_in_reply else name)

        async def attempt(ours: ToolContext) -> object:
            settings = run.task.settings
            is_strict = bool(self._rules.inner.tools or settings.max_total_tokens or settings.max_cost_usd)
            attempts.append(inside := Inside(key, tool.effect, ctx.usage, self._guard, is_strict))
            if not tool.effect.is_repeatable:
                run.shelter()
            outputs.begin()
            try:
                with within(inside):
                    return await execute()
            except exceptions.CallDeferred as deferred:
                # A program that names no signal may send none, so a person can give the result too, from the start.
                if not (deferred.metadata or {}).keys() & {"signal", "timeout"} and not tool.effect.is_repeatable:
                    tool.on_unknown, outputs.note["asks"] = "ask", ours.operation_id
                return wait_for(deferred, ours, is_due=bool(outputs.note.get("asks")))
            except Exception as error:
                if (said := _as_failure(error, tool, bool(inner_acts(run.task, key)))) is None:
                    raise
                raise said from None
            finally:
                if (note := outputs.end(inside.usage)) or key in run.own.outputs:
                    run.report(run.own.noting_outputs(key, note))

        # Only the same operation replays the calls inside it, so a person is asked now, and not at the model's repeat.
        if inner_acts(run.task, key):
            options = {"on_unknown": "ask", **options}
        if run.own.outputs.get(key, {}).get("asks"):
            options = {**options, "on_unknown": "ask"}
        await self._check_names()
        tool = tool_for(name, properties, values, attempt, options)
        if self._rules.own.may_wait(name) or self._rules.inner.may_wait(name):
            expect_wait(tool)
        result: Content | ToolError
        try:
            result = await self._calls.call(tool, pydantic_core.to_jsonable_python(arguments), self._in_log(key))
        except ToolError as error:
            result = error
        note = run.own.outputs.get(key, {})
        self._count(ctx, usage_in(note))
        try:
            if not attempts:
                outputs.replay(note)
        except TaskFailed as failure:
            await run.stop(failure)
        if "asks" in note and (settled := run.task.operation(note["asks"])).status is Outcome.SUCCEEDED:
            result = settled.output or result  # a signal that settles an unknown outcome leaves the step's as it was
        if isinstance(result, Content):
            return result, note
        if str(result) == _WANTS_APPROVAL:
            raise exceptions.ApprovalRequired
        if str(result).startswith(_WANTS_RETRY):
            raise exceptions.ModelRetry(str(result).removeprefix(_WANTS_RETRY))
        raise result

    def _guard(self, outer: Inside, prefix: str) -> list[object]:
        return [Journaled(self._run, self._rules, outer=outer, prefix=prefix), Files(self._run)]

    async def _check_names(self) -> None:
        """A toolset that is listed only in a run could not be checked before it."""
        rules = self._rules
        # A tool that is hidden for now is there all the same, unless it could be on offer under another name.
        hidden = rules.own.tools if self._offered <= rules.own.tools.keys() | rules.tools.keys() else {}
        try:
            if not (self._outer or rules.inner.is_open):
                check_names(rules.tools, {*self._offered, *hidden, *rules.inner.tools})
        except ConfigError as error:
            await self._run.stop(TaskFailed("runtime_error", str(error)))

    async def _check_none_skipped(self) -> None:
        """A model that is not told of a call that was made would ask for it again."""
        task = self._run.task
        for step in () if self._is_live else task.steps.recorded:
            key, call = step.key or "", task.operation(step.operation)
            is_ours = key.startswith(self._prefix) and "/" not in key.removeprefix(self._prefix)
            what, _, count = key.rpartition(" ")
            has_acted = call.effect is Effect.UNSAFE and not (step.is_void or step.is_optional)
            if key and is_ours and has_acted and self._counts[what] < int(count):
                why = (
                    f"The agent has passed over {call.id}, a call of {call.tool} that it had made. Its tools or "
                    "validators have changed, or depend on the time or on chance. Mend that, and retry the task."
                )
                await self._run.stop(TaskFailed("runtime_error", why))
        self._is_live = True

    def _key(self, ctx: RunContext[Any], what: str) -> str:
        """A call that asks for approval comes a second time, so the key counts."""
        self._counts[key := f"{self._prefix}{ctx.run_step} {what}"] += 1
        return f"{key} {self._counts[key]}"

    def _in_log(self, key: str) -> str | None:
        return key if self._steps is self._run else None

    def _count(self, ctx: RunContext[Any], usage: RunUsage) -> None:
        """An inner agent may add to the usage of the outer one, whose replay will not run it."""
        if self._outer and ctx.usage is self._outer.run_usage:
            self._outer.usage.incr(usage)


def _as_failure(error: Exception, tool: Tool, has_acted: bool) -> ToolError | None:
    """What to record in place of a tool's exception, if anything. `has_acted` is for the agents that it ran."""
    if isinstance(error, exceptions.ApprovalRequired):
        return ToolError(_WANTS_APPROVAL)
    if has_acted and not (tool.effect.is_repeatable or isinstance(error, _DELIBERATE)):
        return ToolError(f"it failed after its agent had made calls ({describe(error)})", may_have_acted=True)
    retry = next((it for it in (error, error.__cause__) if isinstance(it, exceptions.ModelRetry)), None)
    if retry is None:
        return None
    if not may_have_acted(retry.__context__):
        return ToolError(_WANTS_RETRY + retry.message)
    if retry.__cause__ is None:  # the library's own timeout leaves a thread running, unseen by any hook
        tool.reconcile(lambda: None)
    return ToolError(retry.message.rstrip("."), may_have_acted=True)
