import numpy as np
import pytest
from scipy.special import expit, softmax

from lookalike.metrics.probes import conformal_thresholds, fewest_groups, fit_scales, held_out_probabilities


def drawn(count, rng):
    """Logits, and labels that really follow them."""
    logits = 2 * rng.normal(size=(count, 3)) + [1, 0, -2]
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def test_scales_undo_overconfidence_and_drop_a_useless_probe():
    rng = np.random.default_rng(0)
    true, labels = drawn(20_000, rng)
    logits = np.stack([4 * (true - [0.5, 0, -0.5]), rng.normal(size=true.shape)])
    scales, bias = fit_scales(logits, labels)
    assert scales == pytest.approx([0.25, 0], abs=0.02)
    assert bias - bias.mean() == pytest.approx([0.5, 0, -0.5], abs=0.06)
    held_out = held_out_probabilities(logits, labels, np.arange(len(labels)))
    assert np.abs(held_out - softmax(true, axis=1)).max() < 0.05


def test_a_group_has_no_say_in_its_own_probabilities():
    logits, labels = drawn(40, np.random.default_rng(0))
    groups = np.arange(40) // 4
    before, after = (
        held_out_probabilities(logits[None], own, groups) for own in (labels, (labels + (groups == 3)) % 3)
    )
    np.testing.assert_array_equal(before[groups == 3], after[groups == 3])
    assert np.abs(before - after).max() > 0.01


def test_thresholds_in_a_worked_case():
    scores, labels = (
        np.r_[np.arange(1, 20) / 20, np.arange(1, 10) / 10, np.full(8, 0.9)],
        np.repeat([0, 1, 2], [19, 9, 8]),
    )
    assert conformal_thresholds(scores, labels, np.arange(36), 4, 0.9).tolist() == [0.1, 0.1, 0, 0]
    assert [fewest_groups(level) for level in (0.5, 0.8, 0.9, 0.95, 0.93)] == [1, 4, 9, 19, 14]


@pytest.mark.parametrize("level", [0.8, 0.9])
def test_each_class_is_covered_however_rare(level):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        logits, labels = drawn(800, rng)
        scores = softmax(logits, axis=1)[np.arange(800), labels]
        inside = (
            scores[300:] >= conformal_thresholds(scores[:300], labels[:300], np.arange(300), 3, level)[labels[300:]]
        )
        covered.append([inside[labels[300:] == label].mean() for label in range(3)])
    assert (np.mean(covered, axis=0) > level - 0.01).all() and (np.mean(covered, axis=0) < level + 0.04).all()


def test_a_group_counts_once_however_many_images_it_has():
    scores, groups = np.r_[np.full(100, 0.9), np.arange(1, 19) / 40], np.r_[np.zeros(100), np.arange(1, 19)]
    assert conformal_thresholds(scores, np.zeros(118), groups, 1, 0.9).tolist() == [2 / 40]


def coverage_and_size(patients, by_groups, always_kept=0.5, repeats=400):
    """Each patient has 20 images of one of two classes, and half the variance of a logit lies between patients.

    A class is kept from a probability of `always_kept` on. At 0.5 that is only the likeliest class.
    """
    rng, covered, sizes = np.random.default_rng(0), [], []

    def scores_of(count):
        noise = (rng.normal(size=(count, 1)) + rng.normal(size=(count, 20))) / np.sqrt(2)
        return expit(1.5 * noise + 1.5**2 / 2).ravel()

    for _ in range(repeats):
        groups = np.arange(20 * patients) // (20 if by_groups else 1)
        threshold = min(conformal_thresholds(scores_of(patients), 0 * groups, groups, 1, 0.9)[0], always_kept)
        new = scores_of(50)
        covered.append(np.mean(new >= threshold))
        sizes.append(covered[-1] + np.mean(1 - new >= threshold))
    return np.mean(covered), np.mean(sizes)


def test_two_validation_patients_do_not_count_as_forty_images():
    assert coverage_and_size(2, by_groups=False)[0] < 0.88
    assert coverage_and_size(2, by_groups=True)[0] >= 0.9


@pytest.mark.parametrize("patients", [10, 30, 100])
def test_new_patients_are_covered_and_classes_are_still_ruled_out(patients):
    coverage, size = coverage_and_size(patients, by_groups=True)
    assert coverage >= 0.9 and size < 1.8
