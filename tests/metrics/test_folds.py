import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lookalike.data.splits import deal_folds
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.summary import summarise_folds


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=40), st.integers(2, 6))
def test_folds_keep_groups_whole_and_every_class_in_training(images, count):
    labels, groups = np.array(images).T
    folds = deal_folds(labels, groups, count, 0)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert set(folds) - {-1} == set(range(folds.max() + 1))
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(folds.max() + 1))


def test_each_image_is_scored_by_the_model_that_held_it_out():
    rng = np.random.default_rng(0)
    labels, groups, folds = np.arange(30) % 3, np.arange(30) // 2, np.arange(30) // 2 % 4 - 1
    spaces = [vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in rng.normal(size=(3, 30, 5))]
    right = []
    for row in np.flatnonzero(folds >= 0):
        space = spaces[folds[row]]
        nearest = max(
            (other for other in range(30) if groups[other] != groups[row]), key=lambda o: space[o] @ space[row]
        )
        right.append(labels[nearest] == labels[row])
    summary = summarise_folds([Embedded(space, labels, groups) for space in spaces], folds)
    assert summary.retrieval.values["recall_at_1"].tolist() == right
