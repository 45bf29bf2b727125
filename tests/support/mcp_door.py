"""An MCP server of the 2025 protocol over HTTP, whose answers a test sets and whose requests it reads."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Door(ThreadingHTTPServer):
    def __init__(self, *names, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.names = list(names)
        self.about = {"capabilities": {"tools": {}}}
        self.answers = {}  # by method, a function of the params. It gives a result, or (status, headers, body)
        self.session = None
        self.asked = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, method, params):
        self.asked.append(method)
        if method in self.answers and (given := self.answers[method](params)) is not None:
            return given
        if method == "initialize":
            return {"protocolVersion": "2025-06-18", "serverInfo": {"name": "door", "version": "1"}, **self.about}
        if method == "tools/list" and self.names:
            return listing(self.names)
        if method == "tools/call":
            return {"content": [{"type": "text", "text": f"{params['name']} ran"}]}
        return failure(200, -32601, "Method not found")


def listing(names, **more):
    return {"tools": [{"name": it, "description": it, "inputSchema": {"type": "object"}} for it in names], **more}


def failure(status, code, message):
    return status, {"content-type": "application/json"}, {"error": {"code": code, "message": message}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message, door = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        if "id" not in message:
            return self.reply(202, {}, "")
        if message["method"] != "initialize" and self.headers["mcp-session-id"] != door.session:
            given = failure(400, -32000, "No valid session ID")
        else:
            given = door.answer(message["method"], message.get("params") or {})
        if isinstance(given, dict):
            given = 200, {"content-type": "application/json"}, {"result": given}
        status, headers, body = given
        if door.session:
            headers = headers | {"mcp-session-id": door.session}
        if isinstance(body, dict):
            body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **body})
        self.reply(status, headers, body)

    def do_GET(self):
        self.reply(401 if self.headers["last-event-id"] else 405, {}, "")

    def do_DELETE(self):
        self.reply(200, {}, "")

    def reply(self, status, headers, text):
        self.send_response(status)
        for name, value in {**headers, "content-length": len(text.encode())}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
