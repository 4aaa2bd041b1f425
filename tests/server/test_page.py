"""Searching on the page: what it answers, its filters, its address, the keyboard and a phone."""

import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from pypdf import PdfReader
from visiting import (
    MARKUP,
    Network,
    check_accessibility,
    downloaded,
    drag,
    enter,
    give,
    names,
    needs_chromium,
    parameters,
    rest,
    results,
    search_by,
    searches,
    searching,
    swipe,
    type_filter,
)

import lookalike
from lookalike.prediction.predictor import Predictor


@pytest.fixture(scope="module")
def address(browser, serve, clinic):
    return serve(clinic)


@pytest.fixture(scope="module")
def model(clinic):
    return lookalike.load(clinic)


@pytest.mark.usefixtures("no_plots")
def test_the_page_applies_the_operating_point(visit, serve, own_run, pictures):
    lookalike.evaluate(own_run, positive="ringed,dotted", sensitivity=0.8, report=False)
    page, answer = visit(serve(own_run)), lookalike.load(own_run).predict(pictures[30])
    give(page, pictures[30])
    expect(page.locator("#decision b")).to_have_text(
        f"{'Positive' if answer.positive[0] else 'Negative'} for dotted or ringed."
    )
    score, level, threshold = map(float, re.findall(r"([\d.]+)%", page.inner_text("#decision")))
    assert score == pytest.approx(100 * answer.positive_score[0], abs=0.5) and level == 80
    assert (score > threshold) == answer.positive[0]
    check_accessibility(page)


def test_the_prediction_is_one_sorted_list_and_filters_change_only_its_examples(visit, address, model, pictures):
    def examples(row):
        return [one.get_attribute("title") for one in row.locator(".nearest button").all()]

    page, possible = visit(address), (answer := model.predict(pictures[30])).differential[0]
    expect(page.locator("#intro")).to_contain_text(re.compile("look alike.*labels"))
    expect(page.locator("header")).to_contain_text("not a medical device")
    give(page, pictures[30])
    assert results(page) == names(model.search(pictures[30], 10))
    rows, order = page.locator("#answer .classes > li"), np.argsort(-answer.probabilities[0])
    expect(rows.locator(".class")).to_have_text([f"Spot, {model.classes[number]}" for number in order])
    for row, number in zip(rows.all(), order, strict=True):
        shown, is_possible = float(row.locator("b").inner_text().strip("<>%")), model.classes[number] in possible
        assert shown == pytest.approx(100 * answer.probabilities[0, number], abs=1) and shown < 100
        assert ("Cannot be ruled out" in row.inner_text()) == is_possible
        assert ("Unlikely, but possible" in row.inner_text()) != is_possible
        nearest = names(model.search(pictures[30], 3, where=f"label={model.classes[number]}"))
        assert examples(row) == nearest * is_possible
    expect(page.locator("#scale")).to_contain_text("not a probability. In this gallery")
    check_accessibility(page)

    before, filters = rows.locator("b").all_text_contents(), ["sex=female", "age>=50"]
    page.click("summary:text-is('label')")
    page.get_by_role("checkbox", name=f"Spot, {possible[-1]}", exact=True).check()
    for condition in filters:
        type_filter(page, condition)
        rest(page)
    assert results(
        page, len(found := model.search(pictures[30], 10, where=[f"label={possible[-1]}", *filters]))
    ) == names(found)
    assert rows.locator("b").all_text_contents() == before and "100%" not in page.inner_text("#found")
    expect(page.locator("#answer")).to_contain_text("that pass your filters, except the filter by label")
    for row, name in zip(page.locator("#answer .possible").all(), possible, strict=True):
        assert examples(row) == names(model.search(pictures[30], 3, where=[f"label={name}", *filters]))


def test_a_model_without_a_predictor_counts_labels_but_not_those_of_a_filtered_list(visit, serve, own_run, pictures):
    (own_run / "model/predictor.safetensors").unlink()
    give(page := visit(serve(own_run)), pictures[30])
    expect(page.locator("#answer")).to_contain_text("Among the 10 similar cases")
    type_filter(page, "label=plain")
    expect(page.locator("#answer")).to_be_hidden()


