"""Getting one reply from a task's model: budgets, retries, the breaker, parking and the fallback."""

from collections.abc import Sequence
from dataclasses import replace

from perdure.core import events as e
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.messages import Message, ModelRequest, Reply, ToolSpec, UserMessage
from perdure.core.state import State
from perdure.models.protocol import Model, ModelError
from perdure.runtime import tracing
from perdure.runtime.calls.failures import PassingFailure, after_model_failure, backoff_s
from perdure.runtime.run import Run

MAX_PARK_S = 7 * 86400
_GO_ON = UserMessage("Your last reply was empty. Go on with what is left, or give your answer if nothing is.")


class _EmptyReply(ModelError):
    """Claude gives one when it takes its turn for over, and gives it again for as long as the request is the same."""


class Overflow(TaskFailed):
    """The provider found the request too long. An engine that can shorten it catches this."""


def request_for(
    state: State, instructions: str, messages: Sequence[Message], tools: Sequence[ToolSpec], estimate: int
) -> ModelRequest:
    settings, step = state.settings, state.step if state.stage == "step" else None
    return ModelRequest(
        state.id, step, state.replies, instructions, messages, tools, settings.temperature, settings.thinking, estimate
    )


def check_budget(state: State) -> None:
    settings, usage = state.settings, state.usage
    tokens = usage.input_tokens + usage.output_tokens
    if settings.max_total_tokens is not None and tokens >= settings.max_total_tokens:
        raise TaskFailed("budget", f"The task has used {tokens:,} tokens of its {settings.max_total_tokens:,}.")
    if settings.max_cost_usd is not None and (usage.cost_usd or 0) >= settings.max_cost_usd:
        raise TaskFailed("budget", f"The task has cost ${usage.cost_usd:.4f} of its ${settings.max_cost_usd:g}.")


async def get_reply(run: Run, request: ModelRequest) -> Reply:
    """Raises TaskFailed when no model gives one."""
    settings = run.state.settings
    check_budget(run.state)
    reply = await _ask(run, settings.model, settings.model_options, request, settings.fallback_model is not None)
    reply = reply or await _ask(run, settings.fallback_model, settings.fallback_options, request, False)
    assert reply is not None
    return reply


def replied(state: State, request: ModelRequest, reply: Reply) -> e.ModelReplied:
    """The reply as an event, in which every call has an operation and an id that no other has."""
    calls: list[e.Call] = []
    for offset, call in enumerate(reply.calls):
        operation = state.operation_id(offset)
        is_usable = call.id and call.id not in state.call_ids and all(call.id != each.call_id for each in calls)
        calls.append(e.Call(operation, call.id if is_usable else operation, call.name, call.arguments.strip() or "{}"))
    return e.ModelReplied(reply.text, tuple(calls), reply.finish, reply.usage, reply.native, request.estimate)


async def _ask(
    run: Run, name: str | None, options: dict[str, object], request: ModelRequest, has_fallback: bool
) -> Reply | None:
    """The reply, or None to go to the fallback."""
    if name is None:
        raise ConfigError('The task has no model. Give its agent one: Agent(..., model="provider:name").')
    model = run.agent.model_for(name, options)
    breaker, attempt = run.shared.breakers[name, options.get("base_url")], 0
    while breaker.admits(run.now()):
        try:
            reply = await _stream(run, model, request)
        except ModelError as error:
            run.log.end_stream()  # viewers drop the partial text when they see the next event
            # A provider that names a time to come back is busy, not broken.
            breaker.report(run.now(), failed=error.kind == "transient" and error.retry_after_s is None)
            move = after_model_failure(error, attempt, has_fallback)
            run.stage(e.FailureHandled(name, str(error), move))
            if move == "fallback":
                return None
            if move == "park":
                run.park(run.now() + min(error.retry_after_s or 0, MAX_PARK_S), f"{name} asked for a wait")
            if move != "retry":
                raise _failure(error) from error
            await run.sleep((error.retry_after_s or 0) + backoff_s(attempt, run.shared.chance))
            attempt += 1
            if isinstance(error, _EmptyReply) and _GO_ON not in request.messages[-1:]:
                request = replace(request, messages=[*request.messages, _GO_ON])
        else:
            breaker.report(run.now(), failed=False)
            run.log.end_stream()
            return reply
    text = f"{name} keeps failing, so its circuit is open."
    run.stage(e.FailureHandled(name, text, "fallback" if has_fallback else "fail"))
    if has_fallback:
        return None
    raise PassingFailure("circuit_open", text, max(0, breaker.probe_at - run.now()))


async def _stream(run: Run, model: Model, request: ModelRequest) -> Reply:
    on_text = run.stream if request.number is not None else lambda text: None  # a summary is not for viewers
    with tracing.model_span(run.state, model.name) as note_usage:
        reply = await run.interruptibly(lambda: model.reply(request, on_text))
        note_usage(reply.usage)
    if not reply.calls and not reply.text.strip() and reply.finish != "length":
        raise _EmptyReply("transient", f"{model.name} gave an empty reply.")
    return reply


def _failure(error: ModelError) -> TaskFailed:
    if error.kind == "overflow":
        return Overflow("model_error", str(error))
    if error.kind == "transient":
        return PassingFailure("model_error", str(error), error.retry_after_s or 0)
    return TaskFailed("quota" if error.kind == "quota" else "model_error", str(error))
