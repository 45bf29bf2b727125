"""What it takes to write an engine, a model or a toolset. docs/ports.md has a sample of each."""

from perdure.core.content import Content, Data
from perdure.core.engine_state import EngineState
from perdure.core.messages import (
    Message,
    ModelRequest,
    Native,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    Turn,
    Usage,
    UserMessage,
)
from perdure.models.protocol import Model, ModelError
from perdure.runtime.port import Engine, Run
from perdure.tools.tool import Tool
from perdure.tools.toolset import Toolset

__all__ = [
    "Content",
    "Data",
    "Engine",
    "EngineState",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "Native",
    "Reply",
    "Run",
    "Tool",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "Toolset",
    "Turn",
    "Usage",
    "UserMessage",
]
