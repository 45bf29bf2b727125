"""The snapshot of an agent's settings that a task keeps for life. It never holds a key."""

from typing import Any, Literal

from msgspec import Struct

from perdure.core.messages import Thinking

Mode = Literal["build", "plan", "spec", "reflect"]
RecoveryPolicy = Literal["auto", "manual", "fail"]


class Settings(Struct, frozen=True, kw_only=True):
    engine: str = "orchestrator"
    engine_options: dict[str, Any] = {}
    model: str | None = None
    model_options: dict[str, Any] = {}
    fallback_model: str | None = None
    fallback_options: dict[str, Any] = {}
    instructions: str = ""
    tools: tuple[str, ...] = ()
    toolsets: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()
    sleep: bool = False
    mode: Mode = "build"
    recovery: RecoveryPolicy = "auto"
    temperature: float | None = None
    thinking: Thinking | None = None
    references: bool = False
    ask_user: bool = True
    auto_approve: bool = False
    folder: str | None = None
    reflection_rounds: int = 1
    max_iterations: int = 25
    max_context_tokens: int = 128_000
    max_total_tokens: int | None = None
    max_cost_usd: float | None = None
    timeout: float | None = None
    request_timeout: float | None = None
    batch_timeout: float = 120
