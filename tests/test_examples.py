import os
from pathlib import Path

import apsw

from perdure.testing import Call

from support.programs import ROOT, node_program


def approved_once(perdure, example, *script):
    perdure.env |= {"PERDURE_APP": str(ROOT / "examples" / example), "PERDURE_MODEL": "openai-chat:m"}
    perdure.model.script(*script, "done")
    task = perdure.json("run", "go", status=4)["id"]
    perdure("approve", task)
    ended = perdure.json("attach", task)
    assert {operation["status"] for operation in ended["operations"]} == {"SUCCEEDED"}


def test_refunds(perdure):
    refunds = [Call("refund", order="8", cents=300), Call("refund", order="7", cents=6400)]
    approved_once(perdure, "refunds.py", Call("find_order", order="7"), *refunds)
    assert apsw.Connection(str(perdure.folder / "bank.db")).execute("SELECT sum(cents) FROM refunds").get == 6700


def test_tidy_folder(perdure):
    (perdure.folder / "a.txt").write_text("mine")
    plan, move = Call("propose_plan", goal="sort", steps=["move"]), Call("move", source="a.txt", target="2020/a.txt")
    approved_once(perdure, "tidy_folder.py", Call("list_files"), plan, move)
    assert (perdure.folder / "2020/a.txt").read_text() == "mine"


def test_mcp_agent(perdure):
    perdure.env["PATH"] += os.pathsep + str(Path(node_program("mcp-server-filesystem")).parent)
    write = Call("write_file", path="ledger", content="index")
    approved_once(perdure, "mcp_agent.py", Call("list_directory", path="."), write)
    assert perdure.ledger() == ["index"]
