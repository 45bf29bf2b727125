"""This release beside release 1: the same programs, in interleaved runs of a fresh process and a fresh store."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.compare import WORK, once
from benchmarks.stores import STORES, scratch, table

from support.programs import ROOT

ROUNDS = 7
PYTHONS = {"Release 1": ROOT / ".venv-release-1/bin/python", "Now": Path(sys.executable)}


def turns(python, store):
    for name, work in WORK.items():
        rate, size = once([python, "-m", "benchmarks.workload", "perdure"], store, *work)
        yield from {f"A turn, {name}, ms": 1000 / rate, f"Stored a turn, {name}, KB": size / 1000}.items()


def start(python, store):
    with scratch(store) as db:
        for _ in range(2):  # the first makes the store
            started = time.perf_counter()
            subprocess.run([python.with_name("perdure"), "ls", "--db", db], check=True, capture_output=True)
    yield "`perdure ls`, s", time.perf_counter() - started


def scaling(python, store):
    for part in ("long_tasks", "conversations", "users"):
        with scratch(store) as db:
            yield from json.loads(
                subprocess.check_output([python, "-m", "benchmarks.scaling", part, db], cwd=ROOT)
            ).items()


def main():
    runs = defaultdict(lambda: defaultdict(list))
    for measure in [turns, start] * ROUNDS + [scaling]:
        for store, release in product(STORES, PYTHONS):
            for name, value in measure(PYTHONS[release], store):
                runs[name][store, release].append(value)
    columns = list(product(STORES, PYTHONS))
    rows = ([name, *(f"{median(found[column]):.2f}" for column in columns)] for name, found in runs.items())
    table(["Less is better", *(f"{store}, {release.lower()}" for store, release in columns)], rows)
