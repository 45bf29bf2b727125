"""The places in LangChain at which tool calls and model requests are taken through the log.

Middleware and callbacks miss a tool inside a tool, so the classes themselves are patched. Outside a task, each hook
only calls what it has replaced.
"""

from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from importlib.metadata import version
from typing import Any

from perdure.core.errors import ConfigError

_TOOLS, _MODELS = "langchain_core.tools.base", "langchain_core.language_models.chat_models"
_CONSTANTS, _LOOP = "langgraph._internal._constants", "langgraph.pregel._loop"
_NEEDED = {
    _TOOLS: ("BaseTool.run", "BaseTool.arun", "BaseTool._parse_input", "_format_output", "_handle_tool_error"),
    _MODELS: tuple(
        f"BaseChatModel.{name}"
        for name in ("_generate_with_cache", "_agenerate_with_cache", "_should_stream", "_get_ls_params")
    ),
    "langchain_core.tracers._streaming": ("_StreamingCallbackHandler",),
    "langgraph._internal._scratchpad": ("PregelScratchpad",),
    _LOOP: ("PregelLoop",),
    "langgraph.errors": ("is_invalid_resume",),
    _CONSTANTS: tuple(
        f"CONFIG_KEY_{name}"
        for name in ("CHECKPOINT_MAP", "DURABILITY", "RESUME_MAP", "RESUMING", "RUNTIME", "SCRATCHPAD", "SEND")
    ),
}


def install() -> None:
    for module, names in _NEEDED.items():
        for name in names:
            try:
                found = import_module(module)
                for part in name.split("."):
                    found = getattr(found, part)
            except (ImportError, AttributeError):
                raise ConfigError(
                    f"langgraph {version('langgraph')} with langchain-core {version('langchain-core')} has no "
                    f"{module}.{name}, without which its calls cannot be guarded. Install versions that have it: "
                    "pip install 'langgraph==1.3.6' 'langchain-core==1.9.6'"
                ) from None
    _patch()


@cache
def _patch() -> None:
    from perdure.engines.frameworks import langgraph_calls as calls
    from perdure.engines.frameworks import langgraph_replies as replies

    tools, model = import_module(_TOOLS), import_module(_MODELS).BaseChatModel
    _wrap(tools.BaseTool, "run", calls.run)
    _wrap_async(tools.BaseTool, "arun", calls.arun)
    _wrap(tools, "_format_output", calls.format_output)
    _wrap(tools, "_handle_tool_error", calls.handle_tool_error)
    _wrap(model, "_generate_with_cache", replies.generate)
    _wrap_async(model, "_agenerate_with_cache", replies.agenerate)
    _wrap(model, "_should_stream", replies.should_stream)
    import_module(_LOOP).PregelLoop._put_checkpoint_fut = _NothingToSave()  # noqa: SLF001


class _NothingToSave:
    """A graph with `checkpointer=False` inherits durability "sync", and then waits for a write that it never began."""

    def __get__(self, loop: object, kind: object) -> Any:
        from perdure.engines.frameworks.langgraph_scope import current

        if current.get() is None:
            raise AttributeError("_put_checkpoint_fut")
        return self

    def result(self) -> None:
        return None

    def __await__(self) -> Iterator[None]:
        return iter(())


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    from perdure.engines.frameworks.langgraph_scope import current

    @wraps(original := getattr(owner, name))
    def patched(*arguments: Any, **options: Any) -> Any:
        if (scope := current.get()) is None:
            return original(*arguments, **options)
        return hook(scope, original, *arguments, **options)

    setattr(owner, name, patched)


def _wrap_async(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    from perdure.engines.frameworks.langgraph_scope import current

    @wraps(original := getattr(owner, name))
    async def patched(*arguments: Any, **options: Any) -> Any:
        if (scope := current.get()) is None:
            return await original(*arguments, **options)
        return await scope.on_loop(hook(scope, original, *arguments, **options))

    setattr(owner, name, patched)
