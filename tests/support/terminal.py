"""The command on a real pseudo-terminal."""

import re
from contextlib import contextmanager

import pexpect

from support.shell import PERDURE


@contextmanager
def terminal(shell, *words):
    env = {**shell.env, "TERM": "xterm"}
    with pexpect.spawn(PERDURE, list(words), cwd=shell.folder, env=env, encoding="utf-8", timeout=60) as child:
        yield child


def ending(child):
    """The exit status, and the text since the last match."""
    text = child.read()
    return child.wait(), re.sub(r"\x1b\[[\d;?]*\w", "", text)
