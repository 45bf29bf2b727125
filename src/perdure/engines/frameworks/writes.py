"""What a call writes to its run's context object. A replay does not run the call, so it restores that, or fails."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from perdure.core.errors import TaskFailed
from perdure.engines.frameworks import fields
from perdure.engines.frameworks.history import History
from perdure.runtime.port import BuiltInRun

OnChange = Literal["fail", "keep", "ignore"]


@dataclass
class Writes:
    run: BuiltInRun[History]
    on_change: OnChange
    lasting: object  # the object that the engine gives to all its runs, which a replay in this process finds as it was
    owner: str  # names that object, in this process alone

    @contextmanager
    def noted(self, key: str, holder: object) -> Iterator[None]:
        """The note is stored no later than the call's result."""
        before = self._digests(holder)
        try:
            yield
        finally:
            after = self._digests(holder)
            if changed := {name for name in {*before, *after} if before.get(name) != after.get(name)}:
                note = {
                    "owner": self.owner if holder is self.lasting else None,
                    "digests": [[name, after.get(name)] for name in sorted(changed)],
                    "values": fields.plain_values(holder, changed) if self.on_change == "keep" else {},
                }
                self.run.report(self.run.own.noting_outputs(key, note))

    async def replay(self, key: str, holder: object, tool: str) -> None:
        note = self.run.own.outputs.get(key)
        if not note or self.on_change == "ignore" or (note["owner"] == self.owner and holder is self.lasting):
            return
        for name, value in note["values"].items():
            fields.restore(holder, name, copy.deepcopy(value))
        present = fields.digests(holder)
        if lost := [f"context.{name}".rstrip(".") for name, digest in note["digests"] if present.get(name) != digest]:
            text = (
                f"The tool {tool} wrote to {lost[0]}, and that was lost when the task stopped. Keep such state in a "
                'database. Or give the engine on_context_change="keep", which stores plain JSON from the next task on, '
                'or "ignore" if losing it does no harm, and retry.'
            )
            await self.run.stop(TaskFailed("runtime_error", text))

    def _digests(self, holder: object) -> dict[str, str]:
        return {} if self.on_change == "ignore" else fields.digests(holder)
