"""The console in a real browser."""

import re
import subprocess
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from perdure import Agent, BlockingRuntime
from perdure.testing import Call, ScriptedModel

from support import thinker
from support.client import PNG, TOKEN, upload
from support.model_server import Events, delta
from support.programs import program, until

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the session, since Playwright's loop must be gone before any async test runs."""
    chromium = program("chromium", "apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a path in a new tab."""

    def open_tab(server, path):
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.goto(f"{server.url}{path}#token={TOKEN}")
        return page

    errors = []
    with browser.new_context() as context:
        yield open_tab
    assert not errors


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def shows(page, status):
    expect(page.locator(".head .badge")).to_have_text(status)


def in_halves(model, first="One 🙂 汉字", second=" and two."):
    model.script(Events(delta(content=first), go_on := threading.Event(), delta(content=second), delta("stop")))
    return go_on


def test_the_state_machine():
    """Every test that the file declares is reported as passed. TAP puts SKIP or TODO after the name of any other."""
    file = Path(__file__).with_name("machine.test.js")
    declared = re.findall(r'\btest(?:\.\w+)?\(\s*"(.+?)",', file.read_text())
    command = [program("node", "install Node.js"), "--test", "--test-reporter=tap", file]
    done = subprocess.run(command, capture_output=True, text=True)
    reported = re.findall(r"^ *(ok|not ok) \d+ - (.*)$", done.stdout, re.MULTILINE)
    assert declared and reported == [("ok", name) for name in declared], done.stdout[:3000]
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


def test_start_a_task_approve_its_plan_in_the_inbox_and_watch_it_finish(perdure, visit):
    perdure.model.script(
        Call("propose_plan", goal="Settle", steps=["Pay it"]), Call("pay", invoice="1"), "ok", "**Paid**"
    )
    page = visit(server := perdure.serve(), "/new")
    inbox = visit(server, "/")
    expect(inbox.get_by_text("Nothing needs you")).to_be_visible()
    page.get_by_label("Mode").select_option("plan")
    page.get_by_role("textbox").fill("Settle up")
    page.keyboard.press("Control+Enter")
    expect(inbox.locator(".request")).to_contain_text("1. Pay it")
    press(inbox, "Approve")
    shows(page, "Completed")
    expect(page.locator(".markdown strong")).to_have_text("Paid")
    expect(page.locator("aside")).to_contain_text("1 of 1 done")
    assert perdure.ledger() == ["pay 1"]


def test_a_reload_in_mid_reply_gives_the_exact_text(perdure, visit):
    go_on, server = in_halves(perdure.model), perdure.serve()
    page = visit(server, f"/tasks/{server.client.submit()[:6]}")
    expect(page.locator(".draft")).to_have_text("One 🙂 汉字")
    page.reload()
    expect(page.locator(".draft")).to_have_text("One 🙂 汉字")
    go_on.set()
    shows(page, "Completed")
    expect(page.locator(".model :is(.markdown, .text), .draft .text")).to_have_text(["One 🙂 汉字 and two."])


def test_reasoning_is_shown_as_text_apart_from_the_answer_and_stays_folded(perdure, visit):
    thinker.install(
        perdure, ["think", "<b>Hm</b> 🙂"], ["wait", "1"], ["think", ", so"], ["say", "Yes."], ["wait", "2"]
    )
    server = perdure.serve()
    page = visit(server, f"/tasks/{server.client.submit()}")
    expect(thought := page.locator(".thinking .text")).to_have_text("<b>Hm</b> 🙂")
    page.reload()
    expect(thought).to_have_text("<b>Hm</b> 🙂")
    expect(thought).to_be_visible()
    expect(page.locator(".draft")).to_have_text("")
    page.get_by_text("Thinking").click()
    (perdure.folder / "1").touch()
    expect(page.locator(".draft")).to_have_text("Yes.")
    expect(thought).to_have_text("<b>Hm</b> 🙂, so")
    expect(thought).to_be_hidden()
    (perdure.folder / "2").touch()
    shows(page, "Completed")
    expect(page.locator(".thinking")).to_be_hidden()
    expect(page.locator(".markdown")).to_have_text("Yes.")


def test_a_task_that_finishes_while_the_page_is_offline(perdure, visit):
    go_on, server = in_halves(perdure.model), perdure.serve()
    page = visit(server, f"/tasks/{(task := server.client.submit())}")
    expect(page.locator(".draft")).to_contain_text("One")
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    go_on.set()
    perdure.reaches(task, "COMPLETED")
    shows(page, "Running")
    page.context.set_offline(False)
    shows(page, "Completed")
    expect(page.locator(".markdown")).to_have_text("One 🙂 汉字 and two.")


def test_a_server_that_restarts_in_mid_stream(perdure, visit):
    in_halves(perdure.model)
    page = visit(server := perdure.serve(), f"/tasks/{server.client.submit()}")
    expect(page.locator(".draft")).to_contain_text("One")
    server.kill(), server.wait()
    in_halves(perdure.model, "Anew")
    perdure.serve(port=server.port)
    expect(page.locator(".draft")).to_have_text("Anew")
    expect(page.locator(".mark")).to_contain_text("worker was lost")


@pytest.mark.parametrize("arrives", [True, False])
def test_a_cancel_whose_acknowledgement_is_lost(perdure, visit, arrives):
    in_halves(perdure.model)
    page = visit(server := perdure.serve(), f"/tasks/{server.client.submit()}")
    expect(page.locator(".draft")).to_contain_text("One")
    page.route("**/cancel", lambda route: (arrives and route.fetch(), route.abort()))
    press(page, "Stop")
    expect(page.locator(".talk")).to_contain_text("InterruptedOne" if arrives else "did not reach the server")
    shows(page, "Cancelled" if arrives else "Running")


def test_cancel_timeout_is_not_shown_as_stopped(perdure, visit):
    perdure.model.script(Call("pay", invoice="1"))
    with perdure.holding():
        page = visit(server := perdure.serve(), f"/tasks/{server.client.submit()}")
        until(perdure.ledger)
        press(page, "Stop")
        expect(page.locator(".notice")).to_contain_text("has not stopped yet")
        shows(page, "Stopping")
    shows(page, "Cancelled")
    expect(page.locator(".call .badge")).to_have_text("Succeeded")


def test_a_message_shows_as_queued_until_the_log_consumes_it(perdure, visit):
    go_on, server = in_halves(perdure.model), perdure.serve()
    page = visit(server, f"/tasks/{server.client.submit()}")
    page.get_by_label("Message").fill("And then?")
    press(page, "Send")
    expect(page.locator(".queued")).to_contain_text("And then?")
    go_on.set()
    shows(page, "Completed")
    expect(page.locator(".user .text")).to_have_text(["go", "And then?"])


def test_of_two_tabs_one_decides_and_the_other_is_told(perdure, visit):
    perdure.model.script(Call("deploy", target="prod"), "done")
    one = visit(server := perdure.serve(), path := f"/tasks/{server.client.submit()}")
    other, held = visit(server, path), []
    other.route("**/requests/*", lambda route: held.append(route))
    press(other, "Reject")
    press(one, "Approve")
    shows(other, "Completed")
    held[0].continue_()
    expect(other.locator(".toast")).to_contain_text("approved by admin")
    assert perdure.ledger() == ["deploy prod"]


def test_markup_stays_text_and_loads_nothing(perdure, visit):
    server = perdure.serve()
    trick = f'<img src=x onerror="x.y"> ![a]({server.url}/seen.png) [b](javascript:x.y)'
    perdure.model.script([trick, Call("echo", text=trick)], Call("deploy", target=trick))
    page = visit(server, f"/tasks/{server.client.submit(trick)}")
    for place in (".arguments", ".markdown", ".output >> nth=0", ".user"):
        expect(page.locator(place)).to_contain_text("<img src=x")
    assert page.locator("main img, main a[href^=javascript]").count() == 0


def test_a_task_of_10000_events_opens_on_its_latest_and_pages_back(perdure, visit):
    async def echo(text: int) -> int:
        return text

    model = ScriptedModel([*(Call("echo", text=number) for number in range(3333)), "The end"])
    agent = Agent("agent", model=model, tools=[echo], max_iterations=9999)
    with BlockingRuntime([agent], db=perdure.env["PERDURE_DB"]) as runtime:
        task = runtime.submit(agent, "go").wait()
    page = visit(perdure.serve(), f"/tasks/{task['id']}")
    expect(page.get_by_text("The end")).to_be_in_viewport()
    count = page.locator(".call").count()
    assert task["seq"] > 10_000 and 0 < count <= 100
    press(page, "Show earlier")
    expect(page.locator(".call")).to_have_count(count + 100)


def test_a_chain_is_one_conversation_and_any_turn_can_be_forked(perdure, visit):
    perdure.model.script(Call("pay", invoice="1"), "Paid.", "Welcome.", "Forked.")
    page = visit(server := perdure.serve(), f"/tasks/{server.client.submit()}")
    shows(page, "Completed")
    page.get_by_label("Message").fill("Thanks")
    press(page, "Send")
    expect(page.locator(".user .text, .markdown")).to_have_text(["go", "Paid.", "Thanks", "Welcome."])
    page.locator(".fork").first.click()
    page.get_by_label("New prompt").fill("Otherwise")
    press(page.locator("dialog"), "Fork")
    expect(page.locator(".user .text, .markdown")).to_have_text(["go", "Otherwise", "Forked."])
    expect(page.locator(".call .badge")).to_have_text("Succeeded")
    assert perdure.ledger() == ["pay 1"]


def test_signing_in_and_the_list_s_filters(perdure, visit):
    page = visit(server := perdure.serve("--no-worker"), "/tasks")
    press(page, "Sign out")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No tasks yet")).to_be_visible()
    perdure.submit("apples"), perdure("cancel", perdure.submit("pears"))
    expect(page.locator(".task .badge")).to_have_text(["Cancelled", "Queued"])
    page.get_by_label("Search").fill("APP")
    expect(page.locator(".task .title")).to_have_text(["apples"])
    page.get_by_label("Cancelled").check()
    page.reload()
    expect(page.get_by_text("No task matches")).to_be_visible()
    expect(visit(server, "/tasks/nothing").get_by_text("no such task")).to_be_visible()


def test_a_task_shows_its_files_thread_context_wait_and_typed_result_as_text(perdure, visit):
    perdure.settings(is_typed=True)
    perdure.model.script(Call("transfer", order="<b>7"), "no JSON", '{"<b>cents": 64}', "{}")
    client = (server := perdure.serve()).client
    files = [upload("photo.png", "image/png", PNG), upload("<b>page.html", "text/html", b"<b>hello")]
    first = client.submit("It came broken", thread="<b>t", context={"shop": "<b>north"}, files=files)
    page, queued = visit(server, f"/tasks/{first}"), visit(server, f"/tasks/{client.submit(thread='<b>t')}")
    expect(queued.locator("aside")).to_contain_text(f"Task {first} of its thread")
    for text in ("<b>t", '"shop": "<b>north"', "The signal bank:<b>7", "<b>page.html"):
        expect(page.locator("aside")).to_contain_text(text)
    expect(page.locator(".files img")).to_have_js_property("naturalWidth", 1)
    with page.expect_download() as download:
        page.get_by_role("link", name="page.html").click()
    assert download.value.path().read_bytes() == b"<b>hello" and not page.locator("aside b").count()
    client.post("/v1/signals", json={"name": "bank:<b>7"})
    expect(page.locator(".message > pre")).to_contain_text('"<b>cents": 64')
    expect(page.get_by_text("did not fit the output type")).to_be_visible()
    expect(page.locator("aside")).not_to_contain_text("Waits for")
    shows(queued, "Completed")
    expect(queued.locator(".talk")).to_contain_text("It came broken")
    queued.reload()
    expect(queued.locator(".talk")).to_contain_text("It came broken")
