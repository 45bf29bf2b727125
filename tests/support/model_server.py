"""A scripted model server on loopback. It speaks all three wire formats, and refuses what a provider would."""

import base64
import itertools
import json
import re
import struct
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from perdure.models import Anthropic, OpenAI, OpenAIChat
from perdure.testing import Call

from support.wire_rules import flaw_in

FORMATS = {"chat": OpenAIChat, "responses": OpenAI, "messages": Anthropic}
KEY = "test-key-5f1c9a77e2d04b"
BEDROCK = r"/model/[^/]+/invoke-with-response-stream"
VERTEX = r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/[^/]+:streamRawPredict"
PATHS = {
    "chat": r"(/v1|/openai/deployments/[^/]+)/chat/completions",
    "responses": r"(/v1|/openai)/responses",
    "messages": f"/v1/messages|{BEDROCK}|{VERTEX}",
}


@dataclass
class Says:
    text: str = ""
    calls: list = field(default_factory=list)  # each a Call, or a name with raw arguments
    reasoning: str | None = None
    cut_off: bool = False
    input_tokens: int | None = None
    cached_tokens: int = 0  # of those
    written_tokens: int = 0  # of those, to the cache
    commentary: str = ""  # only the Responses API has it


@dataclass
class Refuses:
    status: int
    code: str = "error"
    message: str = "refused"
    headers: dict = field(default_factory=dict)
    body: object = None  # in place of the usual one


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
        self.rules, self.refusals = [], []  # those of model_rules that hold here, and what they have said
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
    path: str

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
        wire = next((it for it in PATHS if re.fullmatch(PATHS[it], self.path.partition("?")[0])), None)
        if wire is None:
            return self.refuse(Refuses(404))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(wire, json.loads(raw), raw, headers, time.monotonic(), self.path)
        self.server.requests.append(request)
        if self.server.is_strict and (flaw := flaw_in(wire, request.body)):
            self.server.flaws.append(flaw)
            return self.refuse(Refuses(400, "invalid_request_error", flaw))
        if broken := next(filter(None, (rule(request) for rule in self.server.rules)), None):
            self.server.refusals.append(broken)
            return self.refuse(Refuses(400, "invalid_request_error", broken))
        reply = self.server.answer(request)
        if isinstance(reply, Refuses):
            return self.refuse(reply)
        if wire == "chat" and not request.body.get("stream"):
            return self.send_json(200, whole_chat(request.body["model"], events_of(wire, reply, self.server.ids, raw)))
        self.send_response(200)
        is_bedrock = re.fullmatch(BEDROCK, self.path)
        self.send_header("content-type", "application/vnd.amazon.eventstream" if is_bedrock else "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in reply.events if isinstance(reply, Events) else events_of(wire, reply, self.server.ids, raw):
            if isinstance(event, threading.Event):
                while not event.wait(0.02) and not self.server.closing.is_set():
                    pass
                continue
            data = aws_frame(event) if is_bedrock else server_sent(event)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
        return None

    def refuse(self, refusal):
        error = {"type": refusal.code, "code": refusal.code, "message": refusal.message}
        self.send_json(refusal.status, refusal.body or {"error": error}, **refusal.headers)

    def send_json(self, status, value, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


def server_sent(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def aws_frame(event):
    """One message of AWS's event stream. A `Refuses` becomes an exception, and a string is sent as it is."""
    if isinstance(event, str):
        return event.encode()
    if isinstance(event, Refuses):
        fields, payload = {":message-type": "exception", ":exception-type": event.code}, {"message": event.message}
    else:
        fields = {":message-type": "event", ":event-type": "chunk"}
        payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    rest = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", len(rest) + 16, len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + rest
    return frame + struct.pack(">I", zlib.crc32(frame))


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


def cache_details(reply, name):
    counts = {"cached_tokens": reply.cached_tokens, "cache_write_tokens": reply.written_tokens}
    return {name: counts} if any(counts.values()) else {}


def chat(reply, calls, tokens, ids):
    yield delta(role="assistant")
    yield from (delta(reasoning_content=half) for half in halves(reply.reasoning or ""))
    yield from (delta(content=half) for half in halves(reply.text))
    for index, (id, name, arguments) in enumerate(calls):
        yield delta(tool_calls=[{"index": index, "id": id, "type": "function", "function": {"name": name}}])
        yield from (delta(tool_calls=[{"index": index, "function": {"arguments": it}}]) for it in halves(arguments))
    yield delta("length" if reply.cut_off else "tool_calls" if calls else "stop")
    cache = cache_details(reply, "prompt_tokens_details")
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
    for phase, text in {"commentary": reply.commentary, "final_answer": reply.text}.items():
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{next(ids)}", "role": "assistant", "content": content}
            items.append(message | ({"phase": phase} if reply.commentary else {}))
    for id, name, arguments in calls:
        items.append({"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments})
    yield {"type": "response.created", "response": {"id": "resp_1", "status": "in_progress", "output": []}}
    for index, item in enumerate(items):
        empty = {"content": []} if item["type"] == "message" else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        for half in halves(reply.reasoning) if item["type"] == "reasoning" else ():
            yield {"type": "response.reasoning_summary_text.delta", "output_index": index, "delta": half}
        for half in halves(item["content"][0]["text"]) if item["type"] == "message" else ():
            yield {"type": "response.output_text.delta", "output_index": index, "item_id": item["id"], "delta": half}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    usage = {"input_tokens": tokens, "output_tokens": 10, "total_tokens": tokens + 10}
    usage |= cache_details(reply, "input_tokens_details")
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
    usage = {"input_tokens": tokens - reply.cached_tokens - reply.written_tokens, "output_tokens": 1}
    usage |= {"cache_creation_input_tokens": reply.written_tokens} if reply.written_tokens else {}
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
