"""What lookups, signals and effects' keys cost in a full store, and what is paid by work that uses none of them."""

import asyncio
import hashlib
import json
import multiprocessing
import os
import time
import tracemalloc
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, ExitStack
from itertools import count
from statistics import median

from benchmarks.sdk import serve
from benchmarks.stores import STORES, by_store, scratch, table
from perdure import Agent, File, Runtime, tool
from perdure.models import OpenAIChat
from perdure.runtime import hold
from perdure.store import finding, tasks
from perdure.testing import Call, ScriptedModel

from support.model_server import KEY

SIZES = (1000, 100_000)
ROUNDS = 200
TURNS = 20
FILES, FILE_BYTES = 4, 4_000_000

numbers = count()
starts = []


@tool
async def plain(number: int) -> None:
    starts.append(time.perf_counter())


@tool(once_per=lambda: next(numbers))  # so that every call takes a new key
async def once(number: int) -> None:
    starts.append(time.perf_counter())


async def listen(ctx):
    return await ctx.wait_for(ctx.prompt)


def caller(name, turns):
    script = [*(Call(name, number=number) for number in range(turns)), "done"]
    return Agent(f"{name}-{turns}", model=ScriptedModel(script), tools=[plain, once])


LISTENER, PLAIN, ONCE = Agent("listener", engine=listen), caller("plain", TURNS), caller("once", TURNS)
AGENTS = [LISTENER, PLAIN, ONCE, QUICK := caller("plain", 0)]


def fill(connection, task, size):
    """Copies of a finished task, in threads of ten, each with a key, a context, a signal, a waiter and an effect."""
    rest = tasks.COLUMNS.replace("id, ", "", 1).replace("created_at, ", "") + ", lane, asking, changed_at, format"
    names, now = [f"x{number:011}" for number in range(size)], time.time() - size
    keys = [(hashlib.sha256(name.encode()).hexdigest(), name, f"{name}-op1") for name in names]
    members = [
        (name, place, json.dumps(member).encode(), finding._digest(*member), now + number)
        for number, name in enumerate(names)
        for place, member in enumerate({"order": number, "is_even": number % 2 == 0}.items())
    ]
    with connection.transaction():
        connection.run(
            f"WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {size}) "
            f"INSERT INTO perdure_tasks (id, created_at, submit_key, thread, place, {rest}) "
            f"SELECT 'x' || substr('' || (100000000000 + n), 2), {now} + n, '\nkey ' || n, 'thread ' || (n / 10), "
            f"n % 10 + 1, {rest} FROM numbers, perdure_tasks WHERE id = ?",
            task,
        )
        connection.run(
            "INSERT INTO perdure_events SELECT t.id, e.seq, e.at, e.status, e.version, e.data, NULL "
            "FROM perdure_tasks t, perdure_events e WHERE t.thread IS NOT NULL AND e.task = ?",
            task,
        )
        connection.many("INSERT INTO perdure_context VALUES (?, ?, ?, ?, ?)", members)
        for rows in (
            f"perdure_signals SELECT 'signal ' || id, {now}, (SELECT value FROM perdure_signals)",
            "perdure_waiters SELECT id, 'signal awaited ' || id, NULL",
        ):
            connection.run(f"INSERT INTO {rows} FROM perdure_tasks WHERE thread IS NOT NULL")
        connection.many("INSERT INTO perdure_effects VALUES (?, ?, ?, 'SUCCEEDED', 1, NULL)", keys)


async def prepare(db, size):
    async with Runtime(AGENTS, db=db) as runtime:
        done = await (await runtime.submit(QUICK, "go")).wait()
        for number in range(ROUNDS):
            await runtime.submit(LISTENER, f"live {number}")
        await runtime.signal("first")
        await runtime.idle()
    async with Runtime(db=db, worker=False) as client:
        await client._node.store.write(fill, done["id"], size)
        if db.startswith("postgres"):  # as autovacuum would have, and so that it does not begin in mid-measurement
            await client._node.store.write(lambda connection: connection.run("VACUUM ANALYZE"))


