"""What the model sees: a view of the log that the fold keeps up to date, one message at a time.

A turn has a result for each of its calls from the moment it is added, so the view is valid at every point.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from perdure.core.events import ContextCompressed, ModelReplied, Outcome
from perdure.core.messages import Message, ToolCall, ToolResult, Turn, UserMessage
from perdure.core.operations import Operation, parse_arguments
from perdure.core.text import head_and_tail, one_line, tokens_in

TRIMMED_TOKENS = 60
_FRAME_TOKENS = 12  # roles, ids and separators around a message or a call
_NO_RESULT = ToolResult("Not executed: the task stopped before this call ran.", is_error=True)

Kind = Literal["user", "note", "turn", "digest", "state"]


class Entry(Struct, gc=False):
    kind: Kind
    turn: int  # its own number, or that of the turn that follows it
    message: Message
    tokens: int
    operations: Sequence[Operation] = ()
    trimmed: bool = False


class Conversation:
    def __init__(self, window: int, entries: Iterable[Entry] = (), turns: int = 0) -> None:
        self.window = window
        self.entries = list(entries)
        self.messages = [entry.message for entry in self.entries]
        self.tokens = sum(entry.tokens for entry in self.entries)
        self.turns = turns
        self.has_cuts = False

    @property
    def result_tokens(self) -> int:
        """The most that the model is shown of one result at a time."""
        return min(self.window // 8, 16_000)

    def say(self, kind: Kind, text: str) -> None:
        self._add(_text_entry(kind, self.turns + 1, text))

    def add_turn(self, reply: ModelReplied, operations: Sequence[Operation]) -> None:
        self.turns += 1
        if operations or reply.text.strip():
            calls = tuple(ToolCall(each.call_id, each.tool, _sendable(each.arguments)) for each in operations)
            turn = Turn(reply.text, calls, (_NO_RESULT,) * len(calls), reply.native)
            self._add(Entry("turn", self.turns, turn, _tokens_of(turn), operations))

    def show_result(self, operation: Operation) -> None:
        """Put in the result of a call of the latest turn. What the model was told earlier never changes."""
        if operation.turn != self.turns:
            return
        index = len(self.entries) - 1
        while index >= 0 and self.entries[index].kind != "turn":
            index -= 1
        entry = self.entries[index]
        turn = entry.message
        if not isinstance(turn, Turn):
            return
        output = operation.output or ""
        text = head_and_tail(output, self.result_tokens, operation.id)
        self.has_cuts |= text is not output
        result = ToolResult(text, operation.status is not Outcome.SUCCEEDED)
        results = tuple(
            result if each is operation else old for each, old in zip(entry.operations, turn.results, strict=True)
        )
        entry.message = self.messages[index] = Turn(turn.text, turn.calls, results, turn.native)
        self.tokens -= entry.tokens
        entry.tokens = _tokens_of(entry.message)
        self.tokens += entry.tokens

    def compressed(self, event: ContextCompressed, task_state: str) -> "Conversation":
        """The conversation after this compaction. This one is left as it is, so that a level can be tried."""
        entries = [entry for entry in self.entries if entry.kind != "state"]
        old = [entry for entry in entries if entry.turn < event.anchor]
        recent = entries[len(old) :]
        if event.level == "trim":
            old = [entry if entry.trimmed else _cut(entry, TRIMMED_TOKENS, whole_turn=False) for entry in old]
        else:
            summary = event.summary or digest_of(old)
            old = [entry for entry in old if entry.kind == "user"]
            old += [_text_entry("digest", 0, f"{DIGEST_HEADING}\n{summary}")] if summary else []
        if event.squeeze is not None:
            recent = [_cut(entry, event.squeeze, whole_turn=True) for entry in recent]
        after = Conversation(event.window or self.window, [*old, *recent], self.turns)
        after.say("state", task_state)
        after.has_cuts = True
        return after

    def _add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.messages.append(entry.message)
        self.tokens += entry.tokens


DIGEST_HEADING = "[EARLIER WORK] These turns are over. Do not repeat their actions."


def digest_of(entries: Iterable[Entry]) -> str:
    """One line for each reply and call, after the digest that the entries already hold."""
    lines = []
    for entry in entries:
        text = entry.message.text
        if entry.kind == "digest":
            lines.append(text.removeprefix(DIGEST_HEADING).strip())
        elif entry.kind != "user" and text.strip():
            lines.append(f"{'said' if entry.kind == 'turn' else 'was told'}: {one_line(text, 200)}")
        lines += [
            f"{each.tool}({one_line(each.arguments, 80)}) {each.status.lower()}: {one_line(each.output or '', 60)}"
            for each in entry.operations
        ]
    return "\n".join(lines)


def _text_entry(kind: Kind, turn: int, text: str) -> Entry:
    return Entry(kind, turn, UserMessage(text), tokens_in(text) + _FRAME_TOKENS)


def _sendable(arguments: str) -> str:
    return "{}" if parse_arguments(arguments) is None else arguments


def _tokens_of(turn: Turn) -> int:
    parts = [turn.text, *(call.arguments for call in turn.calls), *(result.text for result in turn.results)]
    return tokens_in("".join(parts)) + _FRAME_TOKENS * (1 + 2 * len(turn.calls))


def _cut(entry: Entry, tokens: int, *, whole_turn: bool) -> Entry:
    turn = entry.message
    if not isinstance(turn, Turn):
        return entry
    results = tuple(
        ToolResult(
            min(result.text, head_and_tail(each.output or result.text, tokens, each.id), key=len), result.is_error
        )
        for each, result in zip(entry.operations, turn.results, strict=True)
    )
    turn = Turn(turn.text, turn.calls, results, turn.native)
    if whole_turn:
        calls = tuple(ToolCall(call.id, call.name, _cut_arguments(call.arguments, tokens)) for call in turn.calls)
        turn = replace(turn, text=head_and_tail(turn.text, tokens), calls=calls)
    return Entry("turn", entry.turn, turn, _tokens_of(turn), entry.operations, trimmed=True)


def _cut_arguments(arguments: str, tokens: int) -> str:
    cut = head_and_tail(arguments, tokens)
    return arguments if cut is arguments else json.dumps({"arguments_cut": cut}, ensure_ascii=False)
