"""What the runtime needs of an agent."""

from collections.abc import Mapping
from typing import Any, Protocol

from perdure.core.settings import Settings
from perdure.models.protocol import Model
from perdure.tools.tool import Tool
from perdure.tools.toolset import Toolset


class AgentSpec(Protocol):
    """The code of an agent. A task has its own copy of the settings, which name the parts that it uses."""

    name: str
    concurrency: int | None
    tools: Mapping[str, Tool]
    toolsets: Mapping[str, Toolset]

    @property
    def delegates(self) -> Mapping[str, "AgentSpec"]: ...

    def task_settings(self, mode: str | None = None) -> Settings:
        """The settings that a new task gets."""

    def model_for(self, name: str, options: Mapping[str, Any]) -> Model: ...
