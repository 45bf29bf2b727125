"""The `perdure` command."""

import atexit
import gc
import sys

from perdure.cli import archives, controls, demo, reading, running, schedules, serving, tokens  # noqa: F401 (importing them registers their commands)
from perdure.cli.program import program


def main() -> None:
    # The collector's passes over freshly imported modules, on the way in and out, are a fifth of a short command.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    program(prog_name="perdure")
