"""`once_per`: the key that names a call's effect, so that the effect happens once in a whole store."""

import hashlib
import json
from collections.abc import Callable, Collection

from perdure.core.errors import ConfigError
from perdure.tools.arguments import Arguments, BadArguments, _plain
from perdure.tools.context import ToolContext
from perdure.tools.failures import describe
from perdure.tools.signature import hook

OncePer = str | tuple[str, ...] | list[str] | Callable[..., object]


class EffectKey:
    def __init__(self, tool: str, once_per: object, parameters: Collection[str]) -> None:
        self._tool = tool
        self._function = hook(once_per, f"The once_per of tool {tool}", parameters) if callable(once_per) else None
        names = [once_per] if isinstance(once_per, str) else once_per
        self._names = list(names) if isinstance(names, tuple | list) else []
        is_named = self._names and all(isinstance(name, str) and name in parameters for name in self._names)
        if self._function.is_async if self._function else not is_named:
            raise ConfigError(
                f"Tool {tool} has once_per={once_per!r:.100}. Give one of its arguments "
                f"({', '.join(parameters) or 'it has none'}), a tuple of them, or a function that is not async."
            )

    def __call__(self, arguments: Arguments, ctx: ToolContext) -> str:
        """Raises BadArguments, since a call whose effect has no name must not run."""
        try:
            text = json.dumps([self._tool, self._values(arguments, ctx)], sort_keys=True)
        except (Exception, SystemExit) as error:
            raise BadArguments(f"Not executed: the once_per of {self._tool} failed ({describe(error)}).") from None
        return hashlib.sha256(text.encode()).hexdigest()

    def _values(self, arguments: Arguments, ctx: ToolContext) -> object:
        """Stored keys are digests of this, so its form never changes."""
        if self._function is None:
            values = json.loads(arguments.canonical)
            return _as_key([values.get(name) for name in self._names])
        import pydantic_core

        value = self._function(arguments.fresh_values(), ctx)
        pydantic_core.to_jsonable_python(value, bytes_mode="hex")  # all objects that are not data would look alike
        return _as_key(_plain(value if isinstance(value, tuple | list) else [value]))


def _as_key(values: list[object]) -> object:
    if all(value is None for value in values):  # every such call would have the same effect
        raise ValueError("it gives None")
    return json.loads(json.dumps(values), parse_int=str)  # a model may write an id as 7 or as "7"
