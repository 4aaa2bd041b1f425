"""The web page of a model that learned a number."""

import numpy as np
import pandas
import pytest
from playwright.sync_api import expect
from visiting import search_by

import lookalike


def test_the_page_shows_a_value_and_takes_a_number_as_a_label(pictures, quick, tmp_path, no_plots, serve, visit):
    ages = pandas.DataFrame({"path": list(map(str, pictures)), "age": np.linspace(20, 80, len(pictures)).round(1)})
    untrained = {"method": "untrained", "backbone": quick["backbone"], "image_size": quick["image_size"]}
    model = lookalike.run(ages, tmp_path / "run", target="age", group="none", **untrained)
    query = model.search(pictures[0], 1)[0]["path"]
    page = visit(serve(model.path, edit=True) + search_by(query))
    expect(page.locator("#columns details[title=label] label")).to_have_text(model.classes)
    expect(page.locator("#value")).to_contain_text("(90% interval: ")
    # The page predicts from the stored embedding, which may have been computed in bfloat16.
    assert float(page.inner_text("#value b")) == pytest.approx(model.predict([query]).value[0], abs=0.5)
    expect(page.locator("#neighbours b").first).to_contain_text("Value ")
    page.locator("#value").get_by_text("Why?").click()
    expect(page.locator("#case .note")).to_contain_text("raise the predicted value")
    page.keyboard.press("Escape")
    form = page.locator(".label-form:visible").first
    form.locator("select").select_option("new")
    for text, shown in (("old", "plain number"), ("61.50", "Labelled Value 61.5")):
        form.locator("input").fill(text)
        form.get_by_role("button", name="Save").click()
        expect(page.locator("body")).to_contain_text(shown)
