import numpy as np
import pytest
from scipy.special import softmax

from lookalike.metrics.calibration import conformal_thresholds, fewest_cases, fit_scales, held_out_probabilities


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
    assert conformal_thresholds(scores, labels, 4, 0.9).tolist() == [0.1, 0.1, 0, 0]
    assert [fewest_cases(level) for level in (0.5, 0.8, 0.9, 0.95, 0.93)] == [1, 4, 9, 19, 14]


@pytest.mark.parametrize("level", [0.8, 0.9])
def test_each_class_is_covered_however_rare(level):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        logits, labels = drawn(800, rng)
        scores = softmax(logits, axis=1)[np.arange(800), labels]
        inside = scores[300:] >= conformal_thresholds(scores[:300], labels[:300], 3, level)[labels[300:]]
        covered.append([inside[labels[300:] == label].mean() for label in range(3)])
    assert (np.mean(covered, axis=0) > level - 0.01).all() and (np.mean(covered, axis=0) < level + 0.04).all()
