"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from perdure.core.files import File
from perdure.core.messages import ModelRequest, ToolCall, Turn
from perdure.models import media, wire
from perdure.models.endpoint import Service
from perdure.models.hosted import Hosted
from perdure.models.prices import Tokens
from perdure.models.quirks import Traits
from perdure.models.schemas import parameters_of
from perdure.models.terms import Terms
from perdure.models.wire import Json, Reader

_BUDGETS = {"low": 2_000, "medium": 6_000, "high": 12_000}
_OFF = {"none": "disabled", "minimal": "between_tools"}
_PLACES = {"text": "text", "tool_use": "call"}
_CACHED = {"cache_control": {"type": "ephemeral"}}
_BETAS = {"display": "thinking-display-updates-2026-08-18", "block_binding": "thinking-binding-controls-2026-08-01"}
_MAX_IMAGE_BASE64 = 10 * 1024 * 1024
_MAX_IMAGE_PIXELS = 8000


class Anthropic(Hosted):
    provider = "anthropic"
    _service = Service(
        "anthropic",
        "AsyncAnthropic",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        lambda url: url.removesuffix("/v1"),
    )
    _path = "/v1/messages"

    def _headers(self, terms: Terms) -> dict[str, str]:
        betas = ",".join(_BETAS[name] for name in _beta_settings(terms))
        return {"anthropic-beta": betas} if betas else {}

    def _reader(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reader:
        return _MessagesReader(on_text, request.on_thinking)

    def _body(self, request: ModelRequest, terms: Terms) -> Json:
        """The cache is written only at breakpoints. One after the tools and one after the instructions let tasks share
        those, and one at the end serves the task's next turn. Nothing would read that of a summary."""
        traits = terms.traits
        marks = "none" if request.number is None else traits.cache_marks
        tools = [
            {"name": it.name, "description": it.description, "input_schema": parameters_of(it)} for it in request.tools
        ]
        system = request.instructions if request.instructions.strip() else ""
        if marks == "blocks":
            *before, last = self._items(request.messages[-1], traits)
            earlier = self._history(request.messages[:-1], traits)
            messages = [*earlier, *before, last | {"content": _marked(last["content"])}]
        else:
            messages = self._history(request.messages, traits)
        return {
            "model": self.model,
            "system": (system if marks == "none" else _marked(system)) or None,
            "messages": messages,
            "tools": (tools if marks == "none" else _marked(tools)) or None,
            "temperature": terms.temperature,
            **_thinking(terms, self.max_output_tokens or traits.output_tokens),
            **(_CACHED if marks == "request" else {}),
            "stream": True,
        }

    def _turn_items(self, turn: Turn, native: Any, traits: Traits) -> Iterator[Json]:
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


def _marked(content: str | list[Json]) -> list[Json]:
    """As blocks, with a breakpoint after the last."""
    if not content:
        return []
    *blocks, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*blocks, last | _CACHED]


def _beta_settings(terms: Terms) -> Json:
    """Only adaptive thinking takes these."""
    if terms.effort in _OFF or terms.traits.takes_a_budget:
        return {}
    binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}} if terms.traits.drops_stale_thinking else {}
    return binding | ({"display": "updates"} if terms.traits.shows_thinking else {})


def _thinking(terms: Terms, max_tokens: int) -> Json:
    effort, settings = terms.effort, _beta_settings(terms)
    if effort in _OFF:
        return {"max_tokens": max_tokens, "thinking": {"type": _OFF[effort]}}
    if effort and terms.traits.takes_a_budget:
        budget = max(1024, min(_BUDGETS[effort], max_tokens * 3 // 4))
        return {"max_tokens": max(max_tokens, budget + 256), "thinking": {"type": "enabled", "budget_tokens": budget}}
    thinking = {"type": "adaptive", **settings} if effort or settings else None
    return {"max_tokens": max_tokens, "thinking": thinking, "output_config": effort and {"effort": effort}}


class _MessagesReader(Reader):
    def __init__(self, on_text: Callable[[str], None], on_thinking: Callable[[str], None]) -> None:
        super().__init__(on_text, on_thinking)
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: Json = {}

    def count(self, event: Json) -> None:
        holder = event.get("message") if event.get("type") == "message_start" else event
        if not holder or not (usage := holder.get("usage")):
            return
        self._usage |= {name: count for name, count in usage.items() if isinstance(count, int)}
        names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        fresh, output, read, written = (self._usage.get(name, 0) for name in names)
        self.tokens = Tokens(fresh + read + written, output, read, written)

    def feed(self, event: Json) -> None:
        kind, delta = event.get("type"), event.get("delta") or {}
        if kind == "content_block_start":
            delta = self._blocks[event["index"]] = event["content_block"]
        elif kind == "content_block_delta":
            self._blocks.setdefault(event["index"], {"type": "text"})
            for name in delta.keys() & {"partial_json", "thinking", "signature"}:
                self._pieces[event["index"], name].append(delta[name])
        self.reasoning.add(delta.get("thinking") or "", event.get("index"))
        self.text.add(str(delta.get("text") or ""))
        if (reason := delta.get("stop_reason")) == "refusal":
            details = delta.get("stop_details") or {}
            said = ("the model declined to go on", details.get("category"), details.get("explanation"))
            self.failure = {"code": "content_filter", "message": ": ".join(filter(None, said))}
        if reason in ("max_tokens", "model_context_window_exceeded"):
            self.finish = "length"
        self.is_whole |= bool(reason) or kind == "message_stop"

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
