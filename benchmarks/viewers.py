"""500 viewers on the sockets of one server, ten on each of 50 tasks that stream from another process."""

import asyncio
import json
import time
from statistics import quantiles

import psutil
from websockets.asyncio.client import connect

from benchmarks.fleet import fleet, submit_many
from benchmarks.stores import by_store


async def view(client, task, joined, delays):
    text, seqs = "", []
    async with connect(
        client.socket_url, additional_headers={"Authorization": client.headers["Authorization"]}, proxy=None
    ) as socket:
        await socket.send(json.dumps({"type": "join", "task": task}))
        async for raw in socket:
            message = json.loads(raw)
            if message["type"] == "snapshot":
                await joined.wait()
            elif message["type"] == "chunk":
                assert message["offset"] == len(text)
                text += message["text"]
                delays += [time.time() - float(said) for said in message["text"].split("🙂")[:-1]]
            elif message["type"] == "events":
                seqs += [event["seq"] for event in message["events"]]
                if (last := message["events"][-1])["type"] == "completed":
                    assert seqs == list(range(1, last["seq"] + 1)) and text and last["result"].startswith(text)
                    return
    raise AssertionError("a viewer was dropped")


async def watch(shell, server, tasks):
    joined, delays, process = asyncio.Barrier(501), [], psutil.Process(server.pid)
    viewers = asyncio.gather(*(view(server.client, task, joined, delays) for task in tasks * 10))
    await joined.wait()
    (shell.folder / "go").touch()
    process.cpu_percent()
    await asyncio.sleep(15)
    cost = f"{process.cpu_percent():.0f}% of a core, {process.memory_info().rss / 1e6:.0f} MB"
    await viewers
    cuts = quantiles(delays, n=100)
    return {
        "From a token to its viewer, median and 99th percentile": f"{cuts[49] * 1000:.0f}, {cuts[98] * 1000:.0f} ms",
        "The server, with 500 viewers": cost,
    }


def measure(db):
    with fleet(db) as (shell, _):
        shell.worker()
        return asyncio.run(watch(shell, shell.serve("--no-worker"), submit_many(db, "talker", 50)))


def main():
    by_store(measure)
