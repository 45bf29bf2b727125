"""The rules by which providers refuse a history, for each wire format."""

import json
import re

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Flaw(Exception):
    pass


def flaw_in(wire, body):
    try:
        json.dumps(body, ensure_ascii=False).encode()
        check_pairs({"chat": chat, "responses": responses, "messages": messages}[wire](body))
    except (Flaw, ValueError, KeyError) as flaw:
        return f"{wire}: {flaw!r}"
    return None


def require(condition, rule):
    if not condition:
        raise Flaw(rule)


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


def chat(body):
    for message in body["messages"]:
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
        if item.get("type") == "reasoning":
            require(item["encrypted_content"], "reasoning has no content, and nothing is stored")
            require(following.get("type") in ("message", "function_call", "reasoning"), "reasoning leads to nothing")
        elif item.get("type") == "function_call":
            require(len(item["call_id"]) <= 64, "a call's id is too long")
            yield "call", item["call_id"], item["name"], json.loads(item["arguments"])
        elif item.get("type") == "function_call_output":
            yield "result", item["call_id"]
        else:
            require(item["content"], "a message is empty")
            yield (item["role"],)


def messages(body):
    for message in body["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        require(blocks and blocks[-1]["type"] != "thinking", "a message is empty, or ends with thinking")
        if blocks[0]["type"] != "tool_result":
            yield (message["role"],)
        for block in blocks:
            require("place" not in block, "a block has a foreign field")
            if block["type"] == "text":
                require(block["text"].strip(), "a text block is blank")
            elif block["type"] == "thinking":
                require(block["signature"] == f"signed:{block['thinking']}", "thinking was changed")
            elif block["type"] == "tool_use":
                require(NAME.fullmatch(block["id"]), "a call's id has a letter that is not allowed")
                yield "call", block["id"], block["name"], block["input"]
            else:
                require(block["type"] == "tool_result" and block["content"], "a result is empty")
                yield "result", block["tool_use_id"]
