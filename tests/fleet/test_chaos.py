"""Real workers under random SIGKILL and SIGSTOP. `make chaos` runs the long form."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import psutil
import pytest

from perdure import BlockingRuntime, Refused, StopTimeout
from perdure.core.status import CLAIMABLE

from support import chaos_app, desk
from support.chaos_app import agent
from support.programs import ROOT, until
from support.promises import check_log

KILLS = int(os.environ.get("PERDURE_CHAOS_KILLS", 12))


class Visitors:
    """The customers, the bank and the honest people of the desk. Only the workers crash, so these share a process."""

    def __init__(self, runtime, folder, chance):
        self.runtime, self.chance, self.numbers = runtime, chance, count()
        self.note, self.ledger = partial(chaos_app.note, folder=folder), partial(chaos_app.read_desk, folder)
        self.threads, self.signalled, self.decided = {}, set(), set()

    def log_of(self, task):
        return list(self.runtime.task(task).events(follow=False))

    def come(self):
        """Two messages race for one thread, while a batch wants the same effects and a control lands."""
        chance, number = self.chance, next(self.numbers)
        thread = chance.choice(chaos_app.desk.clerks).name, chance.choice("xy"), f"chat {number // 20}"
        batch = chance.choice(chaos_app.desk.batches).name
        jobs = [desk.job(chance, next(self.numbers), name) for name in (thread[0], thread[0], batch)]
        moves = [partial(self.write, thread, jobs[0]), partial(self.write, thread, jobs[1], chance.random() < 0.5)]
        moves += [partial(self.runtime.submit, batch, jobs[2], user=chance.choice("xy"))]
        for task in chance.choices(list(self.threads)[-6:]) if self.threads else ():
            moves += [getattr(self.runtime.task(task), chance.choice(["cancel", "pause", "retry"]))]
        with ThreadPoolExecutor(len(moves)) as pool:
            for move in [pool.submit(it) for it in moves]:
                with suppress(Refused, StopTimeout):
                    move.result()

    def write(self, thread, job, by_send=False):
        agent, user, name = thread
        if by_send and (first := next((it for it, its in list(self.threads.items()) if its == thread), None)):
            task = self.runtime.task(first).send(job)
        else:
            task = self.runtime.submit(agent, job, user=user, thread=name)
        self.threads[task.id] = thread
        self.note("joined", task.id, " ".join(thread))

    def attend(self, may_act):
        """`may_act` says whether the worker with this pid may yet make a call. Gives the desk's unfinished tasks."""
        for name in desk.signals_due(self.ledger()):
            if name not in self.signalled and self.chance.random() < 0.5:  # the others come later, or too late
                self.signalled.add(name)
                for _ in range(self.chance.randint(1, 2)):
                    value = self.runtime.signal(name, f"value {self.chance.random()}")["value"]
                    self.note("signalled", name, value, time.time())
        statuses = [*CLAIMABLE, "WAITING_USER", "PAUSED", "CANCELLING"]
        left = [it for it in self.runtime.tasks(status=statuses, limit=100_000) if it["agent"] != agent.name]
        for task in left:
            with suppress(Refused):
                for request in task["requests"]:
                    self.decide(request, may_act)
                if task["status"] == "PAUSED":
                    self.runtime.task(task["id"]).resume()
        return left

    def decide(self, request, may_act):
        """Each attempt is judged once, since the runtime promises to pass a verdict on."""
        task = self.runtime.task(request["task"])
        if request["kind"] != "unknown_outcome":
            task.approve(request=request["id"])
            return
        about = desk.subject_of(request, self.log_of(task.id))
        attempt = desk.attempt_to_judge(about, log := self.log_of(about.partition("-")[0]))
        lost = [it["worker"] for it in log if it.get("operation") == about and it.get("cause") == "its worker was lost"]
        if attempt and attempt not in self.decided:
            has_ended = ["ended", *attempt] in self.ledger()
            if has_ended or not any(may_act(int(worker.split("-")[-2])) for worker in lost):
                task.resolve(happened=desk.has_acted(self.ledger(), about), request=request["id"])
                self.decided.add(attempt)

    def are_done(self, may_act):
        return not self.attend(may_act) and self.signalled == set(desk.signals_due(self.ledger()))


