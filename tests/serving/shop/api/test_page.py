import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from facetrec.store.io import jsonl
from facetrec.store.state.event_log import EventLog
from tests.support.shop_site import API_KEY, HTML_TITLE

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--disable-quic"])


def create_page(browser, api, device):
    """Return a page that can request only the URLs of `api`."""
    page = browser.new_page(**device)
    page.route("**", lambda route: route.continue_() if route.request.url.startswith(api.url) else route.abort())
    return page


def read_events(site):
    return list(jsonl.read_records(EventLog(site.layout).active_file))


def test_shop_page_and_openapi_page_work_offline_in_a_browser(site, browser):
    with site.load_export().run_api(API_KEY) as api:
        page = create_page(browser, api, DESKTOP)
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(api.url)
        page.get_by_label("API key").fill(API_KEY)
        page.get_by_role("button", name="Use").click()
        expect(page.locator("#history h2")).to_have_text("History of a/b é")

        # A button stores an event, and a title that contains HTML is displayed as text.
        page.get_by_label("User").fill("ann-7f3a")
        page.get_by_role("button", name="Show").click()
        first_row = page.locator("#recommendations li").first
        expect(first_row.locator("a")).to_have_text(HTML_TITLE)
        expect(first_row.locator("button")).to_have_text(["view", "cart", "buy"])
        first_row.get_by_role("button", name="cart").click()
        expect(first_row.locator("small")).to_have_text(f"because you put {HTML_TITLE} in the cart")
        expect(page.locator("#history a").first).to_have_text(HTML_TITLE)
        expect(page.locator("#together a").first).to_have_text("Title i4")
        (event,) = read_events(site)
        assert (event["user"], event["item"], event["behavior"]) == ("ann-7f3a", "i5", "cart")
        assert len(event["recommendation"]) == 32
        assert page.title() == "facetrec shop"
        assert page.locator("img").count() == 0

        # The search finds a title, the fallback is labelled, and the layout fits a phone.
        site.model_server.is_down = True
        page.get_by_label("Item").fill("title I17")
        page.get_by_role("button", name="Open").click()
        expect(page.locator("#selected a")).to_have_text("Title i17")
        expect(page.locator("#similar")).to_contain_text("The model is unavailable or timed out")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

        page.get_by_role("link", name="API reference").click()
        expect(page.get_by_text("/users/{user}/recommendations")).to_be_visible()
        assert [url for url in requested_urls if not url.startswith((api.url, "data:"))] == []


def test_events_go_once_to_the_intended_visitor(site, browser):
    with site.skip_export().run_api() as api:
        page = create_page(browser, api, DESKTOP)
        page.goto(api.url)
        history_heading = page.locator("#history h2")
        first_row = page.locator("#recommendations li").first
        expect(history_heading).to_have_text("History of this anonymous session")
        expect(page.locator("#recommendations")).to_contain_text("This visitor is unknown")

        # The second click of a double click arrives after the list has changed.
        first_row.get_by_role("button", name="buy").click()
        expect(first_row.locator("a")).to_have_text("Title i1")
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

        # The session survives a reload, and a login assigns its events to the user.
        page.reload()
        expect(page.locator("#history a")).to_have_text(["Title i0"])
        page.get_by_label("User").fill("ann")
        page.get_by_role("button", name="Log in").click()
        expect(history_heading).to_have_text("History of ann")
        page.reload()
        expect(history_heading).to_have_text("History of ann")

        # An event goes to the typed user, and is not attributed to a response that another user saw.
        page.get_by_label("User").fill("bob")
        first_row.get_by_role("button", name="cart").click()
        expect(history_heading).to_have_text("History of bob")
        assert (api.get_history("ann"), api.get_history("bob")) == (["i0"], ["i1"])
        assert [bool(event["recommendation"]) for event in read_events(site)] == [True, False]

        page.get_by_role("button", name="Browse anonymously").click()
        expect(page.locator("#history small").first).to_have_text("0 events, latest first")

        page.get_by_label("Item").fill("i99")
        page.get_by_role("button", name="Open").click()
        expect(page.get_by_role("alert")).to_contain_text('No item in the catalogue has the id or title "i99"')
        expect(page.locator("#selected")).to_be_hidden()


def test_phone_shows_the_whole_history_the_tapped_item_and_its_stock(site, browser):
    site.write_config(history_length=2)
    with site.skip_export().run_api() as api:
        events = [
            {"user": "ann", "item": f"i{index}", "behavior": "view", "timestamp": 1700000000 + index}
            for index in range(10, 18)
        ]
        api.call("POST", "/events", events)
        page = create_page(browser, api, PHONE)
        page.goto(api.url)
        expect(page.locator("#history")).to_be_visible()
        page.get_by_label("User").fill("ann")
        page.get_by_role("button", name="Show").tap()
        page.get_by_role("button", name="List all 8").tap()
        expect(page.locator("#history li")).to_have_count(8)

        page.locator("#recommendations").get_by_role("link", name="Title i18").tap()
        selected = page.locator("#selected")
        expect(selected).to_contain_text("i18, in stock")
        expect(selected).to_be_in_viewport(ratio=1)
        selected.get_by_role("button", name="Mark as sold out").tap()
        expect(selected).to_contain_text("i18, sold out")
        expect(selected.get_by_role("button")).to_have_text(["Restock"])
        expect(page.locator("#recommendations a").first).to_have_text("Title i19")
        page.locator("#sold-out").get_by_role("button", name="Restock").tap()
        expect(page.locator("#recommendations a").first).to_have_text("Title i18")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_openapi_example_of_events_is_one_anonymous_view(site):
    with site.skip_export().run_api() as api:
        request_body = api.get("/openapi.json")["paths"]["/events"]["post"]["requestBody"]
        (example,) = request_body["content"]["application/json"]["schema"]["examples"]
        assert api.call("POST", "/events", example)["stored"] == 1
        assert api.call("POST", "/events", example)["duplicates"] == 1
        (event,) = read_events(site)
        assert (event["behavior"], event["session"], bool(event["price"])) == ("view", "example-session", False)
