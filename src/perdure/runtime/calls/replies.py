"""Getting one reply from a task's model: budgets, retries, the breaker, parking and the fallback."""

from collections.abc import Sequence
from dataclasses import replace

from perdure.core import events as e
from perdure.core.content import Content
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.messages import Message, ModelRequest, Reply, ToolSpec, UserMessage
from perdure.core.state import State
from perdure.models.protocol import Model, ModelError
from perdure.runtime import tracing
from perdure.runtime.calls import attachments
from perdure.runtime.failures import PassingFailure, after_model_failure, backoff_s
from perdure.runtime.hold import Hold

MAX_PARK_S = 7 * 86400
_GO_ON = UserMessage(Content("Your last reply was empty. Go on with what is left, or give your answer if nothing is."))


class _EmptyReply(ModelError):
    """Claude gives one when it takes its turn for over, and gives it again for as long as the request is the same."""


class Overflow(TaskFailed):
    """The provider found the request too long. An engine that can shorten it catches this."""


def request_for(
    state: State, instructions: str, messages: Sequence[Message], tools: Sequence[ToolSpec], estimate: int
) -> ModelRequest:
    settings, step = state.settings, state.outline.running
    return ModelRequest(
        state.id,
        step,
        state.journal.replies,
        instructions,
        messages,
        tools,
        settings.temperature,
        settings.thinking,
        estimate,
    )


def check_budget(state: State) -> None:
    settings, usage = state.settings, state.journal.usage
    tokens = usage.input_tokens + usage.output_tokens
    if settings.max_total_tokens is not None and tokens >= settings.max_total_tokens:
        raise TaskFailed("budget", f"The task has used {tokens:,} tokens of its {settings.max_total_tokens:,}.")
    if settings.max_cost_usd is not None and (usage.cost_usd or 0) >= settings.max_cost_usd:
        raise TaskFailed("budget", f"The task has cost ${usage.cost_usd:.4f} of its ${settings.max_cost_usd:g}.")


async def get_reply(hold: Hold, request: ModelRequest) -> Reply:
    """Raises TaskFailed when no model gives one."""
    settings = hold.state.settings
    check_budget(hold.state)
    reply = await _ask(hold, settings.model, settings.model_options, request, settings.fallback_model is not None)
    reply = reply or await _ask(hold, settings.fallback_model, settings.fallback_options, request, False)
    assert reply is not None
    return reply


def replied(state: State, request: ModelRequest, reply: Reply) -> e.ModelReplied:
    """The reply as an event, in which every call has an operation and an id that no other has."""
    calls: list[e.RecordedCall] = []
    for offset, call in enumerate(reply.calls):
        operation = state.next_operation_id(offset)
        is_usable = (
            call.id and call.id not in state.conversation.call_ids and all(call.id != each.call_id for each in calls)
        )
        calls.append(
            e.RecordedCall(operation, call.id if is_usable else operation, call.name, call.arguments.strip() or "{}")
        )
    return e.ModelReplied(reply.text, tuple(calls), reply.finish, reply.usage, reply.native, request.estimate)


async def _ask(
    hold: Hold, name: str | None, options: dict[str, object], request: ModelRequest, has_fallback: bool
) -> Reply | None:
    """The reply, or None to go to the fallback."""
    if name is None:
        raise ConfigError('The task has no model. Give its agent one: Agent(..., model="provider:name").')
    model = hold.agent.model_for(name, options)
    breaker, attempt = hold.shared.breakers[name, options.get("base_url")], 0
    # The conversation knows its own files. Any other list of messages is the engine's, and is searched.
    is_searched = hold.state.conversation.files or request.messages is not hold.state.conversation.messages
    has_files = is_searched and any(content.has_files for content in attachments.contents_of(request.messages))
    while breaker.admits(hold.now()):
        try:
            reply = await (_stream_with_files if has_files else _stream)(hold, model, request)
        except ModelError as error:
            hold.log.end_stream()  # viewers drop the partial text when they see the next event
            # A provider that names a time to come back is busy, not broken.
            breaker.report(hold.now(), failed=error.kind == "transient" and error.retry_after_s is None)
            move = after_model_failure(error, attempt, has_fallback)
            hold.add(e.FailureHandled(name, str(error), move))
            if move == "fallback":
                return None
            if move == "park":
                await hold.wait_for(e.Wait("time", until=hold.now() + min(error.retry_after_s or 0, MAX_PARK_S)))
                continue
            if move != "retry":
                raise _failure(error) from error
            await hold.back_off((error.retry_after_s or 0) + backoff_s(attempt, hold.shared.chance))
            attempt += 1
            if isinstance(error, _EmptyReply) and _GO_ON not in request.messages[-1:]:
                request = replace(request, messages=[*request.messages, _GO_ON])
        else:
            breaker.report(hold.now(), failed=False)
            hold.log.end_stream()
            return reply
    text = f"{name} keeps failing, so its circuit is open."
    hold.add(e.FailureHandled(name, text, "fallback" if has_fallback else "fail"))
    if has_fallback:
        return None
    raise PassingFailure("circuit_open", text, max(0, breaker.probe_at - hold.now()))


async def _stream_with_files(hold: Hold, model: Model, request: ModelRequest) -> Reply:
    """A file that the provider refuses is left out from then on, or it would fail every later request of its thread."""

    async def ask(without: frozenset[str]) -> Reply:
        window, sent = hold.state.conversation.window, set(media) - without
        messages = await attachments.attached(hold.log.store, request.messages, sent, window)
        return await _stream(hold, model, replace(request, messages=messages))

    await hold.log.commit()  # the latest result's files are read from the store
    media = attachments.media_in(request.messages, hold.state.conversation.withheld.get(model.name, ()))
    refusal = None
    for without in (frozenset[str](), *attachments.suspects(request.messages, media)):
        try:
            reply = await ask(without)
        except ModelError as error:
            if error.kind not in ("fatal", "overflow"):
                raise
            refusal = refusal or error
            hold.log.end_stream()
        else:
            if refusal is not None:
                hold.add(*attachments.withholding(model.name, without, refusal))
            return reply
    assert refusal is not None
    raise refusal


async def _stream(hold: Hold, model: Model, request: ModelRequest) -> Reply:
    on_text = hold.log.stream if request.number is not None else lambda text: None  # a summary is not for viewers
    if request.number is not None:
        request.on_thinking = hold.log.think
    with tracing.model_span(hold.state, model.name) as note_usage:
        reply = await hold.interruptibly(lambda: model.reply(request, on_text))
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
