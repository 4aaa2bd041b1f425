"""Simulate grouped data, to measure what a stored threshold reaches and how often the intervals hold their true values.

python benchmarks/thresholds.py [--repeats 200]
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.data.labels import Classes
from lookalike.inference.encoded import Encoded
from lookalike.metrics.operating_points import Goal, OperatingPoint
from lookalike.prediction.predictor import Predictor

sys.path.append(str(Path(__file__).parents[1] / "tests/metrics"))
from test_thresholds import coverage, patients

NAMES = ["negative", "first", "second"]


def cases(rng, count, size, correlation, separation):
    """Return images of patients of whom 30% have one of two positive classes, each of which raises one feature."""
    features, groups = patients(rng, count, size, correlation, (4,))
    labels = rng.permutation(np.searchsorted([0.7, 0.9], (np.arange(count) + 0.5) / count))[groups]
    features += separation * np.eye(3, 4, -1)[labels]
    return Encoded(features[:, :3], features[:, 1:]), labels, groups


def reached(count, size, correlation, separation, repeats):
    """Fit and calibrate predictors, and return the mean sensitivity of their thresholds and of the plain quantiles."""
    rng, results = np.random.default_rng(0), []
    for _ in range(repeats):
        train, val, (new, labels, _) = (cases(rng, n, size, correlation, separation) for n in (100, count, 1000))
        predictor = Predictor.fit(*train[:2], *val, kind=Classes())
        point = OperatingPoint.choose(Goal(("first,second",), "sensitivity", 0.9), predictor.held_out, NAMES, Classes())
        predictor, new = replace(predictor, operating_point=point), new[labels > 0]
        of_val, of_new = (predictor.answer(part, NAMES, 0.9).decisions for part in (val[0][val[1] > 0], new))
        results.append((of_new.called.mean(), np.mean(of_new.scores >= np.quantile(of_val.scores, 0.1))))
    return np.mean(results, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    repeats = parser.parse_args().repeats
    for row in ((40, 1, 0, 2), (40, 8, 0.8, 2), (100, 4, 0.5, 2), (100, 4, 0.5, 0.4)):
        ours, plain = 100 * reached(*row, repeats)
        print(f"patients, images of each, correlation, separation {row}: {ours:.1f}, the plain quantile {plain:.1f}")
    for row in ((count, *grouping) for count in (30, 100, 400) for grouping in ((1, 0), (4, 0.5), (8, 0.9))):
        held = ", ".join(f"{name} {100 * share:.1f}" for name, share in coverage(*row, 20 * repeats).items())
        print(f"patients, images of each, correlation {row}: {held}")


if __name__ == "__main__":
    main()
