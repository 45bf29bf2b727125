"""What a provider's failures come to, through the real SDKs."""

import threading
import time
from email.utils import formatdate

import pytest

from perdure import Agent, Runtime
from perdure.core.messages import ModelRequest, UserMessage
from perdure.models.protocol import ModelError
from perdure.ports import Content

from support.model_server import FORMATS, Events, Refuses, Says, delta, events_of
from support.programs import eventually, free_port
from support.running import of_type, run

each_wire = pytest.mark.parametrize("wire", FORMATS)


async def failure_of(chosen):
    with pytest.raises(ModelError) as raised:
        await chosen.reply(ModelRequest("t", None, 0, "", [UserMessage(Content("go"))]), lambda text: None)
    await chosen.aclose()
    return raised.value


@each_wire
async def test_refusals_are_classed_and_the_sdk_does_not_retry(wire, model):
    kinds = [
        (Refuses(429, "rate_limit_error", "too many tokens per minute"), "transient"),
        (Refuses(500), "transient"),
        (Refuses(529, "overloaded_error"), "transient"),
        (Refuses(429, "insufficient_quota"), "quota"),
        (Refuses(400, "invalid_request_error", "Your credit balance is too low"), "quota"),
        (Refuses(402), "quota"),
        (Refuses(429, "project_spend_limit_exceeded"), "quota"),
        (Refuses(400, "context_length_exceeded"), "overflow"),
        (Refuses(400, "invalid_request_error", "prompt is too long: 210000 tokens"), "overflow"),
        (Refuses(401), "fatal"),
        (Refuses(400), "fatal"),
    ]
    model.script(*(refusal for refusal, _ in kinds))
    assert [(await failure_of(model.model(wire))).kind for _ in kinds] == [kind for _, kind in kinds]
    assert len(model.requests) == len(kinds)


@pytest.mark.parametrize(
    ("wire", "event", "kind"),
    [
        ("chat", {"error": {"code": 502, "message": "upstream"}}, "transient"),
        ("chat", {"error": {"code": "insufficient_quota"}}, "quota"),
        ("chat", {"error": "out of memory"}, "transient"),
        ("chat", delta("content_filter"), "fatal"),
        ("chat", "{not json", "garbled"),
        ("responses", {"type": "error", "code": "context_length_exceeded", "message": "long"}, "overflow"),
        ("responses", {"type": "response.failed", "response": {"error": {"code": "server_error"}}}, "transient"),
        ("messages", {"type": "error", "error": {"type": "overloaded_error"}}, "transient"),
        ("messages", {"type": "error", "error": {"type": "invalid_request_error"}}, "fatal"),
    ],
)
async def test_an_error_inside_a_stream_is_classed_by_its_code(wire, event, kind, model):
    model.script(Events(*events_of(wire, "partial")[:3], event, "[DONE]"))
    assert (await failure_of(model.model(wire))).kind == kind


async def test_retry_after_in_each_of_its_forms(model):
    forms = [
        {"Retry-After": 90},
        {"retry-after-ms": 90_000},
        {"Retry-After": formatdate(time.time() + 90, usegmt=True)},
    ]
    model.script(*(Refuses(429, headers=it) for it in forms), Refuses(429, headers={"Retry-After": "soon"}))
    waits = [(await failure_of(model.model())).retry_after_s for _ in range(4)]
    assert waits == [90, 90, pytest.approx(90, abs=30), None]


@each_wire
async def test_a_server_that_is_not_there_is_named(wire, model):
    error = await failure_of(model.model(wire, base_url=f"http://127.0.0.1:{(port := free_port())}/v1"))
    assert error.kind == "unreachable" and str(port) in str(error)


@each_wire
@pytest.mark.parametrize("fault", ["silent", "broken off", "empty"])
async def test_a_reply_that_does_not_end_well_is_dropped_and_asked_for_again(wire, fault, model, sqlite):
    begun = events_of(wire, "partial text")[:3]
    model.script(
        {"silent": Events(*begun, threading.Event()), "broken off": Events(*begun), "empty": Says()}[fault], "done"
    )
    task = await run(Agent("a", model=model.model(wire, idle_timeout=1)), sqlite)
    assert (task["result"], of_type(task, "failure_handled")[0]["move"]) == ("done", "retry")
    assert "parti" not in str(task["events"]) + model.requests[-1].text
    assert (model.requests[1].raw != model.requests[0].raw) == (fault == "empty")


@each_wire
@pytest.mark.parametrize("ending", [(), (threading.Event(),)], ids=["broken off", "silent"])
async def test_a_reply_that_had_begun_is_not_taken_for_an_outage(wire, ending, model):
    model.script(Events(*events_of(wire, "partial text")[:3], *ending))
    assert (await failure_of(model.model(wire, idle_timeout=0.3))).kind == "garbled"


async def test_a_long_retry_after_parks_the_task_without_a_worker(model, sqlite):
    model.script(Refuses(429, headers={"Retry-After": 3600}))
    async with Runtime([Agent("a", model=model.model())], db=sqlite) as runtime:
        task = await runtime.submit("a", "go")
        await eventually(lambda: model.requests)
        await runtime.idle()
        shown = await task.show()
    assert (shown["status"], shown["worker"], len(model.requests)) == ("RUNNING", None, 1) and shown["wake_at"]
