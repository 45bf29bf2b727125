"""OpenAI's Responses API. Nothing is stored at the provider: the log is the only history."""

from collections.abc import Callable, Iterator
from typing import Any

from perdure.core.files import File
from perdure.core.messages import ModelRequest, ToolCall, Turn
from perdure.models import media, wire
from perdure.models.hosted import OPENAI, Hosted
from perdure.models.quirks import Traits
from perdure.models.schemas import parameters_of
from perdure.models.terms import Terms
from perdure.models.wire import Json, Reader, StreamError

_PLACES = {"message": "text", "function_call": "call"}
_IN_THE_TURN = {"content", "name", "arguments", "call_id"}
_MAX_IMAGE_URL = 20 * 1024 * 1024


class OpenAI(Hosted):
    provider = "openai"
    _service = OPENAI
    _path = "/responses"
    _text_type = "input_text"

    def _reader(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reader:
        return _ResponsesReader(on_text, request.on_thinking)

    def _body(self, request: ModelRequest, terms: Terms) -> Json:
        traits, instructions = terms.traits, request.instructions
        history = self._history(request.messages, traits)
        mark = wire.BREAKPOINT if traits.takes_breakpoints and request.number is not None else {}
        if instructions and (mark or not traits.caches_instructions):  # only a part of the input can hold a breakpoint
            content = [{"type": "input_text", "text": instructions, **mark}]
            history, instructions = [{"role": "developer", "content": content}, *history], ""
        reasoning = {"effort": terms.effort, "summary": "auto" if terms.is_thinking and traits.shows_thinking else None}
        tools = [
            {
                "type": "function",
                "name": it.name,
                "description": it.description,
                "parameters": parameters_of(it),
                "strict": False,
            }
            for it in request.tools
        ]
        return {
            "model": self.model,
            "instructions": instructions or None,
            "input": history,
            "tools": tools or None,
            "temperature": terms.temperature,
            "reasoning": {name: value for name, value in reasoning.items() if value} or None,
            "include": ["reasoning.encrypted_content"] if traits.encrypts_reasoning else None,
            "prompt_cache_key": wire.cache_key(request) if traits.takes_cache_key else None,
            "max_output_tokens": self.max_output_tokens,
            "store": False,
            "stream": True,
        }

    def _turn_items(self, turn: Turn, native: Any, traits: Traits) -> Iterator[Json]:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        text = [{"type": "message", "role": "assistant", "content": content}] if turn.text.strip() else []
        calls = [
            {
                "type": "function_call",
                "call_id": wire.call_id(it),
                "name": wire.call_name(it),
                "arguments": it.arguments,
            }
            for it in turn.calls
        ]
        # The API refuses a reasoning item that lacks its encrypted content, or that no message or call follows.
        layout = [item for item in native or () if item["type"] != "reasoning" or item.get("encrypted_content")]
        items = list(wire.laid_out(layout, text, calls))
        while items[-1]["type"] == "reasoning":
            items.pop()
        yield from items
        for call, result in zip(calls, turn.results, strict=True):
            yield {"type": "function_call_output", "call_id": call["call_id"], "output": self._result(result)}

    def _file_block(self, file: File) -> Json:
        if file.media_type == media.PDF:
            return {"type": "input_file", **media.openai_pdf(file)}
        return {"type": "input_image", "image_url": media.data_url(file), "detail": "auto"}

    def _obstacle(self, file: File) -> str | None:
        if file.media_type != media.PDF and len(media.data_url(file)) > _MAX_IMAGE_URL:
            return "this model takes images of up to 15 MiB"
        return super()._obstacle(file)


def _is_commentary(item: Json) -> bool:
    """A note on the way to the answer. OpenAI's SDK takes any phase that it does not know for one too."""
    return item.get("type") == "message" and item.get("phase") not in (None, "final_answer")


class _ResponsesReader(Reader):
    def __init__(self, on_text: Callable[[str], None], on_thinking: Callable[[str], None]) -> None:
        super().__init__(on_text, on_thinking)
        self._items: dict[object, Json] = {}

    def count(self, event: Json) -> None:
        if usage := (event.get("response") or {}).get("usage"):
            self.tokens = wire.tokens_of(usage, "input_tokens", "output_tokens")

    def feed(self, event: Json) -> None:
        kind, place = event.get("type", "").removeprefix("response."), event.get("output_index", event.get("item_id"))
        if kind in ("output_text.delta", "refusal.delta"):
            if _is_commentary(self._items.get(place, {})):
                self.reasoning.add(event["delta"], place)
            else:
                self.text.add(event["delta"])
        elif kind in ("reasoning_summary_text.delta", "reasoning_text.delta"):
            self.reasoning.add(event["delta"], (place, event.get("summary_index")))
        elif kind in ("output_item.added", "output_item.done"):
            item = event["item"]
            self._items[event.get("output_index", item.get("call_id") or item.get("id"))] = item
        elif kind == "function_call_arguments.delta" and (item := self._items.get(event.get("output_index"))):
            item["arguments"] = (item.get("arguments") or "") + event["delta"]
        elif kind == "failed":
            raise StreamError(event["response"].get("error"))
        elif kind in ("completed", "incomplete"):
            self._end(event["response"], is_cut=kind == "incomplete")

    def calls(self) -> list[ToolCall]:
        return [
            ToolCall(item.get("call_id") or "", item.get("name") or "", item.get("arguments") or "")
            for item in self._items.values()
            if item["type"] == "function_call"
        ]

    def native(self) -> Any:
        if not any(item["type"] == "reasoning" or item.get("phase") for item in self._items.values()):
            return None
        return [
            {name: item[name] for name in item if name not in _IN_THE_TURN} | {"place": _PLACES[item["type"]]}
            if item["type"] in _PLACES and not _is_commentary(item)
            else item
            for item in self._items.values()
            if item.get("content") or not _is_commentary(item)
        ]

    def _end(self, response: Json, is_cut: bool) -> None:
        if (reason := (response.get("incomplete_details") or {}).get("reason")) == "content_filter":
            raise StreamError({"code": reason, "message": "the reply ended with content_filter"})
        self.is_whole, self.finish = True, "length" if is_cut or reason else "stop"
        self._items = dict(enumerate(response.get("output") or self._items.values()))
        if not self.text.pieces:
            answers = [item for item in self._items.values() if item["type"] == "message" and not _is_commentary(item)]
            self.text.add("".join(part.get("text") or "" for item in answers for part in item["content"]))
