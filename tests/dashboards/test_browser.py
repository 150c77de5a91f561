"""Tests that need a real browser. They share one dashboard server and one browser."""

import re
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import requests
from tenacity import retry, stop_after_delay, wait_fixed

from fakedet.reporting.report import write_report
from tests.dashboards.pages import EXPECTED_TEXT
from tests.logged_runs import MARKUP, get_shared_store, set_tracking_uri

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

FIND_LAYOUT_ERRORS_JS = """isDarkTheme => {
    const errors = [], viewportWidth = document.documentElement.clientWidth;
    for (const element of document.querySelectorAll(".fd *, [data-testid=stText]")) {
        const box = element.getBoundingClientRect(), text = element.textContent.trim();
        if (!box.width) continue;
        if (box.right > viewportWidth + 1 && !element.parentElement.closest(".fd-scroll"))
            errors.push(`overflow: ${text}`);
        if (element.matches("td:not(.fd-number)") && /\\S{12}/.test(text) && box.width < 90)
            errors.push(`too narrow: ${text}`);
        if (element.matches("h3, td")) {
            const isLightText = parseInt(getComputedStyle(element).color.slice(4)) > 128;
            if (isLightText != isDarkTheme) errors.push(`low contrast: ${text}`);
        }
    }
    return errors;
}"""


@retry(stop=stop_after_delay(120), wait=wait_fixed(0.1))
def wait_for_server(address):
    socket.create_connection(address).close()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The dashboard's URL and process, a browser, and a report, all for the shared store."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
    with pytest.MonkeyPatch.context() as monkeypatch, playwright.sync_playwright() as driver:
        set_tracking_uri(monkeypatch, get_shared_store(tmp_path_factory.getbasetemp()).uri)
        monkeypatch.setenv("FAKEDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        server = subprocess.Popen([sys.executable, "-m", "fakedet", "dashboard", f"--port={port}"])
        try:
            report_path = write_report(tmp_path_factory.mktemp("report"))
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            wait_for_server((host, port))
            yield SimpleNamespace(
                url=f"http://{host}:{port}", server=server, browser=browser, report_path=report_path
            )
        finally:
            server.terminate()
            assert server.wait(60) == 0


@pytest.fixture
def page(site):
    with site.browser.new_page(viewport={"width": 1280, "height": 720}) as page:
        page.set_default_timeout(120_000)
        yield page


def wait_for_text(page, text):
    """Wait until `page` shows `text` and the Streamlit script has finished."""
    page.get_by_text(text).first.wait_for(state="attached")
    page.wait_for_selector("[data-test-script-state=notRunning]")


@retry(stop=stop_after_delay(120), reraise=True)
def select_option(page, label, option):
    """Select `option` in the widget `label`. A scroll that ends late closes its menu again."""
    page.get_by_role("combobox", name=label).click()
    page.get_by_role("option", name=option).click(timeout=5_000)


def navigate_to(page, name):
    page.get_by_role("link", name=name.title(), exact=True).click()
    page.get_by_role("heading", name=name.title(), exact=True).wait_for()
    wait_for_text(page, EXPECTED_TEXT[name])


def find_layout_errors(page, theme):
    return page.evaluate(FIND_LAYOUT_ERRORS_JS, theme == "dark")


def extract_letters(text):
    return re.sub("[^A-Za-z]", "", text)


def test_pages_fit_a_phone_escape_text_and_make_no_external_requests(site, page):
    connections = psutil.Process(site.server.pid).net_connections()
    listeners = [connection for connection in connections if connection.status == "LISTEN"]
    assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}
    external_urls = []

    def block_request(route):
        external_urls.append(route.request.url)
        route.abort()

    page.route(re.compile(f"^(?!{re.escape(site.url)})"), block_request)
    page.set_viewport_size({"width": 390, "height": 720})
    page.emulate_media(color_scheme="dark")
    page.goto(site.url)
    wait_for_text(page, EXPECTED_TEXT["leaderboard"])
    for name in EXPECTED_TEXT:
        navigate_to(page, name)
        page.wait_for_function("[...document.images].every(image => image.naturalWidth)")
        assert page.locator("#planted, a[href$=b], strong, .katex").count() == 0
        assert page.get_by_test_id("stAlert").count() == 0
        assert page.get_by_test_id("stException").count() == 0
        assert find_layout_errors(page, "dark") == [], name
    assert external_urls == []


