"""An agent: a model, its tools and its settings, under a name that tasks refer to."""

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, get_args

import msgspec

from perdure.api import checks
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError
from perdure.core.messages import Thinking
from perdure.core.settings import Mode, RecoveryPolicy, Settings
from perdure.engines import ClaudeCode, Codex, PydanticAI
from perdure.engines.function import Function, TaskContext
from perdure.engines.orchestrator import Orchestrator
from perdure.engines.orchestrator.offer import RESERVED
from perdure.engines.programs.engine import Program
from perdure.models.names import named, restored
from perdure.models.protocol import Model
from perdure.runtime.agent import Engine
from perdure.runtime.children import MAX_DEPTH
from perdure.tools.tool import Tool, as_tool
from perdure.tools.toolset import Toolset

MAX_BATCH_S = 600


class Agent:
    def __init__(
        self,
        name: str,
        *,
        model: str | Model | None = None,
        instructions: str = "",
        tools: Iterable[Callable[..., Any] | Toolset] = (),
        delegates: Iterable["Agent"] = (),
        sleep: bool = False,
        engine: Engine | Callable[[TaskContext], Awaitable[Any]] | None = None,
        mode: Mode = "build",
        recovery: RecoveryPolicy = "auto",
        references: bool = False,
        temperature: float | None = None,
        thinking: Thinking | None = None,
        fallback_model: str | Model | None = None,
        max_iterations: int = 25,
        max_context_tokens: int = 128_000,
        max_total_tokens: int | None = None,
        max_cost_usd: float | None = None,
        timeout: Duration | None = None,
        request_timeout: Duration | None = None,
        batch_timeout: Duration = 120,
        reflection_rounds: int = 1,
        ask_user: bool = True,
        auto_approve: bool = False,
        folder: str | os.PathLike[str] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """A task keeps the settings that its agent had when it was submitted. docs/agents.md describes each."""
        self.name = checks.name(name, "The agent's name")
        self.concurrency = None if concurrency is None else checks.whole(concurrency, "concurrency", 1)
        self.delegates: Mapping[str, Agent] = by_name(delegates)
        self._depth: int = max((each._depth + 1 for each in self.delegates.values()), default=0)
        if self._depth > MAX_DEPTH:
            raise ConfigError(f"Agent {name} has delegates {self._depth} deep. The limit is {MAX_DEPTH}.")
        reserved = RESERVED | {word for word, is_on in (("sleep", sleep), ("delegate", self.delegates)) if is_on}
        self.tools, self.toolsets = _sorted_out(name, tools, reserved)
        self._model, self._fallback = _as_model(model, "model"), _as_model(fallback_model, "fallback_model")
        self._engine = _as_engine(engine)
        has_parts = model or fallback_model or self.tools or self.toolsets or self.delegates or sleep
        if isinstance(self._engine, Program | PydanticAI) and has_parts:
            raise ConfigError(
                f"Agent {name} runs {self._engine.name}, which has its own model and tools. Give it none."
            )
        folder = folder or ("." if isinstance(self._engine, Program) else None)
        self._restored: dict[bytes, Model] = {}
        if not isinstance(instructions, str):
            raise ConfigError(f"instructions is {instructions!r:.100}. Give a string.")
        self._settings = Settings(
            engine=self._engine.name,
            engine_options=self._engine.options(),
            instructions=instructions,
            tools=tuple(self.tools),
            toolsets=tuple(self.toolsets),
            delegates=tuple(self.delegates),
            sleep=checks.flag(sleep, "sleep"),
            mode=checks.choice(mode, "mode", get_args(Mode)),
            recovery=checks.choice(recovery, "recovery", get_args(RecoveryPolicy)),
            references=checks.flag(references, "references"),
            temperature=None if temperature is None else checks.number(temperature, "temperature", 0, 2),
            thinking=None if thinking is None else checks.choice(thinking, "thinking", get_args(Thinking)),
            max_iterations=checks.whole(max_iterations, "max_iterations", 1),
            max_context_tokens=checks.whole(max_context_tokens, "max_context_tokens", 1000),
            max_total_tokens=None
            if max_total_tokens is None
            else checks.whole(max_total_tokens, "max_total_tokens", 1),
            max_cost_usd=None if max_cost_usd is None else checks.number(max_cost_usd, "max_cost_usd", 1e-6),
            timeout=None if timeout is None else seconds(timeout, "timeout"),
            request_timeout=None if request_timeout is None else seconds(request_timeout, "request_timeout"),
            batch_timeout=checks.number(seconds(batch_timeout, "batch_timeout"), "batch_timeout", 0, MAX_BATCH_S),
            reflection_rounds=checks.whole(reflection_rounds, "reflection_rounds", 1, 100),
            ask_user=checks.flag(ask_user, "ask_user"),
            auto_approve=checks.flag(auto_approve, "auto_approve"),
            folder=None if folder is None else os.path.abspath(os.path.expanduser(folder)),
        )

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    def engine_for(self, settings: Settings) -> Engine:
        if settings.engine == self._engine.name:
            return self._engine
        for kind in (Orchestrator, ClaudeCode, Codex):  # all of their settings are in the snapshot
            if settings.engine == kind.name:
                return kind()
        raise ConfigError(
            f"The task began on the engine {settings.engine}, and agent {self.name} now has {self._engine.name}. "
            "Put that engine back, and retry the task."
        )

    def model_for(self, name: str, options: Mapping[str, Any]) -> Model:
        own = [model for model in (self._model, self._fallback) if model is not None]
        for model in own:
            if model.name == name and model.options() == options:
                return model
        key = msgspec.json.encode([name, options])
        if key not in self._restored:
            self._restored[key] = restored(name, options, own)
        return self._restored[key]

    def _snapshot(self, mode: str | None = None) -> Settings:
        is_orchestrated = self._engine.name == Orchestrator.name
        if self._model is None and is_orchestrated:
            raise ConfigError(f'Agent {self.name} has no model. Give it one, as in model="anthropic:NAME".')
        for delegate in self.delegates.values():
            delegate._snapshot()
        parts = (it for each in self._family() for it in (each._model, each._fallback))
        for model in filter(None, parts) if self._settings.max_cost_usd is not None else ():
            if not model.has_price:
                raise ConfigError(
                    f"Agent {self.name} has max_cost_usd, but the price of {model.name} is unknown. "
                    "Give its model object a price=(input, output), or use max_total_tokens."
                )
        chosen = checks.choice(self._settings.mode if mode is None else mode, "mode", get_args(Mode))
        if chosen != "build" and not is_orchestrated:
            raise ConfigError(f"The mode {chosen} is the orchestrator's, and agent {self.name} has another engine.")
        return msgspec.structs.replace(
            self._settings,
            mode=chosen,
            model=self._model and self._model.name,
            model_options=self._model.options() if self._model else {},
            fallback_model=self._fallback and self._fallback.name,
            fallback_options=self._fallback.options() if self._fallback else {},
        )

    def _family(self) -> list["Agent"]:
        return [self, *(each for delegate in self.delegates.values() for each in delegate._family())]

    def _check_keys(self) -> None:
        for model in filter(None, (it for each in self._family() for it in (each._model, each._fallback))):
            model.check()

    async def _close(self) -> None:
        for part in (self._model, self._fallback, *self._restored.values(), *self.toolsets.values()):
            if part is not None:
                await part.aclose()


def _as_model(model: object, setting: str) -> Model | None:
    if isinstance(model, str):
        return named(model)
    # Not isinstance: that would read `has_price`, and so load the price tables.
    if model is None or (hasattr(model, "reply") and not isinstance(model, type)):
        return model  # type: ignore[return-value]
    raise ConfigError(f'{setting} is {model!r:.100}. Give "provider:name", or a model object from perdure.models.')


def _as_engine(engine: object) -> Engine:
    if engine is None:
        return Orchestrator()
    if isinstance(engine, Engine) and not isinstance(engine, type):
        return engine
    if inspect.iscoroutinefunction(engine):
        return Function(engine)
    raise ConfigError(f"engine is {engine!r:.100}. Give an engine from perdure.engines, or an async function.")


def _sorted_out(agent: str, given: object, reserved: set[str]) -> tuple[Mapping[str, Tool], Mapping[str, Toolset]]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise ConfigError(f"tools is {given!r:.100}. Give a list, as in tools=[refund].")
    tools: dict[str, Tool] = {}
    toolsets: dict[str, Toolset] = {}
    for each in given:
        part = each if isinstance(each, Toolset) else as_tool(each)
        if part.name in tools or part.name in toolsets or part.name in reserved:
            owner = "is one of Perdure's own" if part.name in reserved else "is used twice"
            raise ConfigError(
                f'Agent {agent} has a tool whose name, {part.name}, {owner}. Rename it: @tool(name="...").'
            )
        if isinstance(part, Tool):
            tools[part.name] = part
        else:
            toolsets[part.name] = part
    return tools, toolsets


def by_name(agents: Iterable[Agent]) -> dict[str, Agent]:
    found: dict[str, Agent] = {}
    for agent in [agents] if isinstance(agents, Agent | str) else agents:
        if not isinstance(agent, Agent):
            raise ConfigError(f"{agent!r:.100} is not an Agent. Give a list of them.")
        if found.setdefault(agent.name, agent) is not agent:
            raise ConfigError(f"Two agents are named {agent.name}. Give each a name of its own.")
    return found
