"""A change to a folder that begins only when a person has approved its plan.

perdure run --app examples/tidy_folder.py "Sort the files here into folders by year."
"""

import os
from pathlib import Path

from perdure import NOT_HAPPENED, Agent, ToolContext, tool


def inside(ctx: ToolContext, name: str) -> Path:
    path = (ctx.folder / name).resolve()
    if not path.is_relative_to(ctx.folder.resolve()):
        raise PermissionError(f"{name} is outside the folder.")
    return path


@tool(effect="read")
def list_files(ctx: ToolContext) -> list[str]:
    """List the files at the top of the folder."""
    return sorted(path.name for path in ctx.folder.iterdir() if path.is_file())


@tool
def move(source: str, target: str, ctx: ToolContext) -> str:
    """Move a file. The target must not exist."""
    if (path := inside(ctx, target)).exists():
        raise FileExistsError(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    inside(ctx, source).rename(path)
    return "Moved."


@move.reconcile
def find_moved(source: str, target: str, ctx: ToolContext):
    if inside(ctx, source).exists():
        return NOT_HAPPENED
    return "Moved." if inside(ctx, target).exists() else None


tidier = Agent("tidier", model=os.environ.get("PERDURE_MODEL"), tools=[list_files, move], mode="plan", folder=".")
