"""A request fits its model: at once where the name is known, and after a refusal where a gateway hides it."""

import pytest

from perdure import Agent
from perdure.core.messages import ToolSpec
from perdure.testing import Call

from support import model_rules
from support.asking import GO, LOOK, ask, failure, foreign_turn, turn_of
from support.model_rules import RULES
from support.model_server import FORMATS, Events, Refuses, delta
from support.running import outcomes, run


def wire_of(name):
    return "messages" if "claude" in name else "responses"


def effort_in(body):
    asked = body.get("reasoning") or body.get("output_config") or {}
    return asked.get("effort") or body.get("reasoning_effort") or body.get("thinking", {}).get("type")


@pytest.mark.parametrize("name", RULES)
async def test_a_known_model_refuses_no_mix_of_settings(name, model):
    model.rules = [RULES[name]]
    chosen = model.model(wire_of(name), name)
    for thinking in (None, "off", "low", "high"):
        await ask(chosen, temperature=0, thinking=thinking, instructions="Be kind.", tools=[LOOK])
    assert model.refusals == []


@pytest.mark.parametrize("thinking", [None, "off", "high"])
@pytest.mark.parametrize(
    ("wire", "name"), [(wire_of(it), it) for it in RULES] + [("chat", it) for it in ("gpt-4.1", "gpt-5", "gpt-5.6")]
)
async def test_a_model_under_another_name_is_learned_once(wire, name, thinking, model):
    model.rules = [RULES[name]]
    chosen = model.model(wire, "alias", **{"max_output_tokens": 500} if wire == "chat" else {})
    first = await ask(chosen, temperature=0, thinking=thinking, tools=[LOOK])
    model.refusals.clear()
    second = await ask(chosen, temperature=0, thinking=thinking, tools=[LOOK])
    assert model.refusals == [] and model.requests[-1].raw == model.requests[-2].raw
    assert first.warnings == second.warnings
    assert any("temperature" in it for it in first.warnings) == ("temperature" not in model.requests[-1].body)


@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("claude-opus-4-7", "disabled"),
        ("claude-sonnet-5-5", "between_tools"),
        ("claude-opus-5-5", "low"),
        ("gpt-5.6", "none"),
        ("gpt-5", "minimal"),
        ("o3", "low"),
        ("gpt-4.1", None),
    ],
)
async def test_thinking_off_is_the_least_that_the_model_takes(name, least, is_hidden, model):
    model.rules = [RULES[name]]
    reply = await ask(model.model(wire_of(name), "alias" if is_hidden else name), thinking="off")
    assert effort_in(model.requests[-1].body) == least
    assert len(reply.warnings) == (least not in ("disabled", "none"))


@pytest.mark.parametrize(("name", "thinking"), [("gpt-5.6", "off"), ("gpt-5.4", None), ("claude-haiku-4-5", None)])
async def test_a_temperature_is_kept_where_it_is_taken(name, thinking, model):
    model.rules = [RULES[name]]
    chosen = model.model(wire_of(name), name)
    assert "temperature=0" in (await ask(chosen, temperature=0, thinking="high")).warnings[0]
    assert (await ask(chosen, temperature=0, thinking=thinking)).warnings == ()
    assert model.requests[-1].body["temperature"] == 0


async def test_a_request_for_a_summary_follows_the_same_rule(model):
    model.rules = [RULES["claude-sonnet-5-5"]]
    reply = await ask(model.model("messages", "claude-sonnet-5-5"), number=None, temperature=0)
    assert reply.warnings and not model.refusals and "cache_control" not in model.requests[0].text


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("claude-sonnet-5-5", 128_000),
        ("us.anthropic.claude-opus-4-6-v1", 128_000),
        ("claude-haiku-4-5@20251001", 64_000),
        ("claude-sonnet-4-20250514", 16_000),
        ("m", 16_000),
    ],
)
async def test_claude_may_write_up_to_its_own_limit(name, limit, model):
    await ask(model.model("messages", name))
    assert model.requests[0].body["max_tokens"] == limit


