"""The web page in Chromium, against `lookalike serve` in a process of its own."""

import re
import shutil
import sys

import pytest
from helpers import serving
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import lookalike

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def address(browser, segmented_run, pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    run = shutil.copytree(segmented_run, folder / "run")
    Image.open(pictures[0]).rotate(180).save(folder / "<b>.png")
    (folder / "more.csv").write_text(f"path,label,site\n<b>.png,{MARKUP},back\n")
    lookalike.load(run).index(folder / "more.csv", keep_columns=["site"])
    with serving([sys.executable, "-m", "lookalike", "serve", run, "--port", "0"]) as address:
        yield address


@pytest.fixture
def page(browser, address):
    """As wide as a tablet. No script may fail, and nothing may be fetched from elsewhere."""
    page, faults = browser.new_page(viewport={"width": 768, "height": 1024}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "request", lambda request: request.url.removeprefix("blob:").startswith(address) or faults.append(request.url)
    )
    page.goto(address)
    expect(page.locator("#vote")).to_contain_text("Give an image")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 768
    page.close()
    assert faults == []


def test_the_page_names_the_limit_on_uploads(page, tmp_path):
    expect(page.locator("#drop")).to_contain_text("up to 100 MB")
    with (tmp_path / "large.dcm").open("wb") as file:
        file.truncate(100_000_001)
    page.set_input_files("#file", tmp_path / "large.dcm")
    expect(page.locator("#error")).to_contain_text(re.compile("100 MB.*--max-upload-mb"))


def searching(page):
    return page.expect_response(lambda response: "/api/search" in response.url)


def give(page, picture):
    page.set_input_files("#file", picture)
    expect(page.locator("#neighbours button")).to_have_count(10)


def share_dimmed(page, side):
    script = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((value, index) => index % 4 == 3 && value == 153).length / (data.length / 4);
    }"""
    return page.locator(f"#side-{side} canvas").evaluate(script)


def test_from_an_image_to_its_neighbours_and_why(page, pictures, finished_run):
    expect(page.locator("header")).to_contain_text("not a medical device")
    give(page, pictures[30])
    expected = lookalike.load(finished_run).search(pictures[30], 3)[2]
    expect(page.locator("#vote")).to_contain_text("vote")
    card = page.locator("#neighbours button", has_text=expected["path"].rpartition("/")[2])
    expect(card).to_contain_text(f"{expected['label']} {expected['similarity']:.4f}")
    card.click()
    expect(page.locator("#sum")).to_contain_text(f"Similarity {expected['similarity']:.4f}")
    expect(page.locator("#side-b img")).to_have_js_property("naturalWidth", 96)
    assert share_dimmed(page, "b") < 0.1
    page.locator("#side-a").hover(position={"x": 5, "y": 5})
    expect(page.locator("#pointed")).to_contain_text("row 1, column 1")
    assert 0.4 < share_dimmed(page, "b") < 0.95


def test_boxes_sliders_and_filters_change_the_search(page, pictures):
    give(page, pictures[30])
    frame = page.locator("#query").bounding_box()
    with searching(page) as answer:
        page.mouse.move(frame["x"] + 0.25 * frame["width"], frame["y"] + 0.5 * frame["height"])
        page.mouse.down()
        page.mouse.move(frame["x"] + 0.75 * frame["width"], frame["y"] + 0.9 * frame["height"])
        page.mouse.up()
    assert list(map(float, re.findall(r"box=([\d.]+)", answer.value.url))) == pytest.approx(
        [0.25, 0.5, 0.75, 0.9], abs=0.01
    )
    with searching(page) as answer:
        page.get_by_label("Subspace 1").fill("0")
    assert "weights=0&weights=50" in answer.value.url
    assert answer.value.ok
    page.select_option("select[name=site]", "back")
    expect(page.locator("#neighbours button")).to_have_count(1)
    expect(page.locator("#neighbours")).to_contain_text(MARKUP)
    expect(page.locator("#neighbours")).to_contain_text("<b>.png")
    page.get_by_label("Other filter").fill("height>3")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("height>3")


@pytest.mark.parametrize(
    "event", ["new DragEvent('drop', {dataTransfer: data})", "new ClipboardEvent('paste', {clipboardData: data})"]
)
def test_dropping_and_pasting(event, page, pictures):
    script = f"""bytes => {{
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a"));
        document.dispatchEvent({event});
    }}"""
    page.evaluate(script, list(b"no image"))
    expect(page.get_by_role("alert")).to_contain_text("Cannot read")
    page.evaluate(script, list(pictures[0].read_bytes()))
    expect(page.locator("#neighbours button")).to_have_count(10)
    expect(page.locator("#error")).to_be_hidden()


def test_the_keyboard_alone_reaches_the_map_a_box_and_an_explanation(page):
    def tab_to(selector, key="Tab"):
        for _ in range(40):
            page.keyboard.press(key)
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"The keyboard does not reach {selector}")

    tab_to("summary")
    page.keyboard.press("Enter")
    expect(page.locator("#map-status")).to_contain_text("81 cases")
    tab_to("#map")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator("#neighbours button")).to_have_count(10)
    tab_to("#query", "Shift+Tab")
    with searching(page) as answer:
        page.keyboard.press("ArrowRight")
    assert "box=0.3" in answer.value.url
    tab_to("#neighbours button")
    page.keyboard.press("Enter")
    expect(page.locator("#explanation")).to_be_visible()
    tab_to("#side-a")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#pointed")).to_contain_text("best match")


def test_masks_can_be_outlined(page, pictures):
    with searching(page):
        page.set_input_files("#file", pictures[0])
    query, neighbour = page.locator("#query img"), page.locator("#neighbours img").first
    plain = query.get_attribute("src")
    with page.expect_response(lambda response: response.url.endswith("image?mask=true") and response.ok):
        page.check("#masks")
    expect(query).not_to_have_attribute("src", plain)
    page.uncheck("#masks")
    expect(query).to_have_attribute("src", plain)
    expect(neighbour).to_have_attribute("src", re.compile("preview$"))
