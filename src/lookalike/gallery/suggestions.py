"""Which unlabelled cases a label would teach most: those that stand for many others which no label covers yet."""

import warnings
from collections.abc import Sequence

import numpy as np

# Chosen on validation images, with benchmarks/suggestions.py.
_DIRECTIONS, _KERNEL_WIDTH, _INVERSE_PENALTY, _RARITY = 64, 0.3, 10, 2


def most_useful(vectors: np.ndarray, classes: Sequence[Sequence[str]], count: int) -> list[int]:
    """Rows of `vectors` (N, D), among those without `classes`. Each is the one that then covers most."""
    points, is_labelled = _along_main_directions(vectors), np.array([bool(own) for own in classes])
    candidates = np.flatnonzero(~is_labelled)
    needs = _needs(points, classes, candidates)
    kernel = _kernel(points[candidates], points[candidates])
    covered = _kernel(points[candidates], points[is_labelled]).max(axis=1, initial=0)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        # A cover only rises, so the kernel can be overwritten.
        gains = (np.maximum(kernel, covered, out=kernel) @ needs) - covered @ needs
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        covered = kernel[best].copy()
    return candidates[chosen].tolist()


def _along_main_directions(vectors: np.ndarray) -> np.ndarray:
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    points = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.exp((first @ second.T - 1) / _KERNEL_WIDTH)


def _needs(points: np.ndarray, classes: Sequence[Sequence[str]], candidates: np.ndarray) -> np.ndarray:
    """How much covering each candidate is worth: most if its class is in doubt, and perhaps one with few labels."""
    from sklearn.linear_model import LogisticRegression

    rows, names = [row for row, own in enumerate(classes) for _ in own], [name for own in classes for name in own]
    _, numbers, counts = np.unique(names, return_inverse=True, return_counts=True)
    if len(counts) < 2 or not len(candidates):
        return np.ones(len(candidates), np.float32)
    # It warns of slow convergence and of many classes for few labels. Neither matters to a ranking.
    with warnings.catch_warnings(action="ignore"):
        probe = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced").fit(points[rows], numbers)
    probabilities = probe.predict_proba(points[candidates])
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    needs = (1 - (first - second)) * (probabilities @ (1 / counts)) ** _RARITY
    return (needs / needs.max(initial=1e-30)).astype(np.float32)
