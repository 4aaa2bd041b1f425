"""The page's other views: the grid, the map, looking closely, and labelling."""

import re
import shutil

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from visiting import (
    check_accessibility,
    downloaded,
    drag,
    enter,
    give,
    is_uncovered,
    names,
    parameters,
    results,
    search_by,
    searching,
    settle,
    within,
)

import lookalike


@pytest.fixture(scope="module")
def run(browser, clinic, tmp_path_factory):
    return shutil.copytree(clinic, tmp_path_factory.mktemp("edited") / "run")


@pytest.fixture(scope="module")
def address(serve, run):
    return serve(run, edit=True)


@pytest.fixture(scope="module")
def of_scans(browser, serve, scans):
    return serve(scans)


def get(address, route, **asked):
    return httpx.get(f"{address}api/{route}", params=asked, trust_env=False, timeout=60).json()


def pixels(page, side):
    """A coarse copy of what a pane shows, once it rests."""
    settle(page)
    script = """async canvas => {
        for (const frame of [1, 2, 3]) await new Promise(requestAnimationFrame);
        const pen = new OffscreenCanvas(48, 48).getContext("2d");
        pen.drawImage(canvas, 0, 0, 48, 48);
        return [...pen.getImageData(0, 0, 48, 48).data];
    }"""
    return np.reshape(page.locator(f"#side-{side} .stage canvas").evaluate(script), (48, 48, 4))[..., :3]


def test_the_page_opens_on_the_gallery_by_class_cluster_or_filter(visit, address, pictures):
    page = visit(address)
    expect(page.locator("#gallery-status")).to_contain_text("127 cases")
    expect(page.locator(".shelf h3").last).to_have_text("No label")
    check_accessibility(page)
    page.locator("#gallery-view .sort").select_option("clusters:4")
    expect(page.locator(".shelf h3")).to_have_text([f"Cluster {number}" for number in (1, 2, 3, 4)])
    page.locator("#gallery-view .sort").select_option("none")
    for count in (48, 96):
        expect(page.locator("#shelves .open")).to_have_count(count)
        page.click("#more-cases")
    expect(page.locator("#more-cases")).to_be_hidden()
    assert len(set(page.locator("#shelves .open small").all_text_contents())) == 127
    page.fill("#name", pictures[7].stem.upper())
    expect(page.locator("#shelves .open small")).to_have_text([pictures[7].name])


def test_a_case_on_the_map_has_its_own_neighbours_and_a_lasso_selects(visit, address, clinic, pictures):
    page, layout = visit(address + "#view=map"), get(address, "layout")
    expect(page.locator("#map-status")).to_contain_text("127 cases")
    check_accessibility(page)
    page.click("#thumbnails")
    frame = (canvas := page.locator("#map")).bounding_box()
    x, y = (
        (30 + np.array(layout[axis]) * (frame[side] - 60)) / frame[side]
        for axis, side in zip("xy", ("width", "height"), strict=True)
    )
    page.click("#lasso")
    drag(page, canvas, (0.01, 0.5), (0.5, 0.5), (0.5, 0.995), (0.01, 0.995))
    right, top = (float(parameters(page.url)["lasso"][0].split(",")[n]) for n in (2, 3))
    assert (right, top) == pytest.approx((0.5, 0.5), abs=0.01)
    inside = sum(a < right and b > top for a, b in zip(layout["x"], layout["y"], strict=True))
    expect(page.locator("#tray b")).to_have_text(f"{inside} cases selected")
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert all(map(is_uncovered, page.locator("#map-frame button").all()))
    expect(visit(page.url).locator("#lassoed-title")).to_have_text(f"{inside} cases in the lasso")
    page.get_by_label("Remove the lasso").click()

    point = int(np.hypot(x - 0.5, y - 0.5).argmin())
    page.mouse.click(*within(canvas, x[point], y[point]))
    found, name = results(page), get(address, f"cases/{parameters(page.url)['case'][0]}")["name"]
    assert name == get(address, f"cases/{layout['ids'][point]}")["name"]
    file = next(one for one in (pictures[0].with_name(name), clinic.parent / name) if one.exists())
    assert found == names(lookalike.load(clinic).search(file, 10, exclude_own_group=True))


def test_two_images_stand_named_in_their_own_colours_under_a_map_that_fades(visit, address, pictures):
    page = visit(address + search_by(pictures[30]))
    second = results(page)[1]
    page.locator("#neighbours .open").first.click()
    page.click("#following")
    expect(page.locator("#side-a figcaption")).to_contain_text(pictures[30].name)
    expect(page.locator("#side-b figcaption")).to_contain_text(re.compile(f"Case 2 of 10.*{second}"))
    expect(page.locator("#sum")).to_contain_text("Similarity")
    check_accessibility(page)
    mapped = pixels(page, "a")
    page.fill("#opacity", "0")
    plain = pixels(page, "a")
    assert np.abs(mapped - plain).max() > 50
    assert plain[plain.any(axis=2)].mean(axis=0) == pytest.approx(
        lookalike.read_image(pictures[30]).mean((0, 1)), abs=6
    )
    page.locator("#side-a").get_by_label("Zoom in").click()
    assert pixels(page, "a").any(axis=2).mean() > plain.any(axis=2).mean()
    page.go_back()
    expect(page.locator("#compare")).to_be_hidden()