@pytest.mark.parametrize("name", ["us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-sonnet-4@20250514"])
async def test_an_older_claude_gets_a_budget_under_a_clouds_name_too(name, model):
    await ask(model.model("messages", name), thinking="low")
    assert model.requests[0].body["thinking"] == {"type": "enabled", "budget_tokens": 2000}


async def test_progress_updates_are_asked_for_until_a_gateway_refuses_them(model):
    chosen = model.model("messages", "claude-opus-5-5")
    model.rules = [RULES["claude-opus-5-5"]]
    await ask(chosen)
    assert model.requests[-1].body["thinking"] == {"type": "adaptive", "display": "updates"}
    model.rules = [model_rules.claude]
    await ask(chosen)
    assert "updates" not in model.requests[-1].text + model.requests[-1].headers.get("anthropic-beta", "")


async def test_stale_thinking_is_dropped_where_thinking_is_off_too(model):
    stale = "messages.1: The block is bound to a different conversation."
    model.rules = [RULES["claude-sonnet-5-5"], lambda request: "drop_block" not in request.text and stale]
    assert (await ask(model.model("messages", "claude-sonnet-5-5"), thinking="off")).text == "done"


async def test_summaries_are_asked_for_until_they_are_refused(model):
    model.rules = [model_rules.unverified_organization]
    await ask(model.model("responses", "gpt-5.6"), thinking="low")
    assert [it.body["reasoning"] for it in model.requests] == [{"effort": "low", "summary": "auto"}, {"effort": "low"}]


async def test_chat_completions_gets_tools_without_reasoning_or_names_the_other_api(model):
    model.rules = [RULES["gpt-5.6"]]
    chosen = model.model("chat", "gpt-5.6")
    assert "openai:gpt-5.6" in (await ask(chosen, tools=[LOOK], thinking="high")).warnings[0]
    await ask(chosen, thinking="high")
    assert [effort_in(it.body) for it in model.requests] == ["high", "none", "high"]
    model.rules = [RULES["gpt-6.2-sol"]]
    for name in ("gpt-6.2-sol", "alias"):
        error = await failure(model.model("chat", name), tools=[LOOK])
        assert error.kind == "fatal" and "openai:NAME" in str(error)


async def test_a_refusal_that_no_change_answers_is_final_and_teaches_nothing(model):
    chosen = model.model()
    model.script(Refuses(400, message="temperature is not supported"))
    assert (await failure(chosen, temperature=0)).kind == "fatal" and len(model.requests) == 2
    model.script(Refuses(400, message="temperature: must be at most 1"), "done")
    await failure(chosen, temperature=2)
    await ask(chosen, temperature=0)
    assert [it.body["temperature"] for it in model.requests[2:]] == [2, 0]


async def test_a_server_that_always_asks_for_another_change_is_given_up(model):
    model.answer = lambda it: Refuses(400, message=f"max_tokens: {it.body['max_tokens']} > {it.body['max_tokens'] - 1}")
    assert (await failure(model.model("messages"))).kind == "fatal" and 1 < len(model.requests) <= 10


async def test_the_users_own_output_limit_is_not_changed(model):
    model.rules = [RULES["claude-haiku-4-5"]]
    error = await failure(model.model("messages", max_output_tokens=70_000))
    assert "70000 > 64000" in str(error) and len(model.requests) == 1


@pytest.mark.parametrize(("name", "refusals"), [("mistralai/Devstral-Small", 0), ("alias", 2)])
async def test_mistral_gets_short_ids_and_no_note_right_after_a_result(name, refusals, model):
    model.rules = [model_rules.mistral]
    chosen, history = model.model("chat", name), [foreign_turn("toolu_01A", "toolu_01B", "abcDEF123"), GO]
    await ask(chosen, *history)
    await ask(model.model("chat", "mistral-small"), *history)
    first, second = (it.body["messages"] for it in model.requests[-2:])
    assert first == second and first[4]["tool_call_id"] == "abcDEF123" and len(model.refusals) == refusals


