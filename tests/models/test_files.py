"""Images and PDFs in each wire format, through the real SDKs."""

import base64
import gc
import random
import struct
import tracemalloc
import weakref
from contextlib import suppress

import pytest

from perdure.core.content import Content, Data
from perdure.core.files import File, ref_of
from perdure.core.messages import ModelRequest, ToolCall, ToolResult, Turn, UserMessage
from perdure.models import Ollama
from perdure.models.media import Body, data_url, longest_side
from perdure.models.protocol import ModelError

from support.model_server import FORMATS, Events, Refuses

each_wire = pytest.mark.parametrize("wire", FORMATS)
MIB = 1024 * 1024


def png(width=1, height=1, size=300):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + random.Random(0).randbytes(size - 24)


PHOTO, PAPER = File(png(), "image/png", 'a "cat".png'), File(b"%PDF-1.7 \0\xff", "application/pdf", "report")
PHOTO_LABEL, PAPER_LABEL = ref_of(PHOTO).label, ref_of(PAPER).label
GO = UserMessage(Content("go"))


def encoded(file):
    return base64.b64encode(file.data).decode()


def text(wire, words):
    return {"type": "input_text" if wire == "responses" else "text", "text": words}


def image(wire, file=PHOTO):
    url = f"data:image/png;base64,{encoded(file)}"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url, "detail": "auto"},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(file)}},
    }[wire]


