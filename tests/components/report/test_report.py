"""The HTML report of the demo's run."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from facetrec.components.evaluate.legend import MODEL_DESCRIPTIONS, TASK_DESCRIPTIONS
from facetrec.components.report.report import render_report
from facetrec.store.results import RunResult

UNTRUSTED_MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


def test_page_is_self_contained_escaped_and_responsive(shop, tmp_path):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    results = [RunResult.load(shop.layout, model) for model in ("maint", "mamf")]
    example = results[0].evaluation.examples[0]
    example["user"] = UNTRUSTED_MARKUP
    example["recommendations"][0]["title"] = UNTRUSTED_MARKUP
    example["heat"]["columns"][0] = UNTRUSTED_MARKUP
    page_file = tmp_path / "report.html"
    page_file.write_text(render_report("shop", results), encoding="utf-8")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_file.as_uri())
        assert [url for url in requested_urls if not url.startswith("data:")] == [page_file.as_uri()]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5

        page_text = page.inner_text("body")
        assert page_text.split("\n")[2].startswith("MAINT: pushed.")
        assert page_text.count(UNTRUSTED_MARKUP) == 3
        assert example["recommendations"][0]["reason"] in page_text
        assert TASK_DESCRIPTIONS["discovery"] in page_text
        assert MODEL_DESCRIPTIONS["cart first"] in page_text
        assert "more than 2% worse than any of them" in page.inner_text("#gate-rule")
        assert page.get_by_role("table", name="Attention weights").count() == 2  # each model's expanded example
        metric = results[0].evaluation.figures[0]
        assert f"{metric.value:.3f} {metric.low:.3f}–{metric.high:.3f}" in page.inner_text("table")

        assert not page.get_by_text("tail item").first.is_visible()
        page.get_by_text("by slice").first.click()
        assert page.get_by_text("tail item").first.is_visible()

        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_page_has_no_cart_baseline_for_a_log_without_carts(shop):
    result = RunResult.load(shop.layout, "maint")
    result.reason = ""
    del result.data.kinds["cart"]
    html = render_report("shop", [result])
    assert "cart first" not in html
    assert "recent items" in html
