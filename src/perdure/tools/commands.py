"""Runs a supervised program to its end, and keeps a bounded part of what it prints."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perdure.process.output import Output, ending
from perdure.process.supervisor import supervised


@dataclass(frozen=True, slots=True)
class CommandResult:
    returncode: int  # negative where a signal ended the program
    stdout: str
    stderr: str

    def __str__(self) -> str:
        parts = [self.stdout, self.stderr and f"[stderr]\n{self.stderr}", f"[{ending(self.returncode)}]"]
        return "\n".join(part.removesuffix("\n") for part in parts if part)


async def run_command(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    input: str | bytes | None = None,
    hold_fds: Sequence[int] = (),
) -> CommandResult:
    stdout, stderr = Output(), Output()
    data = input.encode(errors="replace") if isinstance(input, str) else input
    async with supervised(argv, cwd=cwd, env=env, stdin=data is not None, hold_fds=hold_fds) as process:
        if data is not None:
            process.stdin.write(data)
            process.stdin.close()
        await asyncio.gather(stdout.read(process.stdout), stderr.read(process.stderr))
        return CommandResult(await process.wait(), str(stdout), str(stderr))