async def in_full_stores(dbs):
    """Seconds by name and size. The two stores take turns, so that the machine's noise falls on both alike."""
    times = defaultdict(lambda: defaultdict(list))
    for size, db in dbs.items():
        await prepare(db, size)
    async with AsyncExitStack() as stack:
        clients = {size: await stack.enter_async_context(Runtime(db=db, worker=False)) for size, db in dbs.items()}
        for turn in range(ROUNDS):
            for size, client in clients.items():
                number = turn * size // ROUNDS
                for name, only, expected in (
                    ("A lookup by key", {"key": f"key {number}"}, 1),
                    ("A lookup by thread, of 10 tasks", {"thread": f"thread {number // 10}"}, 10),
                    ("A lookup by a context value that one task has", {"context": {"order": number}}, 1),
                    ("The first 50 by a context value that half have", {"context": {"is_even": True}}, 50),
                ):
                    started = time.perf_counter()
                    assert len(await client.tasks(**only)) == expected
                    times[name][size].append(time.perf_counter() - started)
                started = time.perf_counter()
                await client.signal(f"live {turn}", turn)
                times["A signal, until its waiter has the value"][size].append(time.perf_counter() - started)
        for client in clients.values():
            assert not any(it["waits_for"] for it in await client.tasks(agent=LISTENER.name, limit=ROUNDS))
    async with AsyncExitStack() as stack:
        runtimes = {size: await stack.enter_async_context(Runtime(AGENTS, db=db)) for size, db in dbs.items()}
        await asyncio.gather(*(runtime.idle() for runtime in runtimes.values()))
        for _ in range(ROUNDS // TURNS):
            for size, runtime in runtimes.items():
                for name, agent in {"A turn that takes an effect's key": ONCE, "A turn that takes none": PLAIN}.items():
                    starts.clear()
                    await (await runtime.submit(agent, "go")).result()
                    assert len(starts) == TURNS
                    times[name][size] += map(float.__sub__, starts[1:], starts)
    return times


def ratios(store):
    with ExitStack() as stack:
        times = asyncio.run(in_full_stores({size: stack.enter_context(scratch(store)) for size in SIZES}))
    medians = {name: [median(found[size]) * 1000 for size in SIZES] for name, found in times.items()}
    return {name: f"{few:.2f}, {many:.2f} ms: {many / few:.2f}×" for name, (few, many) in medians.items()}


class Counting:
    """A connection that counts what it is asked to do."""

    def __init__(self, connection, counts):
        self.connection, self.counts = connection, counts

    def __getattr__(self, name):
        self.counts[name] += 1
        return getattr(self.connection, name)


async def statements(db):
    """Those of a task's own work, without the worker's polling, from its first call to its last."""

    def counted(work):
        is_ours = hold._current.get() is not None and 0 < len(starts) < TURNS
        return (lambda connection, *rest: work(Counting(connection, counts), *rest)) if is_ours else work

    found = {}
    async with Runtime(AGENTS, db=db) as runtime:
        database = runtime._node.store.database
        read, write = database.read, database.write
        database.read = lambda work: read(counted(work))
        database.write = lambda work, argument, **options: write(counted(work), argument, **options)
        for name, agent in {"without": PLAIN, "with": ONCE}.items():
            counts, _ = Counter(), starts.clear()
            await (await runtime.submit(agent, "go")).result()
            kinds = {"appends": counts["append"], "other statements": counts["run"] + counts["many"]}
            kinds["locks"] = counts["lock"]
            said = ", ".join(f"{number / (TURNS - 1):g} {kind}" for kind, number in kinds.items())
            found[f"A turn of a tool {name} `once_per`"] = said
    return found


async def memory(db, url):
    """Python's allocations beyond those after a first message with no file."""
    agent, between, peak = Agent("reader", model=OpenAIChat("m", base_url=url, api_key=KEY)), [], []
    async with Runtime([agent], db=db) as runtime:
        await (await runtime.submit(agent, "hello", thread="t")).result()
        tracemalloc.start()
        for number in range(FILES + 2):
            files = [File(b"%PDF-1.4\n" + os.urandom(FILE_BYTES), "application/pdf")] if number < FILES else []
            task = await runtime.submit(agent, "read this", thread="t", files=files)
            del files
            await task.result()
            await runtime.idle()
            peak.append(tracemalloc.get_traced_memory()[1])
            between.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    thread = f"A thread with {FILES} PDFs of {FILE_BYTES / 1e6:g} MB"
    return {
        f"{thread}: the most held between requests": f"{max(between) / 1e6:.1f} MB",
        "The peak, while a request sends all of them": f"{max(peak) / 1e6:.0f} MB",
    }


def main():
    columns = [ratios(store) for store in STORES]
    table(["With 1,000 and 100,000 stored", *STORES], ([name, *(it[name] for it in columns)] for name in columns[0]))
    context = multiprocessing.get_context("spawn")
    (server := context.Process(target=serve, args=(urls := context.Queue(),), daemon=True)).start()
    url = urls.get()
    by_store(lambda db: asyncio.run(statements(db)) | asyncio.run(memory(db, url)))
    server.kill()
