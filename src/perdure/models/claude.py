"""Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from perdure.core.files import File
from perdure.core.messages import ModelRequest, Reply, ToolCall, Turn
from perdure.models import media, wire
from perdure.models.hosted import Hosted
from perdure.models.prices import Tokens
from perdure.models.protocol import ModelError
from perdure.models.wire import Json, Reader, StreamError

OUTPUT_TOKENS = 16_000  # the API requires max_tokens, and has no default
_BUDGETS = {"low": 2_000, "medium": 6_000, "high": 12_000}
_TAKES_A_BUDGET = re.compile(r"claude-(3|\w+-4(-[015])?(-\d{8}|-latest)?$)")  # later ones take an effort
_PLACES = {"text": "text", "tool_use": "call"}
_CACHED = {"type": "ephemeral"}
_STALE = "bound to a different conversation"
_DROP_STALE = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
_UNIONS = ("oneOf", "anyOf", "allOf")
_MAX_IMAGE_BASE64 = 10 * 1024 * 1024
_MAX_IMAGE_PIXELS = 8000


class Anthropic(Hosted):
    provider = "anthropic"
    _sdk = "anthropic"
    _path = "/v1/messages"
    _key_variable = "ANTHROPIC_API_KEY"
    _url_variable = "ANTHROPIC_BASE_URL"
    _default_url = "https://api.anthropic.com"
    _drops_stale = False

    async def reply(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reply:
        """Some models reject their own earlier thinking blocks once the tools or the history have changed, as at each
        stage of a plan and at a compaction. Only those models accept the setting that drops stale blocks, so it is
        turned on by the first such rejection."""
        was_dropping = self._drops_stale
        try:
            return await super().reply(request, on_text)
        except ModelError as error:
            if was_dropping or _STALE not in str(error):
                raise
        self._drops_stale = True
        return await super().reply(request, on_text)

    def _headers(self) -> dict[str, str]:
        return {"anthropic-beta": "thinking-binding-controls-2026-08-01"} if self._drops_stale else {}

    def _connect(self, base_url: str = "", **options: Any) -> Any:
        import anthropic

        return anthropic.AsyncAnthropic(base_url=base_url.removesuffix("/v1"), **options)

    def _reader(self) -> Reader:
        return _MessagesReader()

    def _body(self, request: ModelRequest) -> Json:
        tools = [
            {"name": it.name, "description": it.description, "input_schema": _flat(it.schema)} for it in request.tools
        ]
        body: Json = {
            "model": self.model,
            "system": request.instructions or None,
            "messages": self._history(request),
            "tools": tools or None,
            "max_tokens": self.max_output_tokens or OUTPUT_TOKENS,
            "cache_control": _CACHED if request.number is not None else None,
            "stream": True,
        }
        adaptive = _DROP_STALE if self._drops_stale else {"type": "adaptive"}
        if request.thinking is None:
            return body | {"temperature": request.temperature, "thinking": adaptive if self._drops_stale else None}
        if request.thinking == "off":
            return body | {"temperature": request.temperature, "thinking": {"type": "disabled"}}
        if not _TAKES_A_BUDGET.search(self.model):  # a temperature beside thinking is refused
            return body | {"thinking": adaptive, "output_config": {"effort": request.thinking}}
        budget = max(1024, min(_BUDGETS[request.thinking], body["max_tokens"] * 3 // 4))
        thinking = {"type": "enabled", "budget_tokens": budget}
        return body | {"thinking": thinking, "max_tokens": max(body["max_tokens"], budget + 256)}

    def _turn_items(self, turn: Turn, native: Any) -> Iterator[Json]:
        text = [{"type": "text", "text": turn.text}] if turn.text.strip() else []
        calls: list[Json] = [
            {"type": "tool_use", "id": wire.call_id(it), "name": wire.call_name(it), "input": msgspec.Raw(it.arguments)}
            for it in turn.calls
        ]
        layout = [block for block in native or () if block["type"] != "thinking" or block.get("signature")]
        blocks = list(wire.laid_out(layout, text, calls))
        while blocks[-1]["type"].endswith("thinking"):  # a message may not end with a thinking block
            blocks.pop()
        yield {"role": "assistant", "content": blocks}
        results, files = list[Json](), list[Json]()
        for call, it in zip(calls, turn.results, strict=True):
            content = wire.result_text(it) if it.is_error else self._result(it)  # an error may hold only text
            results += [{"type": "tool_result", "tool_use_id": call["id"], "content": content, "is_error": it.is_error}]
            files += self._files_apart(call["id"], call["name"], it) if it.is_error else ()
        if results:
            yield {"role": "user", "content": results + files}

    def _file_block(self, file: File) -> Json:
        source = {"type": "base64", "media_type": file.media_type, "data": media.Base64(file)}
        return {"type": "document" if file.media_type == media.PDF else "image", "source": source}

    def _obstacle(self, file: File) -> str | None:
        if file.media_type != media.PDF and len(media.Base64(file)) > _MAX_IMAGE_BASE64:
            return "this model takes images of up to 7.5 MiB"
        if media.longest_side(file.data) > _MAX_IMAGE_PIXELS:
            return f"this model takes images of up to {_MAX_IMAGE_PIXELS} pixels a side"
        return super()._obstacle(file)


def _flat(schema: Json) -> Json:
    """The API refuses a union at the top of a schema, as some MCP servers have. The server still checks it."""
    branches = [it for name in _UNIONS for it in schema.get(name, ()) if isinstance(it, dict)]
    properties = {name: rules for it in (*branches, schema) for name, rules in it.get("properties", {}).items()}
    return {name: schema[name] for name in schema if name not in _UNIONS} | {"properties": properties}


class _MessagesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: Json = {}

    def feed(self, event: Json) -> str:
        kind, delta = event.get("type"), event.get("delta") or {}
        if kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
            return str(event["content_block"].get("text") or "")
        if kind == "content_block_delta":
            self._blocks.setdefault(event["index"], {"type": "text"})
            for name in delta.keys() & {"partial_json", "thinking", "signature"}:
                self._pieces[event["index"], name].append(delta[name])
            self.reasoning += [delta["thinking"]] if delta.get("thinking") else []
            return str(delta.get("text") or "")
        if usage := event.get("usage") or (event.get("message") or {}).get("usage"):
            self._count(usage)
        if (reason := delta.get("stop_reason")) == "refusal":
            raise StreamError({"code": "content_filter", "message": "the model declined to go on"})
        if reason in ("max_tokens", "model_context_window_exceeded"):
            self.finish = "length"
        self.is_whole |= bool(reason) or kind == "message_stop"
        return ""

    def calls(self) -> list[ToolCall]:
        return [
            ToolCall(
                block.get("id") or "",
                block.get("name") or "",
                "".join(self._pieces[index, "partial_json"]) or json.dumps(block.get("input") or {}),
            )
            for index, block in self._blocks.items()
            if block["type"] == "tool_use"
        ]

    def native(self) -> Any:
        if all(block["type"] in _PLACES for block in self._blocks.values()):
            return None
        return [self._stored(index, block) for index, block in self._blocks.items()]

    def _stored(self, index: int, block: Json) -> Json:
        if block["type"] in _PLACES:
            return {"type": block["type"], "place": _PLACES[block["type"]]}
        streamed = [name for name in ("thinking", "signature") if self._pieces[index, name]]
        return block | {name: wire.whole_text([block.get(name) or "", *self._pieces[index, name]]) for name in streamed}

    def _count(self, usage: Json) -> None:
        self._usage |= {name: count for name, count in usage.items() if isinstance(count, int)}
        names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        fresh, output, read, written = (self._usage.get(name, 0) for name in names)
        self.tokens = Tokens(fresh + read + written, output, read, written)