def pdf(wire, name="report.pdf"):
    file = {"filename": name, "file_data": f"data:application/pdf;base64,{encoded(PAPER)}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(PAPER)}
    return {
        "chat": {"type": "file", "file": file},
        "responses": {"type": "input_file", **file},
        "messages": {"type": "document", "source": source},
    }[wire]


def user(*parts):
    return UserMessage(Content(*parts))


def turn(*results):
    return Turn("", tuple(ToolCall(f"c{n}", "look", "{}") for n in range(len(results))), results)


def asked(chosen, *messages):
    return chosen.reply(ModelRequest("t", None, 0, "", messages), lambda text: None)


async def sent(model, chosen, *messages):
    try:
        await asked(chosen, *messages)
    finally:
        await chosen.aclose()
    body = model.requests[-1].body
    return body.get("messages") or body["input"]


async def failure_of(model, wire, file=PHOTO):
    with pytest.raises(ModelError) as raised:
        await sent(model, model.model(wire), user(file))
    return raised.value


@each_wire
async def test_a_users_files_keep_their_names_and_their_places(wire, model):
    [message] = await sent(model, model.model(wire), user("Look \0", PHOTO, "", Data("[1.0]"), PAPER, "and say."))
    assert message["content"] == [
        text(wire, f"Look \0\n\n{PHOTO_LABEL}"),
        image(wire),
        text(wire, f"[1.0]\n\n{PAPER_LABEL}"),
        pdf(wire),
        text(wire, "and say."),
    ]
    assert "transfer-encoding" not in model.requests[0].headers


@each_wire
async def test_a_file_needs_no_name_and_no_words(wire, model):
    nameless = File(PAPER.data, "application/pdf")
    [message] = await sent(model, model.model(wire), user("", nameless, " \n"))
    assert message["content"] == [text(wire, ref_of(nameless).label), pdf(wire, "file.pdf")]


@each_wire
async def test_a_reference_alone_is_plain_text(wire, model):
    content = Content("see", ref_of(PHOTO))
    await sent(model, model.model(wire), UserMessage(content), turn(ToolResult(content)))
    await sent(model, model.model(wire), user(content.text), turn(ToolResult(Content(content.text))))
    assert model.requests[0].raw == model.requests[1].raw


RESULTS = ToolResult(Content("shot", PHOTO)), ToolResult(Content(PAPER), is_error=True), ToolResult(Content("plain"))


async def test_responses_takes_files_in_a_result(model):
    *_, first, second, third = await sent(model, model.model(wire := "responses"), GO, turn(*RESULTS))
    assert first["output"] == [text(wire, f"shot\n\n{PHOTO_LABEL}"), image(wire)]
    assert (second["output"], third["output"]) == ([text(wire, PAPER_LABEL), pdf(wire)], "plain")


async def test_anthropic_takes_files_in_a_result_unless_it_is_an_error(model):
    *_, last = await sent(model, model.model(wire := "messages"), GO, turn(*RESULTS))
    first, second, third, *after = last["content"]
    assert first["content"] == [text(wire, f"shot\n\n{PHOTO_LABEL}"), image(wire)]
    assert (second["content"], second["is_error"], third["content"]) == (PAPER_LABEL, True, "plain")
    assert after == [text(wire, f"From the result of look, call c1:\n\n{PAPER_LABEL}"), pdf(wire)]


async def test_chat_gets_a_turns_files_after_all_its_results(model):
    _, _, *results, files, note = await sent(model, model.model(wire := "chat"), GO, turn(*RESULTS), user("more"))
    assert [it["content"] for it in results] == [f"shot\n\n{PHOTO_LABEL}", PAPER_LABEL, "plain"]
    assert files["content"] == [
        text(wire, f"From the result of look, call c0:\n\n{PHOTO_LABEL}"),
        image(wire),
        text(wire, f"From the result of look, call c1:\n\n{PAPER_LABEL}"),
        pdf(wire),
    ]
    assert (files["role"], note["content"]) == ("user", "more")


async def test_ollama_is_told_of_what_it_cannot_read(model):
    gif = File(b"GIF89a", "image/gif", "a.gif")
    [message] = await sent(model, Ollama("m", base_url=model.url), user(PAPER, gif, PHOTO))
    words, shown = message["content"]
    assert shown == image("chat") and words["text"].count("(not shown: this model takes only PNG") == 2


@pytest.mark.parametrize(
    ("wire", "fits", "over", "reason"),
    [
        ("messages", {"size": MIB * 15 // 2}, {"size": MIB * 15 // 2 + 1}, "up to 7.5 MiB"),
        ("messages", {"width": 8000}, {"height": 8001}, "up to 8000 pixels"),
        ("responses", {"size": 15 * MIB - 18}, {"size": 15 * MIB - 17}, "up to 15 MiB"),
    ],
)
async def test_an_image_over_a_limit_is_named_with_the_reason(wire, fits, over, reason, model):
    fits, over = File(png(**fits), "image/png"), File(png(**over), "image/png", "big.png")
    [message] = await sent(model, model.model(wire), user(fits, over))
    _, shown, named = message["content"]
    assert shown == image(wire, fits)
    assert named["text"].startswith("[file big.png, image/png] (not shown: ") and reason in named["text"]


@each_wire
async def test_an_empty_file_is_named(wire, model):
    [message] = await sent(model, model.model(wire), user(File(b"", "image/png", "a")))
    assert message["content"] == [text(wire, "[file a, image/png] (not shown: it is empty)")]


@pytest.mark.parametrize("size", [(9000, 20), (20, 9000)])
def test_an_images_size_is_read_from_each_kind_of_header(size):
    width, height = size
    webp = b"RIFF\0\0\0\0WEBP"
    thumbnail = b"\xff\xe1\0\x0b\xff\xc0\0\x11\x08\0\x01\0\x01"
    headers = [
        png(width, height, 24),
        b"GIF89a" + struct.pack("<HH", width, height),
        b"\xff\xd8" + thumbnail + b"\xff\xc2\0\x11\x08" + struct.pack(">HH", height, width),
        webp + b"VP8 " + bytes(7) + b"\x9d\x01\x2a" + struct.pack("<HH", width, height),
        webp + b"VP8L\0\0\0\0\x2f" + struct.pack("<I", width - 1 | height - 1 << 14 | 1 << 28),
        webp + b"VP8X" + bytes(8) + (width - 1 | height - 1 << 24).to_bytes(6, "little"),
    ]
    assert [longest_side(it) for it in headers] == [9000] * 6
    assert all(longest_side(it[:cut]) <= 9000 for it in headers for cut in range(len(it)))


@each_wire
@pytest.mark.parametrize("answer", ["done", Refuses(400)], ids=["answered", "refused"])
async def test_a_file_is_not_held_after_its_request(wire, answer, model):
    model.script(answer)
    chosen, file = model.model(wire), File(png(), "image/png")
    held = weakref.ref(file)
    gc.disable()
    try:
        with suppress(ModelError):
            await asked(chosen, user(file), turn(ToolResult(Content(file))))
        del file
        assert held() is None
    finally:
        gc.enable()
        await chosen.aclose()


async def test_a_large_file_is_encoded_without_a_copy():
    file = File(bytes(20 * MIB), "application/pdf")
    tracemalloc.start()
    try:
        body = Body({"file": data_url(file)})
        length = sum([len(piece) async for piece in body])
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()
    assert length == len(body) > 26 * MIB


@each_wire
async def test_the_refusal_of_a_file_is_never_a_passing_failure(wire, model):
    kinds = [
        (Refuses(400, "invalid_request_error", "Could not process image"), "fatal"),
        (Refuses(415), "fatal"),
        (Refuses(422), "fatal"),
        (Refuses(413, "request_too_large"), "overflow"),
        (Refuses(413, "rate_limit_exceeded"), "overflow"),
        (Refuses(429, "rate_limit_exceeded", "Request too large for m on tokens per min"), "overflow"),
        (Refuses(500, "server_error", "image input is not supported by this server"), "fatal"),
        (Refuses(500, "server_error", 'Unsupported content part type: "image_url"'), "fatal"),
        (Refuses(500, "api_error", "failed to process inputs: image: unknown format"), "fatal"),
        (Events({"error": "Could not process image"}), "fatal"),
        (Refuses(503, "overloaded_error", "gpt-image-1 is overloaded"), "transient"),
    ]
    model.script(*(refusal for refusal, _ in kinds))
    assert [(await failure_of(model, wire)).kind for _ in kinds] == [kind for _, kind in kinds]


@each_wire
async def test_a_server_that_hangs_up_twice_on_files_finds_them_too_large(wire, model):
    large = File(bytes(20 * MIB), "application/pdf")  # more than a socket's buffers hold
    model.hang_ups = 3
    assert (await failure_of(model, wire, large)).kind == "overflow"
    assert await sent(model, model.model(wire), user(large)) and not model.hang_ups
    model.hang_ups = 2
    assert (await failure_of(model, wire, "no file")).kind == "transient" and model.hang_ups == 1


async def test_a_response_that_fails_on_an_image_is_not_tried_again(model):
    codes = "invalid_base64_image image_too_large image_too_small image_parse_error image_file_too_large"
    for code in [*codes.split(), "unsupported_image_media_type", "empty_image_file"]:
        model.script(Events({"type": "response.failed", "response": {"error": {"code": code, "message": "no"}}}))
        assert (await failure_of(model, "responses")).kind == "fatal"


@each_wire
async def test_an_error_that_quotes_a_file_loses_the_quotation(wire, model):
    data = encoded(File(png(size=9000), "image/png"))
    quotations = [data, f"data:image/png;base64,{data[:20]}...{data[-20:]}", data.replace("/", "\\/")]
    for quotation in quotations:
        model.script(Refuses(422, message=f"'{quotation}' is not allowed"))
        message = str(await failure_of(model, wire))
        assert message.endswith("[data]' is not allowed.") and data[:8] not in message
    model.script(Events({"error": {"details": data}}))
    assert str(await failure_of(model, wire)).endswith(": [data].")
