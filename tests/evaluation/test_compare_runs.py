"""Comparing finished runs, and what a comparison concludes."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import lookalike
from lookalike.config.ancestors import UNKNOWN_ANCESTOR
from lookalike.config.settings import read_config, write_config
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels import Classes
from lookalike.data.split_file import read_split, write_split
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.cells import Outcome
from lookalike.evaluation.compare.ranking import compared
from lookalike.evaluation.compare.runs import common_cases
from lookalike.evaluation.compare.setup import Variant
from lookalike.metrics.predictions import answers_of
from lookalike.metrics.retrieval import Embedded
from lookalike.report.comparison_tables import comparison_tables
from lookalike.report.comparison_text import comparison_conclusion
from lookalike.settings import updated
from lookalike.storage.run_folder import RunFolder


def test_two_runs_are_compared_as_their_own_reports_score_them(finished_run, table, quick, tmp_path, command):
    other = lookalike.train(table, tmp_path / "other", **quick | {"steps": 2, "seed": 1})
    own = lookalike.load(finished_run).metrics, lookalike.evaluate(other.path, report=False)
    result = command("compare", finished_run, other.path, "-o", tmp_path / "out", "--json").json()
    assert result["queries"] == own[0]["queries"] and not any(result["left_out"].values())
    for name in ("auroc", "accuracy", "balanced_accuracy", "recall_at_1", "map_at_r"):
        assert result["rows"][1]["differences"][name]["mean"] == pytest.approx(own[1][name] - own[0][name])
    page = (tmp_path / "out/comparison.html").read_text(encoding="utf-8")
    assert "the best" in page and "“other” minus “run”" in page and str(table.parent) not in page

    command("compare", finished_run, other.path, "-o", tmp_path / "out").refused("--overwrite")
    command("compare", finished_run, other.path, "--seeds", 2).refused("leave out --seeds")
    command("compare", finished_run, other.path, "--no-pretrained", "--frozen", 0).refused(
        "--no-pretrained", "--frozen"
    )
    hidden = lookalike.compare([finished_run, other.path], hide_names=True)
    assert [row["name"] for row in hidden["rows"]] == ["run 1", "run 2"]
    command("compare", finished_run, finished_run).refused("different runs")
    command("compare", finished_run).refused("two or more runs")
    command("compare", table).refused("-o")
    swapped = shutil.copytree(other.path, tmp_path / "swapped") / "split.csv"
    swapped.write_text(swapped.read_text().replace(",test", ",x").replace(",train", ",test").replace(",x", ",train"))
    command("compare", finished_run, swapped.parent).refused("too few test cases", "--split-from")


def test_cases_that_an_earlier_model_learned_are_left_out(finished_run, table, tmp_path, no_plots):
    oldest, parent, child = (RunFolder(shutil.copytree(finished_run, tmp_path / name)) for name in "abc")
    for run, start in ((parent, oldest), (child, parent)):
        write_config(run.config, updated(read_config(run.config), start_from=str(start.path)))
    # The oldest run learned one image of a patient who is in the test split of the others.
    cases = read_split(oldest.split).cases
    tested = [case for case in cases if case.split == "test"]
    write_split(oldest.split, Dataset([replace(tested[0], split="train")]))
    result = lookalike.compare([finished_run, child.path])
    assert (result["left_out"]["trained_on"], result["queries"]) == (2, len(tested) - 2)
    metrics = lookalike.evaluate(child.path, table, on="test")
    assert (metrics["trained_images_left_out"], metrics["queries"]) == (1, len(tested) - 2)
    shutil.rmtree(oldest.path)
    assert UNKNOWN_ANCESTOR in lookalike.compare([finished_run, child.path])["warnings"]


def test_only_cases_that_no_run_has_seen_are_common():
    def cases(*rows):
        return Dataset([Case(Path(digest), label, group, split, digest) for digest, label, group, split in rows])

    shared = [("a", "x", "", "test"), ("b", "y", "", "test"), ("sibling", "x", "", "test")]
    first = cases(
        *shared,
        *[("learned", "x", "", "train"), ("tuned", "x", "", "test")],
        *[("relabelled", "x", "", "test"), ("alone", "x", "", "test")],
    )
    # Only the second run knows that the first run's training case is from the patient of a test case.
    second = cases(
        *[("learned", "x", "p", "test"), ("tuned", "x", "", "val"), ("relabelled", "y", "", "test")],
        *[("sibling", "x", "p", "test"), ("b", "Y", "q", "test"), ("a", "x", "q", "test")],
    )
    common = common_cases([first, second], "test")
    assert [rows.tolist() for rows in common.rows] == [[0, 1], [5, 4]] and len(set(common.groups)) == 1
    assert common.left_out == {"trained_on": 3, "not_shared": 1, "labelled_differently": 1}
    with pytest.raises(LookalikeError, match="different labels"):
        common_cases([first, Dataset([replace(case, label="z") for case in first.cases])], "test")


def outcome_of(scores, labels, groups, seed=None):
    vectors, chances = np.c_[np.cos(np.tanh(scores)), np.sin(np.tanh(scores))], stats.norm.cdf(scores)
    truth = Classes().from_codes(labels, ["no", "yes"])
    answers = answers_of(Classes(), np.c_[1 - chances, chances], None, None, truth, groups)
    return Outcome(Embedded(vectors, labels, groups), answers, seed)


def test_paired_differences_agree_with_a_bootstrap_of_scikit_learns_metrics():
    rng, groups = np.random.default_rng(0), np.arange(240) // 2
    labels = groups % 2
    shared = 2 * labels - 1 + rng.normal(size=120)[groups]
    first, second = (shared + rng.normal(0, noise, 240) for noise in (2, 0.3))
    outcomes = {"first": [outcome_of(first, labels, groups)], "second": [outcome_of(second, labels, groups)]}
    result = compared([Variant(name, {}, {}) for name in outcomes], outcomes, "first", 1, by_predictions=True)

    def gaps(chosen):
        rows = np.r_[2 * chosen, 2 * chosen + 1]
        of_runs = [
            (roc_auc_score(labels[rows], s[rows]), np.mean((s[rows] > 0) == labels[rows])) for s in (first, second)
        ]
        return np.subtract(of_runs[1], of_runs[0])

    errors = stats.bootstrap([np.arange(120)], gaps, n_resamples=400, vectorized=False, method="basic", rng=rng)
    for name, gap, error in zip(("auroc", "accuracy"), gaps(np.arange(120)), errors.standard_error, strict=True):
        found = result["rows"][1]["differences"][name]
        assert found["mean"] == pytest.approx(gap)
        assert np.ptp(found["interval"]) == pytest.approx(2 * 1.96 * error, rel=0.12)
    assert comparison_conclusion(result | {"finished_runs": True, "folds": None, "baseline": "first"}).startswith(
        "“second” is the best run"
    )


def test_two_erratic_seeds_are_too_few_to_tell():
    rng, groups = np.random.default_rng(0), np.arange(400)
    labels, noise = groups % 2, rng.normal(size=400)
    outcomes = {
        name: [outcome_of(2 * labels - 1 + spread * noise, labels, groups, seed) for seed, spread in enumerate(spreads)]
        for name, spreads in {"steady": (1, 1), "erratic": (0.1, 1.2)}.items()
    }
    result = compared([Variant(name, {}, {}) for name in outcomes], outcomes, "steady", 1)
    result |= {"folds": None, "split": "test", "baseline": "steady", "with_leaks": None}
    conclusion = comparison_conclusion(result)
    assert conclusion.startswith("No method is shown to be the best") and "too few seeds to tell" in conclusion
    assert "Balanced R@1 is how often" in conclusion
    assert comparison_tables(result)[1].rows[0][1].detail == "too few seeds to tell"
