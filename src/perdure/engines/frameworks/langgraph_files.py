"""Files in a graph's messages. A line of text stands for each, until a request is about to be sent."""

import base64
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from perdure.core.content import Content
from perdure.core.files import File, FileRef, ref_of
from perdure.core.messages import Message, Turn, UserMessage
from perdure.runtime.port import BuiltInRun, media_in, suspects


def without_bytes(content: Content) -> str | list[str | dict[Any, Any]]:
    if not content.has_files:
        return content.text
    texts = [_line(ref_of(it)) if isinstance(it, File | FileRef) else Content(it).text for it in content.parts]
    return [{"type": "text", "text": text} for text in texts if text]


class Request:
    """The messages of one request. `tries` has the sets of files to send it without, for as long as it is refused."""

    def __init__(self, run: BuiltInRun[Any], model: str, messages: list[BaseMessage]) -> None:
        self._run, self._messages, conversation = run, messages, run.task.conversation
        self._refs = {_line(ref): ref for ref in conversation.files}
        outline = list(map(self._outline_of, messages)) if self._refs else []
        self._media = media_in(outline, conversation.withheld.get(model, ()))
        self.tries = [frozenset[str](), *suspects(outline, self._media)]

    async def messages(self, without: frozenset[str]) -> list[BaseMessage]:
        if not self._refs:
            return self._messages
        left, found = set(self._media) - without, list[BaseMessage]()
        results = 0  # how many of the messages after this one are results of the same reply's calls
        for message in reversed(self._messages):  # a file that comes twice is shown where it came last
            is_result = isinstance(message, ToolMessage)
            if any(map(self._ref_of, _blocks_of(message))):
                blocks = [await self._opened(it, left) if self._ref_of(it) else it for it in _blocks_of(message)]
                # Not every provider takes an image in a result, and none takes another message among the results.
                if media := [it for it in blocks if is_result and isinstance(it, dict) and "base64" in it]:
                    found.insert(len(found) - results, HumanMessage([*media]))
                    blocks = [old if new in media else new for old, new in zip(message.content, blocks, strict=True)]
                message = message.model_copy(update={"content": blocks})
            found.append(message)
            results = results + 1 if is_result else 0
        return found[::-1]

    def _ref_of(self, block: Any) -> FileRef | None:
        return self._refs.get(block.get("text", "")) if isinstance(block, dict) else None

    def _outline_of(self, message: BaseMessage) -> Message:
        if isinstance(message, AIMessage):
            return Turn("", (), ())
        return UserMessage(Content(*filter(None, map(self._ref_of, _blocks_of(message)))))

    async def _opened(self, block: Any, media: set[str]) -> dict[str, Any]:
        opened = await self._run.opened(Content(ref := self._refs[block["text"]]), media)
        if not isinstance(file := opened.parts[0], File):
            return {"type": "text", "text": opened.text}
        data = {"base64": base64.b64encode(file.data).decode(), "mime_type": ref.media_type}
        if ref.media_type.startswith("image/"):
            return {"type": "image", **data}
        return {"type": "file", **data, "extras": {"filename": ref.name or "file.pdf"}}


def _line(ref: FileRef) -> str:
    """Checkpoints have this, so its form never changes."""
    return f"[file {ref.file} {ref.media_type} {ref.name or ''}]"


def _blocks_of(message: BaseMessage) -> list[Any]:
    return message.content if isinstance(message.content, list) else []
