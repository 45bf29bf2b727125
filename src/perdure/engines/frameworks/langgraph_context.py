"""What tools write to the graph's `context`. A finished call is not run again, so a later run must be given it."""

from contextlib import suppress
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from perdure.core import events as e
from perdure.core.errors import TaskFailed
from perdure.engines.frameworks.langgraph_state import GraphState
from perdure.engines.frameworks.langgraph_values import Writer, digest, read
from perdure.runtime.port import BuiltInRun

_WHOLE = ""  # the field of a context that is a list or a set


class KeptContext:
    """A field that LangGraph cannot serialize, such as a connection, is left alone."""

    def __init__(self, run: BuiltInRun[GraphState], serde: SerializerProtocol, context: Any) -> None:
        self._run, self._serde, self._context = run, serde, context
        self._first = self._digests()
        for name, (first, stored) in run.own.context.items():
            if self._first.get(name) == first:  # else the object outlives its run, and has its own memory
                self._restore(name, read(serde, stored, run.own.pieces))
        self._last = self._digests()

    def note(self) -> None:
        """Call this before a call's result is recorded."""
        now, own = self._digests(), self._run.own
        if changed := [name for name in now if now[name] != self._last.get(name)]:
            writer, fields = Writer(self._serde, own.pieces), self._fields()
            firsts = self._first | {name: first for name, (first, _) in own.context.items()}
            values = {name: [firsts.get(name), writer.write(fields[name])] for name in changed}
            self._run.report(e.EngineNoted({"pieces": writer.new, "context": values}))
        self._last = now

    def _fields(self) -> dict[str, Any]:
        if isinstance(context := self._context, dict):
            return {name: value for name, value in context.items() if isinstance(name, str)}
        if isinstance(context, list | set):
            return {_WHOLE: context}
        slots = [name for kind in type(context).__mro__ for name in vars(kind).get("__slots__", ()) if name[0] != "_"]
        return {name: getattr(context, name, None) for name in slots} | getattr(context, "__dict__", {})

    def _digests(self) -> dict[str, str]:
        found = {}
        for name, value in self._fields().items():
            with suppress(TypeError, RecursionError):  # a set's order differs from one process to the next
                plain = sorted(value, key=repr) if isinstance(value, set) else value
                found[name] = digest(self._serde.dumps_typed(plain))
        return found

    def _restore(self, name: str, value: Any) -> None:
        field = self._fields().get(name)
        try:
            if isinstance(field, list):
                field[:] = value
            elif isinstance(field, dict | set):
                field.clear()
                field.update(value)
            elif isinstance(self._context, dict):
                self._context[name] = value
            else:
                setattr(self._context, name, value)
        except Exception as error:
            raise TaskFailed(
                "runtime_error",
                f"A tool changed {name} in the graph's context, and that cannot be put back ({type(error).__name__}). "
                "Keep it in the graph's state, with a Command.",
            ) from error
