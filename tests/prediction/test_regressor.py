"""The predictor of numbers and its metrics, against independent implementations and in simulations."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import QuantileRegressor

from lookalike.data.labels import Labels, Numbers
from lookalike.inference.encoded import Encoded
from lookalike.metrics.predictions import answers_of
from lookalike.metrics.probes import probe_with
from lookalike.metrics.ridge import blended_probe, ridge_probes
from lookalike.prediction.regressor import Regressor

KIND = Numbers("age", (20, 50, 80))


def patients(rng, count):
    """Patients with one to six images, which share the age and most of their noise."""
    groups = np.repeat(np.arange(count), rng.integers(1, 7, count))
    ages = rng.normal(50, 15, count).clip(1)[groups]
    noise = rng.normal(size=(count, 8))[groups] + 0.3 * rng.normal(size=(len(groups), 8))
    features = (ages[:, None] - 50) / 30 * (np.arange(8) % 2) + noise
    return Encoded(features[:, :4], features[:, 4:]), np.c_[ages >= 50, ages], groups


def scored(outputs, truths, groups):
    labels = Labels((truths >= 50).astype(int), KIND.ranges, KIND, truths)
    return answers_of(KIND, outputs, None, None, labels, groups).metrics()


def test_the_interval_covers_new_patients_as_often_as_it_says():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        train, val, (new, truths, groups) = (patients(rng, count) for count in (100, 80, 200))
        answer = Regressor.fit(*train[:2], *val, kind=KIND).answer(new, KIND.ranges, 0.9, KIND)
        covered.append(scored(answer.outputs, truths[:, 1], groups)["interval_coverage"])
    assert np.mean(covered) == pytest.approx(0.905, abs=0.015)


def test_a_useless_learner_does_not_spoil_the_values_of_a_good_one():
    def cases(count):
        ages = rng.normal(50, 15, count)
        good, useless = (ages[:, None] - 50) / 15 + 0.1 * rng.normal(size=(count, 2)), rng.normal(size=(count, 120))
        return Encoded(np.hstack([good, useless]), rng.normal(size=(count, 2))), np.c_[ages >= 50, ages]

    rng = np.random.default_rng(0)
    train, val = cases(100), cases(100)
    together, apart = (Regressor.fit(*train, *val, np.arange(100), kind=KIND, cuts=cuts) for cuts in ((), (2,)))
    # Two features with a noise of 1.5 years each allow a mean error of 0.85 years.
    assert -apart.scores.mean() < 1.1 and -together.scores.mean() > 3


def test_the_margin_is_the_split_conformal_quantile_and_survives_storage(tmp_path):
    rng = np.random.default_rng(1)
    train, (val, truths, _) = patients(rng, 100), patients(rng, 30)
    Regressor.fit(*train[:2], val, truths, np.arange(len(truths)), kind=KIND).write(tmp_path / "file", "model")
    regressor = Regressor.read(tmp_path / "file", "model")
    answer = regressor.answer(val, KIND.ranges, 0.8, KIND)
    expected = np.sort(-regressor.scores)[int(np.ceil(0.8 * (len(truths) + 1))) - 1]
    np.testing.assert_allclose((answer.high - answer.value)[~answer.unfamiliar], expected)
    assert np.isnan(
        regressor.answer(val, KIND.ranges, 0.999, KIND).to_frame().low[~answer.unfamiliar].astype(float)
    ).all()
    odd = regressor.answer(Encoded(val.vectors, val.appearances + 50), KIND.ranges, 0.8, KIND)
    assert odd.unfamiliar.all() and set(odd.predicted) == {None} and (odd.value == np.median(train[1][:, 1])).all()


def test_values_follow_the_unit_of_the_column_with_and_without_validation():
    rng = np.random.default_rng(2)
    (train, truths, _), (val, val_truths, groups) = patients(rng, 100), patients(rng, 40)
    for rows in (slice(None), slice(0)):
        years, shifted = (
            Regressor.fit(train, a * truths + b, val[rows], a * val_truths[rows] + b, groups[rows], kind=KIND)
            .answer(val, KIND.ranges, 0.9, KIND)
            .value
            for a, b in ((1, 0), (1e-4, -7))
        )
        np.testing.assert_allclose((shifted + 7) * 1e4, years, rtol=1e-3)
        assert np.abs(years - val_truths[:, 1]).mean() < 0.85 * np.abs(val_truths[:, 1] - 50).mean()


def test_the_probes_are_ridge_regressions_and_their_blend_is_a_median_regression():
    rng = np.random.default_rng(3)
    features = rng.normal(size=(3000, 2)) * [1, 20] + 5
    values = features @ [2, 0.05] + rng.exponential(2, 3000)
    centred = stats.zscore(features)
    slopes = np.linalg.solve(centred.T @ centred + 1e5 * np.eye(2), centred.T @ values)
    np.testing.assert_allclose(
        np.c_[features, np.ones(3000)] @ ridge_probes(features, values)[:, -1], centred @ slopes + values.mean()
    )
    identity = np.array([[1.0], [0]])
    probe, _ = blended_probe([identity, identity], features.T[:, None], values, np.arange(3000))
    median = QuantileRegressor(alpha=0).fit(features, values)
    np.testing.assert_allclose(features @ probe[:2, 0] + probe[2], median.predict(features), atol=0.2)


def test_a_feature_that_varies_only_by_rounding_gets_no_weight():
    features = np.random.default_rng(0).normal(size=(40, 3)) * [1, 0.05, 1e-7]
    for probe in (ridge_probes(features, features[:, 0]), probe_with(1, features, features[:, 0] > 0)):
        assert probe[:2].all() and not probe[2].any()


def test_the_metrics_agree_with_scikit_learn_and_scipy():
    rng = np.random.default_rng(4)
    truths = rng.normal(50, 15, 90)
    values = 0.6 * truths + 22 + rng.normal(0, 6, 90)
    outputs = np.c_[values, values - 9, values + 9, np.full(90, 48)]
    found = scored(outputs, truths, np.arange(90) // 3)
    of_median = metrics.mean_absolute_error(truths, outputs[:, 3])
    expected = {
        "mean_error": metrics.mean_absolute_error(truths, values),
        "mean_error_of_median": of_median,
        "error_reduction": 1 - metrics.mean_absolute_error(truths, values) / of_median,
        "root_mean_square_error": metrics.root_mean_squared_error(truths, values),
        "r_squared": metrics.r2_score(truths, values),
        "interval_coverage": np.mean(np.abs(values - truths) <= 9),
        "interval_width": 18,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    of_patients = stats.ttest_1samp((values - truths).reshape(30, 3).mean(axis=1), 0).confidence_interval()
    assert found["intervals"]["mean_signed_error"] == pytest.approx(list(of_patients))
    older = found["errors_per_range"]["50 and over"]
    assert older["mean_signed_error"] == pytest.approx((values - truths)[truths >= 50].mean())


def test_the_intervals_of_the_errors_cover_their_true_values():
    rng, hits = np.random.default_rng(5), []
    true = {"mean_error": 10 * np.sqrt(2 / np.pi), "mean_signed_error": 0, "error_reduction": 0.5, "r_squared": 0.75}
    for _ in range(400):
        groups = np.repeat(np.arange(100), rng.integers(1, 7, 100))
        values, errors = rng.normal(50, np.sqrt(300), 100)[groups], rng.normal(0, 8, 100)[groups]
        truths = values + errors + rng.normal(0, 6, len(groups))
        found = scored(np.c_[values, values, values, np.full(len(groups), 50)], truths, groups)["intervals"]
        hits.append([found[name][0] <= value <= found[name][1] for name, value in true.items()])
    assert np.mean(hits, axis=0) == pytest.approx(0.95, abs=0.03)
