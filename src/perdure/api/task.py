"""A handle on a task. It holds only the id, so it is right in any process and at any time."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from perdure.core import checks
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError, NotFound, Quarantined, Refused, TaskCancelled, TaskFailed
from perdure.core.events import Decision, Record, Relation, TaskCreated
from perdure.core.status import ENDED, Status
from perdure.core.views import Json, Row, event_json, row_json, task_json
from perdure.models.names import named
from perdure.runtime import controls
from perdure.runtime.log import creation
from perdure.runtime.log.following import PAGE, feed
from perdure.runtime.log.history import records, state_at
from perdure.runtime.log.task_log import TaskLog
from perdure.runtime.upkeep import archive, cleanup
from perdure.store import tasks

if TYPE_CHECKING:
    from perdure.api.runtime import Runtime


_AT_REST = ENDED | {Status.WAITING_USER}  # even where a worker holds the task, for a program or a late result


class Task:
    """Each control returns the task as `show` does, and raises `Refused` where its status does not allow it."""

    def __init__(self, runtime: "Runtime", id: str, *, is_whole: bool = False, by: str | None = None) -> None:
        self.id = str(id).strip().lower()
        self._runtime = runtime
        self._store = runtime._store
        self._is_whole = is_whole
        self._by = by or runtime._by

    def __repr__(self) -> str:
        return f"<Task {self.id}>"

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._whole_id().__await__()
        return self

    async def show(self) -> Json:
        try:
            log = await TaskLog.load(self._store, await self._whole_id())
        except Quarantined:
            lacking: Json = {"config": None, "steps": [], "operations": [], "queued": [], "warnings": []}
            return row_json(await self._row()) | lacking
        return task_json(log.row, log.state)

    async def events(self, after: int = 0, *, follow: bool = True) -> AsyncGenerator[Json, None]:
        """The events after this `seq`: until the task ends or, with `follow=False`, as far as they go now."""
        after, row = checks.whole(after, "after", 0), await self._row()
        if follow:
            async with aclosing(feed(self._store, row.id, after, live=False)) as items:
                async for item in items:
                    assert isinstance(item, Record)
                    yield event_json(item)
        while not follow and (page := await records(self._store, row.id, after, min(row.seq, after + PAGE))):
            for record in page:
                yield event_json(record)
            after = page[-1].seq

    async def result(self, *, timeout: Duration | None = None) -> Any:
        """Wait for the end, through any pause and any wait for a person. Raises TaskFailed or TaskCancelled."""
        task = await self._until(lambda task: task["status"] in ENDED, timeout)
        if task["status"] == Status.FAILED:
            raise TaskFailed(task["reason"], task["error"])
        if task["status"] == Status.CANCELLED:
            raise TaskCancelled(f"Task {self.id} was cancelled.")
        return task["result"]

    async def wait(self, *, timeout: Duration | None = None) -> Json:
        """Wait until the task has ended, is paused, or needs a person. A TimeoutError leaves the task as it is."""
        await self._until(is_at_rest, timeout)
        return await self.show()

    async def attach(self) -> Json:
        """As `wait`, but run the task here if no worker does."""
        runtime, task = self._runtime, await self._whole_id()
        async with nullcontext() if runtime._has_worker else runtime._working(only=task):
            return await self.wait()

    async def pause(self) -> Json:
        """Returns once the task is paused. Raises StopTimeout if a call is still running after 10 s."""
        await controls.pause(self._store, await self._whole_id(), self._by)
        return await self.show()

    async def resume(self) -> Json:
        await controls.resume(self._store, await self._whole_id(), self._by)
        return await self.show()

    async def cancel(self) -> Json:
        """Returns once the work is gone. Raises StopTimeout if it is not after 10 s."""
        await controls.cancel(self._store, await self._whole_id(), self._by)
        return await self.show()

    async def retry(self) -> Json:
        await controls.retry(self._store, await self._whole_id())
        return await self.show()

    async def send(self, text: str, *, steer: bool = False) -> "Task":
        """Queue a message for when the current answer ends or, to steer, for the next turn.

        Gives the task that will read it: this one, or a follow-up if this one has completed or was cancelled.
        """
        text = checks.text(text, "message")
        try:
            await controls.send(self._store, await self._whole_id(), text, steer, self._by)
        except Refused:
            if (row := await self._row()).status not in (Status.COMPLETED, Status.CANCELLED):
                raise
            return await self._go_on("follow_up", row.seq, text, None)
        return self

    async def fork(self, prompt: str | None = None, *, at_seq: int | None = None, model: str | None = None) -> "Task":
        """A new task that sees this one's events up to `at_seq`, or all of them. `model` is provider:name."""
        row = await self._row()
        seq = row.seq if at_seq is None else checks.whole(at_seq, f"The seq to fork task {row.id} at", 1, row.seq)
        return await self._go_on("fork", seq, "" if prompt is None else checks.text(prompt, "prompt"), model)

    async def approve(self, note: str | None = None, *, request: str | None = None) -> Json:
        return await self._settle(request, "approve", note)

    async def reject(self, note: str | None = None, *, request: str | None = None) -> Json:
        return await self._settle(request, "reject", note)

    async def answer(self, text: str, *, request: str | None = None) -> Json:
        """Answer a question, or ask for changes to a plan or a spec."""
        return await self._settle(request, "answer", text)

    async def resolve(self, *, happened: bool, note: str | None = None, request: str | None = None) -> Json:
        """Say whether a call whose outcome is unknown took effect. If it did not, it is run."""
        return await self._settle(request, "happened" if checks.flag(happened, "happened") else "not_happened", note)

    async def delete(self) -> None:
        """Delete a task that has ended, with its log and its children."""
        await cleanup.delete(self._store, await self._whole_id())

    async def export(self, file: str | os.PathLike[str]) -> Json:
        """Write a copy to a JSON file. Running both the task and its copy repeats their effects."""
        await archive.export(self._store, await self._whole_id(), Path(file).expanduser())
        return await self.show()

    async def _go_on(self, relation: Relation, seq: int, prompt: str, model: str | None) -> "Task":
        parent = await state_at(self._store, self.id, seq)
        settings = parent.settings
        if relation == "fork" and settings.engine_options.get("can_fork") is False:
            raise Refused(f"Task {self.id} runs on {settings.engine}, which cannot be forked. Send it a follow-up.")
        if model is not None:
            chosen = named(model)
            if settings.model is None or (settings.max_cost_usd is not None and not chosen.has_price):
                raise ConfigError(f"Task {self.id} has no model to replace, or a money budget and {model} no price.")
            settings = msgspec.structs.replace(settings, model=chosen.name, model_options=chosen.options())
        created = TaskCreated(parent.agent, prompt, settings, parent.user, self.id, relation, seq)
        task = await creation.submit(self._store, self._runtime._chance, created, parent=parent)
        return Task(self._runtime, task, is_whole=True, by=self._by)

    async def _settle(self, request: str | None, decision: Decision, text: str | None) -> Json:
        has_text = decision == "answer" or (text or "").strip()
        text = checks.text(text, "answer" if decision == "answer" else "note") if has_text else None
        await controls.settle(self._store, await self._whole_id(), request, decision, text, self._by)
        return await self.show()

    async def _whole_id(self, user: str | None = None) -> str:
        if not self._is_whole:
            is_possible = re.fullmatch(r"[a-z0-9]{1,64}", self.id)
            found = await self._store.read(tasks.starting_with, self.id, user) if is_possible else []
            if not found:
                raise NotFound(f"No task has the id {self.id!r:.100}. See them all with: perdure ls")
            if len(found) > 1 and self.id not in found:
                raise ConfigError(f"Several tasks begin with {self.id}: {', '.join(found)}. Give more of the id.")
            self.id, self._is_whole = found[0], True
        return self.id

    async def _row(self) -> Row:
        if (row := await self._store.read(tasks.get, await self._whole_id())) is None:
            raise NotFound(f"Task {self.id} has been deleted.")
        return row

    async def _until(self, condition: Callable[[Json], bool], timeout: Duration | None = None) -> Json:
        if timeout is not None:
            return await asyncio.wait_for(self._until(condition), seconds(timeout, "timeout"))
        with self._store.poller.of(await self._whole_id()) as watched:
            while not condition(task := row_json(row := await self._row())):
                if row.quarantine:
                    raise Quarantined(f"Task {self.id}: {row.quarantine}")
                # While a worker holds it and works, there is nothing new to read.
                await watched.until(
                    lambda: (
                        watched.mark[:2] > (row.seq, row.epoch)
                        and (watched.mark.worker is None or watched.mark.status in _AT_REST)
                    )
                )
        return task


def is_at_rest(task: Json) -> bool:
    needs_a_person = task["status"] == Status.PAUSED or bool(task["requests"])
    return task["status"] in _AT_REST or (needs_a_person and task["worker"] is None)
