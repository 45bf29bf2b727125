"""A model behind an HTTP API. Each provider adds its SDK's client and its wire format.

The SDK makes the request, with its authentication, proxies and errors. The body is handed to it as bytes and the
events are read as plain JSON, because its typed layer would walk the whole history again at every turn.
"""

import asyncio
import importlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import msgspec

from perdure.core import secrets
from perdure.core.content import Content
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError
from perdure.core.files import File
from perdure.core.messages import Message, ModelRequest, Native, Reply, ToolCall, ToolResult, Turn, Usage
from perdure.core.text import tokens_in
from perdure.models import prices
from perdure.models.errors import refusal
from perdure.models.media import Body
from perdure.models.protocol import ModelError
from perdure.models.wire import Json, Reader, StreamError, files_in, result_text, whole_text

if TYPE_CHECKING:
    import httpx2

MAX_REPLY_BYTES = 64 * 1024 * 1024
CONNECT_S = 15


class _HungUp(Exception):
    """The server closed the connection while files were being sent."""


class Hosted(ABC):
    provider: ClassVar[str]
    _sdk: ClassVar[str]
    _path: ClassVar[str]
    _key_variable: ClassVar[str | None]
    _url_variable: ClassVar[str]
    _default_url: ClassVar[str]
    _text_type: ClassVar[str] = "text"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_output_tokens: int | None = None,
        idle_timeout: Duration = 120,
        price: tuple[float, float] | None = None,
    ) -> None:
        """`price` is in US dollars for a million input tokens and for a million output tokens."""
        if not isinstance(model, str) or not model.strip():
            raise ConfigError(f"The model has no name. Write it as {self.provider}:NAME.")
        if max_output_tokens is not None and (type(max_output_tokens) is not int or max_output_tokens < 1):
            raise ConfigError(f"max_output_tokens is {max_output_tokens!r}. Give a whole number above 0.")
        try:
            self._price = msgspec.convert(price, tuple[float, float] | None)
        except msgspec.ValidationError:
            raise ConfigError(f"price is {price!r}. Give dollars for a million tokens, as (input, output).") from None
        self.model = model.strip()
        self.name = f"{self.provider}:{self.model}"
        self.max_output_tokens = max_output_tokens
        self._idle_s = seconds(idle_timeout, "idle_timeout")
        self._base_url = (base_url or "").strip().rstrip("/") or None
        self._api_key = (api_key or "").strip() or None
        self._clients: WeakKeyDictionary[asyncio.AbstractEventLoop, Any] = WeakKeyDictionary()
        self._encoded: WeakKeyDictionary[Message, msgspec.Raw] = WeakKeyDictionary()
        secrets.remember(self._api_key)
        if self._base_url:
            self._check_url("base_url")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @property
    def has_price(self) -> bool:
        return self._pricer is not None

    def options(self) -> dict[str, Any]:
        url = urlsplit(self._base_url or "")
        options = {
            "base_url": url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl(),
            "own_key": bool(self._api_key or url.username or url.query),
            "max_output_tokens": self.max_output_tokens,
            "idle_timeout": self._idle_s != 120 and self._idle_s,
            "price": self._price and list(self._price),
        }
        return {name: value for name, value in options.items() if value}

    def check(self) -> None:
        self._check_url(self._url_variable)
        if not self._key and self._key_variable and not self._base_url:
            raise ConfigError(
                f"The model {self.name} has no API key. Set {self._key_variable} (to anything, if none is needed)."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(
                f"The API key of {self.name} has a line break or a letter that no key has. Copy it again."
            )

    async def reply(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reply:
        """A server may refuse a large request by hanging up on it, and its 413 is then lost. One hang-up may be the
        network's doing, and has cost nothing, so it takes a second to tell."""
        for _ in range(2):
            with suppress(_HungUp):
                return await self._exchange(request, on_text)
        raise ModelError("overflow", f"{self.name} hung up twice while files were being sent. They may be too large.")

    async def _exchange(self, request: ModelRequest, on_text: Callable[[str], None]) -> Reply:
        import httpx2

        client, reader, text = await self._client(), self._reader(), list[str]()
        sdk = importlib.import_module(self._sdk)
        headers = {"Content-Type": "application/json", "X-Perdure-Task": request.task, **self._headers()}
        headers["X-Perdure-Step"] = str(request.step or 0)
        body = Body({name: value for name, value in self._body(request).items() if value is not None})
        headers["Content-Length"] = str(len(body))  # some gateways refuse a chunked body
        try:
            response = await client.post(
                self._path, cast_to=httpx2.Response, content=body.content, options={"headers": headers}, stream=True
            )
            try:
                await self._read(response, reader, text, on_text)
            finally:
                await response.aclose()
        except sdk.APIStatusError as error:
            raise refusal(self.name, error.status_code, error.body, error.response.headers) from None
        except StreamError as error:
            raise refusal(self.name, None, error.args[0]) from None
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ if isinstance(error, sdk.APIError) else error
            is_hang_up = body.is_partly_sent and not isinstance(cause, httpx2.TimeoutException)
            raise (_HungUp() if is_hang_up else self._connection_error(cause)) from None
        except asyncio.CancelledError:
            if reader.reasoning and not text:  # so that a person sees how far the model had come
                on_text("[reasoning] " + whole_text(reader.reasoning))
            raise
        finally:
            body.release()
        return self._assembled(request, reader, whole_text(text))

    async def aclose(self) -> None:
        if (client := self._clients.pop(asyncio.get_running_loop(), None)) is not None:
            await client.close()

    def _headers(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json:
        """The request's JSON body. Fields that are None are left out."""

    @abstractmethod
    def _turn_items(self, turn: Turn, native: Any) -> Iterable[Json]:
        """A turn in the wire format. `native` is the provider's own data for the turn, if this model wrote it."""

    @abstractmethod
    def _file_block(self, file: File) -> Json: ...

    def _obstacle(self, file: File) -> str | None:
        """Why the provider would refuse the file, and the whole request with it."""
        return None if file.data else "it is empty"

    @abstractmethod
    def _reader(self) -> Reader: ...

    @abstractmethod
    def _connect(self, **options: Any) -> Any:
        """The SDK's client."""

    @property
    def _url(self) -> str:
        return self._base_url or os.environ.get(self._url_variable, "").strip().rstrip("/") or self._default_url

    @property
    def _key(self) -> str:
        return self._api_key or os.environ.get(self._key_variable or "", "").strip()

    @cached_property
    def _pricer(self) -> prices.Pricer | None:
        if self._price is not None:
            return prices.fixed(*self._price)
        return prices.listed(self.model, self.provider.removesuffix("-chat"), self._url)

    def _history(self, request: ModelRequest, *first: Json) -> list[Json | msgspec.Raw]:
        """A message without files is encoded only once, so unchanged history gives unchanged bytes."""
        history: list[Json | msgspec.Raw] = [*first]
        for message in request.messages:
            if (encoded := self._encoded.get(message)) is None:
                items = list(self._items(message))
                if any(files_in(it.content) for it in (message.results if isinstance(message, Turn) else [message])):
                    history += items
                    continue
                encoded = self._encoded[message] = msgspec.Raw(msgspec.json.encode(items)[1:-1])
            history.append(encoded)
        return history

    def _items(self, message: Message) -> Iterable[Json]:
        if isinstance(message, Turn):
            native = message.native
            return self._turn_items(message, native.data if native and native.maker == self.name else None)
        content = message.content
        return [{"role": "user", "content": self._blocks(content) if files_in(content) else content.text}]

    def _result(self, result: ToolResult) -> str | list[Json]:
        return self._blocks(result.content) if files_in(result.content) else result_text(result)

    def _files_apart(self, call: str, tool: str, result: ToolResult) -> list[Json]:
        """The files of a result that can hold only text, as blocks for the user's message that follows it."""
        files = files_in(result.content)
        return self._blocks(Content(f"From the result of {tool}, call {call}:", *files)) if files else []

    def _blocks(self, content: Content) -> list[Json]:
        """The parts in their order. A file follows its label, since an image's block has no place for a name."""
        blocks: list[Json] = []
        said: list[str] = []
        for part in content.parts:
            if (text := Content(part).text).strip():  # a blank block is refused
                said.append(text)
            if not isinstance(part, File):
                continue
            if obstacle := self._obstacle(part):
                said[-1] += f" (not shown: {obstacle})"
            else:
                blocks += {"type": self._text_type, "text": "\n\n".join(said)}, self._file_block(part)
                said.clear()
        return [*blocks, {"type": self._text_type, "text": "\n\n".join(said)}] if said else blocks

    async def _client(self) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self.check()
            await asyncio.to_thread(lambda: (importlib.import_module(self._sdk), self._pricer))  # both are slow
        if loop not in self._clients:
            import httpx2

            secrets.remember(self._key)
            # The worker's concurrency is the limit. A connection limit would queue requests invisibly.
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=64)
            self._clients[loop] = self._connect(
                base_url=self._url,
                api_key=self._key or "none",
                max_retries=0,
                timeout=httpx2.Timeout(self._idle_s, connect=min(CONNECT_S, self._idle_s)),
                http_client=importlib.import_module(self._sdk).DefaultAsyncHttpxClient(limits=limits),
            )
        return self._clients[loop]

    async def _read(
        self, response: "httpx2.Response", reader: Reader, text: list[str], on_text: Callable[[str], None]
    ) -> None:
        import httpx2

        if "event-stream" not in (kind := response.headers.get("content-type", "no type")).lower():
            await response.aread()
            if "json" in kind and '"error"' in response.text:
                raise StreamError(response.text)
            raise ModelError(
                "fatal", f"{self.name} answered with {kind:.60} and not with a stream. Check the base URL."
            )
        async for event in httpx2.EventSource(response, max_event_size=MAX_REPLY_BYTES):
            if response.num_bytes_downloaded > MAX_REPLY_BYTES:
                raise ModelError("fatal", f"{self.name} sent over {MAX_REPLY_BYTES} bytes. Set max_output_tokens.")
            if event.data.strip() == "[DONE]":
                reader.is_whole = True
            elif event.data.strip():
                try:
                    fields = json.loads(event.data)
                    if fields.get("error") or "error" in (event.event, fields.get("type"), fields.get("object")):
                        raise StreamError(fields)
                    piece = reader.feed(fields)
                except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
                    raise ModelError("transient", f"{self.name} sent a malformed event ({error!r:.100}).") from None
                if piece:
                    text.append(piece)
                    on_text(piece)
        if not reader.is_whole:
            raise ModelError("transient", f"The reply of {self.name} broke off before its end.")

    def _assembled(self, request: ModelRequest, reader: Reader, text: str) -> Reply:
        calls = tuple(ToolCall(*map(whole_text, (call.id, call.name, call.arguments))) for call in reader.calls())
        tokens = reader.tokens
        if not tokens.input_tokens:  # budgets must hold where a server reports no usage
            said = text + "".join(call.arguments for call in calls)
            tokens = prices.Tokens(request.estimate, tokens.output_tokens or tokens_in(said))
        cost = self._pricer(tokens) if self._pricer else None
        usage = Usage(tokens.input_tokens, tokens.output_tokens, cost, tokens.cache_read_tokens)
        native = reader.native()
        return Reply(text, calls, reader.finish, usage, None if native is None else Native(self.name, native))

    def _connection_error(self, cause: BaseException | None) -> ModelError:
        import httpx2

        if isinstance(cause, httpx2.ReadTimeout):
            return ModelError("transient", f"{self.name} was silent for {self._idle_s:g} s.")
        host = urlsplit(self._url).netloc.rpartition("@")[2]
        detail = secrets.scrub(str(cause) or type(cause).__name__)
        return ModelError("transient", f"The connection to {self.name} at {host} failed: {detail}.")

    def _check_url(self, setting: str) -> None:
        try:
            url = urlsplit(self._url)
            is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ConfigError(f"{setting} is not a URL. Write it whole, as in {self._default_url}")
        secrets.remember(url.password)


class OpenAIHosted(Hosted):
    """What the Responses API and Chat Completions share: OpenAI's SDK and its environment variables."""

    _sdk = "openai"
    _key_variable: ClassVar[str | None] = "OPENAI_API_KEY"
    _url_variable = "OPENAI_BASE_URL"
    _default_url = "https://api.openai.com/v1"

    def _connect(self, **options: Any) -> Any:
        import openai

        return openai.AsyncOpenAI(**options)
