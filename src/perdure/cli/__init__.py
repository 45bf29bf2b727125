"""The `perdure` command."""

import sys

from perdure.cli import archives, controls, demo, reading, running  # noqa: F401 (importing them registers their commands)
from perdure.cli.program import program


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    program(prog_name="perdure")
