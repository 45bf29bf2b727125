"""What the three wire formats share."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from perdure.core.content import Content
from perdure.core.files import File
from perdure.core.messages import Finish, ModelRequest, ToolCall, ToolResult
from perdure.models.prices import Tokens

Json = dict[str, Any]

_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class StreamError(Exception):
    """An error that came inside a stream. Its one argument is the provider's description."""


class Flow:
    """Text that is passed on as it arrives. Half of a surrogate pair waits for the event with its other half."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.pieces: list[str] = []
        self._show = show
        self._half = ""
        self._part: object = None

    def add(self, piece: str, part: object = None) -> None:
        """A new `part` begins a new paragraph."""
        if not piece:
            return
        piece = self._half + ("\n\n" if self.pieces and part != self._part else "") + piece
        self._half, self._part = piece[-1] if "\ud800" <= piece[-1] <= "\udbff" else "", part
        self._pass(piece.removesuffix(self._half))

    def end(self) -> str:
        self._pass(self._half)
        return "".join(self.pieces)

    def _pass(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece if piece.isascii() else whole_text([piece]))
            self._show(self.pieces[-1])


class Reader(ABC):
    """Puts one reply together from the events of its stream."""

    def __init__(self, on_text: Callable[[str], None], on_thinking: Callable[[str], None]) -> None:
        self.is_whole = False  # the provider has said that the reply is over
        self.failure: Json | None = None  # raised at the end of the stream, since the usage may still follow
        self.finish: Finish = "stop"
        self.tokens = Tokens()
        self.text, self.reasoning = Flow(on_text), Flow(on_thinking)

    @abstractmethod
    def count(self, event: Json) -> None:
        """Note the usage in an event, which may be an error."""

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def calls(self) -> list[ToolCall]: ...

    @abstractmethod
    def native(self) -> Any:
        """What must go back to the provider beside the text and the calls, if anything."""


def tokens_of(usage: Json, inputs: str, outputs: str) -> Tokens:
    """Read the usage in either of OpenAI's formats, which differ only in the field names `inputs` and `outputs`."""
    cache = usage.get(f"{inputs}_details") or {}
    counts = usage.get(inputs), usage.get(outputs), cache.get("cached_tokens"), cache.get("cache_write_tokens")
    tokens = Tokens(*(int(count or 0) for count in counts))
    # Gemini counts its thinking in the total alone, and bills it as output.
    rest = int(usage.get("total_tokens") or 0) - tokens.input_tokens if tokens.input_tokens else 0
    return tokens._replace(output_tokens=max(tokens.output_tokens, rest))


def cache_key(request: ModelRequest) -> str:
    """The same for all requests that begin alike, so that OpenAI routes them to the same cache."""
    beginning = "\n".join([request.instructions, *(tool.name for tool in request.tools)])
    return hashlib.sha256(beginning.encode(errors="replace")).hexdigest()[:32]


def call_id(call: ToolCall) -> str:
    """An id that every provider accepts, and that is the same in every request."""
    return call.id if _PLAIN_ID.fullmatch(call.id) else "call_" + hashlib.sha256(call.id.encode()).hexdigest()[:24]


def short_call_id(call: ToolCall) -> str:
    return call.id if _SHORT_ID.fullmatch(call.id) else hashlib.sha256(call.id.encode()).hexdigest()[:9]


def call_name(call: ToolCall) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"


def result_text(result: ToolResult) -> str:
    return result.text if result.text.strip() else "(no output)"


def files_in(content: Content) -> list[File]:
    """Those that came with their bytes. A bare reference is shown by its label, as text."""
    return [part for part in content.parts if isinstance(part, File)]


def laid_out(layout: Iterable[Json], text: Sequence[Json], calls: Sequence[Json]) -> Iterator[Json]:
    """A turn's text (one part or none) and calls, among the provider's own blocks and in their original order.

    In a stored layout, a block with the key "place" stands for the text or the next call, and holds its other fields.
    """
    parts = {"text": iter(text), "call": iter(calls)}
    for block in layout:
        if "place" not in block:
            yield block
        elif part := next(parts[block["place"]], None):
            yield {name: value for name, value in block.items() if name != "place"} | part
    yield from parts["text"]
    yield from parts["call"]


def whole_text(pieces: Iterable[str]) -> str:
    """Some servers send the two halves of a surrogate pair in two events."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
