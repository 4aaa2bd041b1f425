"""The metrics of findings and grades, against scikit-learn."""

import numpy as np
import pandas
import pytest
from sklearn.metrics import cohen_kappa_score, ndcg_score, recall_score, roc_auc_score

import lookalike
from lookalike.data.labels import Classes, Findings, Grades
from lookalike.data.labels.text import as_text
from lookalike.metrics.predictions import answers_of
from lookalike.metrics.retrieval import Embedded, retrieve

NAMES = np.array(list("abc"))
FINDINGS, GRADES = Findings(), Grades(tuple("01234"))


def texts_of(marks):
    return [as_text(NAMES[row == 1].tolist(), NAMES[row == -1].tolist()) for row in marks]


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("kind", [Classes(), GRADES, FINDINGS], ids=lambda kind: kind.name)
@pytest.mark.parametrize("count", [8, 70])
def test_ndcg_is_scikit_learns_without_the_own_group_and_the_unknown(kind, count):
    rng = np.random.default_rng(count)
    texts = (
        texts_of(rng.choice([1, 0, 0, -1], (count, 3)))
        if kind == Findings()
        else rng.choice(list("0134"), count).tolist()
    )
    labels, vectors, groups = kind.numbered(texts), unit(rng.normal(size=(count, 6))), np.arange(count) // 2
    embedded = Embedded.of(vectors, labels, groups)
    found = retrieve(embedded, embedded).values["ndcg_at_10"]
    for row, relevance in enumerate(labels.relevance(labels)):
        ranked = (groups != groups[row]) & ~np.isnan(relevance)
        if ranked.sum() > 1:
            assert found[row] == pytest.approx(ndcg_score([relevance[ranked]], [vectors[ranked] @ vectors[row]], k=10))


def graded_answers(rng, count):
    true = rng.integers(5, size=count)
    weights = np.exp(-((np.arange(5) - (true + rng.normal(size=count))[:, None]) ** 2))
    probabilities, truth = weights / weights.sum(axis=1, keepdims=True), GRADES.numbered(true.astype(str), "01234")
    return answers_of(GRADES, probabilities, None, None, truth, np.arange(count)), true


def test_kappa_and_the_mean_error_are_of_the_rounded_expected_grade():
    answers, true = graded_answers(rng := np.random.default_rng(0), 300)
    said, metrics, weights = (
        np.round(answers.probabilities @ np.arange(5)),
        answers.metrics(),
        rng.integers(3, size=300),
    )
    assert metrics["kappa"] == pytest.approx(cohen_kappa_score(true, said, weights="quadratic"))
    assert metrics["mean_error"] == pytest.approx(np.abs(said - true).mean())
    weighted = cohen_kappa_score(true, said, weights="quadratic", sample_weight=weights)
    assert answers.means(weights.astype(float))["kappa"] == pytest.approx(weighted)


def test_kappas_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    truth = graded_answers(rng, 100_000)[0].headlines()["kappa"].value
    found = [graded_answers(rng, 200)[0].headlines()["kappa"] for _ in range(200)]
    assert 0.92 <= np.mean([one.low <= truth <= one.high for one in found]) < 1


def test_an_unknown_finding_enters_no_metric():
    rng = np.random.default_rng(0)
    marks = rng.choice([1, 0, 0, -1], (200, 3))
    probabilities = (0.3 * (marks == 1) + 0.7 * rng.random(marks.shape)).round(2)

    def metrics(probabilities):
        truth = FINDINGS.numbered(texts_of(marks), NAMES.tolist())
        return answers_of(FINDINGS, probabilities, None, probabilities > 0.4, truth, np.arange(200)).metrics()

    found, areas = metrics(probabilities), []
    for name, own, scores in zip(NAMES, marks.T, probabilities.T, strict=True):
        own, scores, ours = own[own >= 0], scores[own >= 0], found["answers_per_class"][name]
        areas.append(roc_auc_score(own, scores))
        assert ours["sensitivity"] == pytest.approx(recall_score(own, scores > 0.5))
        assert ours["specificity"] == pytest.approx(recall_score(1 - own, scores <= 0.5))
        assert ours["positive_predictive_value"] == pytest.approx(own[scores > 0.5].mean())
    assert found["auroc"] == pytest.approx(np.mean(areas))
    assert found["differential_coverage"] == pytest.approx((probabilities > 0.4)[marks == 1].mean())
    other = metrics(np.where(marks == -1, 1 - probabilities, probabilities))
    assert other | {"differential_size": 0} == found | {"differential_size": 0}


def test_a_neighbour_of_unknown_relevance_is_no_miss():
    marks, vectors = [[1, 0, 0], [-1, 0, 0], [1, 0, 0], [0, 1, 1], [0, 1, 1]], [[9, 1], [9, 0], [9, -1], [0, 1], [1, 9]]
    assert lookalike.score(vectors, marks)["recall_at_1"] == 1


def test_a_grade_that_was_never_learned_is_still_missed():
    truth = GRADES.numbered(list("0132"), list("013"))
    assert answers_of(GRADES, np.eye(3)[[0, 1, 2, 2]], None, None, truth, np.arange(4)).metrics()["mean_error"] == 0.25


def test_score_takes_findings_in_each_form_and_grades():
    rng = np.random.default_rng(0)
    marks = rng.choice([1, 0], (40, 3))
    vectors, lists = marks - 0.5 + 0.2 * rng.normal(size=marks.shape), [NAMES[row == 1].tolist()[::-1] for row in marks]
    found = lookalike.score(vectors, lists)
    assert found["ndcg_at_10"] > 0.8 and set(found["per_class"]) <= {*NAMES, "No Finding"}
    assert lookalike.score(vectors, pandas.DataFrame(marks, columns=NAMES)) == found
    assert lookalike.score(vectors, [";".join(own) or "No Finding" for own in lists], label_separator=";") == found
    assert lookalike.score(vectors, ["|".join(own) or "No Finding" for own in lists]) == found
    assert lookalike.score(vectors, list(map(str, lists))) == found
    assert lookalike.score(vectors, marks)["ndcg_at_10"] == found["ndcg_at_10"]
    plain, ordered = (lookalike.score(vectors, marks.sum(axis=1), grades=own) for own in (None, [0, 1, 2, 3]))
    assert plain["recall_at_1"] == ordered["recall_at_1"] and plain["ndcg_at_10"] < ordered["ndcg_at_10"]
