"""Reading labels that are numbers, and their relevance and training targets."""

import numpy as np
import pandas
import pytest
from helpers import read, touch

from lookalike.data.labels import Classes, Numbers, read_kind
from lookalike.data.labels.numbers import far_out
from lookalike.errors import LookalikeError

RNG = np.random.default_rng(0)
SAMPLES = {
    "ages": RNG.normal(50, 15, 900).round(),
    "skewed": RNG.lognormal(0, 2, 900),
    "mostly zero": np.where(RNG.random(900) < 0.95, 0, RNG.uniform(1, 400, 900).round()),
    "two values": RNG.integers(2, size=900) * 0.001,
    "a ceiling": RNG.normal(29, 4, 900).round().clip(max=30),
    "negative": RNG.normal(-2e6, 3e5, 900),
}


def table_of(folder, cells, **columns):
    names = [f"{row}.png" for row in range(len(cells))]
    touch(folder, *names)
    pandas.DataFrame({"path": names, "age": cells} | columns).to_csv(folder / "cases.csv", index=False)
    return folder / "cases.csv"


@pytest.mark.parametrize("name", SAMPLES)
def test_every_range_has_cases_and_relevance_falls_with_distance(name):
    values = np.sort(SAMPLES[name])
    kind = Numbers.fitted("x", texts := list(map(str, values)), 900)
    assert read_kind(kind.stored()) == kind and (np.diff(kind.bounds) > 0).all()
    assert kind.classes(texts) == kind.ranges and 2 <= len(kind.ranges) <= 10
    labels = kind.numbered(texts, kind.ranges)
    relevance, targets = labels.relevance(labels), kind.targets(labels, len(kind.ranges))
    assert (np.diag(relevance) == 1).all() and (np.diff(relevance[0]) <= 0).all() and 0 <= relevance.min() < 0.6
    np.testing.assert_allclose(targets.sum(axis=1), 1, rtol=1e-5)
    assert (targets[np.arange(900), labels.numbers] >= targets.max(axis=1) - 1e-4).all()
    assert (np.diff(targets @ np.arange(targets.shape[1])) > -1e-5).all()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["54.0", "7", "-1e2", "NA", ""], ["54", "7", "-100"]),
        (["1,5", "2", "0,25"], ["1.5", "2", "0.25"]),
        (["058Y", "018M", "40"], ["58", "1.5", "40"]),
        (["9 mm", "12mm"], ["9", "12"]),
    ],
)
def test_cells_are_read_as_numbers(cells, expected, tmp_path):
    dataset = read(table_of(tmp_path, cells), label="age", numbers=True)
    assert dataset.labels().tolist() == expected and dataset.kind.column == "age"


@pytest.mark.parametrize("odd", ["90+", "40-49", "old", "1,234", "3 cm", "inf"])
def test_a_cell_that_is_not_clearly_a_number_is_refused(odd, tmp_path):
    with pytest.raises(LookalikeError, match="not clearly") as refusal:
        read(table_of(tmp_path, ["1", "2", odd]), label="age", numbers=True)
    assert repr(odd) in str(refusal.value)


def test_the_ranges_ignore_the_test_split(tmp_path):
    table = table_of(tmp_path, [1, 2, 3, 4, 50, 60, 70, 80, 90], split=["train"] * 4 + ["test"] * 5)
    assert max(read(table, label="age", numbers=True).kind.bounds) <= 4


def test_a_code_for_a_missing_value_is_noticed_and_a_long_tail_is_not():
    assert far_out([*map(str, SAMPLES["ages"]), "999", "-999"]) == ["-999", "999"]
    assert far_out(list(map(str, RNG.exponential(size=900)))) == far_out(list(map(str, SAMPLES["mostly zero"]))) == []


@pytest.mark.parametrize(
    ("column", "numbers", "is_refused"),
    [
        ("Patient Age", range(1, 90), True),
        ("label", range(18, 90), True),
        ("class", np.arange(40) / 4, True),
        ("age", range(0, 90, 5), False),
        ("label", range(200), False),
        ("classId", range(101, 300), False),
    ],
)
def test_many_numbers_do_not_become_classes(column, numbers, is_refused):
    try:
        Classes().check_is_meant(map(str, numbers), column)
    except LookalikeError as error:
        assert is_refused and "--target" in str(error)
    else:
        assert not is_refused
