"""Results that are no better than a trivial baseline must say so."""

import numpy as np
import pytest

import lookalike
from lookalike.data.labels import Classes, Findings, Grades
from lookalike.metrics.intervals import mean_of, share
from lookalike.metrics.overlap import overlap_metrics
from lookalike.metrics.predictions import answers_of
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.summary import Repeats
from lookalike.metrics.trivial import trivial_masks, trivial_results
from lookalike.report.prediction_tables import answer_tables

GRADES = Grades(("low", "middle", "high"))


def predicted(labels, probabilities, kind=None):
    kind = kind or Classes()
    answers = answers_of(kind, np.array(probabilities), None, None, kind.numbered(labels), np.arange(len(labels)))
    return answers.metrics() | {"label_kind": kind.name, "split": "test"}


def calibration_cell(metrics):
    return next(row[1] for row in answer_tables(metrics)["accuracy"].rows if "Calibration" in row[0].value)


def test_a_constant_answer_is_named_and_its_calibration_is_no_merit():
    metrics = predicted(["benign"] * 30 + ["malignant"] * 70, [[0.31, 0.69]] * 100)
    (sentence,) = trivial_results(metrics)
    assert "no better than always answering the commonest class" in sentence
    assert "calls every image malignant" in sentence
    assert metrics["calibration_error"] == pytest.approx(0.01)
    assert calibration_cell(metrics).value == "–"


@pytest.mark.parametrize(("right", "words"), [(54, "may be due to chance"), (40, "40.0% against 50.0%."), (80, None)])
def test_a_lead_counts_only_beyond_noise(right, words):
    is_right = np.arange(100) // 2 < right // 2
    metrics = predicted(["a", "b"] * 50, np.eye(2)[(np.arange(100) + ~is_right) % 2])
    assert [words in sentence for sentence in trivial_results(metrics)] == [True] * bool(words)


def test_an_accuracy_below_the_commonest_class_is_told_apart_from_a_useless_model():
    said = [0] * 150 + [1] * 30 + [1] * 18 + [0] * 2
    metrics = predicted(["a"] * 180 + ["b"] * 20, np.eye(2)[said])
    (sentence,) = trivial_results(metrics)
    assert "84.0% against 90.0%" in sentence and "the model does beat" in sentence
    assert calibration_cell(metrics).value != "–"


def test_grades_and_findings_have_their_own_baselines():
    grades = ["low", "middle", "high"] * 40
    assert "quadratic kappa is 0.0%" in trivial_results(predicted(grades, [[0.2, 0.6, 0.2]] * 120, GRADES))[0]
    assert not trivial_results(predicted(grades, np.eye(3)[GRADES.numbered(grades).numbers], GRADES))
    kind, labels = Findings(), ["a", "b", "a|b"] * 40
    marks = kind.numbered(labels).truths(2).astype(float)
    assert "no better than guessing" in trivial_results(predicted(labels, 0 * marks + 0.6, kind))[0]
    assert "At a threshold of 50%" in trivial_results(predicted(labels, 0.4 * marks, kind))[0]
    assert not trivial_results(predicted(labels, marks, kind))


@pytest.mark.parametrize("grades", [None, [0, 1, 2]])
def test_a_random_search_is_flagged_and_a_good_one_is_not(grades):
    labels, noise = np.arange(300) % 3, np.random.default_rng(1).normal(size=(300, 16))
    random, good = (lookalike.score(one, labels, grades=grades) for one in (noise, noise + 4 * np.eye(16)[labels]))
    (sentence,) = trivial_results(random)
    assert sentence.startswith(("The search is no better than", "The search is not shown to be better than"))
    assert not trivial_results(good)
    if grades:
        # The mean relevance of two of three equally common grades is 5 / 9, and the best ten have a relevance of 1.
        assert random["chance_ndcg_at_10"] == pytest.approx(5 / 9, abs=0.003)


def test_guessing_among_many_small_classes_is_seldom_taken_for_a_lead():
    by_hits = [share((np.arange(10) < hits).astype(float), np.arange(10)) for hits in range(11)]
    trials = np.random.default_rng(0).binomial(10, 1 / 7, size=(2000, 7))
    assert np.mean([mean_of([by_hits[hits] for hits in trial]).low > 1 / 7 for trial in trials]) < 0.035


def test_a_comparison_judges_a_model_by_the_intervals_of_its_own_report():
    labels, noise = np.arange(60) % 3, np.random.default_rng(0).normal(size=(60, 3))
    vectors = np.eye(3)[labels] + noise
    embedded = Embedded(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels, np.arange(60))
    truth = Classes().numbered(["a", "b", "c"] * 20)
    answers = answers_of(Classes(), np.eye(3)[vectors.argmax(axis=1)], None, None, truth, embedded.groups)
    summary = summarise(embedded, answers)
    own = summary.metrics("abc")["intervals"] | answers.metrics()["intervals"]
    intervals = Repeats([summary]).intervals()
    assert all(intervals[name] == own[name] for name in ("balanced_recall_at_1", "balanced_accuracy"))


def test_masks_are_held_against_the_best_simple_rule():
    def scored(dice):
        return overlap_metrics([dice] * 200, np.arange(200))

    rules = {"all_foreground": scored(0.2), "ellipse": scored(0.6), "otsu": scored(0.4)}
    assert trivial_masks(scored(0.5), rules) == [
        "The masks are no better than a centred ellipse: the mean Dice is 50.0% against 60.0%."
    ]
    assert not trivial_masks(scored(0.7), rules)
    assert "empty masks" in trivial_masks(scored(0.7), rules | {"empty": scored(0.8)})[0]
