"""Each provider, through its real SDK, against the loopback server."""

import json
import threading

import pytest

from perdure import Agent, ConfigError, Runtime, tool
from perdure.models import Anthropic, Ollama, OpenAI, OpenAIChat
from perdure.testing import Call
from perdure.tools.tool import Tool

from support.model_server import FORMATS, KEY, Events, Refuses, Says, delta, events_of
from support.programs import eventually
from support.running import at_rest, log_of, of_type, outcomes, run

each_wire = pytest.mark.parametrize("wire", FORMATS)


@pytest.fixture
def notes():
    return []


@pytest.fixture
def note(notes):
    @tool
    def note(text: str = "") -> str:
        """Take a note."""
        notes.append(text)
        return f"noted {text}"

    return note


@each_wire
async def test_a_call_and_an_answer(wire, model, sqlite, note, notes):
    model.script(["Let me see.", Call("note", text="东京 🌸"), Call("note", text="b")], "all done")
    task = await run(Agent("a", model=model.model(wire), tools=[note], instructions="Be brief."), sqlite)
    assert (task["result"], notes) == ("all done", ["东京 🌸", "b"])
    last = model.requests[-1]
    assert all(part in last.text for part in ("Be brief.", "Let me see.", "noted 东京 🌸", "Take a note."))
    assert (last.headers["x-perdure-task"], last.headers["x-perdure-step"]) == (task["id"], "0")
    assert KEY in last.headers.get("authorization", "") + last.headers.get("x-api-key", "")
    assert task["usage"]["output_tokens"] == 20
    assert task["usage"]["input_tokens"] == sum(len(request.raw) // 4 for request in model.requests)


@pytest.mark.parametrize(
    ("wire", "name", "thinking", "expected"),
    [
        ("chat", "m", "high", {"temperature": 0.5, "reasoning_effort": "high", "max_tokens": 9000}),
        ("chat", "m", "off", {"reasoning_effort": "none"}),
        ("responses", "m", "low", {"temperature": 0.5, "reasoning": {"effort": "low"}, "max_output_tokens": 9000}),
        ("responses", "m", None, {"reasoning": None, "store": False}),
        ("messages", "m", "off", {"temperature": 0.5, "thinking": {"type": "disabled"}, "max_tokens": 9000}),
        ("messages", "claude-opus-4-6", "high", {"output_config": {"effort": "high"}, "temperature": None}),
        ("messages", "claude-haiku-4-5", "low", {"thinking": {"type": "enabled", "budget_tokens": 2000}}),
    ],
)
async def test_settings_reach_the_provider(wire, name, thinking, expected, model, sqlite):
    chosen = model.model(wire, name, max_output_tokens=9000)
    await run(Agent("a", model=chosen, temperature=0.5, thinking=thinking), sqlite)
    assert {field: model.requests[0].body.get(field) for field in expected} == expected


@each_wire
async def test_reasoning_goes_back_unchanged_after_a_restart_and_only_to_its_maker(wire, model, sqlite, notes):
    def agent():
        act = tool(lambda: "ok", name="act", approval=True)
        return Agent("a", model=model.model(wire), fallback_model=model.model(wire, "other"), tools=[act])

    model.script(Says(calls=[Call("act")], reasoning="why ✓"), Says(calls=[Call("act")]), Refuses(404), "done")
    task = await run(agent(), sqlite)
    for _ in range(2):
        async with Runtime([agent()], db=sqlite) as runtime:
            await runtime.task(task["id"]).approve()
            await runtime.task(task["id"]).wait()
    _, second, third, fourth = model.requests
    history = second.raw[second.raw.index(b'"go"') : second.raw.index(b'],"tools"')]
    assert "why ✓".encode() in history and history in third.raw
    assert fourth.body["model"] == "other" and "why" not in fourth.text


@pytest.mark.parametrize("wire", ["chat", "messages"])
async def test_reasoning_that_a_stop_cut_off_is_shown_and_not_sent(wire, model, sqlite):
    model.script(Events(*events_of(wire, Says("never", reasoning="pondering"))[:3], threading.Event()), "done")
    chosen = model.model(wire)
    make, readers = chosen._reader, []
    chosen._reader = lambda *given: readers.append(make(*given)) or readers[-1]
    async with Runtime([Agent("a", model=chosen)], db=sqlite) as runtime:
        task = await runtime.submit("a", "go")
        await eventually(lambda: readers and readers[0].reasoning.pieces)
        await task.pause()
        await task.resume()
        assert "pond" in of_type(await at_rest(task), "reply_interrupted")[0]["text"]
    assert len(model.requests) == 2 and "pond" not in model.requests[-1].text


@each_wire
async def test_a_call_cut_off_at_the_output_limit_is_not_run(wire, model, sqlite, note, notes):
    model.script(Says(calls=[Call("note", text="whole"), ("note", '{"text": "cut o')], cut_off=True), "done")
    task = await run(Agent("a", model=model.model(wire), tools=[note]), sqlite)
    assert (notes, outcomes(task)) == ([], ["FAILED", "FAILED"])
    assert "Split the work" in model.requests[-1].text


@each_wire
async def test_text_cut_off_at_the_output_limit_is_no_answer(wire, model, sqlite):
    model.script(Says(reasoning="hm", cut_off=True), Says("The answer is", cut_off=True))
    task = await run(Agent("a", model=model.model(wire)), sqlite)
    assert (task["reason"], len(model.requests)) == ("model_error", 4)
    assert "max_output_tokens" in task["error"]


@each_wire
async def test_broken_calls_go_back_in_a_valid_form(wire, model, sqlite, note, notes):
    model.script([("no such tool!", "{}")], [("note", "[1]")], [("note", '{"text": 1, "x": 2}')], [("", "{")], "done")
    task = await run(Agent("a", model=model.model(wire), tools=[note]), sqlite)
    assert (task["result"], notes, outcomes(task)) == ("done", [], ["FAILED"] * 4)


def part(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


A, B = '{"text": "a"}', '{"text": "b"}'
ODD_STREAMS = {
    "no ids or indexes": ([part("note", A), part("note", B)], "ab"),
    "one index for all": ([part("note", A, index=0, id="1"), part("note", B, index=0, id="2")], "ab"),
    "one id for all": ([part("note", A, index=0, id="1"), part("note", B, index=1, id="1")], "ab"),
    "one id and one index": ([part("note", A, index=0, id="1"), part("note", B, index=0, id="1")], "ab"),
    "interleaved": (
        [
            part("note", A[:5], index=0),
            part("note", B[:5], index=1),
            part(None, A[5:], index=0),
            part("", B[5:], index=1),
        ],
        "ab",
    ),
    "the name in every piece": ([part("note", A[:5], index=0, id="1"), part("note", A[5:], index=0, id="1")], "a"),
    "a new id for every piece": ([part("note", A[:5], index=0, id="1"), part(None, A[5:], index=0, id="2")], "a"),
    "a new index for every piece": ([part("note", A[:5], index=0, id="1"), part(None, A[5:], index=1)], "a"),
    "the whole call again": ([part("note", A, index=0, id="1"), part("note", A, index=0, id="1")], "a"),
    "the name again": ([part("note", A, index=0), part("note", "", index=0)], "a"),
    "a placeholder first": ([part("note", "{}", index=0, id="1"), part(None, A, index=0)], "a"),
    "arguments as an object": ([part("note", {"text": "a"}, index=0)], "a"),
    "no arguments": ([part("note", None, index=0)], [""]),
    "equal calls with two ids": ([part("note", A, index=0, id="1"), part("note", A, index=1, id="2")], "aa"),
}


@pytest.mark.parametrize("oddity", ODD_STREAMS)
async def test_each_real_call_of_an_odd_server_runs_once(oddity, model, sqlite, note, notes):
    events, expected = ODD_STREAMS[oddity]
    model.script(Events(*events, "[DONE]"), "done")
    task = await run(Agent("a", model=model.model(), tools=[note]), sqlite)
    assert (task["result"], len(task["operations"])) == ("done", len(expected))
    assert notes == list(dict.fromkeys(expected))  # the runtime makes two equal unsafe calls of one turn only once


async def test_unknown_fields_and_odd_ids_come_back(model, sqlite, note):
    signature = {"google": {"thought_signature": "c2ln"}}
    model.script(Events(part("note", A, id="functions.note:0", extra_content=signature), delta("stop")), "done")
    await run(Agent("a", model=model.model(), tools=[note]), sqlite)
    [call] = model.requests[1].body["messages"][1]["tool_calls"]
    assert (call["id"], call["extra_content"]) == ("functions.note:0", signature)


async def test_an_emoji_in_two_halves_is_one_emoji(model, sqlite):
    model.script(Events(delta(content="a\ud83c"), delta(content="\udf38\u2028b\ud83c"), delta("stop")))
    assert (await run(Agent("a", model=model.model()), sqlite))["result"] == "a🌸\u2028b\ufffd"


async def test_the_key_reaches_neither_the_store_nor_the_log(model, tmp_path, caplog):

    caplog.set_level("DEBUG", "perdure")
    model.script(Call("leak"), Refuses(401, message=f"Incorrect API key: {KEY}"))
    chosen = model.model(base_url=model.url.replace("//", "//me:hunter2hunter2@"))
    task = await run(Agent("a", model=chosen, tools=[tool(lambda: f"key={KEY}", name="leak")]), tmp_path / "s/tasks.db")
    assert "API key" in task["error"]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "s").glob("tasks.db*") if file.is_file())
    assert b"leak" in stored and KEY.encode() not in stored and b"hunter2" not in stored
    assert task["id"] in caplog.text and KEY not in caplog.text


