"""The viewer, by itself and in pairs, and the saving of what is on the screen."""

import csv
import io
import re

import numpy as np
import pytest
from helpers import scene
from PIL import Image
from playwright.sync_api import expect
from videos import write_video
from visiting import (
    Network,
    check_accessibility,
    downloaded,
    drag,
    enter,
    get,
    give,
    is_uncovered,
    names,
    parameters,
    rest,
    results,
    search_by,
    searches,
    searching,
    within,
    written_on_pictures,
)

import lookalike
from lookalike.data.split_file import read_split
from lookalike.gallery.store import case_id


@pytest.fixture(scope="module")
def address(browser, serve, clinic):
    return serve(clinic)


@pytest.fixture(scope="module")
def of_scans(browser, serve, scans):
    return serve(scans)


def stage(page, viewer):
    return page.locator(f"#{viewer} [role=application]")


def pixels(page, viewer):
    """A coarse copy of what a viewer shows, once it rests."""
    rest(page)
    script = """async canvas => {
        for (const frame of [1, 2]) await new Promise(requestAnimationFrame);
        const pen = new OffscreenCanvas(96, 96).getContext("2d");
        pen.drawImage(canvas, 0, 0, 96, 96);
        return [...pen.getImageData(0, 0, 96, 96).data];
    }"""
    return np.reshape(stage(page, viewer).evaluate(script), (96, 96, 4))[..., :3]