def test_filters_persist_across_pages_and_reloads_and_apply_to_downloads(site, page):
    page.goto(f"{site.url}/leaderboard?metric=accuracy")
    wait_for_text(page, "Ranking by accuracy")
    assert page.get_by_text("Page not found").count() == 0
    page.get_by_text("Paper's curves").click()
    page.wait_for_url(re.compile("paper=on"))
    wait_for_text(page, "The grey curves")
    page.locator(".mark-symbol.role-mark path").first.hover(force=True)
    page.locator("#vg-tooltip-element", has_text="CornerDetector").wait_for()
    select_option(page, "Models", "CornerDetector")
    page.wait_for_url(re.compile("model=cornerdetector"))
    page.keyboard.press("Escape")
    wait_for_text(page, "Ranking by accuracy")
    navigate_to(page, "evidence")
    with page.expect_download() as download:
        page.get_by_role("button", name="by_generator.csv").click()
    table = pd.read_csv(download.value.path(), keep_default_na=False)
    assert set(table["model"]) == {"CornerDetector", "CornerDetector (shuffled labels)"}
    assert set(table["generator"]) == {"", f"'{MARKUP}"}
    page.reload()
    wait_for_text(page, EXPECTED_TEXT["evidence"])
    page.get_by_role("link", name="Leaderboard").click()
    wait_for_text(page, "Ranking by accuracy")
    assert page.get_by_text("The grey curves").count() == 1
    assert page.get_by_text("VerboseDetector").count() == 0


def test_rows_that_are_ticked_after_sorting_are_compared(site, page):
    page.goto(f"{site.url}/leaderboard")
    table = page.locator("[class*=st-key-table_ranking] .dvn-scroller")

    def click_cell(x, row_index):
        position = {"x": x, "y": 18 + 35 * (row_index + 1)}
        table.hover(position=position)
        table.click(position=position, delay=50)

    click_cell(110, -1)  # The header of the score, which sorts the two lowest to the top.
    click_cell(16, 0)
    click_cell(16, 1)
    page.locator("a[href*=shuffled]", has_text="Compare").click()
    wait_for_text(page, "neither is better")
    assert page.locator("button[aria-label='Download as CSV']:visible").count() == 0


def test_single_click_opens_an_image_with_its_explanations(site, page):
    # Streamlit loads these two modules lazily, which on a busy machine is after the first paint.
    button_routes, html_routes = [], []
    page.route(re.compile(r"/Button\.[^/]+\.js"), lambda route: button_routes.append(route))
    page.route(re.compile(r"/Html\.[^/]+\.js"), lambda route: html_routes.append(route))
    page.goto(f"{site.url}/images")
    wait_for_text(page, "explained")
    card = page.locator("[class*=st-key-card_]", has_text="explained").first
    dialog = page.get_by_role("dialog")

    def check_and_dismiss_dialog():
        dialog.get_by_text("Occlusion of").wait_for()
        page.wait_for_url(re.compile("open="))
        wait_for_text(page, "Occlusion of")
        page.wait_for_function("document.querySelector('[role=dialog] img')?.width > 448")
        page.keyboard.press("Escape")

    assert card.is_hidden()
    (button_route,) = button_routes
    button_route.continue_()
    card.click(position={"x": 60, "y": 60})  # On the image.
    page.wait_for_url(re.compile("open="))
    (html_route,) = html_routes
    html_route.continue_()
    check_and_dismiss_dialog()
    card.click()  # The same image, without waiting for the server to handle the dismissal.
    check_and_dismiss_dialog()
    page.wait_for_url(lambda url: "open=" not in url)


def test_cached_document_is_replaced_by_one_with_the_stylesheet(site):
    entity_tag = requests.get(f"{site.url}/index.html").headers["ETag"]
    response = requests.get(site.url, headers={"If-None-Match": entity_tag})
    assert "st-key-card_" in response.text


def test_report_fits_a_narrow_viewport(site, page):
    page.set_viewport_size({"width": 390, "height": 720})
    page.emulate_media(color_scheme="dark")
    page.goto(site.report_path.as_uri())
    assert find_layout_errors(page, "dark") == []
    right_edges = page.locator("td[data-label=Conclusion]").evaluate_all(
        "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= 390


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext on PATH")
def test_printed_report_fits_the_page_and_has_no_orphaned_headings(site, page, tmp_path):
    # A4 is narrower than Letter.
    page.set_viewport_size({"width": int((210 - 24) / 25.4 * 96), "height": 720})
    page.emulate_media(media="print")
    page.goto(site.report_path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    pdf_path = tmp_path / "report.pdf"
    page.pdf(path=pdf_path, format="A4")
    pdf_text = subprocess.check_output(["pdftotext", "-raw", pdf_path, "-"], text=True)
    headings = tuple(map(extract_letters, page.locator("h2, .fd-heading").all_inner_texts()))
    page_texts = [extract_letters(text) for text in pdf_text.split("\f")]
    assert len(page_texts) > 5
    contents_index = next(index for index, text in enumerate(page_texts) if "Dataaudit" in text)
    body_texts = page_texts[contents_index + 1 :]
    assert [text[-80:] for text in body_texts if text.endswith(headings)] == []