async def test_the_usual_variables_apply_however_they_are_typed(model, sqlite, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url.removesuffix("v1"))
    monkeypatch.setenv("OPENAI_BASE_URL", f" {model.url}/")
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{model.server_port}")
    monkeypatch.setenv("ANTHROPIC_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for name in ("Anthropic:m", "openai: m", "openai_chat:m", "ollama:m:8b"):
        assert (await run(Agent("a", model=name), sqlite))["result"] == "done"
    sent = [(request.wire, request.body["model"]) for request in model.requests]
    assert sent == [("messages", "m"), ("responses", "m"), ("chat", "m"), ("chat", "m:8b")]
    assert KEY not in json.dumps(model.requests[-1].headers)


def test_a_missing_key_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " ")
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    for kind, variable in (
        (OpenAI, "OPENAI_API_KEY"),
        (OpenAIChat, "OPENAI_API_KEY"),
        (Anthropic, "ANTHROPIC_API_KEY"),
    ):
        with pytest.raises(ConfigError, match=variable):
            kind("m").check()
    Ollama("m").check()


async def test_a_task_keeps_its_model_and_a_key_goes_only_where_it_belongs(model, sqlite, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another-services-key")
    async with Runtime([Agent("a", model=model.model(name="old"))], db=sqlite, worker=False) as runtime:
        first, second = [(await runtime.submit("a", "go")).id for _ in range(2)]
    async with Runtime([Agent("a", model=model.model(name="new"))], db=sqlite, worker=False) as runtime:
        await runtime.task(first).attach()
    async with Runtime([Agent("a", model="openai-chat:old")], db=sqlite, worker=False) as runtime:
        assert "has that model no more" in (await runtime.task(second).attach())["error"]
        assert KEY not in str(await log_of(runtime.task(second)))
    assert [(it.body["model"], it.headers["authorization"]) for it in model.requests] == [("old", f"Bearer {KEY}")]


async def test_cost_comes_from_the_price_tables_or_the_models_own(model, sqlite):
    model.script(Says("done", input_tokens=100_000))
    listed = await run(Agent("a", model=model.model("messages", "claude-haiku-4-5")), sqlite)
    own = await run(Agent("a", model=model.model(price=(2, 100))), sqlite)
    unknown = await run(Agent("a", model=model.model()), sqlite)
    assert [it["usage"]["cost_usd"] for it in (listed, own, unknown)] == [pytest.approx(0.10005), 0.201, None]
    with pytest.raises(ConfigError, match="price of openai-chat:m is unknown"):
        await run(Agent("a", model=model.model(), max_cost_usd=1), sqlite)


async def test_tokens_written_to_a_cache_cost_more(model, sqlite):
    async def cost(**details):
        usage = {"prompt_tokens": 100_000, "completion_tokens": 0, "prompt_tokens_details": details}
        model.script(Events(delta(content="done"), delta("stop"), {"usage": usage}))
        return (await run(Agent("a", model=model.model(name="gpt-5.6")), sqlite))["usage"]["cost_usd"]

    assert await cost(cached_tokens=100_000) < await cost() < await cost(cache_write_tokens=100_000)


@each_wire
async def test_cached_tokens_are_summed_and_stored_only_where_there_are_some(wire, model, sqlite, note):
    calling = [Says(calls=[Call("note", text=str(it))], input_tokens=1000, cached_tokens=it) for it in (0, 600)]
    model.script(*calling, Says("done", input_tokens=1000, cached_tokens=900))
    task = await run(Agent("a", model=model.model(wire), tools=[note]), sqlite)
    cache = {"cached_input_tokens": 1500, "cache_write_tokens": 0}
    assert task["usage"] == {"input_tokens": 3000, "output_tokens": 30, "cost_usd": None, **cache}
    first, second, _ = (event["usage"] for event in of_type(task, "model_replied"))
    assert first == {"input_tokens": 1000, "output_tokens": 10, "cost_usd": None}
    assert second == first | {"cached_input_tokens": 600}


async def test_thinking_that_a_model_finds_stale_is_dropped_from_then_on(model, sqlite, note):
    stale = Refuses(400, "invalid_request_error", "messages.1: The block is bound to a different conversation.")
    model.script(Says(calls=[Call("note")], reasoning="why"), stale, Call("note"), "done")
    assert (await run(Agent("a", model=model.model("messages"), tools=[note]), sqlite))["result"] == "done"
    asked = [("drop_block" in it.text, "binding" in it.headers.get("anthropic-beta", "")) for it in model.requests]
    assert asked == [(False, False)] * 2 + [(True, True)] * 2


async def test_a_union_at_the_top_of_a_schema_is_flattened_for_anthropic(model, sqlite):
    either = {"oneOf": [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]}
    await run(Agent("a", model=model.model("messages"), tools=[Tool.from_schema("find", "", either, print)]), sqlite)
    flat = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
    assert model.requests[0].body["tools"][0]["input_schema"] == flat


async def test_a_secret_that_json_must_escape_is_not_stored(model, sqlite, monkeypatch, note):
    monkeypatch.setenv("BANK_PASSWORD", secret := 'heron"and\\kingfisher')
    model.script(Call("note", text=secret), secret)
    task = await run(Agent("a", model=model.model(), tools=[note]), sqlite, prompt=secret)
    assert task["result"] == "[secret]" and "kingfisher" not in json.dumps(task)
