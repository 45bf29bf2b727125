"""Runs a supervised program to its end, and keeps a bounded part of what it prints."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perdure.tools.supervisor import supervised

MAX_OUTPUT_BYTES = 1024 * 1024  # for each stream: half from its start, half from its end


@dataclass(frozen=True, slots=True)
class CommandResult:
    returncode: int  # negative where a signal ended the program
    stdout: str
    stderr: str

    def __str__(self) -> str:
        parts = [self.stdout, self.stderr and f"[stderr]\n{self.stderr}", f"[{ending(self.returncode)}]"]
        return "\n".join(part.removesuffix("\n") for part in parts if part)


class Output:
    """The two ends of a stream."""

    def __init__(self, limit_bytes: int = MAX_OUTPUT_BYTES) -> None:
        self._half = limit_bytes // 2
        self._kept = bytearray()
        self._dropped = 0

    async def read(self, stream: asyncio.StreamReader) -> None:
        while chunk := await stream.read(256 * 1024):
            self._kept += chunk
            if (excess := len(self._kept) - 2 * self._half) > 0:
                del self._kept[self._half : self._half + excess]
                self._dropped += excess

    def __str__(self) -> str:
        gap = f"\n[... {self._dropped} bytes cut ...]\n".encode() if self._dropped else b""
        return (self._kept[: self._half] + gap + self._kept[self._half :]).decode(errors="replace")


def ending(returncode: int) -> str:
    return f"killed by signal {-returncode}" if returncode < 0 else f"exit status {returncode}"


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
