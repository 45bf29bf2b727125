"""Format 1, which release 1 wrote: reading its events, and writing them while its workers still share the store."""

from typing import Any

import msgspec

from perdure.core import events as e
from perdure.core.content import Content
from perdure.core.errors import Refused

# What controls, submissions and recovery write. Only a worker writes the others, and none works on format 1.
_WRITABLE = (
    *(e.TaskCreated, e.Running, e.WaitingUser, e.Paused, e.Cancelling, e.Cancelled, e.Failed, e.Recovered),
    *(e.RetryStarted, e.PauseRequested, e.RequestOpened, e.RequestSettled, e.NoteAdded, e.MessageQueued),
    *(e.UsageAdded, e.ToolCallInterrupted, e.ToolCallFinished),
)


def upgraded(event: dict[str, Any]) -> dict[str, Any]:
    if event["type"] == "parked":
        wait = {"kind": "time", "until": event["wake_at"], "wakes_after": event.get("wakes_after")}
        return event | {"waits": [wait if event["wake_at"] is not None else {"kind": "children"}]}
    return _upgraded_note(event["values"]) or event if event["type"] == "engine_noted" else event


def _upgraded_note(values: dict[str, Any]) -> dict[str, Any] | None:
    """Release 1 kept sleeps and the bookkeeping of replay among an engine's own values."""
    match values:
        case {"sleep": [operation, until, wakes_after]}:
            wait = {"kind": "time", "until": until, "wakes_after": wakes_after}
            return {"type": "wait_opened", "operation": operation, "wait": wait}
        case {"read": count}:
            return {"type": "messages_read", "count": count, "begins_round": "round" in values}
        case {"redone": redone}:
            return {"type": "steps_replaced", "replaced": redone}
        case {"checkpoint": checkpoint, "position": position}:
            return {"type": "engine_noted", "values": {"checkpoint": checkpoint}, "position": position}
    return None


def downgraded(event: e.Event) -> e.Event:
    """The event as release 1 can read it: its content is plain text."""
    contents = {name: it for name, it in msgspec.structs.asdict(event).items() if isinstance(it, Content)}
    has_files = any(content.has_files for content in contents.values())
    is_wider = isinstance(event, e.TaskCreated) and (event.thread or event.context or event.config.output)
    if has_files or is_wider or not isinstance(event, _WRITABLE):
        raise not_yet("This")
    return msgspec.structs.replace(event, **{name: Content(content.text) for name, content in contents.items()})


def not_yet(what: str) -> Refused:
    return Refused(
        f"{what} needs the store's upgrade, which waits for the workers of an older release. "
        "Stop those, start a worker of this release, and try again."
    )
