"""The engines that an agent can be given in place of the orchestrator."""

from perdure.engines.programs.claude_code import ClaudeCode
from perdure.engines.programs.codex import Codex
from perdure.engines.pydantic_ai import PydanticAI

__all__ = ["ClaudeCode", "Codex", "PydanticAI"]
