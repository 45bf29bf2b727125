"""The built-in engine."""

from perdure.engines.orchestrator.loop import Orchestrator

__all__ = ["Orchestrator"]
