"""What the HTTP statuses behind a request to an MCP server mean. The SDK's errors do not keep them."""

import socket
import ssl
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx2

MAX_RETRY_AFTER_S = 3600

# These turn a request away unread. A gateway also gives 503 for a request that it had passed on, and frameworks give
# 400 for a tool's own exception, so neither of those proves anything.
_TURNED_AWAY = {401, 403, 404, 405, 406, 413, 414, 415, 429, 431}
_ADVICE = {
    **dict.fromkeys((401, 403), "Check the key in its headers. Signing in with OAuth is not supported."),
    **dict.fromkeys((404, 405), "Check that its url is the one for streamable HTTP."),
}
_SDK_WORDS = ("Server returned an error response", "Not Found")  # these stand in for a body that has no JSON-RPC error

# The SDK sends each request in the context of its caller, so calls that overlap do not see each other's statuses.
_current: ContextVar["Exchanges"] = ContextVar("perdure_mcp_exchanges")


class Exchanges:
    """The HTTP requests that are posted inside a `with` block, and their responses. Over stdio there are none."""

    def __init__(self) -> None:
        self.is_noting = True
        self._responses: dict[httpx2.Request, httpx2.Response | None] = {}

    def __enter__(self) -> "Exchanges":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @property
    def _rounds(self) -> "list[httpx2.Response | None]":
        return [it for it in self._responses.values() if it is None or not it.is_redirect]

    @property
    def refusal(self) -> "httpx2.Response | None":
        """The last response, if its status is an error."""
        last = next(reversed(self._rounds), None)
        return last if last is not None and last.is_error else None

    @property
    def were_turned_away(self) -> bool:
        """All of them count, since a call may take several rounds, and may have acted in the first."""
        return bool(self._rounds) and all(it is not None and it.status_code in _TURNED_AWAY for it in self._rounds)

    @property
    def could_refuse(self) -> bool:
        """Whether an error in the body can be the server's refusal of the whole call, and not of a later round."""
        return len(self._rounds) <= 1 and not any(it is None or it.is_server_error for it in self._rounds)

    @property
    def retry_after_s(self) -> float:
        asked = self.refusal.headers.get("retry-after", "") if self.refusal else ""
        return min(float(asked), MAX_RETRY_AFTER_S) if asked.isdecimal() else 0

    def may_pass(self, error: BaseException) -> bool:
        """Whether the server, or the way to it, looks only briefly down."""
        import httpx2
        from mcp.shared.exceptions import ConnectionClosedError

        if self.refusal:
            return self.refusal.status_code in (408, 429, 500) or self.refusal.status_code >= 502
        error = _first_of(error)
        cause: BaseException | None = error
        for _ in range(8):  # a chain of causes can be a cycle
            if isinstance(cause, socket.gaierror | ssl.SSLError) and isinstance(error, httpx2.ConnectError):
                return isinstance(cause, ssl.SSLEOFError) or cause.errno == socket.EAI_AGAIN
            cause = cause and (cause.__cause__ or cause.__context__)
        lost = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError, ConnectionClosedError)
        return bool(self._responses) and isinstance(error, (*lost, TimeoutError))

    def explain(self, said: str) -> str:
        """The SDK's message, with the status and the next step."""
        if not self.refusal:
            return said
        status = f"HTTP {self.refusal.status_code} {self.refusal.reason_phrase}"
        words = "" if said.endswith(_SDK_WORDS) else f": {said.rstrip('.')}"
        return f"{status}{words}. {_ADVICE.get(self.refusal.status_code, '')}".strip()


def _first_of(error: BaseException) -> BaseException:
    """The SDK's task groups wrap an error once for each level."""
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def note_request(request: "httpx2.Request") -> None:
    if request.method == "POST" and (exchanges := _current.get(None)) and exchanges.is_noting:
        exchanges._responses[request] = None


async def note_response(response: "httpx2.Response") -> None:
    if (exchanges := _current.get(None)) and response.request in exchanges._responses:
        exchanges._responses[response.request] = response
