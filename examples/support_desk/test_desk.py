"""The desk's tests need no key and no server, and days pass in no time."""

import os

import pytest

from perdure import Agent, File
from perdure.testing import SimulatedRuntime, drill

os.environ.pop("PERDURE_MODEL", None)  # before the desk reads it

import desk


def reset():
    desk.BANK.clear(), desk.OUTBOX.clear(), desk.script.requests.clear()


@pytest.fixture
def runtime():
    reset()
    with SimulatedRuntime([desk.support, desk.aftercare]) as runtime:
        yield runtime


def complain(runtime, shop="south", user="u2", ticket="1", text="Order 7 came broken."):
    task = desk.on_message(runtime, shop, user, ticket, text, desk.PHOTO)
    runtime.idle()
    return task


def pay_out(runtime):
    runtime.idle()
    for reference in list(desk.BANK):
        desk.on_bank_webhook(runtime, {"reference": reference, "status": "paid"})
    runtime.idle()


def test_a_large_refund_waits_for_a_person_and_then_for_the_bank(runtime):
    task = complain(runtime, "north", "u1")
    assert not desk.BANK
    task.approve(), runtime.skip("1d")
    assert task.show()["waits_for"]["kind"] == "signal"
    pay_out(runtime)
    assert task.result() == desk.Resolution(reply="It is refunded.", is_refunded=True)
    assert list(desk.BANK.values()) == [("north", "7", 6400)]


def test_the_model_is_given_the_shop_the_photo_and_the_ticket_so_far(runtime):
    complain(runtime)
    later = complain(runtime, text="Any news?")
    assert later.show()["status"] == "PENDING"
    pay_out(runtime)
    first, last = desk.script.requests[0], desk.script.requests[-1]
    assert "the shop south" in first.instructions
    assert File(desk.PHOTO.read_bytes(), "image/png", "photo.png") in first.messages[0].content.parts
    assert "came broken" in last.messages[0].text
    assert [it["text"] for it in later.messages() if it["role"] == "user"] == ["Order 7 came broken.", "Any news?"]


def test_two_tickets_refund_an_order_once_and_another_shop_s_order_is_its_own(runtime):
    tasks = [complain(runtime, ticket="1"), complain(runtime, ticket="2"), complain(runtime, "north", "u1")]
    tasks[2].approve(), pay_out(runtime)
    assert all(task.result().is_refunded for task in tasks)
    assert sorted(desk.BANK.values()) == [("north", "7", 6400), ("south", "7", 900)]


def test_another_customer_s_order_is_not_refunded_even_with_an_approval(runtime):
    complain(runtime, user="u1").approve(), runtime.idle()
    assert not desk.BANK


def test_a_refund_that_the_bank_never_confirms_is_listed_until_it_does(runtime):
    complain(runtime), runtime.skip("3d")
    assert (desk.refunds_to_check(runtime, "south"), desk.refunds_to_check(runtime, "north")) == (["south/1"], [])
    pay_out(runtime)
    assert desk.refunds_to_check(runtime, "south") == [] and len(desk.BANK) == 1


def test_a_worker_that_is_lost_at_any_call_refunds_once_and_waits_for_the_bank():
    for task in drill(desk.support, "Order 7 came broken.", reset, user="u1", context={"shop": "north"}):
        assert len(desk.BANK) == 1 and task["waits_for"]["kind"] == "signal"


def test_an_erased_customer_leaves_no_task_and_gets_no_second_refund(runtime):
    complain(runtime), pay_out(runtime)
    desk.on_account_deleted(runtime, "u2")
    assert not runtime.tasks(user="u2")
    assert complain(runtime).result().is_refunded and len(desk.BANK) == 1


def test_a_closed_ticket_gets_one_mail_now_and_one_in_three_days(runtime):
    desk.on_ticket_closed(runtime, "north", "u1", "7"), desk.on_ticket_closed(runtime, "north", "u1", "7")
    runtime.skip("2d")
    assert desk.OUTBOX == [("u1", "Thank you for writing to us.")]
    runtime.skip("2d")
    assert desk.OUTBOX[1:] == [("u1", "Is there anything else about your teapot?")]


def test_a_task_that_slept_under_the_older_code_goes_on_under_the_newer():
    async def older(ctx):
        await ctx.step(desk.find_order, order=ctx.prompt)
        await ctx.sleep("3d")

    async def deployed(ctx):
        await code(ctx)

    reset()
    with SimulatedRuntime([Agent("aftercare", engine=deployed, tools=[desk.find_order, desk.send_mail])]) as runtime:
        code = older
        desk.on_ticket_closed(runtime, "north", "u1", "7"), runtime.skip("1d")
        code = desk.check_in
        runtime.skip("3d")
    assert desk.OUTBOX == [("u1", "Is there anything else about your teapot?")]
