"""Limits the size of Claude Code's messages, and tracks its sub-agents from them."""

import json
import logging
import os
from functools import cache

from perdure.core.shapes import Json
from perdure.engines.programs.talk import failure
from perdure.process.supervisor import MAX_LINE_BYTES

VARIABLE = "PERDURE_CLAUDE_STDOUT_MAX_BYTES"
DEFAULT_BYTES = 10 * 1024 * 1024

_log = logging.getLogger("perdure.task")


@cache
def limit_bytes() -> int:
    text = os.environ.get(VARIABLE, str(DEFAULT_BYTES)).strip()
    if text.isdecimal() and len(text) < 20 and 1 <= int(text) <= MAX_LINE_BYTES:
        return int(text)
    _log.warning("%s is %.40r, not a number from 1 to %d. Using %d.", VARIABLE, text, MAX_LINE_BYTES, DEFAULT_BYTES)
    return DEFAULT_BYTES


def fit(message: Json, raw_bytes: int) -> None:
    """Drop the second copy of a sub-agent's transcript from an oversized message. Raise TaskFailed if still too big."""
    if raw_bytes <= limit_bytes() or _size(message) <= limit_bytes():
        return
    has_result = message.get("type") == "user" and any(it.get("type") == "tool_result" for it in blocks(message))
    for spelling in ("tool_use_result", "toolUseResult") if has_result else ():
        match message.get(spelling):
            case {"task": {"isRawTranscript": True, "output": str(output), "result": result} as task} if (
                output == result
            ):
                del task["output"], task["result"]
    if (size := _size(message)) > limit_bytes():
        raise failure(f"Claude Code sent a message of {size:,} bytes. The limit is {limit_bytes():,}: see {VARIABLE}.")


def blocks(message: Json) -> list[Json]:
    match message:
        case {"message": {"content": list(content)}}:
            return [block for block in content if isinstance(block, dict)]
    return []


def _size(message: Json) -> int:
    return len(json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))


class SubAgents:
    """Tracks each sub-agent, because neither the exit status nor the result's subtype shows that one failed."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._endings: dict[str, tuple[str, str]] = {}

    @property
    def are_working(self) -> bool:
        return len(self._endings) < len(self._names)

    def note(self, message: Json) -> None:
        task, facts = message.get("task_id", ""), message.get("patch") or message
        if message.get("subtype") == "task_started" and message.get("task_type") in ("local_agent", "local_workflow"):
            self._names[task] = f"{str(message.get('description'))[:100]!r} ({task})"
            self._endings.pop(task, None)  # a sub-agent that had ended can be given more to do
        elif task in self._names and facts.get("status") in ("completed", "failed", "killed", "stopped"):
            self._endings[task] = facts["status"], str(facts.get("error") or facts.get("summary") or "")[:300]

    def trouble(self, stats: Json) -> str | None:
        found = []
        for task, name in self._names.items():
            status, why = self._endings.get(task, ("unfinished", ""))
            found += [f"Sub-agent {name} ended as {status}. {why}".strip()] * (status != "completed")
        killed = stats.get("killed") or {}
        ended = max(stats.get("completed", 0) + stats.get("failed", 0) + sum(killed.values()), len(self._endings))
        counts = {
            "failed": stats.get("failed", 0),
            "killed by the system": killed.get("system", 0),
            "unaccounted for": stats.get("spawned", 0) - ended,
        }
        return " ".join(found or [f"Sub-agents {how}: {count}." for how, count in counts.items() if count > 0]) or None
