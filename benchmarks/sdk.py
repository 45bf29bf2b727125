"""The CPU that a request costs through the real `openai` SDK, as the history grows. The server is another process."""

import asyncio
import multiprocessing
import time
from statistics import median

import openai

from benchmarks.stores import table
from perdure.core.messages import ModelRequest, ToolCall, ToolResult, Turn, UserMessage
from perdure.models import OpenAIChat
from perdure.ports import Content

from support.model_server import KEY, ModelServer


def serve(urls):
    server = ModelServer()
    server.is_strict = False
    server.answer = lambda request: server.requests.clear() or "done"
    urls.put(server.url)
    server.closing.wait(600)


async def cpu_ms(request):
    taken = []
    for _ in range(100):
        started = time.process_time()
        await request()
        taken.append(time.process_time() - started)
    return f"{median(taken) * 1000:.1f}"


async def measure(url, count):
    turns = [Turn("", (ToolCall(f"c{n}", "act", "{}"),), (ToolResult(Content("x" * 1000)),)) for n in range(count // 2)]
    request, plain = (
        ModelRequest("t", None, 0, "", [UserMessage(Content("go")), *turns]),
        [{"role": "user", "content": "go"}],
    )
    for number in range(count // 2):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "act", "arguments": "{}"}}
        plain += [{"role": "assistant", "tool_calls": [call]}]
        plain += [{"role": "tool", "tool_call_id": call["id"], "content": "x" * 1000}]

    async def usual():
        async for _ in await client.chat.completions.create(model="m", messages=plain, stream=True):
            pass

    model = OpenAIChat("m", base_url=url, api_key=KEY)
    async with openai.AsyncOpenAI(base_url=url, api_key=KEY) as client:
        row = [f"{count} messages", await cpu_ms(lambda: model.reply(request, len)), await cpu_ms(usual)]
    await model.aclose()
    return row


def main():
    context = multiprocessing.get_context("spawn")
    (server := context.Process(target=serve, args=(urls := context.Queue(),), daemon=True)).start()
    url = urls.get()
    rows = [asyncio.run(measure(url, count)) for count in (10, 400)]
    server.kill()
    table(["ms of CPU a request", "Perdure, through the SDK", "The SDK's `create` alone"], rows)
