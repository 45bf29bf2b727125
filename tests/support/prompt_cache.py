"""A prompt cache that bills as the guides of Anthropic and of OpenAI (from gpt-5.6) say. A token is 4 characters.

An entry is written at a breakpoint and nowhere else, and only for a prefix of 1,024 tokens or more. A request reads the
longest entry that it begins with; Anthropic looks for one only within 20 blocks before a breakpoint. Nothing expires.
"""

import hashlib
import json

MIN_TOKENS = 1024
LOOK_BACK = 20
MARKS = ("cache_control", "prompt_cache_breakpoint")


class PromptCache:
    def __init__(self):
        self.entries = set()

    def bill(self, request):
        """The request's tokens, as arguments of `Says`."""
        body, is_claude = request.body, request.wire == "messages"
        digest = hashlib.sha256(f"{body['model']} {body.get('prompt_cache_key')}".encode())
        prefixes, marks, tokens = [], [], 0
        for number, block in enumerate(blocks_of(body)):
            text = json.dumps({name: block[name] for name in block if name not in MARKS})
            digest.update(text.encode())
            prefixes.append((tokens := tokens + len(text) // 4, digest.hexdigest()))
            marks += [number] if block.keys() & MARKS else []
        if "cache_control" in body or not is_claude:
            marks.append(len(prefixes) - 1)
        reach = LOOK_BACK if is_claude else len(prefixes)
        searched = {it for mark in marks for it in prefixes[max(0, mark + 1 - reach) : mark + 1]}
        read, _ = max(searched & self.entries, default=(0, ""))
        written = {prefixes[mark] for mark in marks if prefixes[mark][0] >= MIN_TOKENS}
        self.entries |= written
        return {"input_tokens": tokens, "cached_tokens": read, "written_tokens": max(written, default=(0,))[0] - read}


def blocks_of(body):
    yield from body.get("tools", ())
    leading = body.get("system") or body.get("instructions")
    for message in [*([{"content": leading}] if leading else []), *body.get("messages", body.get("input"))]:
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        yield from (part | {"role": message.get("role")} for part in parts)
        if rest := {name: message[name] for name in message if name not in ("role", "content")}:
            yield rest
