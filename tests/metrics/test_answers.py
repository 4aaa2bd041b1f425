from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from lookalike.metrics.predictions import NO_ANSWER, Answers


def guesses(seed, count=400, classes=4):
    """With ties, and with some images that get no answer."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count, p=softmax(-0.6 * np.arange(classes)))
    probabilities = softmax((2 * np.eye(classes)[labels] + 1.5 * rng.normal(size=(count, classes))).round(), axis=1)
    probabilities[:9] = 1 / classes
    predicted = np.where(np.arange(count) < 9, NO_ANSWER, probabilities.argmax(axis=1))
    return Answers(probabilities, predicted, probabilities > 0.1, labels, np.arange(count), list("abcdefg"[:classes]))


def test_a_worked_case():
    first, differential = np.array([0.95, 0.91, 0.62, 0.35, 0.5]), np.array([[1, 0]] * 3 + [[1, 1]] * 2, bool)
    predicted, labels = np.array([0, 0, 0, 1, NO_ANSWER]), np.array([0, 0, 1, 1, 0])
    metrics = Answers(np.c_[first, 1 - first], predicted, differential, labels, np.arange(5), ["a", "b"]).metrics()
    # Five of the six pairs of an a and a b are in order. The bins hold 0.95 and 0.91; 0.62 and 0.65; and 0.5.
    assert {name: value for name, value in metrics.items() if isinstance(value, float)} == pytest.approx(
        {
            "accuracy": 3 / 5,
            "balanced_accuracy": (2 / 3 + 1 / 2) / 2,
            "auroc": 5 / 6,
            "calibration_error": (0.14 + 0.27 + 0.5) / 5,
            "differential_size": 7 / 5,
            "differential_coverage": 4 / 5,
            "unfamiliar_share": 1 / 5,
        }
    )
    a, b = metrics["answers_per_class"].values()
    assert (a["taken_for"], a["unfamiliar_share"], b["taken_for"], b["coverage"]) == ({}, 1 / 3, {"a": 0.5}, 0.5)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("classes", [2, 3, 6])
def test_each_metric_agrees_with_scikit_learn(classes):
    answers = guesses(classes, classes=classes)
    truth, said, metrics = answers.labels, answers.predicted, answers.metrics()
    assert metrics["accuracy"] == pytest.approx(sk.accuracy_score(truth, said))
    assert metrics["balanced_accuracy"] == pytest.approx(sk.balanced_accuracy_score(truth, said))
    assert metrics["auroc"] == pytest.approx(sk.roc_auc_score(np.eye(classes)[truth], answers.probabilities))
    for label, own in enumerate(metrics["answers_per_class"].values()):
        has, given = truth == label, said == label
        expected = {
            "sensitivity": sk.recall_score(has, given),
            "specificity": sk.recall_score(~has, ~given),
            "positive_predictive_value": sk.precision_score(has, given),
            "negative_predictive_value": sk.precision_score(~has, ~given),
            "auroc": sk.roc_auc_score(has, answers.probabilities[:, label]),
            "coverage": sk.recall_score(has, answers.differential[:, label]),
        }
        assert {name: own[name] for name in expected} == pytest.approx(expected)
        assert all(own["intervals"][name][0] <= own[name] <= own["intervals"][name][1] for name in expected)
    weights = np.random.default_rng(0).integers(3, size=len(truth))
    assert answers.means(weights) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, said, sample_weight=weights),
            "balanced_accuracy": sk.balanced_accuracy_score(truth, said, sample_weight=weights),
            "auroc": sk.roc_auc_score(np.eye(classes)[truth], answers.probabilities, sample_weight=weights),
        }
    )


def test_the_curves_agree_with_scikit_learn():
    answers = guesses(0)
    right, confidence = calibration_curve(answers.right, answers.confidence, n_bins=10)
    assert np.array([(own, one.value) for own, one in answers.reliability()]) == pytest.approx(np.c_[confidence, right])
    sizes = np.histogram(answers.confidence, np.linspace(0, 1, 11))[0]
    gap = np.average(np.abs(right - confidence), weights=sizes[sizes > 0])
    assert answers.metrics()["calibration_error"] == pytest.approx(gap)
    # The accuracy of the answers above a threshold is the precision of calling them right.
    precision, _, thresholds = sk.precision_recall_curve(answers.right, answers.confidence)
    answered, accuracy = answers.accuracy_by_share_answered()
    assert accuracy == pytest.approx(precision[-2::-1])
    assert answered == pytest.approx([np.mean(answers.confidence >= one) for one in thresholds[::-1]])


def test_no_share_of_unfamiliar_images_is_claimed_where_none_could_be_told():
    assert "unfamiliar_share" not in str(replace(guesses(0)[np.arange(9, 99)], tells_unfamiliar=False).metrics())


def test_classes_that_either_side_lacks():
    whole = guesses(1)
    labels = np.where(whole.labels == 3, 4, whole.labels)
    metrics = replace(whole, labels=labels, names=[*whole.names, "new"]).metrics()
    assert metrics["accuracy"] == pytest.approx(whole.right[labels < 4].mean())
    assert metrics["unknown_classes"]["new"]["images"] == np.sum(labels == 4)
    assert metrics["unknown_classes"]["new"]["taken_for"]["d"] == pytest.approx(whole.right[labels == 4].mean())
    absent = metrics["answers_per_class"]["d"]
    assert (absent["images"], "sensitivity" in absent, absent["specificity"] < 1) == (0, False, True)
