"""Events as the socket gives them: with a model's Markdown rendered, and without what no page would show."""

from markdown_it import MarkdownIt

from perdure.core.events import Record
from perdure.core.secrets import mask
from perdure.core.shapes import Event
from perdure.core.text import head_and_tail
from perdure.core.views import event_json

MAX_MARKDOWN = 100_000  # characters; a longer reply is shown as plain text
OUTPUT_TOKENS = 5000

# With no raw HTML and no images, nothing that a model writes can run or be fetched.
_markdown = MarkdownIt("js-default", {"html": False}).disable("image")


def displayed(record: Record) -> Event:
    event = event_json(record)
    if event["type"] == "model_replied":
        event["native"] = None
        event["html"] = _markdown.render(event["text"]) if 0 < len(event["text"]) <= MAX_MARKDOWN else None
    elif event["type"] == "tool_call_finished":
        event["output"] = mask(head_and_tail(event["output"], OUTPUT_TOKENS))
    elif event["type"] == "engine_noted":
        event["values"] = {}
    for call in [event["call"]] if "call" in event else event.get("calls", ()):
        call["arguments"] = mask(head_and_tail(call["arguments"], OUTPUT_TOKENS))
    return event
