"""Model objects, which set the host, its credentials, the limits and the price for one agent."""

from perdure.models.chat import Ollama, OpenAIChat
from perdure.models.claude import Anthropic
from perdure.models.responses import OpenAI

__all__ = ["Anthropic", "Ollama", "OpenAI", "OpenAIChat"]
