"""Files in an SDK agent's items. A line of text stands for each, until a request is about to be sent."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import agents

from perdure.core.content import Content, Data
from perdure.core.errors import ConfigError
from perdure.core.files import File, FileRef, ref_of
from perdure.core.messages import Message, Turn, UserMessage
from perdure.runtime.port import BuiltInRun


def user_message(content: Content) -> Any:
    parts = [{"type": "input_text", "text": _text_of(part)} for part in content.parts]
    return {"role": "user", "content": parts if content.has_files else content.text}


def as_output(content: Content) -> list[Any]:
    """A result that has files, in the SDK's form. An image that came as an address is still one."""
    return [
        part.value if isinstance(part, Data) and _parts_in(part.value) else {"type": "text", "text": _text_of(part)}
        for part in content.parts
    ]


def with_files(value: object) -> object:
    """What a tool has returned, with the SDK's images and files as `File`s, whose bytes stay out of the events."""
    parts = list(map(_as_part, _parts_in(value) or ()))
    if parts and all(isinstance(part, str) for part in parts):
        return "\n\n".join(map(str, parts))
    return parts if any(isinstance(part, File) for part in parts) else value


class Attachments:
    """The files of one request."""

    def __init__(self, run: BuiltInRun[Any], items: Sequence[Any]) -> None:
        self._run, self._items = run, items
        self._refs = {_text_of(ref): ref for ref in run.task.conversation.files}
        self.outline = list(map(self._outline_of, items)) if self._refs else []

    async def items(self, media: set[str], *, in_results: bool) -> list[Any]:
        """With the bytes of `media`. Chat Completions takes none `in_results`, so there a message follows with them."""
        items, moved = list(self._items), dict[int, list[Any]]()
        for place, message in reversed(list(enumerate(self.outline))):  # a file is shown where it came last
            if isinstance(message, UserMessage) and message.content.has_files:
                opened = map(_as_input, (await self._run.opened(message.content, media)).parts)
                field = _field_of(item := items[place])
                parts = [next(opened) if self._ref_of(part) else part for part in item[field]]
                if field == "output" and not in_results:
                    end = next((it for it in range(place, len(items)) if _field_of(items[it]) != "output"), len(items))
                    moved.setdefault(end, [])[:0] = [part for part in parts if part["type"] != "input_text"]
                    parts = [
                        new if new["type"] == "input_text" else old for old, new in zip(item[field], parts, strict=True)
                    ]
                items[place] = {**item, field: parts}
        for place in sorted(filter(moved.get, moved), reverse=True):
            items.insert(place, {"role": "user", "content": moved[place]})
        return items

    def _ref_of(self, part: Any) -> FileRef | None:
        return self._refs.get(part.get("text", "")) if isinstance(part, dict) else None

    def _outline_of(self, item: Any) -> Message:
        if item.get("role") != "user" and _field_of(item) != "output":
            return Turn("", (), ())
        parts = item.get(_field_of(item))
        return UserMessage(Content(*filter(None, map(self._ref_of, parts if isinstance(parts, list) else ()))))


def _field_of(item: Any) -> str:
    return "output" if item.get("type") == "function_call_output" else "content"


def _text_of(part: Any) -> str:
    """Stored items have a file's line, so its form never changes."""
    ref = ref_of(part) if isinstance(part, File | FileRef) else None
    return f"[file {ref.file} {ref.media_type} {ref.name or ''}]" if ref else Content(part).text


def _parts_in(value: object) -> list[Any] | None:
    return agents.ItemHelpers._convert_tool_output_as_structured(value)  # noqa: SLF001


def _as_part(part: dict[str, Any]) -> object:
    if part["type"] == "input_text":
        return part["text"]
    head, _, data = (part.get("image_url") or part.get("file_data") or "").partition(";base64,")
    if head.startswith("data:"):
        with suppress(ValueError, ConfigError):  # the tool has acted, so what it gave is passed on as it is
            return File(b64decode(data, validate=True), head.removeprefix("data:"), part.get("filename"))
    return {**part, "type": part["type"].removeprefix("input_")}


def _as_input(part: Any) -> dict[str, Any]:
    if not isinstance(part, File):
        return {"type": "input_text", "text": Content(part).text}
    url = f"data:{part.media_type};base64,{b64encode(part.data).decode()}"
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": part.name or "file.pdf"}
