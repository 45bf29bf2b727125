"""What a Pydantic AI tool gives besides its result. It is noted with the result, and given again in a replay."""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic_core
from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai._enqueue import PendingMessage
from pydantic_ai.messages import (
    BinaryContent,
    FileUrl,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ToolReturn,
    UserPromptPart,
)
from pydantic_ai.usage import RunUsage

from perdure.core.content import Content
from perdure.core.errors import TaskFailed
from perdure.core.files import File
from perdure.core.shapes import Json
from perdure.engines.frameworks import fields
from perdure.engines.frameworks.pydantic_files import without_bytes
from perdure.engines.frameworks.pydantic_replies import dumped
from perdure.tools.results import render
from perdure.tools.waiting import WaitFor

OnDepsChange = Literal["fail", "keep", "ignore"]

_USAGE = TypeAdapter(RunUsage)


@dataclass
class DepsRule:
    on_change: OnDepsChange
    lasting: object  # the `deps` that the engine gives to all its runs, which a replay in this process finds as it was
    owner: str  # names that object, in this process alone


@dataclass
class Outputs:
    """Those of one call. `claimed` has the enqueued messages that some call of the run has noted."""

    ctx: RunContext[Any]
    rule: DepsRule
    claimed: set[str]
    note: Json = field(default_factory=dict)

    def begin(self) -> None:
        self.note = {}
        self._queued = {it.enqueue_id for it in self.ctx.pending_messages or ()}
        self._before = {name: fields.digests(it) for name, it in self._holders().items()}

    def result(self, value: object) -> object:
        """The part of a tool's value that is its operation's result. Files are in it, so that no event holds bytes."""
        returned = value if isinstance(value, ToolReturn) else ToolReturn(value)
        said: list[Any] = [returned.content] if isinstance(returned.content, str) else list(returned.content or ())
        value = returned.return_value
        items = list(value) if isinstance(value, list | tuple) else [value]
        if any(isinstance(it, BinaryContent | FileUrl) for it in items):
            said = [it for it in items if isinstance(it, FileUrl)] + said
            value = [it.url if isinstance(it, FileUrl) else _as_file(it) for it in items]
        said = list(map(_as_file, said))
        if said:
            content = [without_bytes(Content(it))[0] if isinstance(it, File) else it for it in said]
            self.note["content"] = dumped([ModelRequest([UserPromptPart(content)])])
        if returned.metadata is not None:
            self.note["metadata"] = pydantic_core.to_jsonable_python(
                returned.metadata, serialize_unknown=True, bytes_mode="base64", inf_nan_mode="strings"
            )
        if returned.tools:
            self.note["tools"] = returned.tools
        files = [it for it in said if isinstance(it, File)]
        return [render(value), *files] if files and not isinstance(value, WaitFor) else value

    def end(self, inner_usage: RunUsage) -> Json:
        if inner_usage.requests:
            self.note["usage"] = _USAGE.dump_python(inner_usage, mode="json", exclude_defaults=True)
        for each in list(self.ctx.pending_messages or ()):
            if each.enqueue_id not in self._queued and each.enqueue_id not in self.claimed:
                self.claimed.add(each.enqueue_id)
                pending = [
                    dumped(each.messages),
                    each.priority,
                    each.enqueue_id,
                    each.placement,
                    getattr(each, "_tool_call", None),
                ]
                self.note.setdefault("enqueued", []).append(pending)
        for name, holder in self._holders().items():
            before, after = self._before[name], fields.digests(holder)
            if changed := {it for it in {*before, *after} if before.get(it) != after.get(it)}:
                is_kept = name == "deps" and self.rule.on_change == "keep"
                self.note.setdefault("written", {})[name] = {
                    "owner": self.rule.owner if holder is self.rule.lasting else None,
                    "digests": [[it, after.get(it)] for it in sorted(changed)],
                    "values": fields.plain_values(holder, changed) if is_kept else {},
                }
        return self.note

    def replay(self, note: Json) -> None:
        """Do what the tool did to its run. Raises TaskFailed where that cannot be done."""
        if "usage" in note:
            self.ctx.usage.incr(usage_in(note))
        for messages, priority, name, placement, call in note.get("enqueued", ()):
            assert self.ctx.pending_messages is not None
            self.claimed.add(name)
            said = ModelMessagesTypeAdapter.validate_python(messages)
            self.ctx.pending_messages.append(PendingMessage(said, priority, name, placement, call and tuple(call)))
        for name, holder in self._holders().items() if "written" in note else ():
            written = note["written"].get(name)
            if written and not (written["owner"] == self.rule.owner and holder is self.rule.lasting):
                self._write_again(name, holder, written)

    def _write_again(self, name: str, holder: object, written: Json) -> None:
        for each, value in written["values"].items():
            fields.restore(holder, each, copy.deepcopy(value))
        present = fields.digests(holder)
        for each, digest in written["digests"]:
            if present.get(each) != digest:
                advice = (
                    'Keep such state in a database. Or give the engine on_deps_change="keep", which stores fields that '
                    'are plain JSON from the next task on, or "ignore" if losing it does no harm, and retry.'
                    if name == "deps"
                    else "Keep such state in a database, or in the tool's result."
                )
                raise TaskFailed(
                    "runtime_error",
                    f"The tool {self.ctx.tool_name} wrote to {f'{name}.{each}'.rstrip('.')}, and that was lost when "
                    f"the task stopped. {advice}",
                )

    def _holders(self) -> dict[str, object]:
        state = getattr(self.ctx, "_run_state", None)
        holders = {"capability state": state.snapshot() if state else {}}
        return holders | ({} if self.rule.on_change == "ignore" else {"deps": self.ctx.deps})


def usage_in(note: Json) -> RunUsage:
    return _USAGE.validate_python(note.get("usage", {}))


def as_returned(result: Content, note: Json) -> object:
    """What the agent is given for a call, alike in its first run and in a replay."""
    value, content = without_bytes(result), None
    if not note.keys() & {"content", "metadata", "tools"}:
        return value
    if "content" in note:
        [part] = ModelMessagesTypeAdapter.validate_python(note["content"])[0].parts
        assert isinstance(part, UserPromptPart)
        content = part.content
        if isinstance(value, list):
            value = [it for it in value if it not in content]
            value = value[0] if len(value) == 1 and isinstance(result.parts[0], str) else value
    return ToolReturn(value, content=content, metadata=note.get("metadata"), tools=note.get("tools"))


def _as_file(item: object) -> object:
    return File(item.data, item.media_type) if isinstance(item, BinaryContent) else item
