"""Submitting work: a new task, a message, a follow-up or a fork. Each gives the id of the task that will do it."""

import msgspec

from perdure.core import checks
from perdure.core.content import Content
from perdure.core.errors import ConfigError, Refused
from perdure.core.events import Relation, TaskCreated
from perdure.core.moments import Moment, timestamp
from perdure.core.status import Status
from perdure.models.names import named
from perdure.runtime import controls
from perdure.runtime.log import creation, history
from perdure.service import reading
from perdure.service.authority import Caller, require_admin, user_for, visible_task
from perdure.service.node import Node


async def submit(
    node: Node,
    caller: Caller,
    agent: str,
    prompt: str,
    *,
    key: str | None = None,
    user: str | None = None,
    mode: str | None = None,
    at: Moment | None = None,
) -> str:
    user, found = user_for(caller, user), node.agent(agent)
    created = TaskCreated(found.name, Content(checks.text(prompt, "prompt")), found.task_settings(mode), user)
    created.start_at = None if at is None else timestamp(at, node.store.now(), "at")
    return await creation.submit(node.store, node.chance, created, checks.label(key, "key"))


async def send(node: Node, caller: Caller, task: str, text: str, *, steer: bool = False) -> str:
    """Queue a message or, if the task has completed or was cancelled, start a follow-up with it."""
    text, task = checks.text(text, "message"), await visible_task(node, caller, task)
    try:
        await controls.send(node.store, task, Content(text), steer, caller.user or None)
    except Refused:
        if (row := await reading.row_of(node, caller, task)).status not in (Status.COMPLETED, Status.CANCELLED):
            raise
        return await _submit_from(node, task, "follow_up", row.seq, text, None)
    return task


async def fork(
    node: Node, caller: Caller, task: str, prompt: str | None, *, at_seq: int | None = None, model: str | None = None
) -> str:
    row = await reading.row_of(node, caller, task)
    if model is not None:
        require_admin(caller, "choose a model, since the workers' keys pay for it")
    seq = row.seq if at_seq is None else checks.whole(at_seq, f"The seq to fork task {row.id} at", 1, row.seq)
    return await _submit_from(node, row.id, "fork", seq, "" if prompt is None else checks.text(prompt, "prompt"), model)


async def _submit_from(node: Node, task: str, relation: Relation, seq: int, prompt: str, model: str | None) -> str:
    parent = (await history.load(node.store, task, history.Reading(seq=seq))).state
    settings = parent.settings
    if relation == "fork" and settings.engine_options.get("can_fork") is False:
        raise Refused(f"Task {task} runs on {settings.engine}, which cannot be forked. Send it a follow-up.")
    if model is not None:
        chosen = named(model)
        if settings.model is None or (settings.max_cost_usd is not None and not chosen.has_price):
            raise ConfigError(f"Task {task} has no model to replace, or a money budget and {model} no price.")
        settings = msgspec.structs.replace(settings, model=chosen.name, model_options=chosen.options())
    created = TaskCreated(parent.agent, Content(prompt), settings, parent.user, task, relation, seq)
    return await creation.submit(node.store, node.chance, created, parent=parent)
