"""Files in a Pydantic AI agent's messages. A line of text stands for each, until a request is about to be sent."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import BinaryContent, ModelMessage, ModelResponse, ToolReturnPart, UserPromptPart

from perdure.core.content import Content
from perdure.core.files import File, FileRef, ref_of
from perdure.core.messages import Message, Turn, UserMessage
from perdure.engines.frameworks.history import History
from perdure.models.errors import refusal
from perdure.runtime.port import BuiltInRun, media_in, suspects, withholding
from perdure.tools.failures import describe, is_transient


def without_bytes(content: Content) -> str | list[str]:
    if not content.has_files:
        return content.text
    return [_line(ref_of(it)) if isinstance(it, File | FileRef) else Content(it).text for it in content.parts]


class Files(AbstractCapability[Any]):
    """It changes only what one attempt sends, so the messages that the agent keeps get no bytes from it."""

    def __init__(self, run: BuiltInRun[History]) -> None:
        self._run = run
        self._refs: dict[str, FileRef] = {}  # by each form that a file has had: its line, its digest or its text
        self._tries: list[frozenset[str]] = []  # the sets of files that this request is yet to be tried without
        self._refusal: str | None = None

    async def prompt(self) -> str | list[Any]:
        """It has the files themselves, since the agent's tools and hooks may read it."""
        content = self._run.prompt
        if not content.has_files:
            return content.text
        return await self._opened(content, {file.file for file in content.files if file.form == "media"})

    def to_store(self, messages: Sequence[ModelMessage]) -> list[ModelMessage]:
        def closed(item: Any) -> Any:
            return _line(ref) if (ref := self._ref_of(item)) else item

        return [_with_items(message, closed) for message in messages]

    async def prepare_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        conversation, messages = self._run.task.conversation, list(request_context.messages)
        if not conversation.files:
            return request_context
        self._refs |= {_line(ref): ref for ref in conversation.files}
        outline = list(map(self._outline_of, messages))
        media = media_in(outline, conversation.withheld.get(request_context.model.model_name, ()))
        if self._refusal is None:
            self._tries = [frozenset(), *suspects(outline, media)]
        left = set(media) - self._tries[0]
        for place in reversed(range(len(messages))):  # a file that comes twice is shown where it came last
            if isinstance(it := outline[place], UserMessage) and it.content.has_files:
                messages[place] = await self._with_bytes(messages[place], it.content, left)
        request_context.messages = messages
        return request_context

    async def on_model_request_error(self, ctx: RunContext[Any], *, request_context: Any, error: Exception) -> Any:
        """A file that the provider refuses is left out from then on, or it would fail all the rest of its thread."""
        if len(self._tries) > 1 and (why := _refusal_in(error)):
            self._tries, self._refusal = self._tries[1:], self._refusal or why
            raise exceptions.RetryModelRequest from error
        self._refusal = None
        raise error

    async def after_model_request(self, ctx: RunContext[Any], *, request_context: Any, response: Any) -> Any:
        if self._refusal is not None:
            self._run.report(*withholding(request_context.model.model_name, self._tries[0], self._refusal))
            self._refusal = None
        return response

    def _ref_of(self, item: object) -> FileRef | None:
        name = item.identifier if isinstance(item, BinaryContent) else item
        return self._refs.get(name) if isinstance(name, str) else None

    def _outline_of(self, message: ModelMessage) -> Message:
        if isinstance(message, ModelResponse):
            return Turn("", (), ())
        items = [item for part in message.parts for item in _items_of(part)]
        return UserMessage(Content(*filter(None, map(self._ref_of, items))))

    async def _with_bytes(self, message: ModelMessage, files: Content, media: set[str]) -> ModelMessage:
        opened = iter(await self._opened(files, media))
        return _with_items(message, lambda item: next(opened) if self._ref_of(item) else item)

    async def _opened(self, content: Content, media: set[str]) -> list[Any]:
        items: list[Any] = []
        for part, opened in zip(content.parts, (await self._run.opened(content, media)).parts, strict=True):
            if isinstance(opened, File):
                ref = ref_of(opened)
                self._refs[ref.file] = ref
                items.append(BinaryContent(opened.data, media_type=ref.media_type, identifier=ref.file))
            else:
                items.append(text := Content(opened).text)
                if isinstance(part, FileRef):
                    self._refs[text] = part
        return items


def _line(ref: FileRef) -> str:
    """Stored messages have this, so its form never changes."""
    return f"[file {ref.file} {ref.media_type} {ref.name or ''}]"


def _items_of(part: object) -> list[Any]:
    return part.content if isinstance(part, UserPromptPart | ToolReturnPart) and isinstance(part.content, list) else []


def _with_items(message: ModelMessage, change: Callable[[Any], Any]) -> ModelMessage:
    parts: list[Any] = list(map(copy, message.parts))
    for part in filter(_items_of, parts):
        part.content = list(map(change, part.content))
    message = copy(message)
    message.parts = parts
    return message


def _refusal_in(error: Exception) -> str | None:
    """The library itself raises errors of several kinds for a file that it cannot send to a model."""
    if isinstance(error, exceptions.ModelHTTPError):
        found = refusal(error.model_name, error.status_code, error.body)
        return str(found) if found.kind in ("fatal", "overflow") else None
    return None if is_transient(error) or isinstance(error, exceptions.ModelConnectionError) else describe(error)
