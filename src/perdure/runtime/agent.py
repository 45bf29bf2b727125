"""What the runtime needs of an agent and of its engine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from perdure.core.settings import Settings
from perdure.models.protocol import Model
from perdure.tools.tool import Tool
from perdure.tools.toolset import Toolset

if TYPE_CHECKING:
    from perdure.runtime.run import Run


@runtime_checkable
class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def options(self) -> dict[str, Any]:
        """The settings that a task's snapshot keeps beside the name. Never a key."""

    async def run(self, run: "Run") -> Any:
        """Take the task from where `run.state` says it is, and give its result as plain JSON data.

        This is called again after every wait, pause, retry and crash, in any process, so whatever an engine
        must remember goes into the log. It lets `Stopped` pass, and raises `TaskFailed` to fail the task.
        """


class AgentSpec(Protocol):
    """The code of an agent. A task's settings come from its snapshot, and name the parts that it uses."""

    name: str
    concurrency: int | None
    tools: Mapping[str, Tool]
    toolsets: Mapping[str, Toolset]

    @property
    def delegates(self) -> Mapping[str, "AgentSpec"]: ...

    def snapshot(self, mode: str | None = None) -> Settings: ...

    def engine_for(self, settings: Settings) -> Engine: ...

    def model_for(self, name: str, options: Mapping[str, Any]) -> Model: ...
