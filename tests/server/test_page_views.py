"""The page's other views: the grid, the map, and labelling."""

import re
import shlex
import shutil

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from visiting import (
    Network,
    check_accessibility,
    downloaded,
    drag,
    get,
    is_uncovered,
    names,
    parameters,
    rest,
    results,
    within,
)

import lookalike


@pytest.fixture(scope="module")
def run(browser, clinic, tmp_path_factory):
    return shutil.copytree(clinic, tmp_path_factory.mktemp("edited") / "run")


@pytest.fixture(scope="module")
def address(serve, run):
    return serve(run, edit=True)


@pytest.fixture(autouse=True)
def no_edits_stay(address):
    yield
    for edit in get(address, "labels/edits", limit=50)["edits"]:
        httpx.delete(f"{address}api/labels/{edit['number']}", trust_env=False)
    assert get(address, "cases", edited=True)["total"] == 0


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
    page.wait_for_url(lambda url: "lasso=" in url)
    right, top = (float(parameters(page.url)["lasso"][0].split(",")[n]) for n in (2, 3))
    assert (right, top) == pytest.approx((0.5, 0.5), abs=0.01)
    inside = sum(a < right and b > top for a, b in zip(layout["x"], layout["y"], strict=True))
    expect(page.locator("#tray b")).to_have_text(f"{inside} cases selected")
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert all(map(is_uncovered, page.locator("#map-frame button").all()))
    expect(visit(page.url).locator("#lassoed-title")).to_have_text(f"{inside} cases in the drawn area")
    page.get_by_label("Remove the lasso").click()

    # The card of the case under the pointer keeps out of the way, even in the corner where it usually lies.
    point = int(np.hypot(x, y - 1).argmin())
    page.mouse.move(*within(canvas, x[point], y[point]))
    expect(card := page.locator("#map-pointed .card")).to_be_visible()
    assert card.bounding_box()["x"] > within(canvas, 0.5, 0)[0] and not is_uncovered(card)
    page.mouse.click(*within(canvas, x[point], y[point]))
    found, name = results(page), get(address, f"cases/{parameters(page.url)['case'][0]}")["name"]
    assert name == get(address, f"cases/{layout['ids'][point]}")["name"]
    file = next(one for one in (pictures[0].with_name(name), clinic.parent / name) if one.exists())
    assert found == names(lookalike.load(clinic).search(file, 10, exclude_own_group=True))


def test_unticked_cases_stay_unticked_and_a_lasso_asks_before_it_replaces_labels(visit, address):
    page = visit(address + "#view=map&lasso=-1,-1,2,-1,2,2,-1,2")
    expect(tray := page.locator("#tray b")).to_have_text("127 cases selected")
    expect(page.locator("#lassoed .card")).to_have_count(12)
    for box in page.locator("#lassoed .card:has-text('Spot') .tick input").all()[:2]:
        box.uncheck()
    (network := Network(page, "/layout?")).mode = "fail"
    page.locator("#map-view .sort").select_option("column:size")
    expect(page.locator("#map-status")).to_have_text("The map could not be loaded.")
    network.mode = "hold"
    page.locator("#map-view .sort").select_option("column:sex")
    network.release()
    expect(page.locator("#legend")).to_contain_text("female")
    expect(tray).to_have_text("125 cases selected")

    page.locator("#tray select").select_option("new")
    page.locator("#tray").get_by_label("The new class").fill("fresh")
    page.locator("#tray").get_by_text("Save label").click()
    expect(question := page.get_by_role("alertdialog")).to_contain_text("119 of the 125 cases have another label")
    check_accessibility(page)
    page.keyboard.press("Escape")
    rest(page)
    assert get(address, "labels")["edited"] == 0
    page.locator("#tray").get_by_text("Save label").click()
    expect(question.get_by_text("Replace 119 labels")).to_be_visible()
    question.get_by_text("Label only the 6 without a label").click()
    expect(page.locator("#done")).to_contain_text("Saved for 6 cases: fresh")
    page.locator("#lassoed .card:has-text('Spot') .tick input").first.check()
    page.locator("#tray select").select_option(label="fresh")
    page.locator("#tray").get_by_text("Save label").click()
    question.get_by_text("Replace 1 label").click()
    expect(page.locator("#done")).to_contain_text("Saved for 1 case: fresh")
    assert get(address, "cases", where="label=fresh")["total"] == 7


