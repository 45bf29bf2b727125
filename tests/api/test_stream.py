"""Live text and reasoning, as Python gets them."""

import pytest

from perdure import Agent, BlockingRuntime, ConfigError, Runtime
from perdure.core import secrets
from perdure.core.live_secrets import LiveScrubber
from perdure.store.reply_buffers import CUT, MAX_REASONING
from perdure.testing import Call

from support.running import log_of, scripted, sql
from support.thinker import Thinker
from support.viewer import Viewer

SECRET = "zq-7f3a91c0d2e8b4"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def thinking(*steps):
    return Agent("a", model=Thinker(*steps))


async def test_early_and_late_viewers_here_and_elsewhere_get_it_all_and_none_of_the_reasoning_stays(db, tmp_path):
    steps = [("think", "Hm 🙂"), ("wait", "1"), ("say", "Ye"), ("think", ", so"), ("wait", "2"), ("say", "s.")]
    async with Runtime([thinking(*steps)], db=db) as runtime, Runtime(db=db, worker=False) as other:
        handles = [task := await runtime.submit("a", "go"), other.task(task.id)]
        for viewer in (viewers := list(map(Viewer, handles))):
            await viewer.until(thinking="Hm 🙂", text="")
        (tmp_path / "1").touch()
        for viewer in (viewers := [*viewers, *map(Viewer, handles)]):
            await viewer.until(thinking="Hm 🙂, so", text="Ye")
        (tmp_path / "2").touch()
        for viewer in viewers:
            assert await viewer.to_the_end() == "Yes." and viewer.shown("thinking") == "Hm 🙂, so"
            assert [item for item in viewer.items if item["type"] != "chunk"] == await log_of(task)
        assert "Hm" not in str(await log_of(task))
    assert await sql(db, "SELECT * FROM perdure_live") == []


def test_a_viewer_that_missed_the_live_text_gets_each_reply_before_its_event(sqlite):
    with BlockingRuntime([scripted(["First.", Call("sleep", duration="0.01s")], "Second.")], db=sqlite) as runtime:
        (task := runtime.submit("agent", "go")).result()
        items = [item for item in task.stream() if item["type"] in ("chunk", "model_replied")]
        assert items[::2] == [{"type": "chunk", "kind": "text", "text": text} for text in ("First.", "Second.")]
        assert [item["text"] for item in task.stream(items[1]["seq"]) if item["type"] == "chunk"] == ["Second."]
        with pytest.raises(ConfigError, match="after"):
            next(task.stream(-1))


@pytest.mark.parametrize("is_broken", [True, False])
async def test_an_event_in_mid_reply_leaves_the_sum_right_however_the_reply_ends(sqlite, tmp_path, is_broken):
    steps = [
        ("think", "Hm"),
        ("say", "One"),
        ("wait", "1"),
        *[("fail", "lost")] * is_broken,
        ("say", "Two"),
        ("wait", "2"),
    ]
    async with Runtime([thinking(*steps)], db=sqlite) as runtime:
        await (viewer := Viewer(task := await runtime.submit("a", "go"))).until(thinking="Hm", text="One")
        await task.send("And then?")
        await viewer.until("message_queued", thinking="Hm", text="One")
        (tmp_path / "1").touch()
        await viewer.until(thinking="" if is_broken else "Hm", text="Two" if is_broken else "OneTwo")
        await task.cancel()
        assert await viewer.to_the_end() == ""
    kept = [item["text"] for item in viewer.items if item["type"] == "reply_interrupted"]
    assert kept == ["Two" if is_broken else "OneTwo"]


async def test_a_pause_takes_the_reasoning_back_and_it_is_not_kept_as_an_answer(sqlite):
    async with Runtime([thinking(("think", "Hm"), ("wait", "never"), ("say", "Yes."))], db=sqlite) as runtime:
        await (viewer := Viewer(task := await runtime.submit("a", "go"))).until(thinking="Hm")
        await task.pause()
        await task.resume()
        assert await viewer.to_the_end() == "Yes." and "Hm" not in str(await log_of(task))
        assert viewer.shown("thinking") == ""


async def test_a_secret_in_pieces_reaches_no_viewer_and_no_row(sqlite, tmp_path, monkeypatch):
    monkeypatch.setenv("BANK_API_KEY", SECRET)
    steps = [(step, piece) for step in ("think", "say") for piece in ("It is zq", SECRET[2:9], SECRET[9:] + ".")]
    async with (
        Runtime([thinking(*steps, ("wait", "1"))], db=sqlite) as runtime,
        Runtime(db=sqlite, worker=False) as other,
    ):
        viewer = Viewer(other.task((await runtime.submit("a", "go")).id))
        await viewer.until(thinking="It is zq[secret].", text="It is zq[secret].")
        (tmp_path / "1").touch()
        assert await viewer.to_the_end() == "It is [secret]."


@pytest.mark.parametrize("secret", [SECRET, secrets.TOKEN_PREFIX + "5e" * secrets.TOKEN_BYTES])
def test_however_a_secret_is_split_three_characters_at_most_are_shown(secret):
    secrets.remember(SECRET)
    text = f"{secret[:6]} is not {secret}, no."
    for size in range(1, len(text)):
        scrubber = LiveScrubber()
        shown = "".join(scrubber.scrub(text[start : start + size]) for start in range(0, len(text), size))
        assert shown in [f"{secret[:6]} is not {secret[:count]}[secret], no." for count in range(4)]


async def test_reasoning_is_cut_at_its_limit_and_the_answer_goes_on(sqlite):
    steps = [*[("think", "x" * (MAX_REASONING // 2))] * 4, ("say", "Yes"), ("wait", "never")]
    async with Runtime([thinking(*steps)], db=sqlite) as runtime:
        await Viewer(task := await runtime.submit("a", "go")).until(thinking="x" * MAX_REASONING + CUT, text="Yes")
        await task.cancel()
