"""An SDK agent's work on one prompt. After any stop it starts again from the prompt, and the log answers it."""

from collections.abc import Iterator, Mapping
from typing import Any

import agents

from perdure.core.content import Content
from perdure.core.errors import ConfigError, TaskFailed
from perdure.engines.frameworks.history import History
from perdure.engines.frameworks.openai_agents_files import user_message
from perdure.engines.frameworks.openai_agents_scope import Scope, current
from perdure.engines.replayed import as_result
from perdure.runtime.port import ATTEMPTS, BadOutput


async def run_round(scope: Scope, agent: agents.Agent[Any], options: Mapping[str, Any]) -> Any:
    run, items = scope.run, [user_message(scope.run.prompt)]
    earlier = list(_earlier_items(run.own))
    current.set(scope)
    tries = ATTEMPTS * (1 + run.task.lifecycle.retries)  # a retry of the task replays the bad answers
    while True:
        result = await agents.Runner.run(agent, [*earlier, *items], **options)
        if result.interruptions:
            raise ConfigError(
                f"The hosted tool {result.interruptions[0].name} asks for an approval, and Perdure cannot guard its "
                "call. Give it on_approval_request, or put its server in the agent's mcp_servers."
            )
        if result.checkpoint_reason:
            raise TaskFailed("model_error", f"The model stopped before its answer: {result.checkpoint_reason}.")
        items += [item.to_input_item() for item in result.new_items]
        agent, answer = result.last_agent, as_result(result.final_output)
        try:
            if run.output and agent.output_type in (None, str) and isinstance(answer, str):
                answer = run.output.answer_as_json(answer)
        except BadOutput as error:
            if not (tries := tries - 1):
                raise
            items.append(user_message(Content(error.correction)))
        else:
            run.report(run.own.noting(as_result(items)))
            return answer


def _earlier_items(history: History) -> Iterator[Any]:
    def said(is_reply: bool, content: Content) -> Any:
        return {"role": "assistant", "content": content.text} if is_reply else user_message(content)

    return history.earlier(said, list)