def test_a_double_click_makes_one_edit_and_the_list_shows_every_edit(visit, address, run, pictures):
    doubted = lookalike.load(run).search(pictures[0], 3, where="label=ringed")
    (run / "audit").mkdir()
    lines = ["path,label,suggested,score", *(f"{row['path']},ringed,striped,0.9" for row in doubted)]
    (run / "audit/labels.csv").write_text("\n".join(lines))
    first, second = get(address, "labels/doubts")[:2]
    page = visit(address + "#view=label")
    network = Network(page, "/api/labels")

    def double_click(control, then):
        """Let the page change between the two clicks, as it does on a fast machine."""
        control.scroll_into_view_if_needed()
        page.mouse.move(*within(control, 0.5, 0.5))
        for click_count in (1, 2):
            page.mouse.down(click_count=click_count)
            page.mouse.up(click_count=click_count)
            rest(page)
        assert [edit["count"] for edit in get(address, "labels")["history"]] == then

    accept = page.locator("#doubts").get_by_text("Accept suggestion").first
    double_click(accept, then=[1])
    assert [get(address, f"cases/{one['id']}")["label"] for one in (first, second)] == [
        first["suggested"],
        second["label"],
    ]
    expect(change := page.locator("#edits ul li")).to_have_text(
        f"{first['name']}Spot, {first['label']} → Spot, {first['suggested']}"
    )
    expect(change.locator("img")).to_have_attribute("src", re.compile(first["id"]))

    network.mode = "hold"  # Two separate clicks while the server is slow.
    accept.click()
    accept.click()
    network.release()
    rest(page)
    assert len(get(address, "labels")["history"]) == 2
    double_click(page.locator("#edits").get_by_text("Undo").first, then=[1])
    double_click(page.locator("#done").get_by_text("Redo"), then=[1, 1])

    ids = [case["id"] for case in get(address, "cases", where="label=plain", limit=26)["shelves"][0]["cases"]]
    for chosen in [ids[:5], *([one] for one in ids[5:])]:
        httpx.post(f"{address}api/labels", json={"ids": chosen, "label": "dotted"}, trust_env=False)
    page.reload()
    page.click("#older-edits")
    page.get_by_text("Show the other 2 cases").click()
    expect(change).to_have_count(28)
    page.get_by_text("Show the edited cases in the gallery").click()
    edited = {*ids, first["id"], second["id"]}
    expect(page.locator("#gallery-status")).to_have_text(f"{len(edited)} cases.")
    assert set(page.locator("#shelves .card").evaluate_all("cards => cards.map(card => card.dataset.id)")) <= edited


def test_from_labelling_to_a_new_training(visit, address, quick_flags, command, tmp_path, no_plots):
    page, other = visit(address + "#view=label"), visit(address + "#view=label")
    expect(cards := page.locator("#next .card")).to_have_count(6)
    expect(other.locator("#next .card")).to_have_count(6)
    check_accessibility(page)
    files = cards.locator(".open small").all_text_contents()
    for card, text in zip(cards.all()[:3], ("odd", "odd", "od"), strict=True):
        card.get_by_label("Label", exact=True).select_option("new")
        card.get_by_label("The new class").fill(text)
    (network := Network(page, "/api/labels")).mode = "fail"
    cards.first.get_by_text("Save label").click()
    expect(page.get_by_role("alert")).to_contain_text("The server failed")
    network.mode = "pass"
    cards.first.get_by_text("Save label").dblclick()
    expect(cards).to_have_count(5)
    assert [field.input_value() for field in cards.get_by_label("The new class").all()[:3]] == ["odd", "od", ""]

    # The other tab still offers the first case, but does not overwrite its label in silence.
    stale = other.locator("#next .card", has_text=files[0])
    stale.get_by_label("Label", exact=True).select_option(label="Spot, plain")
    stale.get_by_text("Save label").click()
    expect(other.get_by_role("alertdialog")).to_contain_text("This case has another label already: odd")

    cards.first.locator(".open").click()
    for name in files[1:]:
        expect(page.locator("#case figcaption")).to_contain_text(f"No label {name}")
        page.locator("#reading-label select").select_option(label="odd")
        page.locator("#reading-label").get_by_text("Save label").click()
        expect(page.locator("#case figcaption")).to_contain_text(f"odd {name}")
        page.click("#following-case")
    page.keyboard.press("Escape")
    (tmp_path / "labels.csv").write_bytes(downloaded(page, "#export"))
    arguments = shlex.split(page.inner_text("#export-help code"))[1:]
    places = {"labels.csv": tmp_path / "labels.csv", "NEW_RUN": tmp_path / "new"}
    outcome = command(*(places.get(word, word) for word in arguments), *quick_flags)
    assert outcome.code == 0, outcome.err
    assert "odd" in lookalike.load(tmp_path / "new").classes
