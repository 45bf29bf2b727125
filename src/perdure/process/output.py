"""What a process printed, within a size limit, and how it ended."""

import asyncio

MAX_OUTPUT_BYTES = 1024 * 1024  # for each stream: half from its start, half from its end


class Output:
    """Keeps the start and the end of a stream, and drops the middle once the stream is over the limit."""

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
