"""A conversation as the items of a request. Each wire format adds how it writes a turn and a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import msgspec

from perdure.core.content import Content
from perdure.core.files import File
from perdure.core.messages import Message, ToolResult, Turn
from perdure.models.quirks import Traits
from perdure.models.wire import Json, files_in, result_text


class Transcript(ABC):
    _text_type: ClassVar[str] = "text"

    def __init__(self, name: str) -> None:
        self.name = name
        self._encoded: WeakKeyDictionary[Message, tuple[Traits, msgspec.Raw]] = WeakKeyDictionary()

    @abstractmethod
    def _turn_items(self, turn: Turn, native: Any, traits: Traits) -> Iterable[Json]:
        """A turn in the wire format. `native` is the provider's own data for the turn, if this model wrote it."""

    @abstractmethod
    def _file_block(self, file: File) -> Json: ...

    def _obstacle(self, file: File) -> str | None:
        """Why the provider would refuse the file, and the whole request with it."""
        return None if file.data else "it is empty"

    def _history(self, messages: Sequence[Message], traits: Traits) -> list[Json | msgspec.Raw]:
        """A message without files is encoded only once, so unchanged history gives unchanged bytes."""
        history: list[Json | msgspec.Raw] = []
        for message in messages:
            if (kept := self._encoded.get(message)) is None or kept[0] is not traits:
                items = list(self._items(message, traits))
                if any(files_in(it.content) for it in (message.results if isinstance(message, Turn) else [message])):
                    history += items
                    continue
                kept = self._encoded[message] = traits, msgspec.Raw(msgspec.json.encode(items)[1:-1])
            history.append(kept[1])
        return history

    def _items(self, message: Message, traits: Traits) -> Iterable[Json]:
        if isinstance(message, Turn):
            native = message.native
            return self._turn_items(message, native.data if native and native.maker == self.name else None, traits)
        content = message.content
        return [{"role": "user", "content": self._blocks(content) if files_in(content) else content.text}]

    def _result(self, result: ToolResult) -> str | list[Json]:
        return self._blocks(result.content) if files_in(result.content) else result_text(result)

    def _files_apart(self, call: str, tool: str, result: ToolResult) -> list[Json]:
        """The files of a result that can hold only text, as blocks for the user's message that follows it."""
        files = files_in(result.content)
        return self._blocks(Content(f"From the result of {tool}, call {call}:", *files)) if files else []

    def _blocks(self, content: Content) -> list[Json]:
        """The parts in their order. A file follows its label, since an image's block has no place for a name."""
        blocks: list[Json] = []
        said: list[str] = []
        for part in content.parts:
            if (text := Content(part).text).strip():  # a blank block is refused
                said.append(text)
            if not isinstance(part, File):
                continue
            if obstacle := self._obstacle(part):
                said[-1] += f" (not shown: {obstacle})"
            else:
                blocks += {"type": self._text_type, "text": "\n\n".join(said)}, self._file_block(part)
                said.clear()
        return [*blocks, {"type": self._text_type, "text": "\n\n".join(said)}] if said else blocks