@pytest.mark.timeout(120 + 4 * KILLS)
def test_the_promises_hold_under_kills_and_freezes(fleet):
    fleet.env |= {"PERDURE_APP": "support.chaos_app", "PYTHONPATH": str(ROOT / "tests")}
    fleet.env |= {"PERDURE_HEARTBEAT": "0.3", "PERDURE_LEASE": "1.5"}
    (fleet.folder / "ledger").touch()
    (fleet.folder / "desk").touch()
    chance, seen, freezes = random.Random(KILLS), {}, 0

    def start():
        return fleet.start("worker", "--concurrency", "3")

    def busy():
        """A worker that holds a task, so that no signal is wasted."""
        for _ in range(8 - len(runtime.tasks(status=["PENDING", "RECOVERING"], agent=agent.name))):
            seen[runtime.submit(agent, "go").id] = []
        holders = {row["pid"] for row in runtime.workers() if row["tasks"]}
        return [worker for worker in workers if worker.pid in holders]

    def kill_and_replace(victim):
        assert victim.poll() is None, victim.output()
        victim.kill()
        victim.wait()
        workers[workers.index(victim)] = start()

    def is_alive(pid):
        return any(worker.pid == pid for worker in workers)

    def make_sure(pid):
        """For a worker that was taken for lost before it began a call: only its death shows that it never will."""
        for worker in [it for it in workers if it.pid == pid]:
            kill_and_replace(worker)

    with BlockingRuntime([agent, *chaos_app.desk.agents], db=fleet.env["PERDURE_DB"], worker=False) as runtime:
        workers, visitors = [start() for _ in range(3)], Visitors(runtime, fleet.folder, chance)
        for kill in range(KILLS):
            if len(visitors.attend(is_alive)) < 20:
                visitors.come()
            if kill % 25 == 5:
                freezes += 1
                (frozen := chance.choice(until(busy))).send_signal(signal.SIGSTOP)
                time.sleep(chance.uniform(1, 6))
                frozen.send_signal(signal.SIGCONT)
            victim = chance.choice(until(busy))
            time.sleep(chance.random() / 4)
            for task in runtime.tasks(status="RUNNING", agent=agent.name):
                seen[task["id"]] = list(runtime.task(task["id"]).events(follow=False))
            kill_and_replace(victim)
        until(lambda: visitors.are_done(make_sure), seconds=120)
        until(lambda: not runtime.tasks(status=CLAIMABLE))
        at_desk = [it for it in runtime.tasks(limit=100_000) if it["agent"] != agent.name]
        desk_logs = {it["id"]: visitors.log_of(it["id"]) for it in at_desk}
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
    desk.check(ledger := visitors.ledger(), desk_logs)
    assert not any("deadlock" in worker.output() for worker in fleet.started)
    recoveries = sum(task["recoveries"] for task in tasks)
    desk_recoveries = sum(task["recoveries"] for task in at_desk)
    assert recoveries + desk_recoveries >= KILLS // 2
    statuses = dict(Counter(task["status"] for task in tasks))
    assert statuses.get("COMPLETED"), statuses
    print(
        f"\n{KILLS} kills, {freezes} freezes, {recoveries} recoveries, {len(effects)} effects, none twice: {statuses}"
    )
    events = [event for log in desk_logs.values() for event in log]
    print(
        f"The desk: {len(at_desk)} tasks, {desk_recoveries} recoveries, "
        f"{len(set(visitors.threads.values()))} threads, {len(visitors.signalled)} signals, "
        f"{len(desk.entries(ledger, 'acted'))} keys that acted, none twice, {len(visitors.decided)} verdicts, "
        f"{sum(bool(it.get('same_as')) for it in events)} calls answered from an earlier one"
    )
