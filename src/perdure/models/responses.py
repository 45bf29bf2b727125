"""OpenAI's Responses API. Nothing is stored at the provider: the log is the only history."""

from collections.abc import Iterator
from typing import Any

from perdure.core.files import File
from perdure.core.messages import ModelRequest, ToolCall, Turn
from perdure.models import media, wire
from perdure.models.hosted import OpenAIHosted
from perdure.models.wire import Json, Reader, StreamError

_PLACES = {"message": "text", "function_call": "call"}
_IN_THE_TURN = {"content", "name", "arguments", "call_id"}
_MAX_IMAGE_URL = 20 * 1024 * 1024


class OpenAI(OpenAIHosted):
    provider = "openai"
    _path = "/responses"
    _text_type = "input_text"

    def _reader(self) -> Reader:
        return _ResponsesReader()

    def _body(self, request: ModelRequest) -> Json:
        tools = [
            {
                "type": "function",
                "name": it.name,
                "description": it.description,
                "parameters": it.schema,
                "strict": False,
            }
            for it in request.tools
        ]
        return {
            "model": self.model,
            "instructions": request.instructions or None,
            "input": self._history(request),
            "tools": tools or None,
            "temperature": request.temperature,
            "reasoning": request.thinking and {"effort": "none" if request.thinking == "off" else request.thinking},
            "include": None if self.model.startswith(("gpt-3", "gpt-4")) else ["reasoning.encrypted_content"],
            "max_output_tokens": self.max_output_tokens,
            "store": False,
            "stream": True,
        }

    def _turn_items(self, turn: Turn, native: Any) -> Iterator[Json]:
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


class _ResponsesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._items: dict[object, Json] = {}
        self._has_text = False

    def feed(self, event: Json) -> str:
        kind = event.get("type", "").removeprefix("response.")
        if kind in ("output_text.delta", "refusal.delta"):
            self._has_text = True
            return str(event["delta"])
        if kind in ("reasoning_summary_text.delta", "reasoning_text.delta"):
            self.reasoning.append(event["delta"])
        elif kind in ("output_item.added", "output_item.done"):
            item = event["item"]
            self._items[event.get("output_index", item.get("call_id") or item.get("id"))] = item
        elif kind == "function_call_arguments.delta" and (item := self._items.get(event.get("output_index"))):
            item["arguments"] = (item.get("arguments") or "") + event["delta"]
        elif kind == "failed":
            raise StreamError(event["response"].get("error"))
        elif kind in ("completed", "incomplete"):
            return self._end(event["response"], is_cut=kind == "incomplete")
        return ""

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
            if item["type"] in _PLACES
            else item
            for item in self._items.values()
        ]

    def _end(self, response: Json, is_cut: bool) -> str:
        if (reason := (response.get("incomplete_details") or {}).get("reason")) == "content_filter":
            raise StreamError({"code": reason, "message": "the reply ended with content_filter"})
        self.tokens = wire.tokens_of(response.get("usage") or {}, "input_tokens", "output_tokens")
        self.is_whole, self.finish = True, "length" if is_cut or reason else "stop"
        self._items = dict(enumerate(response.get("output") or self._items.values()))
        messages = [item for item in self._items.values() if item["type"] == "message" and not self._has_text]
        return "".join(part.get("text") or "" for item in messages for part in item["content"])
