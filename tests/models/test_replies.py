"""What a reply or a refusal is read as: its answer, its reasoning, its kind of failure and its cost."""

import threading

import pytest

from perdure.testing import Call

from support import model_rules
from support.asking import GO, ask, failure, turn_of, viewer
from support.model_server import FORMATS, Events, Refuses, Says, delta, events_of
from support.programs import free_port

each_wire = pytest.mark.parametrize("wire", FORMATS)


@each_wire
async def test_reasoning_is_shown_as_it_arrives_and_apart_from_the_answer(wire, model):
    events, seen, shown = events_of(wire, Says("so", reasoning="ponder")), threading.Event(), viewer()
    first = next(number for number, it in enumerate(events) if "'pon'" in str(it)) + 1
    model.script(Events(*events[:first], seen, *events[first:]))

    class Waking(list):
        def append(self, piece):
            super().append(piece)
            seen.set()

    shown.thinking = Waking()
    assert (await ask(model.model(wire, idle_timeout=5), shown=shown)).text == "so"
    assert shown.thinking == ["pon", "der"]


async def test_pieces_never_hold_half_a_letter(model):
    halves = [delta(**{field: half}) for field in ("reasoning", "content") for half in ("a\ud83c", "\udf38b\ud83c")]
    model.script(Events(*halves, delta("stop")))
    await ask(model.model(), shown=(shown := viewer()))
    assert shown.text == shown.thinking == ["a", "🌸b", "\ufffd"]


@pytest.mark.parametrize("said", [Says("Done.", commentary="Done."), Says("", [Call("look")], commentary="Done.")])
async def test_commentary_is_no_answer_and_goes_back_with_its_phase(said, model):
    said.reasoning = "why"
    model.script(said, "done")
    chosen = model.model("responses")
    reply = await ask(chosen, shown=(shown := viewer()))
    assert (reply.text, "".join(shown.thinking)) == (said.text, "why\n\nDone.")
    await ask(chosen, turn_of(reply), GO)
    sent = [(it["phase"], it["content"][0]["text"]) for it in model.requests[-1].body["input"] if "phase" in it]
    assert sent == [("commentary", "Done.")] + [("final_answer", "Done.")] * bool(said.text)


async def test_commentary_is_no_answer_where_only_the_whole_response_comes(model):
    model.script(Events(events_of("responses", Says("Done.", commentary="Let me see."))[-1]))
    assert (await ask(model.model("responses"))).text == "Done."


@pytest.mark.parametrize("is_doubled", [False, True])
async def test_a_signed_block_that_came_in_pieces_goes_back_whole(is_doubled, model):
    def piece(index, **fields):
        plain = {"reasoning": fields.get("text")} if is_doubled else {}
        return delta(reasoning_details=[{"type": "reasoning.text", "index": index, **fields}], **plain)

    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": it} for it in "xy"]
    first = [piece(0, text="", signature=""), piece(0, text="a"), piece(0, text="b"), piece(0, signature="signed:ab")]
    last = [piece(1, text="c", signature="signed:c"), delta("stop", content="so", reasoning_details=sealed)]
    model.rules = [model_rules.openrouter]
    model.script(Events(*first, *last), "done")
    chosen = model.model()
    await ask(chosen, turn_of(await ask(chosen, shown=(shown := viewer()))), GO)
    sent = model.requests[-1].body["messages"][1]["reasoning_details"]
    assert [it.get("text") or it["data"] for it in sent] == ["ab", "c", "x", "y"] and shown.thinking == [*"abc"]


async def test_thinking_that_only_the_total_counts_is_output(model):
    usage = {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}
    model.script(Events(delta("stop", content="so"), {"usage": usage}))
    assert (await ask(model.model())).usage.output_tokens == 74


async def test_claudes_refusal_keeps_its_reason_and_its_cost(model):
    details = {"category": "cyber", "explanation": "It names a context window and a credit balance."}
    ending = {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}}
    model.script(Events(events_of("messages", Says(input_tokens=900))[0], ending))
    error = await failure(model.model("messages"))
    assert (error.kind, error.usage.input_tokens) == ("fatal", 900) and all(it in str(error) for it in details.values())


CHAT_USAGE = {"usage": {"prompt_tokens": 900, "completion_tokens": 100}}
USAGE = {"usage": {"input_tokens": 900, "output_tokens": 100}}


@pytest.mark.parametrize(
    ("wire", "events"),
    [
        ("chat", [delta("content_filter"), CHAT_USAGE]),
        ("chat", [{"error": {"code": 502}, **CHAT_USAGE}]),
        ("responses", [{"type": "response.failed", "response": {"error": {"code": "server_error"}, **USAGE}}]),
        (
            "responses",
            [
                {
                    "type": "response.incomplete",
                    "response": {"incomplete_details": {"reason": "content_filter"}, **USAGE},
                }
            ],
        ),
        ("messages", [{"type": "message_start", "message": USAGE}]),
        ("messages", [{"type": "message_start", "message": USAGE}, "{not json"]),
    ],
)
async def test_a_failed_attempt_carries_the_usage_that_it_reported(wire, events, model):
    model.script(Events(*events), Refuses(500))
    chosen = model.model(wire, price=(1000, 1000))
    assert (await failure(chosen)).usage.cost_usd == 1 and (await failure(chosen)).usage is None


GEMINI = "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."


def relayed(raw):
    return {"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}}


@each_wire
@pytest.mark.parametrize(
    ("refusal", "kind", "words"),
    [
        (Refuses(400, body=[{"error": {"code": 400, "message": GEMINI}}]), "overflow", "400: The input token count"),
        (Refuses(400, body={"code": "bad", "error": "This model's maximum prompt length is 131072"}), "overflow", ""),
        (Refuses(400, body=relayed('{"error": {"message": "prompt is too long"}}')), "overflow", ": prompt is too"),
        (Refuses(400, body=relayed("no such region")), "fatal", "Provider returned error: no such region"),
        (Refuses(422, body={"detail": "no such field"}), "fatal", "no such field"),
        (Refuses(400, "tool_use_failed", "'context_length' is not a parameter"), "garbled", ""),
        (Refuses(429, "exceeded_current_quota_error"), "quota", ""),
        (Refuses(500, headers={"x-should-retry": "false"}), "fatal", ""),
        (Refuses(400, headers={"x-should-retry": "true"}), "transient", ""),
        (Refuses(400, "context_length_exceeded", headers={"x-should-retry": "false"}), "overflow", ""),
    ],
)
async def test_each_hosts_refusal_is_understood(wire, refusal, kind, words, model):
    model.script(refusal)
    error = await failure(model.model(wire))
    assert (error.kind, len(model.requests)) == (kind, 1) and words in str(error)


@pytest.mark.parametrize(
    "event", ["{not json", {"error": {"type": "invalid_request_error", "code": "tool_use_failed"}}]
)
async def test_an_unusable_stream_is_garbled(event, model):
    model.script(Events(event))
    assert (await failure(model.model())).kind == "garbled"


@each_wire
async def test_only_a_connection_that_was_never_made_is_unreachable(wire, model):
    for url in (f"http://127.0.0.1:{free_port()}/v1", model.url.replace("http:", "https:")):
        assert (await failure(model.model(wire, base_url=url, idle_timeout=1))).kind == "unreachable"
    model.hang_ups = 1
    assert (await failure(model.model(wire))).kind == "transient"
