"""What a tool is told about the call that it serves."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from perdure.core.files import File
from perdure.process.waiting import outlast
from perdure.tools.commands import CommandResult, run_command


@dataclass(frozen=True, slots=True)
class ToolContext:
    task_id: str
    operation_id: str  # the same for every attempt, so it serves as an idempotency key
    attempt: int
    folder: Path
    _hold_fds: tuple[int, ...] = ()  # kept open until the call's processes are gone, even if the worker is killed
    _: KW_ONLY
    user: str | None = None
    thread: str = ""
    context: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)  # this call's own copy
    files: Sequence[File] = ()  # those of the thread so far, the oldest first
    _commands: set[asyncio.Task[CommandResult]] = field(default_factory=set, init=False, repr=False, compare=False)

    async def run(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        input: str | bytes | None = None,
    ) -> CommandResult:
        """Run a program to its end. Whatever it started ends with it, and when the call is stopped.

        `cwd` is relative to `folder`, and `env` replaces the worker's environment. Standard input is empty
        unless `input` is given. Of each output stream, the first and the last 512 KiB are kept.
        """
        folder = Path(self.folder, cwd or "")
        command = asyncio.create_task(run_command(argv, cwd=folder, env=env, input=input, hold_fds=self._hold_fds))
        self._commands.add(command)
        command.add_done_callback(self._commands.discard)
        return await command


async def end_commands(ctx: ToolContext) -> None:
    """End the commands that a tool left behind, as `asyncio.gather` does when one of several fails."""
    if commands := [command for command in ctx._commands if not command.done()]:
        for command in commands:
            command.cancel()
        await outlast(*commands)
