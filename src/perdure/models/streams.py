"""Feeds a response's events to a reader, in whichever framing they come."""

import json
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from perdure.models.protocol import ModelError
from perdure.models.wire import Reader, StreamError

if TYPE_CHECKING:
    import httpx2

MAX_REPLY_BYTES = 64 * 1024 * 1024


async def read(model: str, response: "httpx2.Response", client: Any, reader: Reader) -> None:
    async for name, data in _events(model, response, client):
        if response.num_bytes_downloaded > MAX_REPLY_BYTES:
            raise ModelError("fatal", f"{model} sent over {MAX_REPLY_BYTES} bytes. Set max_output_tokens.")
        if data == "[DONE]":
            reader.is_whole = True
        elif data:
            try:
                fields = json.loads(data)
                reader.count(fields)
                if fields.get("error") or "error" in (name, fields.get("type"), fields.get("object")):
                    raise StreamError(fields)
                reader.feed(fields)
            except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
                raise _malformed(model, error) from None
    if reader.failure is not None:
        raise StreamError(reader.failure)
    if not reader.is_whole:
        raise ModelError("garbled", f"The reply of {model} broke off before its end.")


async def _events(model: str, response: "httpx2.Response", client: Any) -> AsyncIterator[tuple[str, str]]:
    import httpx2

    kind = response.headers.get("content-type", "no type").lower()
    if "event-stream" in kind:
        async for event in httpx2.EventSource(response, max_event_size=MAX_REPLY_BYTES):
            yield event.event, event.data.strip()
    elif "amazon.eventstream" in kind:  # Bedrock's binary frames, for which its client has the decoder
        import anthropic
        from botocore.eventstream import ParserError  # type: ignore[import-untyped]

        try:
            async for fields in anthropic.AsyncStream(cast_to=object, response=response, client=client):
                yield "", json.dumps(fields)
        except (ParserError, ValueError) as error:
            raise _malformed(model, error) from None
    else:
        await response.aread()
        if "json" in kind and '"error"' in response.text:
            raise StreamError(response.text)
        raise ModelError("fatal", f"{model} answered with {kind:.60} and not with a stream. Check the base URL.")


def _malformed(model: str, error: Exception) -> ModelError:
    return ModelError("garbled", f"{model} sent a malformed event ({error!r:.100}).")
