import numpy as np
import pytest

from lookalike.metrics.answers import answer_metrics


def test_a_worked_case():
    first = np.array([0.95, 0.91, 0.62, 0.35, 0.5])
    predicted, labels = ["a", "a", "a", "b", None], np.array(list("aabba"))
    differential = [["a"], ["a"], ["a"], ["b", "a"], ["a", "b"]]
    metrics = answer_metrics(np.c_[first, 1 - first], predicted, differential, labels, ["a", "b"])
    per_class = metrics.pop("answers_per_class")
    # Five of the six pairs of an a and a b are in order. The bins hold 0.95 and 0.91; 0.62 and 0.65; and 0.5.
    assert metrics == pytest.approx(
        {
            "accuracy": 3 / 5,
            "balanced_accuracy": (2 / 3 + 1 / 2) / 2,
            "auroc": 5 / 6,
            "calibration_error": (0.14 + 0.27 + 0.5) / 5,
            "differential_size": 7 / 5,
            "differential_coverage": 4 / 5,
        }
    )
    assert per_class["b"] == pytest.approx({"sensitivity": 0.5, "coverage": 0.5, "auroc": 5 / 6})
