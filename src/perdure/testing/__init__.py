"""For testing agents: a model that follows a script, a clock that skips, and a drill for lost workers."""

from perdure.testing.drills import drill
from perdure.testing.scripted import Call, ScriptedModel
from perdure.testing.simulated import SimulatedRuntime

__all__ = ["Call", "ScriptedModel", "SimulatedRuntime", "drill"]
