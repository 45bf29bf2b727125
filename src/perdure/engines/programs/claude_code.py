"""Claude Code, through its stream-json protocol. A PreToolUse hook holds each call until its intent is recorded."""

import asyncio
import os
import uuid
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path

from perdure.core import events as e
from perdure.core.durations import Duration
from perdure.core.effects import Effect
from perdure.core.files import IMAGES, File
from perdure.core.messages import Usage
from perdure.core.shapes import Json
from perdure.engines.programs.claude_messages import SubAgents, blocks, fit
from perdure.engines.programs.engine import Command, Program, strings
from perdure.engines.programs.session import History, Prompt, Session, records
from perdure.engines.programs.talk import SESSION_LOST, Talk, failure
from perdure.models.media import PDF
from perdure.models.prices import Tokens
from perdure.runtime.port import BuiltInRun

NEXT_TURN_S = 3  # if the end of a sub-agent starts another turn, that turn begins within this time
_SYNTHETIC = "<synthetic>"  # stands for the model in an error text of Claude Code's own
_FLAGS = (
    "-p --output-format stream-json --input-format stream-json --verbose --include-partial-messages "
    "--permission-prompt-tool stdio"
)
# Starting a sub-agent counts as a read, because the sub-agent's own calls are recorded one by one.
_READ_ONLY_TOOLS = {
    "Read",
    "Glob",
    "Grep",
    "WebFetch",
    "WebSearch",
    "ToolSearch",
    "AskUserQuestion",
    "Agent",
    "Task",
    "TaskOutput",
}


