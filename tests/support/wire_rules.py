"""The rules by which providers refuse a history or a tool, for each wire format."""

import base64
import json
import re

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = ("application/pdf",)
MIB = 1024 * 1024


class Flaw(Exception):
    pass


def flaw_in(wire, body):
    try:
        json.dumps(body, ensure_ascii=False).encode()
        check_tools(wire, body)
        check_pairs({"chat": chat, "responses": responses, "messages": messages}[wire](body))
    except (Flaw, ValueError, KeyError) as flaw:
        return f"{wire}: {flaw!r}"
    return None


def require(condition, rule):
    if not condition:
        raise Flaw(rule)


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def check_tools(wire, body):
    for tool in body.get("tools", ()):
        schema = tool.get("input_schema") or tool.get("function", tool).get("parameters") or {}
        require(not schema.keys() & {"oneOf", "anyOf", "allOf"}, "a schema has a union at its top")
        if wire != "messages":
            require(not schema.keys() & {"enum", "const", "not"}, "a schema has enum, const or not at its top")
            arrays = [it for it in objects_in(schema) if it.get("type") in ("array", ["array", "null"])]
            require(all(isinstance(it.get("items"), dict) for it in arrays), "array schema missing items")


def check_pairs(steps):
    """Steps are ("user",), ("assistant",), ("call", id, name, arguments) and ("result", id)."""
    steps, owed, used = list(steps), [], set()
    require(steps and steps[0][0] == "user", "the first message is not the user's")
    require(steps[-1][0] in ("user", "result"), "the last message leaves nothing to answer")
    for kind, *fields in steps:
        if kind == "call":
            id, name, arguments = fields
            require(id and id not in used, "a call's id is missing or repeated")
            require(NAME.fullmatch(name) and isinstance(arguments, dict), "a call is malformed")
            used.add(id)
            owed.append(id)
        elif kind == "result":
            require(owed and owed.pop(0) == fields[0], "a result answers no call")
        else:
            require(not owed, "a call has no result")
    require(not owed, "a call has no result")


def check_data_url(url, media_types):
    head, _, data = url.partition(";base64,")
    require(head in [f"data:{it}" for it in media_types], "a data URL has the wrong type")
    require(base64.b64decode(data, validate=True), "a file is empty")


def check_openai_pdf(file):
    require(file["filename"], "a PDF has no name")
    check_data_url(file["file_data"], PDF)


def parts_of(content):
    return content if isinstance(content, list) else ()


def check_chat_part(part, role):
    require(part["type"] == "text" or role == "user", "only the user's message may hold a file")
    if part["type"] == "image_url":
        check_data_url(part["image_url"]["url"], IMAGES)
    elif part["type"] == "file":
        check_openai_pdf(part["file"])
    else:
        require(part["type"] == "text" and part["text"], "a part is empty, or of an unknown type")


def check_responses_part(part):
    if part["type"] == "input_image":
        require(len(part["image_url"]) <= 20 * MIB, "an image's URL is too long")
        check_data_url(part["image_url"], IMAGES)
    elif part["type"] == "input_file":
        check_openai_pdf(part)
    else:
        require(part["type"] == "input_text" and part["text"], "a part is empty, or of an unknown type")


def check_messages_part(block):
    if block["type"] == "text":
        require(block["text"].strip(), "a text block is blank")
        return
    source, media_types = block["source"], {"image": IMAGES, "document": PDF}[block["type"]]
    require(source["type"] == "base64" and source["media_type"] in media_types, "a file has the wrong type")
    require(base64.b64decode(source["data"], validate=True), "a file is empty")
    require(block["type"] == "document" or len(source["data"]) <= 10 * MIB, "image exceeds 10 MB maximum")


def chat(body):
    for message in body["messages"]:
        for part in parts_of(message.get("content")):
            check_chat_part(part, message["role"])
        if message["role"] == "tool":
            yield "result", message["tool_call_id"]
        elif message["role"] != "system":
            require(message["content"] or message.get("tool_calls"), "a message is empty")
            yield (message["role"],)
        for call in message.get("tool_calls", ()):
            yield "call", call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])


def responses(body):
    items = body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        require("place" not in item and "reasoning_content" not in item, "an item has a foreign field")
        for part in parts_of(item["content"] if item.get("role") == "user" else item.get("output")):
            check_responses_part(part)
        if item.get("type") == "reasoning":
            require(item["encrypted_content"], "reasoning has no content, and nothing is stored")
            require(following.get("type") in ("message", "function_call", "reasoning"), "reasoning leads to nothing")
        elif item.get("type") == "function_call":
            require(len(item["call_id"]) <= 64, "a call's id is too long")
            yield "call", item["call_id"], item["name"], json.loads(item["arguments"])
        elif item.get("type") == "function_call_output":
            yield "result", item["call_id"]
        elif item["role"] != "developer":
            require(item["content"], "a message is empty")
            yield (item["role"],)


def messages(body):
    require(sum("cache_control" in it for it in objects_in(body)) <= 4, "there are over 4 breakpoints")
    for message in body["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        require(blocks and blocks[-1]["type"] != "thinking", "a message is empty, or ends with thinking")
        if blocks[0]["type"] != "tool_result":
            yield (message["role"],)
        is_result = [block["type"] == "tool_result" for block in blocks]
        require(is_result == sorted(is_result, reverse=True), "something comes before a result")
        for block in blocks:
            require("place" not in block, "a block has a foreign field")
            if block["type"] in ("text", "image", "document"):
                check_messages_part(block)
            elif block["type"] == "thinking":
                require(block["signature"] == f"signed:{block['thinking']}", "thinking was changed")
            elif block["type"] == "tool_use":
                require(NAME.fullmatch(block["id"]), "a call's id has a letter that is not allowed")
                yield "call", block["id"], block["name"], block["input"]
            else:
                require(block["type"] == "tool_result" and block["content"], "a result is empty")
                for part in parts_of(block["content"]):
                    require(part["type"] == "text" or not block.get("is_error"), "an error holds more than text")
                    check_messages_part(part)
                yield "result", block["tool_use_id"]
