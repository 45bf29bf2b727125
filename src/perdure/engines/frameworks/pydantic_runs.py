"""One round of a Pydantic AI agent: its history, its prompt and its result."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    UserPromptPart,
)

from perdure.core.content import Content
from perdure.core.errors import TaskFailed
from perdure.engines.frameworks.history import History
from perdure.engines.frameworks.pydantic_files import Files, without_bytes
from perdure.engines.frameworks.pydantic_hooks import Journaled, Rules
from perdure.engines.frameworks.pydantic_nesting import within
from perdure.engines.frameworks.pydantic_replies import dumped
from perdure.engines.replayed import as_result
from perdure.runtime.port import ATTEMPTS, BuiltInRun
from perdure.tools.failures import describe


async def run_agent(
    run: BuiltInRun[History], agent: AbstractAgent[Any, Any], rules: Rules, options: Mapping[str, Any]
) -> Any:
    files = Files(run)
    prompt, history = await files.prompt(), list(_earlier_messages(run.own))
    by_position = _was_begun_by_position(run)
    capabilities = [Journaled(run, rules, by_position=by_position), files, *(options.get("capabilities") or ())]
    # An agent that has an output type of its own keeps it, and its result is checked against ours afterwards.
    output = run.output if agent.output_type is str and "output_type" not in options else None
    if output is not None:  # a retry of the task replays the bad answers, so it needs more tries
        tries = ATTEMPTS * (1 + run.task.lifecycle.retries)
        options = {"output_type": output.kind, "retries": {"output": tries - 1}, **options}
    try:
        with within(None), agent.parallel_tool_call_execution_mode("sequential") if by_position else nullcontext():
            result = await agent.run(prompt, message_history=history, **{**options, "capabilities": capabilities})
    except exceptions.OutputRetriesExceeded as error:
        if run.output is None:
            raise
        raise TaskFailed("bad_output", f"The model's answer did not fit its type: {describe(error)}") from error
    run.report(run.own.noting(dumped(files.to_store(result.new_messages()))))
    return output.to_json(result.output) if output else as_result(result.output)


def _was_begun_by_position(run: BuiltInRun[History]) -> bool:
    """Release 1 gave its steps no keys, and a round goes on as it began."""
    return any(step.key is None for step in run.task.steps.recorded)


def _earlier_messages(history: History) -> Iterator[ModelMessage]:
    def said(is_reply: bool, content: Content) -> ModelMessage:
        return (
            ModelResponse([TextPart(content.text)])
            if is_reply
            else ModelRequest([UserPromptPart(without_bytes(content))])
        )

    return history.earlier(said, ModelMessagesTypeAdapter.validate_python)
