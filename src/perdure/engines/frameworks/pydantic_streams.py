"""Shows a Pydantic AI model's text and thinking to the task's viewers as they arrive."""

from typing import Any

from pydantic_ai import exceptions, messages
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from perdure.runtime.port import Run


class Streamed(WrapperModel):
    """Only the request is streamed. The agent still gets a whole reply, as it does in a replay."""

    def __init__(self, wrapped: Model, run: Run[Any]) -> None:
        super().__init__(wrapped)
        self._run = run

    async def request(self, *arguments: Any, **options: Any) -> messages.ModelResponse:
        async with self.wrapped.request_stream(*arguments, **options) as events:
            async for event in events:
                match getattr(event, "delta", None) or (event.event_kind == "part_start" and event.part):
                    case messages.ThinkingPart(content=text) | messages.ThinkingPartDelta(content_delta=text) if text:
                        self._run.think(text)
                    case messages.TextPart(content=text) | messages.TextPartDelta(content_delta=text) if text:
                        self._run.stream(text)
        reply = events.get()
        # The library takes a stream that just stops for a whole reply, and makes up its finish reason.
        if reply.usage.unmeasured_requests and not (reply.provider_details or {}).get("finish_reason"):
            raise exceptions.ModelConnectionError(self.model_name, "The stream ended in the middle of the reply.")
        return reply


def can_stream(model: Model) -> bool:
    """Whether a streamed request does all that a plain one would."""
    if isinstance(model, FallbackModel):  # it cannot fall back once a stream has begun
        return False
    if isinstance(model, FunctionModel):
        return model.function is None
    # A class that overrides `request` alone, as for a cache or a guard, would be passed by.
    nearest = next(vars(it) for it in type(model).__mro__ if {"request", "request_stream"} & vars(it).keys())
    return "request_stream" in nearest and (not isinstance(model, WrapperModel) or can_stream(model.wrapped))
