"""However a caller holds them, the same data give the same metrics."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from lookalike import score
from lookalike.errors import LookalikeError

GROUPS = np.arange(24) // 2
LABELS = GROUPS % 3
_RNG = np.random.default_rng(0)
# Whole numbers are exact in bfloat16. Each image's nearest is its group's other one.
VECTORS = (_RNG.integers(-40, 40, (12, 8))[GROUPS] + _RNG.integers(-2, 3, (24, 8))).astype(np.float32)
INDEX = _RNG.permutation(24) + 5
EXPECTED = score(VECTORS, LABELS.tolist(), GROUPS.tolist())


def test_the_groups_matter():
    likeness = (unit := VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)) @ unit.T
    nearest = np.where(GROUPS[:, None] == GROUPS, -2, likeness).argmax(axis=1)
    assert EXPECTED["recall_at_1"] == pytest.approx((LABELS[nearest] == LABELS).mean())
    assert EXPECTED["recall_at_1"] < score(VECTORS, LABELS)["recall_at_1"] == 1


@pytest.mark.parametrize(
    "held",
    [
        torch.tensor,
        lambda x: list(torch.tensor(x)),
        lambda x: list(torch.tensor(x)[:, None]),
        lambda x: x[:, None],
        list,
        iter,
        lambda x: pd.Series(x, INDEX),
        lambda x: pd.Series(x, INDEX, dtype="category"),
        lambda x: pd.Series(x, dtype="Int64"),
        lambda x: pd.Series(list(torch.tensor(x)), dtype=object),
        lambda x: pd.DataFrame({"title": x}, INDEX),
        lambda x: [(int, float, str, np.int8, torch.tensor)[row % 5](value) for row, value in enumerate(x)],
    ],
)
def test_labels_and_groups(held):
    assert score(VECTORS, held(LABELS), held(GROUPS)) == EXPECTED


@pytest.mark.parametrize(
    "held",
    [
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: list(torch.tensor(x, requires_grad=True).bfloat16()),
        lambda x: list(torch.tensor(x)[:, None]),
        lambda x: pd.DataFrame(x, INDEX),
        lambda x: pd.Series(list(x), INDEX),
    ],
)
def test_vectors(held):
    metrics = score(held(VECTORS), LABELS, GROUPS)
    assert metrics.pop("spectral_decay") == pytest.approx(EXPECTED["spectral_decay"], rel=1e-4)
    assert metrics.items() <= EXPECTED.items()


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s"), "", " ", np.ma.masked])
def test_what_is_missing_is_no_class_and_no_shared_group(missing, capfd):
    labels, groups = ([missing] * 4 + values[4:].tolist() for values in (LABELS, GROUPS))
    assert score(VECTORS, labels, GROUPS) == score(VECTORS[4:], LABELS[4:], GROUPS[4:])
    assert "4 of 24 labels are missing" in capfd.readouterr().err
    assert score(VECTORS, LABELS, groups) == score(VECTORS, LABELS, [-1, -2, -3, -4, *GROUPS[4:]])


def test_missing_labels_inside_arrays():
    names = [f"c{label}" for label in LABELS]
    expected, holed = score(VECTORS[4:], names[4:]), [np.nan] * 4 + names[4:]
    for labels in (np.ma.array(names, mask=np.arange(24) < 4), np.array(holed), pd.Categorical(holed)):
        assert score(VECTORS, labels) == expected


@pytest.mark.parametrize(
    "labels", [np.eye(3)[LABELS], pd.DataFrame({"a": LABELS, "b": LABELS}), "ab" * 12, 3, [None] * 24]
)
def test_what_is_no_column_of_labels_is_refused(labels):
    with pytest.raises(LookalikeError):
        score(VECTORS, labels)


def test_scoring_does_not_import_torch():
    code = "import sys, lookalike; lookalike.score([[1, 0], [1, 0.1], [0, 1], [0.1, 1]], list('aabb')); "
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_class_may_be_called_nan(capfd):
    names = [("nan", "None", "NA")[label] for label in LABELS]
    for labels in (names, pd.Series(names)):
        assert set(score(VECTORS, labels)["per_class"]) == {"nan", "None", "NA"}
    assert not capfd.readouterr().err
