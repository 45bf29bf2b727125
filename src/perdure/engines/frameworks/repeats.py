"""Models write a call twice by mistake, so an engine may choose not to run a reply's second copy of an unsafe one."""

import asyncio
from contextlib import suppress
from typing import Any

from perdure.core.content import Content
from perdure.core.effects import Effect
from perdure.core.shapes import Json
from perdure.runtime.port import REPEATED, BuiltInRun, as_json, is_same_call
from perdure.tools.failures import ToolError
from perdure.tools.tool import BadArguments, Tool

REPEATS_A_FAILURE = "Not executed: an earlier call of this turn was the same, and it did not succeed."


class ReplyCalls:
    """The calls of one reply, which may overlap. Make a new one for each reply.

    A call that fails with the text `unmade` is yet to be made, so its copy is no repeat.
    """

    def __init__(self, run: BuiltInRun[Any], unmade: str | None = None) -> None:
        self._run = run
        self._unmade = unmade
        self._made: list[tuple[str, str, asyncio.Future[str]]] = []  # tool, arguments, and what a repeat is told

    async def call(self, tool: Tool, arguments: Json, key: str | None = None) -> Content:
        text = as_json(arguments, f"The arguments of {tool.name}")
        with suppress(BadArguments):
            for name, earlier, why in self._made if tool.effect is Effect.UNSAFE else ():
                is_same = name == tool.name and is_same_call(earlier, tool, tool.validate(text))
                if is_same and (told := await asyncio.shield(why)):
                    return await self._run.refused_call(tool, arguments, told, key=key)
        told, why = REPEATS_A_FAILURE, asyncio.get_running_loop().create_future()
        self._made.append((tool.name, text, why))
        try:
            result = await self._run.call(tool, arguments, key=key)
            told = REPEATED
        except ToolError as error:
            told = "" if str(error) == self._unmade else told
            raise
        finally:
            why.set_result(told)
        return result
