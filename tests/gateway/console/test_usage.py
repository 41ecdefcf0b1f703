"""The operator's page of usage, and owners' limits."""

import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from support.provider import say
from tercet.actors.storage import usage
from tercet.schema.messages import Usage

ON_BOTH_SCREENS = True


def open_usage(console):
    console.open()
    console.panel("Sessions")
    console.page.get_by_role("link", name="Usage").click()


def test_usage_is_charted_by_day_model_and_owner(console, screen):
    page, owner, today = console.page, f"<i>{screen}</i>", datetime.now(UTC).date()
    # No request can be made on an earlier day.
    with closing(sqlite3.connect(console.server.data / "tercet.sqlite3", timeout=30)) as sql, sql:
        sql.execute("DELETE FROM daily_usage")
        for days_ago in range(1, 21):
            charges = [(owner, "large", Usage(1000 * days_ago, 0), 2), (owner, "small", Usage(500, 0), 1)]
            charges += [(f"owner-{number}", "small", Usage(100, 0), 1) for number in range(days_ago % 8)]
            usage.add(sql, charges, str(today - timedelta(days_ago)), "")
    open_usage(console)
    total, legend = page.locator("#usage-total"), page.locator(".legend tbody tr")
    expect(total).to_have_text("A cost of 126 in 30 days")
    expect(legend).to_have_text(["small286", "large240"])
    page.get_by_label("Split by").press("ArrowDown")
    expect(legend.first).to_have_text(f"{owner}360")
    expect(legend.last).to_contain_text("3 other owners")
    console.look("usage")

    page.get_by_role("button", name=owner, exact=True).click()
    expect(total).to_have_text(f"A cost of 60 in 30 days, for {owner}")
    page.get_by_label("Measure").press("ArrowDown")
    page.get_by_label("Period").first.press("ArrowUp")
    expect(total).to_have_text(f"24,000 tokens in 7 days, for {owner}")
    page.locator(".day").first.click()
    expect(legend.locator("td")).to_have_text(["6,500", "24,000"])
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuetext", re.compile(": 5,500$"))


def test_the_operator_sets_an_owners_limits_and_a_user_sees_no_usage(console, screen):
    page, owner = console.page, f"limited-{screen}"
    id = console.start(say("hello"), owner=owner)
    console.rpc("session.wait", session_id=id)
    open_usage(console)
    console.type(page.get_by_role("searchbox", name="Owner"), f"{owner}\n")
    row = page.locator("#owners > li")
    expect(row).to_contain_text([owner])
    expect(row).to_have_count(1)
    expect(row).to_contain_text("This month: 15 tokens, 1 step. No limits.")
    console.button(f"Change the limits of {owner}").click()
    dialog = page.get_by_role("dialog")
    console.type(dialog.get_by_label("Steps"), "4")
    console.type(dialog.get_by_label("Prompts a minute"), "10")
    console.type(dialog.get_by_label("Cost"), "1e20\n")
    expect(dialog.get_by_role("alert")).to_contain_text("Could not save them.")
    console.look("limits-dialog")
    console.type(dialog.get_by_label("Cost"), "2.50\n")
    expect(row).to_contain_text("Budget of steps: 1 of 4")
    [account] = console.rpc("owner.list", owner=owner)["owners"]
    assert account["limits"] == {"budget": {"cost": "2.5", "steps": 4}, "per": "month", "prompts_per_minute": 10}
    row.scroll_into_view_if_needed()
    console.look("limits")
    console.button(f"Change the limits of {owner}").click()
    console.button("Use the default").click()
    expect(row).to_contain_text("No limits.")

    console.panel("Sessions")
    console.button("Sign out").click()
    console.type(page.get_by_label("Token", exact=True), "wrong\n")
    expect(page.locator("#signin-error")).not_to_be_empty()
    console.look("sign-in")
    console.type(page.get_by_label("Token", exact=True), console.rpc("token.create", user=owner)["token"] + "\n")
    expect(page.locator("#user")).to_have_text(owner)
    page.goto(f"{console.server.http_url}/#/usage")
    expect(page.locator("#usage-page")).to_have_text("Only the operator can see usage.", use_inner_text=True)
    console.panel("Sessions")
    expect(page.get_by_role("link", name="Usage")).to_have_count(0)