class _ClaudeTalk(Talk):
    title = "Claude Code"
    install_advice = "Install it, or give its path: ClaudeCode(command=...)."
    media_types = IMAGES | {PDF}

    def __init__(self, run: BuiltInRun[Session]) -> None:
        super().__init__(run)
        self._agents = SubAgents()
        self._results: list[Json] = []
        self._is_in_turn = True
        self._counted: set[str] = set()
        self._model = ""
        # A follow-up's copy of a session begins with the totals of the original.
        self._spent = Usage(*run.own.spent, run.own.cached, run.own.cache_written) if self.session else Usage()

    @staticmethod
    def holds_calls(options: Json) -> bool:
        """In its bare mode, Claude Code runs no hook."""
        is_simple = os.environ.get("CLAUDE_CODE_SIMPLE", "").strip().lower() in ("1", "true", "yes", "on")
        return not is_simple and "--bare" not in (*options["command"], *options["args"])

    @staticmethod
    def history(run: BuiltInRun[Session], prompt: Prompt) -> History | None:
        home = run.folder / (os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
        if (path := next(home.glob(f"projects/*/{prompt.session}.jsonl"), None)) is None:
            return None
        has_prompt, replies = False, []
        for record in records(path):
            has_prompt |= record.get("uuid") == prompt.mark
            match record:
                case {"type": "assistant", "message": {"model": model}} if has_prompt and model != _SYNTHETIC:
                    replies.append(record)
        # A call that the hook held cannot have begun unless the log has it.
        unheld = () if _ClaudeTalk.holds_calls(run.task.settings.engine_options) else replies
        missed: dict[str, tuple[str, object]] = {
            it["id"]: (it["name"], _without_description(it["name"], it["input"]))
            for reply in unheld
            for it in blocks(reply)
            if it.get("type") == "tool_use" and it["name"] not in _READ_ONLY_TOOLS and it["id"] not in run.own.logged
        }
        return History(has_prompt, bool(replies), missed)

    @property
    def has_background_work(self) -> bool:
        return self._agents.are_working

    async def command(self) -> tuple[list[str], Mapping[str, str]]:
        options = self.options
        words = ["--resume", self.session, *["--fork-session"] * self.is_copy] if self.session else []
        if not self.session or self.is_copy:
            self.session = str(uuid.uuid4())
            words += ["--session-id", self.session]
        flags = {
            "permission-mode": options["permission_mode"],
            "model": options["model"],
            "allowedTools": ",".join(options["allowed_tools"]),
            "disallowedTools": ",".join(options["disallowed_tools"]),
            "append-system-prompt": self.run.task.settings.instructions,
        }
        words += [*_FLAGS.split(), *(f"--{name}={value}" for name, value in flags.items() if value), *options["args"]]
        return words, {
            "CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS": str(int(options["timeout"] * 1000)),
            "CLAUDE_CODE_BG_TASKS_REPORT_RUNNING": "1",
            "CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1",
        }

    async def open(self) -> None:
        # A hook that timed out would let its call through, so its timeout is longer than the process's.
        hook = {
            "matcher": None,
            "hookCallbackIds": ["perdure"],
            "timeout": min(self.options["timeout"] + 60, 2_000_000),
        }
        self._send_control("initialize", hooks={"PreToolUse": [hook]})
        self._send_user_message(await self.take_prompt(mark := str(uuid.uuid4())), uuid=mark)

    def interrupt(self) -> None:
        self._send_control("interrupt")

    async def handle(self, message: Json, size: int) -> None:
        fit(message, size)
        is_main = not message.get("parent_tool_use_id")
        match message:
            case {"type": "stream_event", "event": {"delta": {"type": "text_delta", "text": str(text)}}} if is_main:
                self.run.stream(text)
            case {"type": "stream_event", "event": {"delta": {"thinking": str(text)}}} if is_main:
                self.run.think(text)
            case {"type": "stream_event", "event": {"type": "message_delta", "usage": {"output_tokens": int(count)}}}:
                await self._count_tokens(Tokens(0, count))
            case {"type": "assistant"}:
                await self._handle_reply(message, is_main)
            case {"type": "user"}:
                for block in blocks(message):
                    if block.get("type") == "tool_result":
                        self.calls.finished(block["tool_use_id"], _text_of(block), is_error=bool(block.get("is_error")))
            case {"type": "control_request", "request_id": name, "request": dict(request)}:
                self.spawn(self._respond(name, request))
            case {"type": "system", "state": "idle"} if self._is_done:
                self.close_input()
            case {"type": "system", "subtype": "init"}:
                self._is_in_turn = True
            case {"type": "system"}:
                self._agents.note(message)
                self.spawn(self._close_input_if_done())
            case {"type": "result"}:
                self._results.append(message)
                self._is_in_turn = False
                self.spawn(self._close_input_if_done())
                self._add_unstreamed_usage(message)

    def final_answer(self) -> str:
        for result in self._results:
            if result.get("is_error") or result.get("subtype") != "success":
                raise failure(_explained(str(result.get("result") or " ".join(map(str, result.get("errors") or ())))))
        last = self._results[-1] if self._results else {}
        if trouble := self._agents.trouble(last.get("subagent_stats") or {}):
            raise failure(trouble)
        if not last:
            raise self.ended_early()
        self.confirm_receipt()
        return str(last.get("result") or "")

    @property
    def _is_done(self) -> bool:
        return not self._is_in_turn and (bool(self._results[-1].get("is_error")) or not self._agents.are_working)

    async def _close_input_if_done(self) -> None:
        """Claude Code never reports itself idle while a background command runs, and a server runs for ever."""
        if self._is_done:
            results = len(self._results)
            await asyncio.sleep(NEXT_TURN_S)
            if self._is_done and len(self._results) == results:
                self.close_input()

    async def _handle_reply(self, message: Json, is_main: bool) -> None:
        reply = message["message"]
        if reply.get("model") == _SYNTHETIC:  # the result repeats it
            return
        self.confirm_receipt()
        for block in blocks(message):
            if block.get("type") == "text" and is_main:
                self.calls.said(block["text"])
            elif block.get("type") == "tool_use":
                self._add_call(block["id"], block["name"], block["input"])
                if not self.holds_calls(self.options):
                    self.calls.started(block["id"])
        if (usage := reply.get("usage")) and reply["id"] not in self._counted:  # each block repeats the usage
            self._counted.add(reply["id"])
            self._model = reply["model"]
            read, written = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
            await self._count_tokens(Tokens(usage["input_tokens"] + read + written, 0, read, written))

    async def _count_tokens(self, tokens: Tokens) -> None:
        if self._model:
            self._record_spent(await self.calls.used(self._model, "anthropic", tokens))

    def _add_unstreamed_usage(self, result: Json) -> None:
        """Add the usage that is only in a result's session totals. A killed process never reports that part."""
        models, spent = (result.get("modelUsage") or {}).values(), self._spent
        inputs = sum(
            it[name] for it in models for name in ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
        )
        cached, written = (sum(it[f"cache{kind}InputTokens"] for it in models) for kind in ("Read", "Creation"))
        more = Usage(
            unstreamed := max(inputs - spent.input_tokens, 0),
            max(sum(it["outputTokens"] for it in models) - spent.output_tokens, 0),
            max((result.get("total_cost_usd") or 0) - (spent.cost_usd or 0), 0),
            # Older logs did not count the cache's tokens, so these are bounded by the input that is new.
            read := min(max(cached - spent.cached_input_tokens, 0), unstreamed),
            min(max(written - spent.cache_write_tokens, 0), unstreamed - read),
        )
        self.run.report(e.UsageAdded(more))
        self._record_spent(more)

    def _record_spent(self, usage: Usage) -> None:
        self._spent = spent = self._spent + usage
        totals = [spent.input_tokens, spent.output_tokens, spent.cost_usd]
        cache = {"cached": spent.cached_input_tokens, "cache_written": spent.cache_write_tokens}
        self.run.report(e.EngineNoted({"spent": totals, **cache}))

    def _add_call(self, call: str, tool: str, given: Json) -> None:
        effect = Effect.READ if tool in _READ_ONLY_TOOLS else Effect.UNSAFE
        self.add_call(call, tool, _without_description(tool, given), effect)

    async def _respond(self, name: str, request: Json) -> None:
        match request:
            case {"subtype": "hook_callback", "input": {"tool_name": tool, "tool_input": given, "tool_use_id": call}}:
                self._add_call(call, tool, given)
                if parts := await self.take_steering():  # only in this hook is the program surely in mid-turn
                    self._send_user_message(parts)
                refusal = await self.calls.admit(call)
                denial = {
                    "hookEventName": "PreToolUse",
                    "permissionDecision": "deny",
                    "permissionDecisionReason": refusal,
                }
                response = {"subtype": "success", "response": {"hookSpecificOutput": denial} if refusal else {}}
            case {"subtype": "can_use_tool", "tool_name": tool, "input": given}:
                self._add_call(call := request.get("tool_use_id") or name, tool, given)
                response = {"subtype": "success", "response": await self._permission(call, tool, given)}
            case _:
                response = {"subtype": "error", "error": "Not supported."}
        self.send({"type": "control_response", "response": {"request_id": name, **response}})

    async def _permission(self, call: str, tool: str, given: Json) -> Json:
        if tool == "AskUserQuestion":
            answers = {
                it["question"]: await self.calls.answer(
                    call, it["question"], [one["label"] for one in it.get("options", ())]
                )
                for it in given["questions"]
            }
            return {"behavior": "allow", "updatedInput": given | {"answers": answers}}
        refusal = await self.calls.admit(call, f"Run {tool}?", _without_description(tool, given))
        return {"behavior": "deny", "message": refusal} if refusal else {"behavior": "allow", "updatedInput": given}

    def _send_user_message(self, parts: Sequence[str | File], **fields: str) -> None:
        content = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else list(map(_block_of, parts))
        self.send({"type": "user", "message": {"role": "user", "content": content}, **fields})

    def _send_control(self, subtype: str, **fields: object) -> None:
        self.send({"type": "control_request", "request_id": subtype, "request": {"subtype": subtype, **fields}})


class ClaudeCode(Program):
    name = "claude-code"
    _talk = _ClaudeTalk

    def __init__(
        self,
        command: Command = "claude",
        *,
        model: str | None = None,
        allowed_tools: Sequence[str] = (),
        disallowed_tools: Sequence[str] = (),
        permission_mode: str = "default",
        args: Sequence[str] = (),
        timeout: Duration = "24h",
        patience: Duration = "5m",
    ) -> None:
        """`timeout` bounds one process. `patience` is how long one is kept while the task waits for a person."""
        lists = {"allowed_tools": allowed_tools, "disallowed_tools": disallowed_tools, "args": args}
        checked = {name: strings(value, name) for name, value in lists.items()}
        super().__init__(command, timeout, patience, model=model, permission_mode=permission_mode, **checked)


def _block_of(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": b64encode(part.data).decode()}
    return {"type": "document" if part.media_type == PDF else "image", "source": source}


def _without_description(tool: str, given: Json) -> Json:
    """A command's description is only a label, and a model words it anew each time."""
    return {name: value for name, value in given.items() if (tool, name) != ("Bash", "description")}


def _text_of(result: Json) -> str:
    if isinstance(content := result.get("content") or "", str):
        return content
    return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in content)


def _explained(error: str) -> str:
    advice = ""
    if "No conversation found" in error:
        advice = SESSION_LOST
    elif "/login" in error or "API key" in error:
        advice = " Log in by running `claude` as the worker's user, or set ANTHROPIC_API_KEY. Then retry the task."
    return f"Claude Code failed: {error[:1000].rstrip('.') or 'it gave no cause'}.{advice}"
