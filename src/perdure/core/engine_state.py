"""An engine's own part of a task's state."""

from functools import cache
from typing import Any, ClassVar, Self

import msgspec
from msgspec import Struct

from perdure.core.content import from_stored
from perdure.core.events import EngineNoted, Event
from perdure.core.state import State


class EngineState(Struct):
    """Subclass this, and give every field a type and a default. `Run.save` sets the fields."""

    version: ClassVar[int] = 1  # snapshots hold the state, so raise this when a change of `_apply` outdates them

    def _apply(self, event: Event, task: State) -> None:
        """Fold one event in. `task` is as it was before the event. The built-in engines extend this."""
        if isinstance(event, EngineNoted):
            types = field_types(type(self))
            for name in event.values.keys() & types.keys():
                setattr(
                    self, name, msgspec.convert(event.values[name], types[name], dec_hook=from_stored, str_keys=True)
                )

    def _inherited(self) -> Self:
        """What a follow-up or a fork begins with."""
        return self


@cache
def field_types(kind: type[EngineState]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}
