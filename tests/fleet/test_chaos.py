"""Real workers under random SIGKILL and SIGSTOP. `make chaos` runs the long form."""

import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from perdure import BlockingRuntime
from perdure.core.status import CLAIMABLE

from support.chaos_app import agent
from support.programs import ROOT, until
from support.promises import check_log

KILLS = int(os.environ.get("PERDURE_CHAOS_KILLS", 12))


@pytest.mark.timeout(120 + 3 * KILLS)
def test_the_promises_hold_under_kills_and_freezes(fleet):
    fleet.env |= {"PERDURE_APP": "support.chaos_app", "PYTHONPATH": str(ROOT / "tests")}
    fleet.env |= {"PERDURE_HEARTBEAT": "0.3", "PERDURE_LEASE": "1.5"}
    (fleet.folder / "ledger").touch()
    chance, seen, freezes = random.Random(KILLS), {}, 0

    def start():
        return fleet.start("worker", "--concurrency", "3")

    def busy():
        """A worker that holds a task, so that no signal is wasted."""
        for _ in range(8 - len(runtime.tasks(status=["PENDING", "RECOVERING"]))):
            seen[runtime.submit(agent, "go").id] = []
        holders = {row["pid"] for row in runtime.workers() if row["tasks"]}
        return [worker for worker in workers if worker.pid in holders]

    with BlockingRuntime([agent], db=fleet.env["PERDURE_DB"], worker=False) as runtime:
        workers = [start() for _ in range(3)]
        for kill in range(KILLS):
            if kill % 25 == 5:
                freezes += 1
                (frozen := chance.choice(until(busy))).send_signal(signal.SIGSTOP)
                time.sleep(chance.uniform(1, 6))
                frozen.send_signal(signal.SIGCONT)
            victim = chance.choice(until(busy))
            time.sleep(chance.random() / 4)
            for task in runtime.tasks(status="RUNNING"):
                seen[task["id"]] = list(runtime.task(task["id"]).events(follow=False))
            assert victim.poll() is None, victim.output()
            victim.kill()
            victim.wait()
            workers[workers.index(victim)] = start()
        until(lambda: not runtime.tasks(status=CLAIMABLE))
        tasks = [runtime.task(task).show() for task in seen]
        logs = {task: list(runtime.task(task).events(follow=False)) for task in seen}
    fleet.close()

    effects = Counter(fleet.ledger())
    assert set(effects.values()) == {1}
    for task in tasks:
        check_log(log := logs[task["id"]])
        assert log[: len(seen[task["id"]])] == seen[task["id"]]
        assert task["status"] in ("COMPLETED", "WAITING_USER") or task["reason"] == "crash_loop"
        for call in task["operations"]:
            if call["status"] == "SUCCEEDED" and call["tool"] != "spawn":
                assert f"{task['id']} {call['tool']} {call['arguments'][-2]}" in effects
    until(lambda: not [it for it in psutil.process_iter(["cwd"]) if it.info["cwd"] == str(fleet.folder)])
    recoveries = sum(task["recoveries"] for task in tasks)
    assert recoveries >= KILLS // 2
    statuses = dict(Counter(task["status"] for task in tasks))
    assert statuses.get("COMPLETED"), statuses
    print(
        f"\n{KILLS} kills, {freezes} freezes, {recoveries} recoveries, {len(effects)} effects, none twice: {statuses}"
    )
