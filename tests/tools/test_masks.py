"""The model sees a mask in place of a secret, and the built-in tools do not let it write that over the secret."""

import pytest

from perdure.testing import Call
from perdure.tools.builtin import TOOLS

from support.running import outcomes, results, run, scripted

TOKEN = "dummy-shop-token-0123456789"
SETTINGS = f"token = {TOKEN}\ndebug = on\n"
MASKED = "token = [secret]\ndebug = off\n"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    (file := tmp_path / "settings.ini").write_text(SETTINGS)
    return file


@pytest.mark.parametrize(
    "call",
    [
        Call("write_file", path="settings.ini", content=MASKED),
        Call("write_file", path="settings.ini", content=SETTINGS),  # the arguments are masked too
        Call("edit_file", path="settings.ini", old="token = [secret]\ndebug = on\n", new=MASKED),
        Call("shell", command=f"printf '{MASKED}' > settings.ini"),
    ],
    ids=lambda call: call.tool,
)
async def test_a_mask_is_not_written_over_its_secret(sqlite, settings, call):
    edit = Call("edit_file", path="settings.ini", old="debug = on", new="debug = off")
    agent = scripted(call, edit, "done", tools=TOOLS, folder=settings.parent, auto_approve=True)
    assert outcomes(await run(agent, sqlite)) == ["FAILED", "SUCCEEDED"] and "hides a secret" in results(agent)[0]
    assert settings.read_text() == SETTINGS.replace("= on", "= off")


async def test_the_text_of_a_mask_can_be_written_elsewhere_and_the_model_is_told(sqlite, settings):
    calls = [
        Call("write_file", path="a.py", content="x = keys[secret]"),
        Call("write_file", path="a.py", content="y = keys[secret]"),
        Call("edit_file", path="a.py", old="y = keys[secret]", new="z = keys[secret]"),
    ]
    agent = scripted(*calls, "done", tools=TOOLS, folder=settings.parent, auto_approve=True)
    assert outcomes(await run(agent, sqlite)) == ["SUCCEEDED"] * 3
    assert settings.with_name("a.py").read_text() == "z = keys[secret]"
    assert all("not a secret" in result for result in results(agent))
