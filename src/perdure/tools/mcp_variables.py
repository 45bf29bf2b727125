"""Fills in the variables that editors allow in a file of MCP servers."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from perdure.core import secrets

# Other uses of ${...} are left as they are, since they may be meant for a shell that the server's command starts.
_VARIABLE = re.compile(
    r"""\$\{(?: (?:env:(?P<env>[^}:]+)|(?P<name>\w+|/)) (?::-(?P<default>[^}]*))?
              | input:(?P<input>[^}]+)
              | (?:command|config|env|workspaceFolder):[^}]* )\}""",
    re.VERBOSE,
)


class Input(msgspec.Struct):
    """A value that VS Code asks its user for."""

    id: str
    default: str | None = None
    password: bool = False


class Variables:
    def __init__(self, file: Path, inputs: Iterable[Input]) -> None:
        folder = file.parent.parent if file.parent.name in (".vscode", ".cursor") else None
        folder = file.parent if file.name == ".mcp.json" else folder
        # A user's own file serves whichever project is open.
        self.workspace = Path.cwd() if folder is None or folder == Path.home() else folder
        self._inputs = {each.id: each for each in inputs}
        self._known = {
            "workspaceFolder": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def fill(self, value: object) -> str:
        """Raises ValueError. An editor takes a missing variable as empty, which a worker has nobody to notice."""
        return _VARIABLE.sub(self._value, str(value))

    def fill_path(self, value: object) -> str:
        return os.path.expanduser(self.fill(value))

    def _value(self, found: re.Match[str]) -> str:
        name, default, is_secret = found["env"] or found["name"], found["default"], False
        if found["name"] in self._known:
            return self._known[name]
        if asked := found["input"]:
            name, about = f"PERDURE_INPUT_{re.sub(r'[^A-Z0-9]', '_', asked.upper())}", self._inputs.get(asked)
            default, is_secret = (about.default, about.password) if about else (None, False)
        elif name is None:
            raise ValueError(f"only an editor can fill in {found[0]}. Write its value in its place")
        if (text := os.environ.get(name, default)) is None:
            raise ValueError(f"{found[0]} needs the variable {name}, which is not set. Set it, if only to nothing")
        if is_secret or secrets.is_secret_variable(name):
            secrets.remember(text.strip())
        return text or default or ""
