"""What a tool's exception says about trying again, and about what the tool may have done.

Libraries' exceptions are known by their class names, so that none has to be imported.
"""

import errno
from typing import Any, Literal

from perdure.core.text import shorten

MAX_DESCRIPTION = 4000
_MAX_DEPTH = 12  # a chain of causes can be a cycle

_NEVER_CONNECTED = {
    *("ConnectionRefusedError", "gaierror", "SSLCertVerificationError"),
    *("ConnectError", "ConnectTimeout", "PoolTimeout"),  # httpx, requests
    *("NewConnectionError", "ConnectTimeoutError", "EndpointConnectionError"),  # urllib3, botocore
    *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
    "ConnectionTimeout",  # psycopg
}
_LOST = {
    *("ConnectionError", "IncompleteRead", "IncompleteReadError", "SSLEOFError", "SMTPServerDisconnected"),
    *("NetworkError", "RemoteProtocolError", "ProtocolError", "ChunkedEncodingError"),  # httpx, urllib3, requests
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("APIConnectionError", "ConnectionClosed", "ConnectionClosedError", "DeadlineExceeded"),  # SDKs
    *("BrokenResourceError", "EndOfStream", "ConnectionDoesNotExistError", "AutoReconnect"),  # anyio, asyncpg, pymongo
}
_PERMANENT = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, ValueError)
_PERMANENT_ERRNOS = {errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTEMPTY, errno.EROFS, errno.ENOEXEC}


class _Unsaid:
    """The default of `may_have_acted`. It shows as the False that was released, but differs from one that is given."""

    def __repr__(self) -> str:
        return "False"


_UNSAID: Any = _Unsaid()


class ToolError(Exception):
    """A failure that says itself whether it is transient and may have acted. Its message is shown as it is.

    Unless `may_have_acted` is given, the exception that led to this one decides.
    """

    _may_have_acted: bool = _UNSAID

    def __init__(self, message: str, *, transient: bool = False, may_have_acted: bool = _UNSAID) -> None:
        super().__init__(message)
        self.transient = transient
        if may_have_acted is not _UNSAID:
            self.may_have_acted = may_have_acted

    @property
    def may_have_acted(self) -> bool:
        return may_have_acted(self)

    @may_have_acted.setter
    def may_have_acted(self, value: bool) -> None:
        self._may_have_acted = bool(value)


def describe(error: BaseException) -> str:
    """The exception's type and message, for the model and the journal."""
    if isinstance(error, BaseExceptionGroup):
        return shorten("; ".join(map(describe, error.exceptions)), MAX_DESCRIPTION)
    message = _message(error)
    if not isinstance(error, ToolError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return shorten(message, MAX_DESCRIPTION)


def is_transient(error: BaseException | None, depth: int = _MAX_DEPTH) -> bool:
    """Whether the same call may succeed a little later."""
    if error is None or depth == 0:
        return False
    if isinstance(error, ToolError):
        return error.transient
    if isinstance(error, BaseExceptionGroup):
        return all(is_transient(member, depth - 1) for member in error.exceptions)
    if status := _http_status(error):
        return status in (408, 429) or status >= 500
    if isinstance(error, _PERMANENT):
        return False
    if _connection_failure(error):
        return True
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT_ERRNOS
    return is_transient(_wrapped(error), depth - 1)


def may_have_acted(error: BaseException | None, depth: int = _MAX_DEPTH) -> bool:
    """Whether a request may have gone through although its answer never came."""
    if error is None or depth == 0:
        return False
    if isinstance(error, ToolError):
        if error._may_have_acted is not _UNSAID:
            return error._may_have_acted
        # `from None` only tidies a traceback here, since a ToolError has its own way to say that nothing happened.
        return may_have_acted(error.__cause__ or error.__context__, depth - 1)
    if isinstance(error, BaseExceptionGroup):
        return any(may_have_acted(member, depth - 1) for member in error.exceptions)
    if _http_status(error) in (502, 504):  # how a gateway reports a lost connection and a timeout
        return True
    if _connection_failure(error):
        return not _never_connected(error, depth)
    # A tool that catches a timeout and raises its own error has still had the timeout.
    handled = None if error.__suppress_context__ else error.__context__
    return may_have_acted(_wrapped(error) or handled, depth - 1)


def _never_connected(error: BaseException | None, depth: int) -> bool:
    """Many libraries have one class for a refused connection and a lost one; what it wraps tells them apart."""
    if error is None or depth == 0:
        return False
    return _connection_failure(error) == "never_connected" or _never_connected(_wrapped(error), depth - 1)


def _connection_failure(error: BaseException) -> Literal["never_connected", "lost"] | None:
    """How a connection failed, if that is what the error means. A timeout counts as a lost connection."""
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & _NEVER_CONNECTED:
        return "never_connected"
    if names & _LOST or any("Timeout" in name or "TimedOut" in name for name in names):
        return "lost"
    if "OperationalError" in names and type(error).__module__.startswith("psycopg"):
        if _message(error).startswith(("connection failed", "connection is bad", "failed to resolve")):
            return "never_connected"
        # No SQLSTATE means that the server did not answer; 08 is a broken connection and 57P a shutdown.
        state = _attribute(error, "sqlstate") or _attribute(error, "pgcode")
        if not state or str(state).startswith(("08", "57P")):
            return "lost"
    return None


def _wrapped(error: BaseException) -> BaseException | None:
    candidates = (error.__cause__, _attribute(error, "reason"), *error.args)
    return next((found for found in candidates if isinstance(found, BaseException)), None)


def _http_status(error: BaseException) -> int | None:
    for holder in (error, _attribute(error, "response")):
        for name in ("status_code", "status"):
            status = _attribute(holder, name)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def _attribute(holder: object, name: str) -> object:
    try:
        return getattr(holder, name, None)
    except Exception:  # a library's property may raise anything
        return None


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