def test_each_condition_is_applied_or_refused_with_an_example(visit, address, model, pictures):
    page = visit(address + search_by(pictures[30]))
    page.click("summary:text-is('size')")
    expect(page.locator("details[open] > fieldset label")).to_have_text(["2", "6", "10", "(blank)"])
    page.click("summary:text-is('sex')")
    expect(page.locator("details[open] > fieldset label").last).to_have_text("(blank)")
    page.get_by_role("checkbox", name="female").check()
    for text, words in [
        ("sex=female and age>50", "such as sex=female, and then age>50"),
        ("age=>50", "as in age>=50"),
        ("sex=male", "already asks for sex=female"),
        ("age=50-60", "Its values are: 5, "),
        ("height>3", "one of the columns label, group, sex"),
    ]:
        type_filter(page, text)
        expect(page.get_by_role("alert")).to_contain_text(words)
    type_filter(page, "AGE > 50")
    expect(page.locator("#chips li")).to_have_count(2)
    page.click("summary:text-is('age')")
    with searching(page):
        enter(page.get_by_label("To", exact=True), "100")
    where = ["sex=female", "age>50", "age<=100"]
    assert parameters(page.url)["where"] == where
    assert results(page) == names(model.search(pictures[30], 10, where=where, exclude_own_group=True))

    for text, where in [
        ("label=spot, PLAIN", ["label=plain"]),
        ("label: Spot, plain or Spot, dotted", ["label=plain", "label=dotted"]),
        ("label ≠ Spot, plain", ["label!=plain"]),
        ("age≥50", ["age>=50"]),
        ("sex contains fem", ["sex~fem"]),
    ]:
        page.click("#reset")
        type_filter(page, text)
        expect(page.locator("#chips li")).to_have_count(1)
        assert parameters(page.url)["where"] == where
        # What a chip says can be typed in turn.
        shown = page.inner_text("#chips").rstrip("× ")
        page.click("#reset")
        type_filter(page, shown)
        expect(page.locator("#chips li")).to_have_count(1)
        assert parameters(page.url)["where"] == where


def test_a_second_image_shows_its_name_and_a_busy_sign_and_no_old_answer(visit, address, pictures, tmp_path):
    give(page := visit(address), pictures[30])
    first, network = results(page), Network(page, "/search?")
    network.mode = "hold"
    give(page, pictures[100])
    expect(page.locator("#query-title")).to_have_text(pictures[100].name)
    expect(page.locator("#busy")).to_be_visible()
    expect(page.locator("#answer")).to_be_hidden()
    expect(page.locator("#neighbours li")).to_have_count(0)
    network.release()
    assert results(page)[0] == pictures[100].name

    with (tmp_path / "large.dcm").open("wb") as file:
        file.truncate(100_000_001)
    give(page, tmp_path / "large.dcm")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("100 MB.*--max-upload-mb"))
    expect(page.locator("#query-title")).to_have_text("large.dcm")
    expect(page.locator("#answer, #query img, #box-help, #neighbours li").filter(visible=True)).to_have_count(0)
    page.go_back()
    page.go_back()
    expect(page.locator("#query-title")).to_have_text(pictures[30].name)
    assert results(page) == first


def test_dropping_and_pasting(visit, address, pictures):
    script = """([kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], kind));
        document.dispatchEvent(Object.assign(new Event(kind), { dataTransfer: data, clipboardData: data }));
    }"""
    expect((page := visit(address)).locator("#file")).to_be_enabled()
    page.evaluate(script, ["drop", list(b"no image")])
    expect(page.get_by_role("alert")).to_contain_text("Cannot read")
    page.evaluate(script, ["paste", list(pictures[0].read_bytes())])
    assert results(page)[0] == pictures[0].name
    expect(page.locator("#error")).to_be_hidden()


def test_back_a_reload_and_a_sent_address_give_the_same_view_and_an_upload_has_none(visit, address, model, pictures):
    page = visit(address)
    page.get_by_label("Show all of Spot, plain").click()
    expect(page.locator("#gallery-title")).to_have_text("Spot, plain")
    expect(page.locator(".shelf")).to_have_count(0)
    (card := page.locator("#shelves .open").nth(30)).scroll_into_view_if_needed()
    chosen = pictures[0].with_name(card.inner_text().strip())
    card.click()
    assert results(page) == names(model.search(chosen, 10, exclude_own_group=True))
    with searching(page):
        page.get_by_label("Subspace 1").fill("0")
    with searching(page):
        drag(page, page.locator("#query"), (0.25, 0.5), (0.75, 0.9))
    box = [float(side) for side in parameters(page.url)["box"][0].split(",")]
    assert box == pytest.approx([0.25, 0.5, 0.75, 0.9], abs=0.01)
    assert (found := results(page)) == names(model.search(chosen, 10, exclude_own_group=True, weights=[0, 1], box=box))
    assert results(visit(sent := page.url)) == found

    page.bring_to_front()
    give(page, pictures[0])
    page.locator("#neighbours .open").first.click()
    expect(page.locator("#sum")).to_contain_text("Similarity 1.000")
    assert page.url == f"{address}#view=search"
    page.reload()
    expect(page.locator("#query-facts")).to_contain_text("not kept")
    page.evaluate("history.go(-2)")
    assert results(page) == found and page.url == sent
    page.evaluate("history.go(-3)")
    expect(card).to_be_focused()
    expect(card).to_be_in_viewport()


