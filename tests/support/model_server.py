"""A scripted model server on loopback. It speaks all three wire formats, and refuses what a provider would."""

import itertools
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from perdure.models import Anthropic, OpenAI, OpenAIChat
from perdure.testing import Call

from support.wire_rules import flaw_in

FORMATS = {"chat": OpenAIChat, "responses": OpenAI, "messages": Anthropic}
KEY = "test-key-5f1c9a77e2d04b"


@dataclass
class Says:
    text: str = ""
    calls: list = field(default_factory=list)  # each a Call, or a name with raw arguments
    reasoning: str | None = None
    cut_off: bool = False
    input_tokens: int | None = None
    cached_tokens: int = 0  # of those


@dataclass
class Refuses:
    status: int
    code: str = "error"
    message: str = "refused"
    headers: dict = field(default_factory=dict)


class Events:
    """A stream, event by event. A threading.Event among them is waited for, and a string is sent as it is."""

    def __init__(self, *events):
        self.events = events


class ModelServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.flaws = [], []
        self.answer = lambda request: "done"
        self.is_strict = True
        self.hang_ups = 0  # how many of the next requests are dropped unread
        self.closing = threading.Event()
        self.ids = itertools.count(1)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def model(self, wire="chat", name="m", **options):
        return FORMATS[wire](name, **{"base_url": self.url, "api_key": KEY, **options})

    def script(self, *replies):
        """One reply for each request, and the last for any more."""
        left = itertools.chain(replies, itertools.repeat(replies[-1]))
        self.answer = lambda request: next(left)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


@dataclass
class Request:
    wire: str
    body: dict
    raw: bytes
    headers: dict
    at: float

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        if self.server.hang_ups:
            self.server.hang_ups -= 1
            self.close_connection = True
            return None
        raw = self.rfile.read(int(self.headers["content-length"]))
        wire = {"completions": "chat"}.get(last := self.path.partition("?")[0].rpartition("/")[2], last)
        if wire not in FORMATS or "//" in self.path or self.path.count("/v1") != 1:
            return self.refuse(Refuses(404))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(wire, json.loads(raw), raw, headers, time.monotonic())
        self.server.requests.append(request)
        if self.server.is_strict and (flaw := flaw_in(wire, request.body)):
            self.server.flaws.append(flaw)
            return self.refuse(Refuses(400, "invalid_request_error", flaw))
        reply = self.server.answer(request)
        if isinstance(reply, Refuses):
            return self.refuse(reply)
        if wire == "chat" and not request.body.get("stream"):
            return self.send_json(200, whole_chat(request.body["model"], events_of(wire, reply, self.server.ids, raw)))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in reply.events if isinstance(reply, Events) else events_of(wire, reply, self.server.ids, raw):
            if isinstance(event, threading.Event):
                while not event.wait(0.02) and not self.server.closing.is_set():
                    pass
                continue
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
        return None

    def refuse(self, refusal):
        error = {"type": refusal.code, "code": refusal.code, "message": refusal.message}
        self.send_json(refusal.status, {"error": error}, **refusal.headers)

    def send_json(self, status, value, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


def events_of(wire, reply, ids=None, request=b""):
    if not isinstance(reply, Says):
        parts = reply if isinstance(reply, list) else [reply]
        reply = Says(
            "".join(it for it in parts if isinstance(it, str)), [it for it in parts if not isinstance(it, str)]
        )
    ids = ids or itertools.count(10_000)
    named = [(it.tool, json.dumps(it.arguments)) if isinstance(it, Call) else it for it in reply.calls]
    calls = [(f"call_{next(ids)}", *call) for call in named]
    tokens = len(request) // 4 if reply.input_tokens is None else reply.input_tokens
    return list({"chat": chat, "responses": responses, "messages": messages}[wire](reply, calls, tokens, ids))


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def delta(finish=None, **fields):
    return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def chat(reply, calls, tokens, ids):
    yield delta(role="assistant")
    yield from (delta(reasoning_content=half) for half in halves(reply.reasoning or ""))
    yield from (delta(content=half) for half in halves(reply.text))
    for index, (id, name, arguments) in enumerate(calls):
        yield delta(tool_calls=[{"index": index, "id": id, "type": "function", "function": {"name": name}}])
        yield from (delta(tool_calls=[{"index": index, "function": {"arguments": it}}]) for it in halves(arguments))
    yield delta("length" if reply.cut_off else "tool_calls" if calls else "stop")
    cache = {"prompt_tokens_details": {"cached_tokens": reply.cached_tokens}} if reply.cached_tokens else {}
    yield {"choices": [], "usage": {"prompt_tokens": tokens, "completion_tokens": 10, **cache}}
    yield "[DONE]"


def whole_chat(name, events):
    state = ChatCompletionStreamState()
    for event in events[:-1]:
        state.handle_chunk(ChatCompletionChunk.construct(**event | {"object": "chat.completion.chunk"}))
    whole = state.current_completion_snapshot.to_dict(warnings=False)
    return whole | {"id": "chat_1", "model": name, "created": 1, "usage": events[-2]["usage"] | {"total_tokens": 0}}


def responses(reply, calls, tokens, ids):
    items = []
    if reply.reasoning:
        items.append(
            {"type": "reasoning", "id": f"rs_{next(ids)}", "summary": [], "encrypted_content": reply.reasoning}
        )
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{next(ids)}", "role": "assistant", "content": content})
    for id, name, arguments in calls:
        items.append({"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments})
    yield {"type": "response.created", "response": {"id": "resp_1", "status": "in_progress", "output": []}}
    for index, item in enumerate(items):
        empty = {"content": []} if item["type"] == "message" else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        for half in halves(reply.text) if item["type"] == "message" else ():
            yield {"type": "response.output_text.delta", "output_index": index, "item_id": item["id"], "delta": half}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    usage = {"input_tokens": tokens, "output_tokens": 10, "total_tokens": tokens + 10}
    usage |= {"input_tokens_details": {"cached_tokens": reply.cached_tokens}} if reply.cached_tokens else {}
    details = {"reason": "max_output_tokens"} if reply.cut_off else None
    response = {"id": "resp_1", "output": items, "usage": usage, "incomplete_details": details}
    yield {"type": "response.incomplete" if reply.cut_off else "response.completed", "response": response}


def messages(reply, calls, tokens, ids):
    blocks = []
    if reply.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": f"signed:{reply.reasoning}"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if reply.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": it} for it in halves(reply.text)]))
    for id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    usage = {"input_tokens": tokens - reply.cached_tokens, "output_tokens": 1}
    usage |= {"cache_read_input_tokens": reply.cached_tokens} if reply.cached_tokens else {}
    start = {"id": f"msg_{next(ids)}", "type": "message", "role": "assistant", "model": "m", "content": []}
    yield {"type": "message_start", "message": start | {"usage": usage}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": it} for it in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = "max_tokens" if reply.cut_off else "tool_use" if calls else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}
