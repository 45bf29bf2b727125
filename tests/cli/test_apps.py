"""Where an app may be, and what a command leaves in the user's folder."""

import subprocess

import pytest

APP = """
from perdure import Agent, tool
from perdure.testing import Call, ScriptedModel
from {sibling} import RULES

@tool(isolated=True)
def note() -> None:
    open("ledger", "a").write(RULES)

agent = Agent("shop", model=ScriptedModel([Call("note"), "done"]), tools=[note])
"""


def write(perdure, files):
    for name, text in files.items():
        (file := perdure.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


@pytest.mark.parametrize(
    ("app", "sibling", "packages"),
    [
        ("shop/agents.py", ".texts", ["shop"]),
        ("shop/agents.py", "shop.texts", ["shop"]),
        ("shop/agents.py", "texts", ["shop"]),
        ("shop/agents.py", ".texts", []),
        ("shop/agents.py", "shop.texts", []),
        ("shop/agents.py", "texts", []),
        ("shop/shop.py", "shop.texts", ["shop"]),
        ("shop/__init__.py", ".texts", []),
        ("src/shop/desk/agents.py", "shop.desk.texts", ["src/shop", "src/shop/desk"]),
        ("json/agents.py", "texts", ["json"]),
        ("my.shop/agents.py", "texts", ["my.shop"]),
    ],
)
def test_an_app_in_a_package_imports_its_siblings(perdure, app, sibling, packages):
    write(perdure, {f"{package}/__init__.py": "" for package in packages})
    write(perdure, {app: APP.format(sibling=sibling), f"{app.rpartition('/')[0]}/texts.py": "RULES = 'Be brief.'"})
    assert perdure.json("run", "go", "--app", app)["result"] == "done" and perdure.ledger() == ["Be brief."]


def test_an_app_that_its_package_imports_is_run_once(perdure):
    files = {"shop/__init__.py": "from .agents import agent", "shop/texts.py": "RULES = ''"}
    write(perdure, files | {"shop/agents.py": APP.format(sibling=".texts") + "print('imported')"})
    assert perdure("submit", "go", "--app", "shop/agents.py").stderr.count("imported") == 1


def test_git_ignores_the_default_store(perdure):
    del perdure.env["PERDURE_DB"]
    subprocess.run(["git", "init", "-q"], cwd=perdure.folder, check=True)
    perdure.submit()
    assert (perdure.folder / ".perdure/perdure.db").exists()
    assert b".perdure" not in subprocess.check_output(["git", "status", "--porcelain"], cwd=perdure.folder)


def test_a_gitignore_of_the_users_is_left_alone(perdure):
    del perdure.env["PERDURE_DB"]
    write(perdure, {".perdure/.gitignore": "mine"})
    perdure.submit()
    assert perdure.ledger(".perdure/.gitignore") == ["mine"]


def test_a_folder_that_the_user_named_gets_no_gitignore(perdure):
    perdure.submit()
    perdure.submit("go", "--db", ".perdure/perdure.db")
    assert list(perdure.folder.rglob(".gitignore")) == []