async def test_gemini_gets_a_placeholder_only_on_the_calls_of_another_model(model):
    model.rules = [model_rules.gemini]
    signed = {"google": {"thought_signature": "c2ln"}}
    call = {"id": "own", "function": {"name": "look", "arguments": "{}"}, "extra_content": signed}
    model.script(Events(delta("stop", tool_calls=[call])), "done")
    chosen = model.model("chat", "gemini-3-pro")
    await ask(chosen, foreign_turn("toolu_01A"), turn_of(await ask(chosen)))
    calls = [it["tool_calls"][0] for it in model.requests[-1].body["messages"] if "tool_calls" in it]
    signatures = [it["extra_content"]["google"]["thought_signature"] for it in calls]
    assert signatures == ["skip_thought_signature_validator", "c2ln"]


@pytest.mark.parametrize(("field", "refusals"), [("channel", 0), ("novelty", 1)])
async def test_a_field_that_groq_sends_and_refuses_is_not_echoed(field, refusals, model):
    model.rules = [model_rules.groq]
    model.script(Events(delta(reasoning="hm", **{field: "analysis"}), delta("stop", content="so")), "done")
    chosen = model.model()
    await ask(chosen, turn_of(await ask(chosen)), GO)
    assert model.requests[-1].body["messages"][1]["reasoning"] == "hm" and len(model.refusals) == refusals


@pytest.mark.parametrize("wire", FORMATS)
async def test_a_tuple_is_mended_on_the_wire_and_checked_as_it_was_written(wire, model, sqlite):
    def move(to: tuple[float, float]) -> float:
        """Move."""
        return sum(to)

    model.script(Call("move", to=[1, 2, 3]), Call("move", to=[1, 2]), "done")
    assert outcomes(await run(Agent("a", model=model.model(wire), tools=[move]), sqlite)) == ["FAILED", "SUCCEEDED"]


async def sent_schema(model, schema):
    await ask(model.model("responses"), tools=[ToolSpec("act", "", schema)])
    return model.requests[-1].body["tools"][0]["parameters"]


async def test_every_array_gets_items_and_data_is_left_alone(model):
    number, data = {"type": "number"}, {"type": "array", "items": {}, "a": 1}
    properties = {
        "items": {"anyOf": [{"type": ["array", "null"]}, True]},
        "old": {"type": "array", "items": [number, {"type": "array"}]},
        "data": {"default": {"properties": data}},
    }
    sent = await sent_schema(model, {"properties": properties, "$defs": {"pair": {"type": "array", "items": False}}})
    both = [number, {"type": "array", "items": {}}]
    assert sent["properties"]["old"] == {"type": "array", "prefixItems": both, "items": {"anyOf": both}}
    assert sent["properties"]["data"] == properties["data"] and "items" not in properties["items"]["anyOf"][0]


async def test_a_flattened_union_keeps_every_choice(model):
    def choice(kind, other):
        return {"properties": {"kind": {"const": kind}, other: {}}, "required": ["kind", other]}

    schema = {
        "oneOf": [{"$ref": "#/$defs/cat"}, choice("dog", "bark"), {"$ref": "#/$defs/loop"}],
        "allOf": [{"properties": {"id": {}}, "required": ["id"]}],
        "not": {"required": ["bark", "purr"]},
        "$defs": {"cat": choice("cat", "purr"), "loop": {"anyOf": [{"$ref": "#/$defs/loop"}], "required": ["kind"]}},
    }
    sent = await sent_schema(model, schema)
    assert sent["properties"] == {
        "kind": {"anyOf": [{"const": "cat"}, {"const": "dog"}]},
        "purr": {},
        "bark": {},
        "id": {},
    }
    assert (sent["type"], sorted(sent["required"])) == ("object", ["id", "kind"])
