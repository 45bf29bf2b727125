"""What it takes to write an engine, a model or a toolset."""

from perdure.runtime.agent import Engine

__all__ = ["Engine"]
