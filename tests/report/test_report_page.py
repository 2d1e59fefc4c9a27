"""The HTML report in headless Chromium."""

import ast
import csv
import json
import shutil
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from support.doubles.records import JOB, shard, timed
from support.reported import (
    confirmation,
    published,
    write_everything,
    write_gpu,
    write_text_everywhere,
)

from tunebench.store.rows import Row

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
    return published(write_everything(tmp_path_factory.mktemp("project") / "results"))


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


def arguments(page):
    """The source and the keywords of the page's load line."""
    call = ast.parse(page.locator(".load code").text_content()).body[0].value
    return call.args[0].value, {each.arg: each.value.value for each in call.keywords}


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


def test_the_card_leads_with_a_callers_rate_and_its_line_is_copied(visit, folder):
    page = visit(folder / "report.html", permissions=["clipboard-read", "clipboard-write"])
    assert page.locator("article dl > div").all_inner_texts()[:2] == [
        "calls from NumPy\n1,600 items/s\n5.00 ms a batch",
        "device time\n4,000 items/s\n2.00 ms a batch",
    ]
    page.get_by_role("button", name="Copy").click()
    sync_api.expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == (
        'model = tunebench.load("tiny.safetensors", plan="results/some-cpu/tuned/tiny.json", '
        'math="tf32")'
    )


def test_the_line_names_a_results_folder_of_another_name(visit, tmp_path):
    folder = published(write_everything(tmp_path / 'my "$&" run é'))
    for path in (folder / "report.html", folder.parent / "index.html"):
        assert arguments(visit(path))[1]["plan"] == str(folder / "tuned/tiny.json")


def test_the_filter_takes_words_in_any_order_and_is_applied_after_back(visit, folder):
    page = visit(folder / "report.html")
    table = section(page, "Candidates of tiny")
    for words in ("tf32 8 tuned", "tuned  TF32 8"):
        table.get_by_role("searchbox").fill(words)
        assert column(table, "median ms") == ["2.000"]
    page.get_by_role("link", name="All hosts").click()
    page.wait_for_url("**/index.html")
    page.go_back()
    sync_api.expect(table.get_by_role("searchbox")).to_have_value(words)
    sync_api.expect(table.locator("tbody tr:visible")).to_have_count(1)


def test_the_index_lists_the_hosts_and_sets_them_side_by_side_with_marks(visit, tmp_path):
    write_gpu(tmp_path, "a", 1.0, seeded=True)
    store = write_gpu(tmp_path, "b", 1.5, throttled=True)
    skip = Row("model", "plan", status="skipped", reason="the GPU was busy")
    store.add(
        shard(
            [skip], replace(JOB, host="b", backend="plan", batch=8, math="fp16"), outcome="skipped"
        )
    )
    page = visit(published(store).parent / "index.html")

    links = page.locator(".hosts a").evaluate_all("all => all.map(a => a.getAttribute('href'))")
    assert links == ["./a/report.html", "./b/report.html"]
    table = section(page, "Side by side")
    cells = [column(table, f"{host} {what}") for host in "ab" for what in ("ms", "ratio", "note")]
    assert cells == [["1.000"], ["1.00x"], ["seeded"], ["1.500"], ["1.50x"], ["stale, throttled"]]


def test_a_bar_has_its_rows_whole_name_and_a_slower_pick_has_its_reason(visit, tmp_path):
    name, store = "model.encoder.layers.10.attention.output.projection", write_everything(tmp_path)
    job = replace(JOB, batch=8, math="tf32")
    made = confirmation(job, 2.0, name)
    store.add(replace(made, rows=[timed(name, ms=1.49), *made.rows]))
    page = visit(published(store) / "report.html")

    assert page.locator("figure:visible .name").first.text_content() == name
    table = section(page, "Candidates of tiny")
    table.get_by_role("searchbox").fill("slower")
    assert column(table, "boundary") == [name]
    assert column(table, "why") == ["0.7% slower than plain: ties with plain"]


def test_on_a_phone_a_table_scrolls_beside_its_first_column(visit, folder):
    page = visit(folder / "report.html", viewport={"width": 380, "height": 700})
    table = section(page, "Candidates of tiny")
    table.locator(".scroll").evaluate("box => { box.scrollIntoView(); box.scrollLeft = 9999; }")
    cells = table.locator("tbody tr").first.locator("td")
    first, last = cells.first.bounding_box(), cells.last.bounding_box()
    assert 0 <= first["x"] < first["x"] + first["width"] <= last["x"] < 380 - last["width"]
    assert first["height"] < 40  # No cell is squeezed into several lines.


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
        assert arguments(page)[0] == MARKUP
    assert page.title() == f"Some CPU ({MARKUP}) · tunebench"
    assert column(section(page, "Ties"), "why") == [MARKUP]

    name, content = saved(page, section(page, "Candidates of"), "CSV")
    assert name.removesuffix(".csv").replace("-", "").isalnum()
    assert next(csv.DictReader(content.splitlines()))["boundary"] == f"'{MARKUP}"
