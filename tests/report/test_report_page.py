"""The HTML report in headless Chromium."""

import csv
import json
import shutil

import pytest
from markdown_it import MarkdownIt
from support.reported import published, write_everything, write_text_everywhere

sync_api = pytest.importorskip("playwright.sync_api")

MARKUP = "=<img src=x onerror=alert(1)>\"'</title></script><i id=planted>{{ 1 }} &amp;"


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return published(write_everything(tmp_path_factory.mktemp("results")))


@pytest.fixture
def visit(browser):
    """Opens a file with no network. Any error, or any request for another file, fails the test."""
    troubles, pages = [], []

    def open_page(path, **options):
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(10_000)
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda r: r.is_navigation_request() or troubles.append(r.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert troubles == []


def section(page, title):
    return page.locator("details", has=page.get_by_role("heading", name=title))


def column(table, name):
    place = table.locator("th").all_text_contents().index(name) + 1
    return table.locator(f"tbody tr:visible td:nth-child({place})").all_text_contents()


def saved(page, table, kind):
    with page.expect_download() as waiting:
        table.get_by_role("button", name=kind, exact=True).click()
    return waiting.value.suggested_filename, waiting.value.path().read_text("utf-8-sig")


def test_the_index_leads_to_a_page_that_opens_with_the_answer_and_has_every_plot(visit, folder):
    page = visit(folder.parent / "index.html")
    page.get_by_role("link", name="Some CPU").click()
    page.wait_for_url("**/report.html")

    sync_api.expect(page.get_by_text("Deploy the tuned plan at batch 8")).to_be_in_viewport()
    assert page.locator("figure:visible h4").all_text_contents() == [
        "Latency against throughput",
        "Roofline",
        "Where the time goes, by phase",
        "Where the time goes, by boundary: batch 8, tf32",
        "Samples of the whole model: batch 8, tf32",
        "History: batch 8, tf32",
    ]
    bars = page.locator("figure:visible", has_text="by boundary").locator(".bar")
    wide, narrow = bars.evaluate_all("bars => bars.map(bar => bar.getTotalLength())")
    assert wide / narrow == pytest.approx(3, rel=0.02)

    page.get_by_label("Show").select_option("batch 1, fp32")
    assert page.locator(".case figure:visible h4").all_text_contents() == [
        "Where the time goes, by boundary: batch 1, fp32",
        "Samples of the whole model: batch 1, fp32",
    ]


def test_a_table_sorts_by_value_filters_and_exports_what_it_shows(visit, folder):
    page = visit(folder / "report.html")
    table = section(page, "Candidates of tiny")
    table.get_by_role("button", name="median ms").click()
    rising = column(table, "median ms")
    assert rising == sorted(rising, key=float) != sorted(rising)
    table.get_by_role("button", name="median ms").click()
    assert column(table, "median ms") == rising[::-1]

    table.get_by_role("searchbox").fill("PLAN 1")
    assert column(table, "candidate") == ["default", "tuned"]
    name, content = saved(page, table, "JSON")
    assert name == "some-cpu-candidates-of-tiny.json"
    assert [(row["median ms"], row["pick"]) for row in json.loads(content)] == [(2, None), (1, "*")]


def test_markdown_and_html_hold_the_same_tables(visit, folder, tmp_path):
    for page, twin in (
        (folder / "report.html", "report.md"),
        (folder.parent / "index.html", "RESULTS.md"),
    ):
        rendered = MarkdownIt().enable("table").render(page.with_name(twin).read_text())
        (tmp_path / "twin.html").write_text(f'<meta charset="utf-8">{rendered}')
        ours = visit(page).locator("th, td").all_text_contents()
        # The first table of the twin is the answer, which the page shows as a card.
        theirs = visit(tmp_path / "twin.html").locator("table:not(:first-of-type) :is(th, td)")
        assert ours == theirs.all_text_contents() != []


def test_it_follows_the_colour_scheme_and_fits_a_phone(visit, folder):
    page = visit(folder / "report.html", viewport={"width": 380, "height": 700})
    brightness = """body => ["backgroundColor", "color"].map(
        name => Number(getComputedStyle(body)[name].match(/\\d+/)[0]))"""
    paper, ink = page.locator("body").evaluate(brightness)
    assert paper > ink + 150
    page.emulate_media(color_scheme="dark")
    paper, ink = page.locator("body").evaluate(brightness)
    assert ink > paper + 150
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_text_stays_text_in_the_page_and_in_its_downloads(visit, tmp_path):
    folder = published(write_text_everywhere(tmp_path, MARKUP))
    for path in (tmp_path / "index.html", folder / "report.html"):
        page = visit(path)
        assert page.locator("img, #planted").count() == 0
        assert page.locator("script").count() == 1
        assert MARKUP in page.locator("article h3").text_content()
    assert page.title() == f"Some CPU ({MARKUP}) · tunebench"
    assert column(section(page, "Ties"), "why") == [MARKUP]

    name, content = saved(page, section(page, "Candidates of"), "CSV")
    assert name.removesuffix(".csv").replace("-", "").isalnum()
    assert next(csv.DictReader(content.splitlines()))["boundary"] == f"'{MARKUP}"
