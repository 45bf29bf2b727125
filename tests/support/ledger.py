"""Tools whose side effects are lines in a file named ledger. Release 1 imports this file too."""

import os
import signal
import time
from pathlib import Path

from perdure import tool


def effect(line):
    """Act; then die if the test has left a file named kill, and linger while there is one named hold."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{line}\n")
    if Path("kill").exists() and line.startswith(Path("kill").read_text()):
        Path("kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    while Path("hold").exists():
        time.sleep(0.01)
    return f"did {line}"


@tool
def pay(invoice: str) -> str:
    """Pay an invoice."""
    return effect(f"pay {invoice}")


@tool(approval=True)
def deploy(target: str) -> str:
    """Deploy."""
    return effect(f"deploy {target}")