def table(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def test_a_case_opens_by_itself_and_takes_an_overlay_and_a_tool(visit, address, pictures):
    page = visit(address + "#where=label=plain")
    name = (card := page.locator("#shelves .card").first).locator("small").inner_text()
    card.get_by_text("Enlarge").click()
    expect(page.locator("#case figcaption")).to_contain_text(name)
    expect(page.locator("#reading-facts")).to_contain_text(re.compile(r"age: \d+ "))
    plain, image = pixels(page, "case"), lookalike.read_image(pictures[0].with_name(name))
    assert plain[plain.any(axis=2)].mean(axis=0) == pytest.approx(image.mean((0, 1)), abs=6) and not searches(page)
    check_accessibility(page)
    page.locator("#case").get_by_label("Show the predicted or accepted mask").check()
    assert np.abs(pixels(page, "case") - plain).max() > 50

    page.evaluate("""async () => {
        const { viewer } = await import("./reading.js");
        window.points = [];
        viewer.tool = { up: (point) => { points.push(point); viewer.redraw(); } };
        viewer.overlays.add((pen) => {
            pen.fillStyle = "#00f";
            for (const [x, y] of points) pen.fillRect(x - 2, y - 2, 4, 4);
        });
    }""")
    page.locator("#case").get_by_label("Zoom in").dblclick()
    drag(page, stage(page, "case"), (0.3, 0.3), (0.5, 0.5))
    assert page.evaluate("points[0]") == pytest.approx([image.shape[1] / 2, image.shape[0] / 2], abs=1)
    assert pixels(page, "case")[48, 48].tolist() == [0, 0, 255]
    page.click("#following-case")
    expect(page.locator("#case figcaption")).to_contain_text(page.locator("#shelves .card small").nth(1).inner_text())
    page.click("#find-similar")
    results(page)


def test_a_match_and_a_prediction_get_maps_that_leave_the_image_visible(visit, address, clinic, pictures):
    page = visit(address + search_by(pictures[30]))
    second = results(page)[1]
    page.locator("#neighbours").get_by_text("Why?").first.click()
    page.click("#following")
    expect(page.locator("#side-a figcaption")).to_contain_text(pictures[30].name)
    expect(page.locator("#side-b figcaption")).to_contain_text(re.compile(f"Result 2 of 10.*{second}"))
    expect(page.locator("#sum")).to_contain_text("Similarity")
    check_accessibility(page)

    def check_styles(dialog, viewer):
        shown = {}
        for style in ("Outlines", "Heat map", "Image only"):
            page.locator(dialog).get_by_label(style).check()
            shown[style] = pixels(page, viewer)
        plain = shown["Image only"]
        outlined, heated = (np.abs(shown[style] - plain).max(axis=2)[plain.any(axis=2)] for style in list(shown)[:2])
        assert outlined.max() > 50 and (outlined > 0).mean() < 0.15
        assert 20 < heated.max() <= 128 and (heated == 0).mean() > 0.1

    check_styles("#compare", "side-a")
    page.go_back()
    expect(page.locator("#compare")).to_be_hidden()
    likeliest = (row := page.locator(".classes > li").first).locator(".class").inner_text()
    row.get_by_text("Why?").click()
    expect(page.locator("#case .note")).to_contain_text(f"speak most for {likeliest}")
    check_styles("#reading", "case")
    expected = lookalike.load(clinic).evidence(pictures[30], classes="ringed").maps[0]
    assert np.allclose(
        get(address, f"cases/{case_id(pictures[30])}/evidence", name="ringed")["map"], expected, atol=1e-4
    )


def test_a_series_opens_on_the_slice_that_matched_and_takes_a_window(visit, of_scans, scans):
    give(page := visit(of_scans + "#k=40"), query := scans.parent / "series/ct1/4.dcm")
    results(page, 30)
    with searching(page):
        page.fill("#appearance", "100")
    row = next(row for row in lookalike.load(scans).search(query, 40, appearance=1) if row["path"].endswith("ct1"))
    results(page, 30)
    expect(card := page.locator("#neighbours .open", has_text="ct1")).to_contain_text("Stack")
    card.click()
    expect(page.locator("#sum")).to_contain_text(f"Similarity {row['similarity']:.3f}".replace("-", "−"))
    best = row["parts"][0]["number"]
    expect(place := page.locator("#side-b .place")).to_have_text(f"Axial slice {best + 1} of 6")
    check_accessibility(page)
    page.locator("#compare").get_by_label("Image only").check()
    matched = pixels(page, "side-b")

    # The caption names the slice that is on the screen, even if the one that was asked for is late or never comes.
    (network := Network(page, "/image?")).mode = "fail"
    page.locator("#side-b .steps input").fill(str(best ^ 1))
    expect(page.get_by_role("alert")).to_contain_text("The server failed")
    network.mode = "hold"
    page.locator("#side-b .steps input").fill(str(5 - best))
    network.wait()
    expect(place).to_have_text(f"Axial slice {best + 1} of 6")
    network.release()
    expect(place).to_have_text(f"Axial slice {6 - best} of 6")
    assert np.abs(pixels(page, "side-b") - matched).mean() > 5
    page.locator("#side-b").get_by_text("To the slice that adds most").click()
    assert np.abs(pixels(page, "side-b") - matched).max() < 3
    for viewer in ("side-a", "side-b"):
        before = pixels(page, viewer)
        page.locator(f"#{viewer} .window select").select_option("lung")
        expect(page.locator(f"#{viewer} .window output")).to_have_text(["-600", "1500"])
        assert pixels(page, viewer).mean() > before.mean() + 10
    written = written_on_pictures(page)
    downloaded(page, "#save-pair")
    text = written()
    for words in ("4.dcm", f"slice {best + 1} of 6", "centre -600, width 1500 (lung)", "appearance at 100%"):
        assert words in text


def test_a_volume_is_cut_in_three_planes(visit, of_scans, scans):
    page = visit(f"{of_scans}#look={case_id(scans.parent / 'series/ct0')}", 390)
    expect(place := page.locator("#case .place")).to_have_text("Axial slice 9 of 16")
    stage(page, "case").hover()
    page.mouse.wheel(0, -100)
    expect(place).to_have_text("Axial slice 8 of 16")
    page.locator("#case .steps select").select_option(label="Coronal")
    expect(place).to_have_text("Coronal slice 11 of 20")
    with page.expect_request(lambda request: "cut=11" in request.url) as asked:
        stage(page, "case").press("PageDown")
    # Coronal cuts count from the back, and have the head at the top. A slice is 3 mm thick, and 32 × 0.5 mm wide.
    cut = Image.open(io.BytesIO(page.request.get(asked.value.url + "&window=-300&window=1400").body()))
    slices = lookalike.read_case(scans.parent / "series/ct0", window=(-300, 1400))
    expected = slices[::-1, 2 * (19 - 11), :, 0]
    assert cut.height == 3 * cut.width
    assert np.corrcoef(np.ravel(cut.convert("L").resize((32, 16))), expected.ravel())[0, 1] > 0.97
    check_accessibility(page)


def test_a_slide_has_a_scale_an_overview_and_its_matches_marked(visit, of_scans, scans):
    page = visit(of_scans + search_by(scans.parent / "tiles/a.svs/tile_32_32_32_32") + "&k=40")
    results(page, 18)
    found = [one.get_attribute("title") for one in page.locator("#neighbours .open").all()]
    written = written_on_pictures(page)
    expect(page.locator("#results-status")).to_contain_text("leaving out the query\u2019s own slide")
    page.locator("#neighbours .open", has_text=re.compile(r"b.svs.*x\s0, y\s0")).click()
    expect(page.locator("#sum")).to_contain_text("Similarity")
    page.locator("#side-b").get_by_text("Fit").click()
    page.mouse.click(*within(stage(page, "side-b"), 0.6, 0.5))
    expect(page.locator("#side-b figcaption")).to_contain_text(f"Result {found.index('b.svs at 64, 32') + 1} of 18")
    page.keyboard.press("Escape")

    page.get_by_label("Enlarge c.svs").click()
    expect(page.locator("#case .place")).to_have_text(re.compile(r"Tile \d+ of 12"))
    page.locator("#case").get_by_role("button", name="Fit").click()
    whole = pixels(page, "case")
    # The slide is 96 pixels of 0.5 µm high, and the bar has the longest round length that fits into 130 pixels.
    longest = 130 * 48 / stage(page, "case").bounding_box()["height"]
    assert written().endswith(f" {max(length for length in (5, 10, 20) if length <= longest)} µm")
    page.locator("#case").get_by_label("Zoom in").dblclick()
    page.mouse.click(*within(page.locator("#case .overview"), 0.02, 0.02))
    view = page.evaluate("async () => (await import('./reading.js')).viewer.camera.view")
    assert view[:2] == pytest.approx([0, 0], abs=0.1) and view[3] < 48
    assert np.abs(pixels(page, "case") - whole).mean() > 5 and written().endswith("2 µm")
    assert get(of_scans, "cases", name="c.svs")["shelves"][0]["cases"][0]["kind"] == "slide"


def test_a_frame_opens_in_its_video_and_stays_the_case(visit, serve, own_run, tmp_path):
    write_video(tmp_path / "videos/exam.mp4", [scene(seed, (96, 64)) for seed in range(4)], rate=5)
    lookalike.load(own_run).index(tmp_path / "videos")
    page = visit(f"{serve(own_run)}#by=none&name=exam")
    page.get_by_label("Enlarge exam.mp4, frame at 0.2 s").click()
    expect(caption := page.locator("#case figcaption")).to_contain_text("exam.mp4 Frame at 0.2 s (2 of 4)")
    stage(page, "case").press("PageDown")
    expect(caption).to_contain_text("exam.mp4 Frame at 0.4 s (3 of 4)")
    expect(page.locator("#case .caveat")).to_contain_text("another frame")
    expect(page.locator("#find-similar")).to_have_text("Search with the frame at 0.2 s")
    page.locator("#case").get_by_role("button", name="Back to the frame at 0.2 s").click()
    expect(caption).to_contain_text("Frame at 0.2 s")
    expect(page.locator("#case .caveat")).to_be_empty()


def test_a_training_image_is_flagged_and_the_tray_hides_no_button(visit, address, clinic):
    query = next(case for case in read_split(clinic / "split.csv").cases if case.split == "train")
    page = visit(address + search_by(query.path), width=390)
    expect(page.locator("#cautions")).to_contain_text("trained on this very image")
    expect(page.locator("#cautions")).to_be_in_viewport()
    page.locator("#neighbours .tick input").first.check()
    assert is_uncovered(page.locator("#neighbours .actions button").nth(2))
    page.evaluate("scrollTo(0, 1e6)")
    assert is_uncovered(page.locator("#refine summary"))


def test_what_is_saved_at_once_is_what_the_screen_then_shows(visit, address, clinic, pictures):
    page, model = visit(address + search_by(pictures[30]) + "&where=label!=plain&where=size>0"), lookalike.load(clinic)
    results(page)
    written, network = written_on_pictures(page), Network(page, "/search?")
    network.mode = "hold"
    page.fill("#count", "4")
    rows = table(downloaded(page, "#save-csv", meanwhile=network.release))
    assert [row["name"] for row in rows] == results(page, 4)
    assert {(row["query"], row["filters"]) for row in rows} == {(pictures[30].name, "label ≠ Spot, plain; size > 0")}
    assert rows[0]["label"] == f"Spot, {rows[0]['label_in_data']}" and rows[0]["age"].isdecimal()
    assert "The prediction rests on" in rows[0]["warnings"]

    network.mode = "hold"
    page.click("summary:text-is('age')")
    page.get_by_label("From", exact=True).fill("90")
    downloaded(page, "#save-picture", meanwhile=network.release)
    where, text = ["label!=plain", "size>0", "age>=90"], written()
    expected = model.search(pictures[30], 4, where=where, exclude_own_group=True)
    assert re.findall(r"case\S+png", text) == [pictures[30].name, *names(expected)] and "age ≥ 90" in text

    network.mode = "fail"
    page.fill("#count", "5")
    page.click("#save-csv")
    expect(page.get_by_role("alert")).to_contain_text("nothing was saved")


def test_after_a_failure_the_saved_query_is_the_new_one(visit, address, tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (64, 48), name).save(tmp_path / f"{name}.png")
    give(page := visit(address), tmp_path / "red.png")
    results(page)
    (network := Network(page, "/api/")).mode = "fail"
    give(page, tmp_path / "blue.png")
    expect(page.locator("#results-status")).to_contain_text("No results")
    rest(page)
    network.mode, written = "pass", written_on_pictures(page)
    enter(page.locator("#count"), "3")
    sheet = Image.open(io.BytesIO(downloaded(page, "#save-picture"))).convert("RGB")
    assert sheet.getpixel((150, 117)) == pytest.approx((0, 0, 255), abs=10)
    assert re.search("blue.png.*unlike those that the gallery", written())
    expect(page.locator("#query img")).to_be_visible()


def test_steering_is_done_once_is_not_lost_and_is_not_passed_on_to_an_upload(visit, address, clinic, pictures):
    page = visit(address + search_by(pictures[30]))
    results(page)
    page.get_by_role("link", name="Gallery").click()
    page.locator("#shelves .tick input").first.check()
    page.get_by_label("What these cases share").fill("hair")
    page.keyboard.press("Enter")
    page.go_back()
    page.get_by_role("slider", name="hair").fill("50")
    expect(page.locator("#results-status")).to_contain_text("hair (more, 50%)")

    page.locator("[data-key^=less]").first.dblclick(delay=60)
    rest(page)
    assert len(parameters(page.url)["less"]) == 1
    steered = results(page)
    page.get_by_role("link", name="Map").click()
    page.get_by_role("link", name="Search").click()
    assert results(page) == steered
    page.get_by_label("Subspace 1").fill("0")
    give(page, pictures[0])
    rest(page)
    assert results(page) == names(lookalike.load(clinic).search(pictures[0], 10))
    expect(page.locator("#reset")).to_be_hidden()
    page.get_by_label("Remove the slider hair").click()
    expect(page.get_by_role("slider", name="hair")).to_have_count(0)
