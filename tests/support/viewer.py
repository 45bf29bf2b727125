"""Reads `task.stream()` as a front end would."""

import asyncio


class Viewer:
    def __init__(self, task, after=0):
        self.items, self._kept, self._stream = [], [], task.stream(after)

    def shown(self, kind):
        return "".join(item["text"] for item in self._kept if item.get("kind") == kind and item["type"] == "chunk")

    async def until(self, event=None, **texts):
        """Read on until that type of event has come, and the chunks of each kind add up to this."""
        async with asyncio.timeout(60):
            while event not in (None, *(item["type"] for item in self.items)) or any(
                self.shown(kind) != text for kind, text in texts.items()
            ):
                self._take(await anext(self._stream))

    async def to_the_end(self):
        async with asyncio.timeout(60):
            async for item in self._stream:
                self._take(item)
        return self.shown("text")

    def _take(self, item):
        self.items.append(item)
        if item["type"] != "reset":
            self._kept.append(item)
        while item["type"] == "reset" and self._kept and self._kept[-1]["type"] == "chunk":
            self._kept.pop()
