"""`compare --folds`, ranks, and figures without leaks."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import lookalike
from lookalike.evaluation.compare.cells import Outcome
from lookalike.evaluation.compare.ranking import compared
from lookalike.evaluation.compare.setup import Variant
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.summary import difference
from lookalike.report.comparison_tables import _details, _ranking
from lookalike.storage.spreadsheet import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("undrawn_plots")


def test_each_group_is_tested_once_and_never_chooses_its_own_model(table, quick, tmp_path):
    result = lookalike.compare(table, tmp_path, methods="single", folds=3, **quick)
    cells = sorted((tmp_path / "cells").iterdir())
    splits = [read_csv(cell / "split.csv") for cell in cells]
    tested = Counter(row["path"] for rows in splits for row in rows if row["split"] == "test")
    assert (len(tested), set(tested.values()), result["queries"]) == (120, {1}, 120)
    for rows in splits:
        assert len({(row["group"], row["split"]) for row in rows}) == 60
        assert {row["split"] for row in rows} == {"train", "val", "test"}
    sizes = [Counter(row["label"] for row in rows if row["split"] == "test") for rows in splits]
    assert all(np.ptp([own[label] for own in sizes]) <= 2 for label in sizes[0])
    alone, frame = lookalike.evaluate(cells[1], report=False), result.to_frame().set_index(["name", "fold"])
    for name in ("map_at_r", "accuracy", "balanced_accuracy", "auroc"):
        assert frame.loc[("single", 2), name] == pytest.approx(alone[name])
    assert "in 3 folds" in (tmp_path / "comparison.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "words"),
    [([1], "2 or more"), ([3, "--on", "val"], "omit --on"), ([3, "--unseen-classes"], "split of their own")],
)
def test_folds_that_cannot_be_are_refused(flags, words, table, quick_flags, tmp_path, command):
    command("compare", table, "-o", tmp_path, *quick_flags, "--folds", *flags).refused(words)


def test_a_leak_gives_figures_without_it_and_a_warning_in_every_file(table, quick, tmp_path):
    splits = [("train", "train", "val", "test")[(n // 2 + (n == 5)) % 4] for n in range(120)]
    write_csv(tmp_path / "leaky.csv", [row | {"split": one} for row, one in zip(read_csv(table), splits, strict=True)])
    out = tmp_path / "out"
    result = lookalike.compare(tmp_path / "leaky.csv", out, methods="single", seeds=1, images=table.parent, **quick)
    alone = lookalike.evaluate(next((out / "cells").iterdir()), report=False)
    assert result["with_leaks"]["queries"] == result["queries"] + 1
    record = read_csv(out / "comparison.csv")[1]
    assert float(record["map_at_r"]) == pytest.approx(alone["map_at_r"])
    assert float(record["map_at_r_with_leaks"]) == pytest.approx(alone["with_leaks"]["map_at_r"])
    # The tiny backbone has random weights.
    opening = (out / "comparison.md").read_text(encoding="utf-8").split("\n\n")
    assert "the best" in opening[0] and opening[1].startswith("**The search of “untrained”")
    for suffix in ("html", "md", "tex", "csv", "json"):
        assert "The split leaks" in (out / f"comparison.{suffix}").read_text(encoding="utf-8")
    latex = (out / "comparison.tex").read_text(encoding="utf-8")
    assert all("The split leaks" in one for one in latex.split(r"\end{table}")[:-1])


def test_rows_are_ranked_and_those_like_the_best_are_marked():
    labels, noise = np.arange(150) % 3, np.random.default_rng(0).normal(size=(150, 8))

    def outcome(spread, dimensions=8):
        vectors = (np.eye(8)[labels] + spread * noise)[:, :dimensions]
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return [Outcome(Embedded(unit, labels, np.arange(150)), None, seed=0)]

    outcomes = {"poor": outcome(2, dimensions=6), "close": outcome(0.37), "best": outcome(0.35)}
    result = compared([Variant(name, {}, {}) for name in outcomes], outcomes, "poor", 1)
    table = _ranking(result, "")
    assert [[cell.value for cell in row[:2]] for row in table.rows] == [["best", "1*"], ["close", "2*"], ["poor", "3"]]
    assert [row[-1].value == "–" for row in _details(result).rows] == [False, False, True]
    gap = result["rows"][2]["differences"]["recall_at_1"]
    widening = np.ptp(gap["corrected_interval"]) / np.ptp(gap["interval"])
    assert widening == pytest.approx(stats.norm.ppf(1 - 0.025 / 6) / 1.96, rel=1e-3)


def test_the_interval_over_folds_is_no_narrower_than_the_corrected_t_tests():
    def repeats(values):
        return SimpleNamespace(
            values={"x": values}, draws={"x": np.zeros(9)}, folds=5, by_seed_and_fold=lambda _: np.array([values])
        )

    gaps = np.array([0.05, 0.01, 0.08, -0.01, 0.04])
    found = difference(repeats(0.7 + gaps), repeats(np.full(5, 0.7)))["x"]
    plain = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert np.ptp(found["interval"]) == pytest.approx(np.ptp(plain) * np.sqrt(1 + 5 / 4))
