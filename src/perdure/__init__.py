"""A durable task runtime for LLM agents."""
