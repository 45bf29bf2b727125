"""OpenTelemetry spans in the GenAI conventions. They hold names, ids and counts, never a prompt or a payload."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from perdure.core.events import Outcome
from perdure.core.messages import Usage
from perdure.core.state import State
from perdure.runtime.log.task_log import TaskLog

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_UNTRACED: AbstractContextManager[Any] = nullcontext(lambda usage: None)


def _is_on() -> bool:
    """A program that has not imported OpenTelemetry has set up no provider, and should not pay for spans."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def task_span(log: TaskLog) -> AbstractContextManager[object]:
    return _task_span(log) if _is_on() else _UNTRACED


def model_span(state: State, model: str) -> AbstractContextManager[Callable[[Usage], None]]:
    return _model_span(state, model) if _is_on() else _UNTRACED


def call_span(log: TaskLog, operation: str) -> AbstractContextManager[object]:
    return _call_span(log, operation) if _is_on() else _UNTRACED


@contextmanager
def _task_span(log: TaskLog) -> Iterator[None]:
    with _span(log.state, "invoke_agent", log.state.agent, {"gen_ai.agent.name": log.state.agent}) as span:
        yield
        span.set_attribute("perdure.task.status", log.state.status.value)
        if log.state.lifecycle.failure is not None:
            _fail(span, log.state.lifecycle.failure.reason)


@contextmanager
def _model_span(state: State, model: str) -> Iterator[Callable[[Usage], None]]:
    provider, _, name = model.partition(":")
    attributes = {"gen_ai.provider.name": provider.removesuffix("-chat"), "gen_ai.request.model": name or provider}
    with _span(state, "chat", name or provider, attributes) as span:
        yield lambda usage: span.set_attributes(
            {"gen_ai.usage.input_tokens": usage.input_tokens, "gen_ai.usage.output_tokens": usage.output_tokens}
        )


@contextmanager
def _call_span(log: TaskLog, operation: str) -> Iterator[None]:
    call = log.state.operation(operation)
    attributes = {"gen_ai.tool.name": call.tool, "gen_ai.tool.call.id": call.call_id, "perdure.operation.id": operation}
    with _span(log.state, "execute_tool", call.tool, attributes) as span:
        yield
        if (outcome := log.state.operation(operation).status) is not Outcome.SUCCEEDED:
            _fail(span, outcome.value)


@contextmanager
def _span(state: State, kind: str, subject: str, attributes: dict[str, str]) -> Iterator["Span"]:
    from opentelemetry import trace

    with trace.get_tracer("perdure").start_as_current_span(
        f"{kind} {subject}",
        kind=trace.SpanKind.CLIENT if kind == "chat" else trace.SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": kind, "gen_ai.conversation.id": state.id, **attributes},
        record_exception=False,  # an exception's message may quote a payload
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            _fail(span, type(error).__name__)
            raise


def _fail(span: "Span", kind: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
