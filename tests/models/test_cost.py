"""Prompt caches, prices and windows."""

import pytest

from perdure import Agent, ConfigError
from perdure.core.messages import Usage
from perdure.models import Anthropic, Ollama, OpenAI, OpenAIChat
from perdure.testing import Call

from support import model_rules
from support.asking import LOOK, ask, foreign_turn
from support.model_server import FORMATS, Says
from support.prompt_cache import PromptCache
from support.running import run

RULEBOOK = "Be kind. " * 2000


@pytest.fixture
def billed(model):
    cache = PromptCache()
    model.answer = lambda request: Says("done", **cache.bill(request))
    return model


@pytest.mark.parametrize(
    ("wire", "name"), [("messages", "claude-sonnet-5-5"), ("responses", "gpt-5.6"), ("chat", "gpt-5.6")]
)
async def test_a_second_task_reads_the_tools_and_instructions_from_the_cache(wire, name, billed, sqlite):
    agent = Agent("a", model=billed.model(wire, name), instructions=RULEBOOK)
    first, second = [(await run(agent, sqlite, prompt))["usage"] for prompt in ("one", "two")]
    assert first["cached_input_tokens"] == 0 and second["cached_input_tokens"] > second["input_tokens"] - 50
    assert second["cost_usd"] < first["cost_usd"] / 5


async def test_tasks_with_instructions_of_their_own_share_claudes_tools(billed):
    tools = [type(LOOK)("look", RULEBOOK, LOOK.schema)]
    replies = [await ask(billed.model("messages"), instructions=it, tools=tools) for it in ("one", "two")]
    assert replies[1].usage.cached_input_tokens > len(RULEBOOK) // 4


async def test_a_history_is_cached_where_only_blocks_may_be_marked(billed):
    billed.rules = [model_rules.older_bedrock]
    chosen, turns = billed.model("messages"), [foreign_turn("a"), foreign_turn("b")]
    usages = [(await ask(chosen, *turns[:count], instructions=RULEBOOK)).usage for count in range(3)]
    assert [it.cached_input_tokens for it in usages[1:]] == [it.input_tokens for it in usages[:2]]
    assert billed.requests[-1].text.count("cache_control") == 2 and len(billed.refusals) == 1


@pytest.mark.parametrize("wire", ["chat", "responses"])
async def test_only_openais_models_get_a_cache_key_and_it_follows_the_prefix(wire, model):
    for name, instructions in (("gpt-5", "a"), ("gpt-5", "a"), ("gpt-5", "b"), ("gpt-oss-20b", "a"), ("qwen3", "a")):
        await ask(model.model(wire, name), instructions=instructions)
    first, same, other, *rest = (it.body.get("prompt_cache_key") for it in model.requests)
    assert first == same != other and len(first) <= 64 and rest == [None, None]


@pytest.mark.parametrize("wire", FORMATS)
async def test_a_gateway_that_knows_no_cache_field_gets_none(wire, model):
    model.rules = [model_rules.strict_gateway]
    chosen = model.model(wire, "gpt-6.2-sol", max_output_tokens=100)
    assert (await ask(chosen, instructions="Be kind.")).text == "done"
    assert "Be kind." in model.requests[-1].text and "instructions" not in model.requests[-1].body


@pytest.mark.parametrize("wire", FORMATS)
@pytest.mark.parametrize(("price", "usd"), [((2, 0), 0.2), ((2, 0, 0.1), 0.029), ((2, 0, 0.1, 2.5), 0.0335)])
async def test_cached_tokens_cost_their_own_price(wire, price, usd, model):
    model.script(Says("done", input_tokens=100_000, cached_tokens=90_000, written_tokens=9000))
    usage = (await ask(model.model(wire, price=price))).usage
    assert usage + usage == Usage(200_000, 20, pytest.approx(2 * usd), 180_000, 18_000)


@pytest.mark.parametrize(("price", "status"), [((2, 10), "FAILED"), ((2, 10, 0.1), "COMPLETED")])
async def test_a_budget_counts_cached_tokens_at_their_price(price, status, model, sqlite):
    model.script(Says(calls=[Call("absent")], input_tokens=100_000, cached_tokens=99_000), "done")
    assert (await run(Agent("a", model=model.model(price=price), max_cost_usd=0.1), sqlite))["status"] == status


@pytest.mark.parametrize("price", [(1,), (1, 2, 3, 4, 5), (1, -2), (1, float("nan")), (1, float("inf")), "12", 3])
def test_a_price_that_is_none_is_refused(price):
    with pytest.raises(ConfigError, match="cache read"):
        OpenAI("m", price=price)


def test_a_models_window_is_known_or_none():
    models = [OpenAI("gpt-4", price=(1, 1)), Anthropic("claude-haiku-4-5"), OpenAIChat("mine"), Ollama("qwen3")]
    assert [it.context_window for it in models] == [8192, 200_000, None, None]
