"""Claude Code and Codex from their makers' packages: with an emptied environment, a scratch HOME and a dummy key."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
import zlib
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from perdure import File

from support.model_server import KEY
from support.programs import lacking

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
_PLACES = {"claude": ("claude_agent_sdk", "_bundled/claude"), "codex": ("codex_cli_bin", "bin/codex")}


@contextmanager
def only_loopback():
    """Where it may, this thread and all that it starts get a network with nothing else in it."""
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if is_inside := libc.unshare(CLONE_NEWNET) == 0:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        try:
            yield
        finally:
            assert not is_inside or libc.setns(before.fileno(), CLONE_NEWNET) == 0


def environment(home, model):
    for folder in ("bin", ".codex"):
        (home / folder).mkdir(parents=True)
    for name, (package, path) in _PLACES.items():
        spec = find_spec(package) or lacking(f"{name} (pip install '.[dev]')")
        (home / "bin" / name).symlink_to(Path(spec.origin).parent / path)
    (home / ".codex/config.toml").write_text(f"""
        model = "gpt-5"
        model_provider = "scripted"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false
        features.apps = false
        [model_providers.scripted]
        name = "scripted"
        base_url = "{model.url}"
        wire_api = "responses"
        env_key = "OPENAI_API_KEY"
        request_max_retries = 0
        stream_max_retries = 0""")
    quiet = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"]
    return {
        "PATH": os.pathsep.join([str(home / "bin"), "/usr/bin", "/bin"]),
        "HOME": str(home),
        "CODEX_HOME": str(home / ".codex"),
        "LANG": "C.UTF-8",
        "ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"),
        **dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"], KEY),
        **dict.fromkeys([*quiet, "DISABLE_AUTOUPDATER", "CLAUDE_CODE_MAX_RETRIES"], "1"),
    }


def png(shade):
    """One real pixel, since the programs decode an image before they send it."""
    chunks = [b"IHDR" + struct.pack(">IIB4x", 1, 1, 8), b"IDAT" + zlib.compress(bytes([0, shade])), b"IEND"]
    framed = [struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks]
    return File(b"\x89PNG\r\n\x1a\n" + b"".join(framed), "image/png", f"{shade}.png")