def test_a_phone_shows_the_answer_and_errors_and_a_large_map(visit, address, pictures):
    page = visit(address + search_by(pictures[30]), 390, has_touch=True)
    results(page)
    expect(page.locator("#answer .nearest img").first).to_be_in_viewport(ratio=1)
    expect(page.locator("#neighbours img").nth(1)).to_be_in_viewport(ratio=1)
    expect(page.locator("#drop")).to_have_text("Upload an image")
    check_accessibility(page)
    page.get_by_text("How far to trust this").click()
    expect(page.get_by_text("The prediction rests on")).to_be_visible()
    page.locator("#neighbours li").last.scroll_into_view_if_needed()
    give(page, {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no image"})
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="Map").click()
    frame = page.locator("#map").bounding_box()
    assert frame["width"] > 340 and frame["height"] > 400


def test_a_phone_does_not_fold_away_that_an_answer_is_not_calibrated(visit, address, pictures, monkeypatch):
    def uncalibrated(predictor, *arguments, answer=Predictor.answer):
        return answer(replace(predictor, scores=np.zeros(0), score_labels=np.zeros(0, int)), *arguments)

    monkeypatch.setattr(Predictor, "answer", uncalibrated)
    page = visit(address + search_by(pictures[30]), 390)
    expect(page.locator("#answer .basis summary")).to_have_text("These probabilities are not calibrated")


def test_touch_scrolls_draws_a_box_when_asked_and_pinches(visit, address, pictures):
    page = visit(address + search_by(pictures[30]), 390, has_touch=True)
    results(page)
    expect(query := page.locator("#query img")).to_be_visible()
    swipe(page, query, [(0.2, 0.9), (0.4, 0.1)])
    assert page.evaluate("scrollY") > 20 and len(searches(page)) == 1
    page.tap("#draw-box")
    with searching(page) as answer:
        swipe(page, query, [(0.2, 0.9), (0.6, 0.3)])
    assert list(map(float, parameters(answer.value.url)["box"])) == pytest.approx([0.2, 0.3, 0.6, 0.9], abs=0.02)
    page.get_by_role("link", name="Map").tap()
    expect(page.locator("#map-status")).to_contain_text("127 cases")
    swipe(page, page.locator("#map"), [(0.4, 0.5), (0.2, 0.5)], [(0.6, 0.5), (0.8, 0.5)])
    page.wait_for_url(re.compile("at="))
    assert float(parameters(page.url)["at"][0].split(",")[2]) == pytest.approx(3, abs=0.1)


def test_focus_follows_the_keyboard_and_a_moved_box_makes_one_search(visit, address):
    page = visit(address + "#view=map")

    def tab_to(selector, key="Tab"):
        for _ in range(40):
            page.keyboard.press(key)
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return page.locator(":focus")
        pytest.fail(f"The keyboard does not reach {selector}")

    expect(page.locator("#map-status")).to_contain_text("127 cases")
    tab_to("#map").press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator("#query-title")).to_be_focused()
    expect(page.locator("#query img")).to_be_visible()
    expect(page.locator("#box-help")).to_be_visible()
    results(page)
    tab_to("#query", "Shift+Tab")
    for key in ["ArrowRight", *["ArrowLeft", "ArrowRight"] * 9, "ArrowDown"]:
        page.keyboard.press(key)
    with searching(page):
        page.keyboard.press("Enter")
    assert [parameters(url).get("box") for url in searches(page)] == [None, ["0.3", "0.35", "0.7", "0.75"]]
    results(page)
    opener = tab_to("#neighbours .open").get_attribute("data-key")
    page.keyboard.press("Enter")
    expect(page.locator("#sum")).to_contain_text("from subspace 2")
    expect(page.locator("#busy")).to_be_hidden()
    tab_to("#side-a [role=application]").press("ArrowDown")
    expect(page.locator("#pointed")).to_contain_text("The region in row 2, column 3")
    page.keyboard.press("Escape")
    expect(page.locator(":focus")).to_have_attribute("data-key", opener)
    with searching(page):
        tab_to("[data-key^=less]").press("Enter")
    expect(page.locator(f"[data-key='{opener}']").filter(visible=True)).to_have_count(0)
    expect(page.locator("#neighbours [data-key^=less]").first).to_be_focused()


