"""Starts a program so that it, and everything that it starts, can be ended for certain.

The worker cannot do that alone, since it may be killed first. So each program runs under a guardian
(see guardian.py), and this module is the worker's side of their connection.
"""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from perdure.process.waiting import outlast

GRACE_S = 2.0  # between TERM and KILL
MAX_LINE_BYTES = 64 * 1024 * 1024  # for `readline`; a stream that nobody reads holds twice this, then blocks its writer
ADOPTS_ORPHANS = sys.platform == "linux"

_GUARDIAN = str(Path(__file__).with_name("guardian.py"))
_MAX_PIPE_BYTES = 1024 * 1024


class _Guardian(asyncio.Protocol):
    """What the guardian has reported.

    It uses callbacks, because a loop that shuts down cancels every task and the processes must still be waited for.
    """

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.started: asyncio.Future[tuple[str, int]] = loop.create_future()
        self.exited: asyncio.Future[int] = loop.create_future()
        self.gone: asyncio.Future[None] = loop.create_future()
        self.popen: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._group: int | None = None  # the program's process group, while it may have members

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            word, number = line.decode().split()
            if word == "exited":
                self.exited.set_result(int(number))
            elif word == "cleared":
                self._group = None
            else:
                self._group = int(number) if word == "started" else None
                self.started.set_result((word, int(number)))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._group is not None:  # the guardian itself was killed, and the group is all that can still be found
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signal.SIGKILL)
        self._reap()

    def _reap(self) -> None:
        if self.popen is not None and self.popen.poll() is None:
            asyncio.get_running_loop().call_later(0.001, self._reap)
            return
        if not self.started.done():
            self.started.set_result(("lost", 0))
        if not self.exited.done():
            self.exited.set_result(-signal.SIGKILL)
        self.gone.set_result(None)


@dataclass(frozen=True, slots=True)
class Process:
    """A running program. When it exits, whatever it started is ended, and then `stdout` and `stderr` end."""

    stdin: asyncio.StreamWriter  # closed already, unless `supervised` was given stdin=True
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader
    _exited: asyncio.Future[int]

    @property
    def returncode(self) -> int | None:
        return self._exited.result() if self._exited.done() else None

    async def wait(self) -> int:
        """The program's exit status, or minus the signal that ended it."""
        return await asyncio.shield(self._exited)


@asynccontextmanager
async def supervised(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bool = False,
    holds_stdin: bool = False,
    hold_fds: Sequence[int] = (),
) -> AsyncIterator[Process]:
    """Run a program. Leaving the block, in any way, returns only when it and all its descendants are gone.

    They also end if this process is killed. `hold_fds` then stay open until they have, so whoever finds
    such a lock free knows that they are gone.

    With `holds_stdin`, only `stdin.write_eof()` ends the program's input, and the death of this process does not.
    That is for a program that would take the end of its input as permission to go on unsupervised.
    """
    loop = asyncio.get_running_loop()
    guardian = _Guardian()
    with ExitStack() as ours:
        # Every await comes before the process exists, so a cancellation cannot leave it half set up.
        with ExitStack() as theirs:
            writer, their_stdin = await (_socket_to if holds_stdin else _pipe_to)(ours, theirs)
            hold_fds = [*hold_fds, writer.get_extra_info("socket").fileno()] if holds_stdin else hold_fds
            order = _encode_order(argv, cwd, os.environ if env is None else env, hold_fds)
            stdout, their_stdout = await _pipe_from(guardian, ours, theirs)
            stderr, their_stderr = await _pipe_from(guardian, ours, theirs)
            near, far = socket.socketpair()
            theirs.enter_context(far)
            control, _ = await loop.create_unix_connection(lambda: guardian, sock=near)
            ours.callback(control.close)
            guardian.popen = subprocess.Popen(
                [sys.executable, "-I", "-S", _GUARDIAN, str(far.fileno())],
                stdin=their_stdin if stdin else subprocess.DEVNULL,
                stdout=their_stdout,
                stderr=their_stderr,
                pass_fds=(far.fileno(), *hold_fds),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C, and of a kill of the worker's group
            )
        try:
            control.write(order)
            if not stdin:
                writer.close()
            word, number = await asyncio.shield(guardian.started)
            if word == "lost":
                said = (await stderr.read()).decode(errors="replace")[-500:]
                raise ChildProcessError(f"The process that was to supervise {argv[0]} ended at once. {said}")
            if word != "started":
                raise OSError(number, os.strerror(number), str(cwd if word == "no-folder" else argv[0]))
            yield Process(writer, stdout, stderr, guardian.exited)
        finally:
            if not control.is_closing():
                with suppress(OSError):
                    control.write_eof()
            await outlast(guardian.gone)


def _encode_order(
    argv: Sequence[str | os.PathLike[str]],
    cwd: str | os.PathLike[str] | None,
    env: Mapping[str, str],
    hold_fds: Sequence[int],
) -> bytes:
    if isinstance(argv, str | bytes) or not argv or not argv[0]:
        raise ValueError(f'The command is {argv!r}. Give a program and its arguments as a list, such as ["ls", "-l"].')
    words = [os.fsencode(word) for word in argv]
    folder = os.fsencode(cwd or ".")
    variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    if any(b"\0" in text for text in (*words, folder, *variables, *variables.values())):
        raise ValueError("A command, its folder and its environment cannot hold a NUL character.")
    return marshal.dumps((words, folder, variables, list(hold_fds), os.getpid(), GRACE_S, ADOPTS_ORPHANS))


async def _pipe_to(ours: ExitStack, theirs: ExitStack) -> tuple[asyncio.StreamWriter, int]:
    loop = asyncio.get_running_loop()
    far, near = os.pipe()
    theirs.callback(os.close, far)
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
    transport, _ = await loop.connect_write_pipe(lambda: protocol, FileIO(near, "w"))

    def close() -> None:
        if not transport.is_closing() or transport.get_write_buffer_size():
            transport.abort()

    ours.callback(close)
    return asyncio.StreamWriter(transport, protocol, None, loop), far


async def _socket_to(ours: ExitStack, theirs: ExitStack) -> tuple[asyncio.StreamWriter, int]:
    near, far = socket.socketpair()
    theirs.enter_context(far)
    _, writer = await asyncio.open_unix_connection(sock=near)
    ours.callback(writer.transport.abort)
    return writer, far.fileno()


async def _pipe_from(guardian: _Guardian, ours: ExitStack, theirs: ExitStack) -> tuple[asyncio.StreamReader, int]:
    near, far = os.pipe()
    theirs.callback(os.close, far)
    reader = asyncio.StreamReader(MAX_LINE_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, FileIO(near, "r"))

    def close(_: object = None) -> None:
        # A process that is no descendant may have been handed the pipe, as a shared ssh connection is.
        if not transport.is_closing():
            with suppress(BlockingIOError):
                reader.feed_data(os.read(near, _MAX_PIPE_BYTES))
            transport.close()

    guardian.gone.add_done_callback(close)
    ours.callback(close)
    return reader, far