def test_a_series_opens_on_the_slice_that_matched_and_takes_a_window(visit, of_scans, scans):
    give(page := visit(of_scans), query := scans.parent / "series/ct1/4.dcm")
    results(page)
    with searching(page):
        enter(page.locator("#count"), "40")
    results(page, 30)
    with searching(page):
        page.fill("#appearance", "100")
    rows = lookalike.load(scans).search(query, 40, appearance=1)
    results(page, 30)
    row = next(row for row in rows if row["path"].endswith("ct1"))
    page.locator("#neighbours .open", has_text="ct1").click()
    expect(page.locator("#sum")).to_contain_text(f"Similarity {row['similarity']:.3f}".replace("-", "−"))
    expect(step := page.locator("#side-b .steps output")).to_have_text(f"Image {row['parts'][0]['number'] + 1} of 6")
    check_accessibility(page)
    page.fill("#opacity", "0")
    matched = pixels(page, "b")
    page.locator("#side-b .steps input").fill(str(5 - row["parts"][0]["number"]))
    expect(step).to_have_text(f"Image {6 - row['parts'][0]['number']} of 6")
    assert np.abs(pixels(page, "b") - matched).mean() > 5
    page.locator("#side-b").get_by_text("Go to the match").click()
    assert np.abs(pixels(page, "b") - matched).max() < 3
    for side in "ab":
        before = pixels(page, side)
        page.locator(f"#side-{side} .window select").select_option("lung")
        expect(page.locator(f"#side-{side} .window output")).to_have_text(["-600", "1500"])
        assert pixels(page, side).mean() > before.mean() + 10


def test_a_slide_pans_and_zooms_with_its_matches_marked(visit, of_scans, scans):
    page = visit(of_scans + search_by(scans.parent / "tiles/a.svs/tile_32_32_32_32") + "&k=40")
    found = results(page, 18)
    page.locator("#neighbours .open", has_text="b.svs at 0, 0").click()
    expect(page.locator("#sum")).to_contain_text("Similarity")
    page.locator("#side-b").get_by_text("Fit").click()
    settle(page)
    numbers = page.evaluate("""async () => {
        const canvas = document.querySelector("#side-b .stage canvas"), places = [];
        canvas.getContext("2d").fillText = (text, left, bottom) => places.push([left, bottom]);
        for (const key of "++") canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
        while (!places.length) await new Promise(requestAnimationFrame);
        return places;
    }""")
    assert all(left > 0 and bottom > 12 for left, bottom in numbers)
    page.locator("#side-b").get_by_text("Fit").click()
    page.mouse.click(*within(canvas := page.locator("#side-b .stage canvas"), 0.6, 0.5))
    expect(page.locator("#side-b figcaption")).to_contain_text(f"Case {found.index('b.svs at 64, 32') + 1} of 18")
    expect(page.locator("#sum")).to_contain_text("Similarity")
    with page.expect_response(
        lambda one: "/slide?" in one.url and parameters(one.url)["box"][0] == "0" != parameters(one.url)["box"][1]
    ):
        canvas.press("+")
        drag(page, canvas, (0.02, 0.5), (0.5, 0.5), (0.98, 0.5))
        drag(page, canvas, (0.02, 0.5), (0.5, 0.5), (0.98, 0.5))

    page.click("#close")
    page.locator("#neighbours .open", has_text="c.svs").click()
    expect(page.locator("#side-b .steps output")).to_have_text(re.compile(r"Tile \d+ of 12"))


def test_labels_are_given_seen_in_another_tab_undone_and_exported(visit, address, run):
    lookalike.audit(lookalike.load(run))
    page, other = visit(address + "#view=label"), visit(address + "#view=label")
    expect(page.locator("#next .card")).to_have_count(6)
    expect(other.locator("#next .card")).to_have_count(6)
    check_accessibility(page)
    name = (card := page.locator("#next .card").first).locator("small").inner_text()
    card.get_by_label("Label", exact=True).select_option("new")
    card.get_by_label("The new class").fill("odd")
    card.get_by_text("Save").click()
    expect(page.locator("#next .card")).to_have_count(5)
    for box in other.locator("#next .card", has_not_text=name).locator(".tick input").all()[:2]:
        box.check()
    other.locator("#tray select").select_option(label="Spot, plain")
    other.locator("#tray").get_by_text("Save").click()
    expect(other.locator("#edits li")).to_contain_text(["2 cases: Spot, plain", "1 case: odd"])
    other.locator("#done").get_by_text("Undo", exact=True).click()
    expect(other.locator("#next .card")).to_have_count(5)

    doubt = get(address, "labels/doubts")[0]
    page.locator("#doubts").get_by_text("Accept suggestion").first.click()
    expect(page.locator("#doubts")).not_to_contain_text(doubt["name"])
    assert get(address, f"cases/{doubt['id']}")["label"] == doubt["suggested"]
    assert f'{name}","odd"' in downloaded(page, "#export").decode()
    expect(page.locator("#export-help")).to_contain_text("lookalike run labels.csv")
