"""Reads Codex's history from its files, because its protocol leaves out every call that had not ended."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from perdure.core.journal import parse_arguments
from perdure.core.shapes import Json
from perdure.engines.programs.session import History, Prompt, records

# Starting a sub-agent is harmless, because the sub-agent's own calls are read one by one.
_HARMLESS_TOOLS = {
    *("view_image", "request_user_input", "request_permissions", "tool_search", "wait"),
    *("update_plan", "get_goal", "create_goal", "update_goal"),
    *("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"),
    *("spawn_agent", "resume_agent", "send_input", "wait_agent", "close_agent"),
}


def end_of(path: str | None) -> str:
    """The mark for a prompt that is about to be sent."""
    with suppress(OSError):
        return str(Path(path).stat().st_size if path else 0)
    return "0"


def history(prompt: Prompt, logged: Collection[str], folder: Path) -> History | None:
    if prompt.path is None:
        return None
    has_prompt = has_reply = False
    for record in records(path := Path(prompt.path), int(prompt.mark)):
        match record.get("payload"):
            case {"type": "user_message"} | {"item": {"type": "UserMessage"}}:
                has_prompt = True
            case {"role": "assistant"} | {"call_id": _, "name": _}:
                has_reply = True
    threads = [records(path, int(prompt.mark)), *_of_sub_agents(path, prompt)]
    calls = (call for thread in threads for call in _unreported(thread, logged))
    missed = {call["call_id"]: found for call in calls if (found := _as_item(call, folder))}
    return History(has_prompt, has_reply, missed)


def _of_sub_agents(path: Path, prompt: Prompt) -> Iterator[Iterator[Json]]:
    """Each has a file of its own, in the folder of the day on which it began."""
    if since := next(records(path, int(prompt.mark)), {}).get("timestamp"):
        began = datetime.fromisoformat(since).timestamp() - 2  # some file systems round their times
        for other in path.parent.glob("../../../*/*/*/rollout-*.jsonl"):
            with suppress(FileNotFoundError):
                about = next(records(other), {}).get("payload", {}) if other.stat().st_mtime >= began else {}
                if about.get("session_id") == prompt.session != about.get("id"):
                    yield (record for record in records(other) if record.get("timestamp", since) >= since)


def _unreported(thread: Iterable[Json], logged: Collection[str]) -> Iterable[Json]:
    """Codex reports in order, so a call that ended before a logged one began is of a kind that it never reports."""
    calls: dict[str, Json] = {}
    ended: list[str] = []
    for record in thread:
        match record.get("payload"):
            case {"type": "function_call" | "custom_tool_call", "call_id": str(call)}:
                if call not in logged:
                    calls[call] = record["payload"]
                while ended and call in logged:
                    calls.pop(ended.pop(), None)
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call)}:
                ended.append(call)
    return calls.values()


def _as_item(call: Json, folder: Path) -> tuple[str, object] | None:
    """The call as Codex would have reported it, so that a repeat is recognised. None if it cannot have acted."""
    tool, group = str(call.get("name")), str(call.get("namespace") or "")
    text = str(call.get("arguments") or call.get("input") or "{}")
    given = {"input": text} if (parsed := parse_arguments(text)) is None else parsed
    if group.startswith("mcp__"):
        server = group.removeprefix("mcp__").removesuffix("__")
        return "mcpToolCall", {"server": server, "tool": tool, "arguments": given}
    if tool in _HARMLESS_TOOLS or (tool == "write_stdin" and not given.get("chars")):
        return None
    if command := given.get("cmd") or given.get("command"):
        return "commandExecution", {"command": command, "cwd": str(folder / str(given.get("workdir") or ""))}
    return tool, given
