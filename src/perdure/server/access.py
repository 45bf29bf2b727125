"""Who is calling this server, and how much they may do at once. What they may do is for the service to say."""

import asyncio
import hmac
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.exceptions import HTTPException

from perdure.core import secrets
from perdure.core.errors import StoreError
from perdure.service import tokens
from perdure.service.authority import Caller
from perdure.service.node import Node

MAX_STREAMS = 1000  # event streams and sockets of one user, on one server
SUBMISSIONS_A_SECOND, BURST = 20, 1000
RECHECK_S = 1

_ADMIN = Caller("admin", admin=True)


class Access:
    def __init__(self, node: Node, admin_token: str) -> None:
        self._node = node
        self._admin_token = admin_token
        self._open: dict[asyncio.Event, str] = {}  # the streams, each with the token that opened it
        self._streams: Counter[str] = Counter()
        self._refilled_at: defaultdict[str, float] = defaultdict(float)
        secrets.remember(admin_token)

    async def identify(self, token: str) -> Caller:
        if hmac.compare_digest(token.encode(errors="replace"), self._admin_token.encode()):
            return _ADMIN
        if token and (caller := (await tokens.holders(self._node, [token])).get(token)):
            return caller
        cause = "This token is unknown, or has been revoked" if token else "Send Authorization: Bearer TOKEN"
        raise HTTPException(401, f"{cause}. To make one: perdure token create USER")

    def count_submission(self, caller: Caller) -> None:
        """Rate limiting by a token bucket, which is kept as the time at which each user's will be full again."""
        now = time.monotonic()
        until = max(self._refilled_at[caller.user], now) + 1 / SUBMISSIONS_A_SECOND
        if until - now > BURST / SUBMISSIONS_A_SECOND:
            raise HTTPException(429, f"A user may submit {BURST} at once, and then {SUBMISSIONS_A_SECOND} a second.")
        self._refilled_at[caller.user] = until

    @contextmanager
    def streaming(self, caller: Caller, token: str) -> Iterator[asyncio.Event]:
        """Count an open stream. The event is set when it must end: its token is revoked, or the server stops."""
        if self._streams[caller.user] >= MAX_STREAMS:
            raise HTTPException(429, f"A user may have {MAX_STREAMS} streams open. Close one.")
        self._open[must_end := asyncio.Event()] = token
        self._streams[caller.user] += 1
        try:
            yield must_end
        finally:
            del self._open[must_end]
            self._streams[caller.user] -= 1

    def end_streams(self) -> None:
        for must_end in self._open:
            must_end.set()

    async def poll_revocations(self) -> None:
        while True:
            await asyncio.sleep(RECHECK_S)
            if held := {end: token for end, token in self._open.items() if token != self._admin_token}:
                with suppress(StoreError):
                    valid = await tokens.holders(self._node, held.values())
                    for must_end in (end for end, token in held.items() if token not in valid):
                        must_end.set()
