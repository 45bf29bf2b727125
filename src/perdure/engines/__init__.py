"""The engines that an agent can be given in place of the orchestrator."""

from perdure.engines.programs.claude_code import ClaudeCode
from perdure.engines.programs.codex import Codex

__all__ = ["ClaudeCode", "Codex"]