def test_a_wrong_count_and_a_missing_token_get_a_sentence(visit, serve, clinic, pictures):
    page = visit(serve(clinic, token="s3cret") + search_by(pictures[30]))
    expect(page.locator("main")).to_contain_text("This gallery needs its token.")
    page.get_by_label("Token").fill("s3cret")
    page.keyboard.press("Enter")
    results(page)
    assert "s3cret" not in page.url
    enter(page.locator("#count"), "0")
    expect(page.get_by_role("alert")).to_contain_text("Ask for a whole number of cases from 1 to 200.")


def test_marks_and_a_concept_steer_the_search_as_in_python(visit, address, model, pictures):
    page = visit(address + search_by(pictures[30]))

    def listed():
        return [pictures[0].with_name(name) for name in results(page) if name.startswith("case")]

    for example in (examples := listed()[:2]):
        page.get_by_role("checkbox", name=f"Select {example.name}").check()
    page.get_by_label("What these cases share").fill("hair")
    with searching(page):
        page.keyboard.press("Enter")
    expect(page.locator("#results-status")).to_contain_text("examples are left out")
    with searching(page):
        page.get_by_role("slider", name="hair").fill("-20")
    with searching(page):
        page.get_by_label(f"More like this: {(liked := listed()[-1]).name}").click()
    with searching(page):
        page.get_by_label(f"Less like this: {(disliked := next(one for one in listed() if one != liked)).name}").click()
    steered = {"more_like": liked, "less_like": disliked, "concepts": {"hair": (examples, -0.2)}}
    expected = model.search(pictures[30], 10, exclude_own_group=True, **steered)
    assert results(page) == names(expected)
    page.locator("#neighbours .open").first.click()
    expect(page.locator("#sum")).to_contain_text(f"Similarity {expected[0]['similarity']:.3f}")
    expect(note := page.locator("#side-a .note")).to_contain_text(re.compile("from your marks.*from “hair”"))
    written = note.inner_text().replace("\u2212", "-").replace("- ", "-")
    total, *terms = map(float, re.findall(r"-?\d+\.\d+", written))
    assert sum(terms) == pytest.approx(total, abs=1e-6)


def test_masks_can_be_outlined(visit, address, pictures):
    give(page := visit(address), pictures[0])
    results(page)
    expect(query := page.locator("#query img")).to_be_visible()
    plain = query.get_attribute("src")
    with page.expect_response(lambda response: "/image?mask=true" in response.url and response.ok):
        page.check("#masks")
    expect(query).not_to_have_attribute("src", plain)
    assert f"{address}api/view?mask=true" in page.asked
    page.uncheck("#masks")
    expect(page.locator("#neighbours img").first).to_have_attribute("src", re.compile("preview$"))


def test_a_search_is_kept_as_a_table_and_a_picture_and_texts_stay_text(visit, address, clinic):
    give(page := visit(address), clinic.parent / "<b>.png")
    found = results(page)
    expect(page.locator("#neighbours li").first).to_contain_text(f"{MARKUP}<b>.png")
    saved = [downloaded(page, button) for button in ("#save-csv", "#save-picture")]
    rows = list(csv.DictReader(io.StringIO(saved[0].decode("utf-8-sig"))))
    assert [row["name"] for row in rows] == found and (rows[0]["label"], rows[0]["sex"]) == (MARKUP, "'=1+1")
    sheet = Image.open(io.BytesIO(saved[1])).convert("RGB")
    query = Image.open(clinic.parent / "<b>.png").convert("RGB")
    assert sheet.getpixel((150, 117)) == pytest.approx(query.getpixel((query.width // 2, query.height // 2)), abs=25)


def test_a_search_prints_on_one_page(visit, address, pictures):
    needs_chromium(page := visit(address + search_by(pictures[30]) + "&k=40&where=age>10"))
    found = results(page, 40)
    (sheet,) = PdfReader(io.BytesIO(page.pdf(format="Letter"))).pages
    for words in (
        pictures[30].name,
        found[14],
        "Cannot be ruled out",
        "age > 10",
        "the first 15",
        "not a medical device",
    ):
        assert words in " ".join(sheet.extract_text().split()).replace("ﬀ", "ff").replace("ﬁ", "fi")
