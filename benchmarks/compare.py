"""One workload on Perdure, its peers and the floor, in interleaved runs of a fresh process and a fresh store."""

import json
import subprocess
import sys
from collections import defaultdict
from itertools import product
from statistics import median

from benchmarks.stores import STORES, scratch, size_of, table

from support.programs import ROOT

ROUNDS = 5
WORK = {"1 task of 500 turns": (1, 500), "100 tasks of 20 turns": (100, 20)}
_OURS, _PEERS = [sys.executable, "-m", "benchmarks.workload"], [ROOT / ".venv-peers/bin/python", "benchmarks/peers.py"]
# A peer is credited with the better of its two interfaces.
COMMANDS = {
    "Perdure": [[*_OURS, "perdure"]],
    "DBOS": [[*_PEERS, "dbos", style] for style in ("sync", "async")],
    "LangGraph": [[*_PEERS, "langgraph", style] for style in ("sync", "async")],
    "Floor": [[*_OURS, "floor"]],
}


def once(command, store, tasks, turns):
    """Turns a second, and bytes a turn."""
    with scratch(store) as db:
        done = json.loads(subprocess.check_output([*command, db, str(tasks), str(turns)], cwd=ROOT, timeout=600))
        assert done["calls"] == tasks * turns, f"{command} made {done['calls']} calls"
        return tasks * turns / done["seconds"], size_of(db) / (tasks * turns)


def main():
    runs = defaultdict(lambda: defaultdict(list))
    for _, work, store, name in product(range(ROUNDS), WORK, STORES, COMMANDS):
        for variant, command in enumerate(COMMANDS[name]):
            runs[work, store, name][variant].append(once(command, store, *WORK[work]))
    best = {key: max(variants.values(), key=lambda it: median(dict(it))) for key, variants in runs.items()}
    speed = {key: median(rate for rate, _ in found) for key, found in best.items()}

    def cells(case):
        for name in COMMANDS:
            rates = [rate for rate, _ in best[*case, name]]
            yield f"{speed[*case, name]:,.0f} ({min(rates):,.0f}–{max(rates):,.0f})"
        yield f"{speed[*case, 'Perdure'] / max(speed[*case, 'DBOS'], speed[*case, 'LangGraph']):.1f}×"

    cases = list(product(WORK, STORES))
    table(["Turns a second", *COMMANDS, "Perdure ÷ better peer"], ([", ".join(it), *cells(it)] for it in cases))
    stored = ([", ".join(it), *(f"{best[*it, name][0][1] / 1000:.1f}" for name in COMMANDS)] for it in cases)
    table(["KB stored a turn", *COMMANDS], stored)
    (ROOT / "docs/performance.svg").write_text(chart(cases, speed))


def chart(cases, speed):
    parts = []
    for number, case in enumerate(cases):
        x, y = 16 + number % 2 * 420, 28 + number // 2 * 130
        parts.append(f'<text x="{x}" y="{y}" font-weight="600">{", ".join(case)}: turns a second</text>')
        rates = {name: speed[*case, name] for name in ("Perdure", "DBOS", "LangGraph")}
        for row, (name, rate) in enumerate(rates.items(), 1):
            width, top = 250 * rate / max(rates.values()), y + row * 26
            parts += [
                f'<text x="{x}" y="{top}">{name}</text><text x="{x + 86 + width:.0f}" y="{top}">{rate:,.0f}</text>',
                f'<rect x="{x + 80}" y="{top - 14}" width="{width:.1f}" height="18" '
                f'fill="{"#0f766e" if name == "Perdure" else "#a8a29e"}"/>',
            ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="840" height="260" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="840" height="260" fill="#fff"/>', *parts, "</svg>\n"])
