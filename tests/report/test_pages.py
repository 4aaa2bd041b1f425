"""The written pages in Chromium: on a phone, and printed on A4."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

import lookalike
from lookalike.report.drawing import PLOT_DPI
from lookalike.report.examples import LABEL_POINTS

NAMES = {label: f"Adenocarcinoma of the {label} kind, left lower lobe" for label in ("plain", "ringed", "dotted")}
SMALLEST_LABEL_IN_POINTS = 9


@pytest.fixture(scope="module")
def run(segmented_run, tmp_path_factory):
    run = shutil.copytree(segmented_run, tmp_path_factory.mktemp("pages") / "run")
    lookalike.evaluate(run, class_names=NAMES)
    lookalike.audit(run)
    return run


@pytest.fixture(scope="module")
def page():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 390, "height": 844})


@pytest.mark.parametrize("name", ["report.html", "inspection.html", "audit/audit.html"])
def test_a_page_fits_a_phone_and_its_links_lead_somewhere(name, run, page):
    page.goto((run / name).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    links = page.eval_on_selector_all("a:not([href^='#'])", "links => links.map(link => link.getAttribute('href'))")
    assert [link for link in links if not ((run / name).parent / link).exists()] == []


def test_on_a_phone_labels_can_be_read_and_class_names_stay_in_view(run, page):
    page.goto((run / "report.html").as_uri())
    scales = page.eval_on_selector_all(".plot", "plots => plots.map(plot => plot.width / plot.naturalWidth)")
    assert len(scales) > 10 and min(scales) * SMALLEST_LABEL_IN_POINTS * 130 / 72 > 8.9
    table = page.locator(".scroll", has_text="Predictions for each class")
    assert table.evaluate("box => (box.scrollLeft = 9999, box.scrollLeft)") > 100
    name, last = (table.locator(part).last.bounding_box() for part in ("tbody th", "td"))
    assert name["x"] >= 0 and name["x"] + name["width"] < last["x"] < last["x"] + last["width"] <= 390


def test_in_print_tables_keep_their_columns_and_headings_their_pictures(run, page):
    page.goto((run / "report.html").as_uri())
    sheets = PdfReader(io.BytesIO(page.pdf(prefer_css_page_size=True))).pages
    assert [round(float(side) / 72 * 25.4) for side in sheets[0].mediabox[2:]] == [210, 297]

    def squeezed(text):
        return re.sub(r"\s", "", text).replace("ﬁ", "fi").replace("ﬂ", "fl").replace("ﬀ", "ff")

    texts = [squeezed(sheet.extract_text()) for sheet in sheets]
    rows = page.eval_on_selector_all("tr", "rows => rows.map(row => row.textContent)")
    assert len(rows) > 40 and [row for row in rows if not any(squeezed(row) in text for text in texts)] == []
    figures = page.eval_on_selector_all(
        "figure:has(figcaption)",
        """figures => figures.map(figure => [
            figure.previousElementSibling?.tagName === "H2" ? figure.previousElementSibling.textContent : "",
            figure.querySelector("figcaption").textContent,
            figure.querySelector("img").naturalHeight,
        ])""",
    )
    assert len(figures) > 10
    for heading, caption, height in figures:
        (sheet,) = (one for one, text in zip(sheets, texts, strict=True) if squeezed(heading + caption) in text)
        assert height in [picture.get_object()["/Height"] for picture in sheet["/Resources"]["/XObject"].values()]


def test_the_report_opens_with_the_answers_and_offers_its_methods(run, page):
    metrics = lookalike.load(run).metrics
    page.goto((run / "report.html").as_uri())
    assert f"names the right class for {metrics['accuracy']:.0%}" in page.locator(".result").first.inner_text()
    worst = min(metrics["answers_per_class"].items(), key=lambda one: one[1]["sensitivity"])[0]
    assert page.locator("li").first.inner_text().startswith(NAMES.get(worst, worst))
    methods = " ".join(page.locator(".methods").all_inner_texts())
    assert "42×56 pixels" in methods and "No group of the test set was in the training" in methods
    cited = list(dict.fromkeys(map(int, re.findall(r"\[(\d+)\]", methods))))
    assert cited == list(range(1, page.locator("ol li").count() + 1)) and len(cited) > 3


def test_the_report_names_its_run_and_offers_each_section_and_plot(run, page):
    page.goto((run / "report.html").as_uri())
    assert re.match(r"Name of the run: run\. Written on \d{4}-\d\d-\d\d", page.locator("header").inner_text())
    titles = page.locator("h2").all_inner_texts()
    assert "Masks" in titles and page.locator("nav a").all_inner_texts() == titles
    for figure in page.locator("figure").all():
        file = run / figure.get_by_text("PNG", exact=True).get_attribute("href")
        assert base64.b64decode(figure.locator("img").get_attribute("src").partition(",")[2]) == file.read_bytes()


def test_a_table_says_so_if_it_hides_columns(run, page):
    def shows_cue(table):
        top_right = np.array(Image.open(io.BytesIO(table.screenshot())).convert("L"))[2:18, -100:]
        return top_right.min() < 200

    page.goto((run / "report.html").as_uri())
    table = page.locator(".scroll", has_text="Predictions for each class")
    assert shows_cue(table)
    table.evaluate("box => box.scrollLeft = 9999")
    assert not shows_cue(table)


def test_in_print_the_labels_of_the_examples_can_be_read(run, page):
    sheet = page.context.browser.new_page(viewport={"width": round(182 / 25.4 * 96), "height": 1000})
    sheet.emulate_media(media="print")
    sheet.goto((run / "report.html").as_uri())
    scales = sheet.eval_on_selector_all(
        ".plot:is([src*=successes], [src*=failures], [src*=attention])",
        "plots => plots.map(plot => Math.min(plot.width / plot.naturalWidth, plot.height / plot.naturalHeight))",
    )
    assert len(scales) >= 2 and min(scales) * PLOT_DPI / 96 * LABEL_POINTS >= 8
