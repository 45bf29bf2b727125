"""What particular models and hosts refuse, in the words that each is known by. A rule gives a message, or nothing."""

import json
import re
from functools import partial
from itertools import pairwise

UPDATES = "thinking-display-updates-2026-08-18"


def claude(request, *, off=("disabled",), limit=128_000, is_old=False, has_updates=False):
    body, thinking = request.body, request.body.get("thinking", {})
    kind = thinking.get("type")
    if body["max_tokens"] > limit:
        return f"max_tokens: {body['max_tokens']} > {limit}, which is the maximum allowed number of output tokens"
    if body.get("temperature", 1) != 1 and not is_old:
        return "`temperature` is deprecated for this model."
    if body.get("temperature", 1) != 1 and kind == "enabled":
        return "`temperature` may only be set to 1 when thinking is enabled."
    if kind == "disabled" and off == ("between_tools",):
        return 'To turn thinking off on this model, send "thinking": {"type": "between_tools"} instead.'
    if kind == "adaptive" and is_old:
        return "adaptive thinking is not supported on this model"
    if kind not in (None, *off, "enabled" if is_old else "adaptive"):
        return f'"thinking.type.{kind}" is not supported for this model. Use "thinking.type.adaptive".'
    if kind == "between_tools" and len(thinking) > 1:
        return "thinking.between_tools: Extra inputs are not permitted"
    betas = [*request.headers.get("anthropic-beta", "").split(","), *body.get("anthropic_beta", ())]
    if thinking.get("display") == "updates" and not (has_updates and UPDATES in betas):
        return "thinking.adaptive.display: Input should be 'summarized' or 'omitted'"


def gpt(request, *, efforts, default, has_breakpoints=False):
    body = request.body
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    if not efforts and (effort or "reasoning" in body):
        return "Unsupported parameter: 'reasoning.effort' is not supported with this model."
    if not efforts and "include" in body:
        return "Encrypted content is not supported with this model."
    if effort and effort not in efforts:
        return f"Unsupported value: '{effort}' is not supported with the '{body['model']}' model."
    is_reasoning = (effort or default) != "none"
    if is_reasoning and has_breakpoints and request.wire == "chat" and "tools" in body:
        return (
            f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
    if is_reasoning and "temperature" in body:
        return "Unsupported parameter: 'temperature' is not supported with this model."
    if efforts and "max_tokens" in body:
        return "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    if "prompt_cache_breakpoint" in request.text and not has_breakpoints:
        return "prompt_cache_breakpoint is not supported on this model"


def unverified_organization(request):
    if "summary" in request.body.get("reasoning", {}):
        return "Your organization must be verified to generate reasoning summaries."


def strict_gateway(request):
    for name in ("prompt_cache_key", "prompt_cache_breakpoint", "cache_control", "max_completion_tokens"):
        if f'"{name}"' in request.text:
            return f"{name}: Extra inputs are not permitted"


def older_bedrock(request):
    if "cache_control" in request.body:
        return "cache_control: Extra inputs are not permitted"


def mistral(request):
    messages = request.body["messages"]
    if ("tool", "user") in pairwise(it["role"] for it in messages):
        return "Unexpected role 'user' after role 'tool'"
    for id in (it["tool_call_id"] for it in messages if it["role"] == "tool"):
        if not re.fullmatch("[A-Za-z0-9]{9}", id):
            return f"Tool call id was {id} but must be a-z, A-Z, 0-9, with a length of 9."


def gemini(request):
    for message in request.body["messages"]:
        if "tool_calls" in message and "thought_signature" not in json.dumps(message["tool_calls"][0]):
            return "Function call is missing a thought_signature in functionCall parts."


def groq(request):
    for message in request.body["messages"]:
        for name in message.keys() - {"role", "content", "tool_calls", "tool_call_id", "reasoning"}:
            return f"for 'role:assistant' the following must be satisfied[(property '{name}' is unsupported)]"


def openrouter(request):
    for message in request.body["messages"]:
        for block in message.get("reasoning_details", ()):
            if block["type"] == "reasoning.text" and block.get("signature") != f"signed:{block.get('text')}":
                return "Invalid `signature` in `thinking` block"


LEVELS = ("low", "medium", "high")
RULES = {
    "claude-haiku-4-5": partial(claude, limit=64_000, is_old=True),
    "claude-3-5-haiku": partial(claude, limit=8192, is_old=True),
    "claude-opus-4-7": claude,
    "claude-sonnet-5-5": partial(claude, off=("between_tools",), has_updates=True),
    "claude-opus-5-5": partial(claude, off=(), has_updates=True),
    "claude-fable-5-1": partial(claude, off=(), has_updates=True),
    "gpt-4.1": partial(gpt, efforts=(), default="none"),
    "o3": partial(gpt, efforts=LEVELS, default="medium"),
    "gpt-5": partial(gpt, efforts=("minimal", *LEVELS), default="medium"),
    "gpt-5.4": partial(gpt, efforts=("none", *LEVELS), default="none"),
    "gpt-5.6": partial(gpt, efforts=("none", *LEVELS), default="medium", has_breakpoints=True),
    "gpt-6.2-sol": partial(gpt, efforts=LEVELS, default="medium", has_breakpoints=True),
}
