"""What the runtime needs of a model."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, runtime_checkable

from perdure.core.messages import ModelRequest, Reply, Usage

FailureKind = Literal[
    "transient",  # the provider is overloaded or down, which the task waits out
    "unreachable",  # no connection was made: the same, if the host has ever answered
    "garbled",  # it answered, but with no usable reply, so it is asked a few times more
    "fatal",
    "quota",
    "overflow",
]


class ModelError(Exception):
    """A request that gave no usable reply. The message never holds a key."""

    def __init__(
        self, kind: FailureKind, message: str, retry_after_s: float | None = None, *, usage: Usage | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after_s = retry_after_s
        self.usage = usage  # what the attempt cost, if the provider said


@runtime_checkable
class Model(Protocol):
    @property
    def name(self) -> str:
        """As `provider:name`."""

    @property
    def has_price(self) -> bool:
        """Whether replies carry their cost."""

    def options(self) -> dict[str, Any]:
        """The settings that a task keeps beside the name. Never a key."""

    def check(self) -> None:
        """Raise ConfigError if no request could work, as when the key is missing."""

    async def reply(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reply:
        """Get one reply, with no retry of a failure, passing text to `on_text` as it arrives. Raises ModelError."""

    async def aclose(self) -> None:
        """Close the connections that were opened on the running event loop."""
