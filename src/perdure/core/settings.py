"""The copy of an agent's settings that a task keeps for life. It never holds a key."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from perdure.core.durations import MAX_S
from perdure.core.messages import Thinking

Mode = Literal["build", "plan", "spec", "reflect"]
RecoveryPolicy = Literal["auto", "manual", "fail"]
MAX_BATCH_S = 600

_Count = Annotated[int, Meta(ge=1)]
_Seconds = Annotated[float, Meta(gt=0, le=MAX_S)]


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A setting that has its default is not stored, so these defaults are part of the format and never change."""

    engine: str = "orchestrator"
    engine_options: dict[str, Any] = {}
    model: str | None = None
    model_options: dict[str, Any] = {}
    fallback_model: str | None = None
    fallback_options: dict[str, Any] = {}
    instructions: str = ""
    output: dict[str, Any] | None = None  # the JSON schema of the result
    tools: tuple[str, ...] = ()
    toolsets: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()
    sleep: bool = False
    mode: Mode = "build"
    recovery: RecoveryPolicy = "auto"
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    thinking: Thinking | None = None
    references: bool = False
    ask_user: bool = True
    auto_approve: bool = False
    folder: str | None = None
    reflection_rounds: Annotated[int, Meta(ge=1, le=100)] = 1
    max_iterations: _Count = 25
    max_context_tokens: Annotated[int, Meta(ge=1000)] = 128_000
    max_total_tokens: _Count | None = None
    max_cost_usd: Annotated[float, Meta(gt=0)] | None = None
    timeout: _Seconds | None = None
    request_timeout: _Seconds | None = None
    outage_timeout: _Seconds = 6 * 3600.0
    batch_timeout: Annotated[float, Meta(gt=0, le=MAX_BATCH_S)] = 120.0
