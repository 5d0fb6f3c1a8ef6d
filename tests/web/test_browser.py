"""The pages in headless Chromium, as a person uses them. `SCREENSHOTS=FOLDER` keeps pictures of them."""

import json
import os
import signal
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import free_port, require
from tests.support.s3 import environment
from tests.support.web import ADMIN, BANK, BROWSER_FLAGS, SHOP, asking, drop, guarded

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    context, faults = browser.new_context(viewport={"width": 1200, "height": 760}), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    context.close()
    assert faults == []


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def heading(page):
    return expect(page.get_by_role("heading", level=1))


def tab_to(page, target):
    expect(target).to_be_attached()
    for _ in range(100):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail("the keyboard cannot reach it")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_link_survives_a_wrong_and_a_right_sign_in(site, page):
    page.goto(f"{site.url}/?grep=order+1007")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not known")
    picture(page, "sign-in")
    page.get_by_label("Token").fill(f" {SHOP} ")
    page.keyboard.press("Enter")
    expect(page.locator(".event mark")).to_have_text("order 1007")
    page.get_by_role("button", name="Sign out").click()
    heading(page).to_have_text("Sign in")


def test_with_only_the_keyboard_a_row_opens_and_its_field_narrows_the_search(site, page):
    sign_in(page, site.url, SHOP)
    expect(page.get_by_label("Text")).to_be_focused()
    picture(page, "start")
    page.keyboard.type("paid")
    page.keyboard.press("Enter")
    heading(page).to_have_text("No record matches")
    expect(page.get_by_text("Records are held from 2026-03-02")).to_be_visible()
    picture(page, "no-results")
    for target, count in [("Search all times", 120), ("Skip to the records", 120)]:
        tab_to(page, page.get_by_role("link", name=target))
        page.keyboard.press("Enter")
        heading(page).to_have_text(f"{count} records")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("link", name="Add http.status to the search"))
    picture(page, "open-row")
    page.keyboard.press("Enter")
    heading(page).to_have_text("3 records")
    expect(page.get_by_label("Field")).to_have_value("http.status=500")


def test_pages_are_in_order_and_a_bar_narrows_the_time(site, page):
    sign_in(page, f"{site.url}/?grep=paid", SHOP)
    for link, numbers in [("Later", range(1050, 1100)), ("Last", range(1100, 1120)), ("First", range(1000, 1050))]:
        page.get_by_role("link", name=link).click()
        expect(page.locator(".event .line")).to_have_text([f"order {number} paid" for number in numbers])
    page.get_by_role("link", name="5 events in the 5s from 2026-03-02 09:00:10").click()
    expect(page.locator(".event .line")).to_have_text([f"order {number} paid" for number in range(1010, 1015)])
    expect(page.get_by_label("Until")).to_have_value("2026-03-02T09:00:14Z")


def test_a_stack_trace_is_one_row(site, page):
    sign_in(page, f"{site.url}/?grep=KeyError", ADMIN)
    heading(page).to_have_text("3 records in 1 event")
    page.locator(".event summary").click()
    expect(page.locator("pre")).to_contain_text('File "pay.py", line 7')
    picture(page, "trace")


def test_download_and_send(site, page):
    sign_in(page, f"{site.url}/?grep=order+100", SHOP)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    wanted = [f"order 100{n} paid" for n in range(10)]
    assert [json.loads(line)["record"]["log"] for line in download.value.path().read_text().splitlines()] == wanted
    page.get_by_role("link", name="Send to the log store").click()
    heading(page).to_have_text("Send 10 records to the log store?")
    picture(page, "send")
    assert site.sink.records == []
    page.get_by_role("button", name="Send").click()
    heading(page).to_have_text("Sent 10 records")
    assert sorted(each["log"] for each in site.sink.records) == wanted


def test_a_narrow_window_needs_no_sideways_scrolling(site, page):
    page.set_viewport_size({"width": 360, "height": 900})
    page.emulate_media(color_scheme="dark")
    sign_in(page, f"{site.url}/?grep=order&grep=paid", ADMIN)
    page.locator(".event summary").first.click()
    picture(page, "narrow-search")
    assert fits(page)
    page.get_by_role("link", name="Savings").click()
    heading(page).to_have_text("Savings")
    picture(page, "narrow-savings")
    assert fits(page)


def test_savings_lead_to_a_teams_records(site, page):
    sign_in(page, f"{site.url}/savings", ADMIN)
    expect(page.get_by_role("heading", level=2)).to_have_count(4)
    expect(page.get_by_role("row", name="121").first).to_contain_text('{"log":')
    page.get_by_role("heading", name="python").click()
    expect(page.get_by_role("row", name="first lines")).to_be_visible()
    picture(page, "savings")
    page.get_by_role("link", name="Search its dropped records").first.click()
    expect(page.get_by_label("Tenant")).to_have_value("shop")


def test_records_stay_text(serve, web, page):
    markup = "</pre></td><script>alert(1)</script><img src=x onerror=alert(1)>\"'{{7*7}}"
    records = [{"log": markup, markup: markup}, {"log": "a\x1b[31m\x00\u202eb"}, {"log": "w" * 30_000}]
    records += [{"log": "x" * 2_000_000}, {"no": {"text": [1, None, {}]}}]
    server = serve(guarded())
    drop(server, "shop-<b>", [(datetime.now(UTC), each) for each in records])
    sign_in(page, f"{web(server.config, *asking(server)).url}/?since=1h", SHOP)
    heading(page).to_have_text("5 records")
    expect(page.locator(".line").nth(0)).to_have_text(markup)
    expect(page.locator(".line").nth(1)).to_have_text(r"a\x1b[31m\x00\u202eb")
    picture(page, "odd-records")
    for row in page.locator(".event summary").all():
        row.click()
    assert fits(page) and len(page.content()) < 300_000 and page.locator("main :is(img, script, b)").count() == 0
    page.get_by_role("link", name="Add log to the search").first.click()
    heading(page).to_have_text("1 record")
    page.get_by_label("Text").fill(markup)
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_text(markup)
    page.get_by_role("link", name="Savings").click()
    expect(page.get_by_role("heading", level=2)).to_have_text("shop-<b>")


def test_a_bucket_that_is_down_is_named_above_the_live_records(site, web, page):
    config = site.config | {"retain": {"dir": "retained", "url": "s3://logs"}}
    sign_in(page, f"{web(config, *asking(site.server), env=environment(free_port())).url}/?grep=vault", BANK)
    heading(page).to_have_text("1 record")
    expect(page.get_by_role("status")).to_contain_text("s3://logs could not be read")
    picture(page, "bucket-down")


def test_a_slow_search_shows_progress_and_then_its_records_or_can_be_cancelled(site, page):
    sign_in(page, site.url, BANK)
    for is_cancelled in (True, False):
        site.server.process.send_signal(signal.SIGSTOP)
        try:
            page.goto(f"{site.url}/?grep=vault")
            expect(page.get_by_role("progressbar")).to_be_visible()
            if is_cancelled:
                picture(page, "progress")
                page.get_by_role("button", name="Cancel").click()
                heading(page).to_have_text("The search was cancelled")
        finally:
            site.server.process.send_signal(signal.SIGCONT)
    heading(page).to_have_text("1 record")
