"""A box in pixels refers to the query's file, however much the model shrinks the image."""

import pandas
import pytest
from helpers import scene

import lookalike


@pytest.fixture(scope="module")
def model_of_cases(quick, tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("cases"), []
    for number in range(60):
        scene(number, (56, 42)).save(root / f"{number}.png")
        rows.append({"path": f"{number}.png", "study": f"s{number // 2}", "label": "ab"[number // 2 % 2]})
    pandas.DataFrame(rows).to_csv(root / "cases.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.report.page.report_plots", lambda *_: {})
        return lookalike.run(root / "cases.csv", root / "run", case="study", **quick | {"steps": 2})


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("fractions", [(0, 0, 0.25, 0.25), (0.5, 0.5, 1, 1)])
def test_a_box_in_pixels_equals_the_same_box_in_fractions(model_of_cases, finished_run, suffix, fractions, tmp_path):
    (image := scene(100, (800, 600))).save(path := tmp_path / f"query.{suffix}")
    pixels = [fraction * side for fraction, side in zip(fractions, 2 * image.size, strict=True)]
    # A list within the list makes the image a case, even for a model of single images.
    for model, query in [(model_of_cases, path), (model_of_cases, image), (lookalike.load(finished_run), [[path]])]:
        whole, by_fractions, by_pixels = (
            [row["similarity"] for row in model.search(query, box=box)] for box in (None, fractions, pixels)
        )
        assert by_pixels == pytest.approx(by_fractions, abs=1e-6)
        assert by_pixels != pytest.approx(whole, abs=1e-4)
