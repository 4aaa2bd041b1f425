"""Operating points, priors and recalibration, on made-up features whose true probabilities are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

from lookalike.data.labels import UNKNOWN, Classes, Findings, Grades, Numbers
from lookalike.errors import LookalikeError
from lookalike.inference.encoded import Encoded, Parts
from lookalike.metrics.operating_points import Goal, OperatingPoint
from lookalike.metrics.predictions import answers_of
from lookalike.prediction.predictor import Examples, Predictor
from lookalike.prediction.recalibration import recalibrated
from lookalike.prediction.regressor import Regressor

NAMES, SHARES = list("abc"), [0.8, 0.15, 0.05]


def examples(count, seed, shares=SHARES, shift=0.0):
    """Each class raises one feature by 2. Each patient has two images."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count // 2, p=shares).repeat(2)
    features = 2 * np.eye(3)[labels] + rng.normal(size=(count, 3)) + shift
    return Examples(Encoded(features, features), labels, np.arange(count) // 2)


def fitted(kind, convert=lambda labels: labels):
    train, val = examples(3000, 0), examples(3000, 1)
    return Predictor.fit(train.encoded, convert(train.truths), val.encoded, convert(val.truths), val.groups, kind=kind)


@pytest.fixture(scope="module")
def predictor():
    return fitted(Classes())


def with_point(predictor, positive, kind=None, sensitivity=None, specificity=None):
    goal = Goal.given(positive, sensitivity, specificity)
    return replace(predictor, operating_point=OperatingPoint.choose(goal, predictor.held_out, NAMES, kind or Classes()))


def metrics_of(answer, labels, groups, kind):
    answers = answers_of(kind, answer.probabilities, answer.unfamiliar, None, kind.numbered(labels, NAMES), groups)
    return replace(answers, priors=tuple(answer.priors), decisions=answer.decisions).metrics()


@pytest.mark.parametrize("rate", ["sensitivity", "specificity"])
def test_a_stored_threshold_reaches_its_goal_and_its_metrics_are_scikit_learns(predictor, rate, tmp_path):
    with_point(predictor, "B, c", **{rate: 0.9}).write(tmp_path / "predictor", "model")
    new = examples(6000, 2)
    answer = Predictor.read(tmp_path / "predictor", "model").answer(new.encoded, NAMES, 0.9)
    point = metrics_of(answer, np.array(NAMES)[new.truths].tolist(), new.groups, Classes())["operating_point"]
    scores = np.where(answer.unfamiliar, rate == "sensitivity", answer.probabilities[:, 1:].sum(axis=1))
    assert answer.unfamiliar.any() and (answer.positive == (scores >= point["threshold"])).all()
    (tn, fp), (fn, tp) = confusion_matrix(new.truths > 0, answer.positive)
    theirs = {
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
    }
    theirs |= {"auroc": roc_auc_score(new.truths > 0, scores), "false_negatives": fn, "false_positives": fp}
    assert {name: point[name] for name in theirs} == pytest.approx(theirs)
    assert point["positive"] == ["b", "c"] and point[rate] == pytest.approx(0.9, abs=0.03)


def test_thresholds_are_chosen_on_the_probabilities_that_the_model_gives(predictor):
    """Probabilities from other calibrations of the same probes would be spread more widely."""
    answer = predictor.answer(examples(3000, 1).encoded, NAMES, 0.9)
    np.testing.assert_allclose(*(of.probabilities[~answer.unfamiliar] for of in (answer, predictor.held_out)))


def test_each_finding_gets_a_threshold_and_unknown_truths_count_nowhere():
    def as_findings(labels):
        truths = np.eye(3, dtype=np.int8)[labels]
        truths[::5, 1] = UNKNOWN
        return truths

    kind, new = Findings(), examples(6000, 2)
    answer = with_point(fitted(kind, as_findings), "b,c", kind, 0.9).answer(new.encoded, NAMES, 0.9, kind)
    truths = as_findings(new.truths)
    labels = [
        "|".join(name + "?" * (x < 0) for name, x in zip(NAMES, row.tolist(), strict=True) if x) for row in truths
    ]
    point = metrics_of(answer, labels, new.groups, kind)["operating_point"]
    for number, (name, of_finding) in enumerate(point["per_finding"].items(), 1):
        called = np.array([name in findings for findings in answer.positive_findings])
        assert of_finding["sensitivity"] == called[truths[:, number] == 1].mean() == pytest.approx(0.9, abs=0.06)
        assert of_finding["specificity"] == pytest.approx(1 - called[truths[:, number] == 0].mean())
    assert point["sensitivity"] == answer.positive[(truths[:, 1:] == 1).any(axis=1)].mean()
    assert point["true_negatives"] + point["false_positives"] == (truths[:, 1:] == 0).all(axis=1).sum()


@pytest.mark.parametrize(
    ("given", "meant"),
    [(2, "23"), ("2.0", "23"), (">=2", "23"), (">2", "3"), ("<=1", "01"), ("=2", "2"), ("1,3", "13"), ([3, 0], "03")],
)
def test_a_single_grade_means_that_grade_or_worse(given, meant):
    assert Grades(tuple("0123")).positive_classes(Goal.given(given, 0.9, None).positive, list("0123")) == list(meant)


def test_a_class_may_hold_a_comma():
    assert Classes().positive_classes(["Nevus, blue"], ["blue", "nevus", "nevus, blue"]) == ["nevus, blue"]


def test_a_clip_is_positive_if_a_run_of_its_frames_is(predictor):
    predictor = with_point(predictor, "c", specificity=0.999)
    frames = np.repeat([[0, 2.5, 0], [0, 0, 4.0]], 10, axis=0)
    parts = Parts([("clip", number) for number in range(20)], frames / 20, np.hstack([frames, frames]))
    mean = frames.mean(axis=0, keepdims=True)
    answer = replace(predictor, familiarity=None).answer(Encoded(mean, mean, np.array([parts])), NAMES, 0.9)
    assert answer.probabilities[0, 2] < predictor.operating_point.thresholds[0].value and answer.positive[0]


def test_cross_validation_decides_each_image_without_its_group(predictor):
    """With 4 positive patients, a threshold from all of them finds them all, and one from the other three need not."""
    scores, is_positive = np.array([0.01, 0.8, 0.81, 0.82, 0.1, 0.2]), np.arange(6) < 4
    held_out = replace(
        predictor.held_out,
        probabilities=np.column_stack([1 - scores, scores, 0 * scores]),
        indicators=np.column_stack([~is_positive, is_positive, 0 * is_positive]),
        groups=np.arange(6),
        unfamiliar=np.zeros(6, bool),
    )
    predictor = with_point(replace(predictor, held_out=held_out), "b", sensitivity=0.9)
    assert predictor.operating_point.thresholds[0].value <= 0.01
    assert predictor.held_out_operating_point(NAMES, Classes())["operating_point"]["sensitivity"] == 0.75
    with pytest.raises(LookalikeError, match="3 patients with c, and there are 0"):
        with_point(predictor, "c", sensitivity=0.9)


@pytest.mark.parametrize(("priors", "shares"), [("equal", [1 / 3] * 3), ({"C": 0.5}, [0.42, 0.08, 0.5])])
def test_priors_give_bayes_probabilities_and_keep_the_decisions(predictor, priors, shares):
    predictor, new = with_point(predictor, "c", sensitivity=0.9), examples(3000, 2, shares)
    usual, answer = (predictor.answer(new.encoded, NAMES, 0.9, priors=given) for given in (None, priors))
    true, known = softmax(2 * new.encoded.vectors + np.log(shares), axis=1), ~answer.unfamiliar
    assert np.abs(answer.probabilities - true)[known].mean() < 0.02 < 0.08 < np.abs(usual.probabilities - true).mean()
    assert (answer.positive == usual.positive).all() and "these shares" in " ".join(answer.notes)
    for label, ours, theirs in zip(answer.predicted, answer.differential, usual.differential, strict=True):
        assert {label, *theirs} - {None} <= set(ours)


def test_the_metrics_with_equal_priors_are_those_of_predict(predictor):
    new = examples(3000, 2)
    usual, equal = (predictor.answer(new.encoded, NAMES, 0.9, priors=given) for given in (None, "equal"))
    labels = np.array(NAMES)[new.truths].tolist()
    metrics = metrics_of(usual, labels, new.groups, Classes())
    with pytest.warns(UserWarning, match="not in y_true"):
        theirs = balanced_accuracy_score(labels, list(map(str, equal.predicted)))
    assert metrics["equal_priors"]["balanced_accuracy"] == pytest.approx(theirs)
    assert theirs > metrics["balanced_accuracy"] + 0.03 and metrics["equal_priors"]["accuracy"] < metrics["accuracy"]
    specificity = np.mean([name != "c" for name, label in zip(equal.predicted, labels, strict=True) if label != "c"])
    assert metrics["equal_priors"]["answers_per_class"]["c"]["specificity"] == pytest.approx(specificity)
    assert metrics["equal_priors"]["imbalance"] == pytest.approx(1 / 3 / predictor.priors.min())


@pytest.mark.parametrize("priors", ["even", "a=2", "a=0", "d=0.1", "a=0.6,b=0.6", "a=0.1,A=0.2", "a=.1,b=.1,c=.1", 3])
def test_impossible_priors_are_refused(predictor, priors):
    with pytest.raises(LookalikeError, match="--priors"):
        predictor.answer(examples(2, 0).encoded, NAMES, 0.9, priors=priors)


@pytest.mark.parametrize("kind", [Classes(), Findings()])
def test_a_recalibration_recovers_the_probabilities_after_a_shift(kind):
    def convert(labels):
        return np.eye(3, dtype=np.int8)[labels] if kind == Findings() else labels

    shift, predictor = np.array([-1.5, 1.5, 0]), fitted(kind, convert)
    sample, new = examples(300, 3, shift=shift), examples(3000, 4, shift=shift)
    after, _ = recalibrated(predictor, sample._replace(truths=convert(sample.truths)), kind)
    true = softmax(2 * (new.encoded.vectors - shift) + np.log(SHARES), axis=1)
    old, answer = (model.answer(new.encoded, NAMES, 0.9, kind) for model in (predictor, after))
    assert np.abs(answer.probabilities - true).mean() < 0.04 < 0.2 < np.abs(old.probabilities - true).mean()
    assert answer.unfamiliar.mean() < 0.03 < old.unfamiliar.mean()
    points = [with_point(model, "a", kind, 0.9).answer(new.encoded, NAMES, 0.9, kind) for model in (predictor, after)]
    before, now = (point.positive[new.truths == 0].mean() for point in points)
    assert before < 0.5 and now == pytest.approx(0.9, abs=0.04)


def test_a_recalibration_removes_the_bias_of_a_number():
    def ages(seed, shift=0):
        features, _, groups = examples(600, seed)
        values = 50 + 10 * features.vectors[:, 0] + shift + np.random.default_rng(seed + 9).normal(size=600)
        return Examples(features, np.column_stack([0 * values, values]), groups)

    kind, new = Numbers.fitted("age", ["30", "50", "70"], 30), ages(3, 8)
    before = Regressor.fit(*ages(0)[:2], *ages(1), kind=kind)
    after, _ = recalibrated(before, ages(2, 8), kind)
    answers, true = [model.answer(new.encoded, [], 0.9, kind) for model in (before, after)], new.truths[:, 1]
    covered = [np.mean((answer.low <= true) & (true <= answer.high)) for answer in answers]
    assert covered[0] < 0.1 and covered[1] == pytest.approx(0.9, abs=0.05)
