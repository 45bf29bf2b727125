"""Who is calling, which tasks they may see, and how much they may do at once."""

import asyncio
import hmac
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from starlette.exceptions import HTTPException

from perdure.api.runtime import Runtime
from perdure.api.task import Task
from perdure.core import secrets
from perdure.core.errors import StoreError
from perdure.store import tokens

MAX_STREAMS = 1000  # event streams and sockets of one user, on one server
SUBMISSIONS_A_SECOND, BURST = 20, 1000
RECHECK_S = 1


class Caller(NamedTuple):
    name: str
    owner: str | None  # whose tasks they see; None for all
    hashed: str


class Access:
    def __init__(self, runtime: Runtime, admin_token: str) -> None:
        self.runtime = runtime
        self._admin = Caller("admin", None, tokens.digest(admin_token))
        self._open: dict[asyncio.Event, Caller] = {}
        self._streams: Counter[str] = Counter()
        self._spent_until: defaultdict[str, float] = defaultdict(float)
        secrets.remember(admin_token)

    async def identify(self, secret: str) -> Caller:
        hashed = tokens.digest(secret.strip())
        if hmac.compare_digest(hashed, self._admin.hashed):
            return self._admin
        if secret and (token := (await self.runtime._store.read(tokens.find, [hashed])).get(hashed)):
            secrets.remember(secret.strip())
            return Caller(token.user, None if token.is_admin else token.user, hashed)
        cause = "This token is unknown, or has been revoked" if secret else "Send Authorization: Bearer TOKEN"
        raise HTTPException(401, f"{cause}. To make one: perdure token create USER")

    async def task(self, caller: Caller, id: str) -> Task:
        """Another user's task looks like none at all."""
        task = Task(self.runtime, id, by=caller.name)
        await task._whole_id(caller.owner)
        return task

    def count_submission(self, caller: Caller) -> None:
        now = time.monotonic()
        until = max(self._spent_until[caller.name], now) + 1 / SUBMISSIONS_A_SECOND
        if until - now > BURST / SUBMISSIONS_A_SECOND:
            raise HTTPException(429, f"A user may submit {BURST} at once, and then {SUBMISSIONS_A_SECOND} a second.")
        self._spent_until[caller.name] = until

    @contextmanager
    def streaming(self, caller: Caller) -> Iterator[asyncio.Event]:
        """The event is set when the stream must end."""
        if self._streams[caller.name] >= MAX_STREAMS:
            raise HTTPException(429, f"A user may have {MAX_STREAMS} streams open. Close one.")
        self._open[must_end := asyncio.Event()] = caller
        self._streams[caller.name] += 1
        try:
            yield must_end
        finally:
            del self._open[must_end]
            self._streams[caller.name] -= 1

    def end_streams(self) -> None:
        for must_end in self._open:
            must_end.set()

    async def mind_revocations(self) -> None:
        while True:
            await asyncio.sleep(RECHECK_S)
            if held := {end: caller.hashed for end, caller in self._open.items() if caller is not self._admin}:
                with suppress(StoreError):
                    valid = await self.runtime._store.read(tokens.find, list(set(held.values())))
                    for must_end in (end for end, hashed in held.items() if hashed not in valid):
                        must_end.set()
