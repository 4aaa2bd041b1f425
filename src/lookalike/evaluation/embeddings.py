"""Files of embeddings, and sorting embedded images into clusters."""

import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import SPLITS, Case, Dataset
from lookalike.data.tables.images import PathEndings
from lookalike.errors import LookalikeError, some_of
from lookalike.io.files import absolute, without_suffix
from lookalike.metrics.embedding import kmeans

# --- An .npz file of embeddings made elsewhere, and the images that its paths mean.


def read_embeddings(file: Path) -> tuple[list[str], np.ndarray]:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            paths, vectors = arrays["paths"].astype(str), arrays["embeddings"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise LookalikeError(
            f"Cannot read {file} ({error}). It must be an .npz file with `paths`, an array of text, and `embeddings`."
        ) from error
    if paths.ndim != 1 or vectors.ndim != 2 or len(paths) != len(vectors):
        raise LookalikeError(
            f"{file} has paths of shape {paths.shape} and embeddings of {vectors.shape}. Give a row per path."
        )
    return paths.tolist(), vectors


def matching_samples(paths: list[str], cases: list[Case], file: Path, data: Path) -> list[Case]:
    """The case for each path. The file may come from another machine, so the longest common ending decides."""
    by_path = {case.path: case for case in cases}
    forms = ((one, name) for one in cases for name in {one.path.name, without_suffix(one.path.name)})
    endings = PathEndings(((*one.path.parent.parts, name), one) for one, name in forms)

    # Numbered files recur in every folder, so a name alone must not carry an image into another class or split.
    folders = {case.label for case in cases if case.label in case.path.parts}
    folders |= set(SPLITS) if any(set(SPLITS) & set(case.path.parts[-3:]) for case in cases) else set()
    matched, unknown = [], []
    for path in paths:
        parts = PurePosixPath(path.replace("\\", "/")).parts
        if exact := by_path.get(absolute(path)):
            matched.append(exact)
            continue
        found = next((own for _, own in endings.matches(parts)), [])
        if len(found) > 1:
            raise LookalikeError(f"{path!r} in {file} matches {some_of(s.path for s in found)}. Store longer paths.")
        if found and (strays := folders.intersection(parts[-3:-1]) - set(found[0].path.parts)):
            raise LookalikeError(f"{path!r} in {file} lies under {min(strays)}, unlike {found[0].path}. Check DATA.")
        matched += found
        unknown += [] if found else [path]
    if unknown:
        raise LookalikeError(f"{len(unknown)} paths of {file} have no label in {data}: {some_of(unknown)}. Check DATA.")
    if len(set(matched)) < len(matched):
        raise LookalikeError(f"Several paths of {file} mean the same image of {data}. Give each image once.")
    return matched


# --- Sorting images into clusters of similar ones.

_MOST_SUGGESTED, _IMAGES_TO_SUGGEST_FROM = 20, 2000


def assign_clusters(dataset: Dataset, vectors: np.ndarray, k: int | None) -> list[dict[str, Any]]:
    """Each image's cluster, from 1 for the largest, and its similarity to that cluster's centre."""
    found = kmeans(vectors, k or suggest_k(vectors))
    by_size = sorted(set(found.tolist()), key=lambda one: -np.count_nonzero(found == one))

    assignments: list[dict[str, Any]] = []
    for number, one in enumerate(by_size, 1):
        rows = np.flatnonzero(found == one)
        centre = vectors[rows].mean(axis=0)
        nearness = vectors[rows] @ centre / np.linalg.norm(centre)
        assignments += [
            {"path": str(dataset.cases[rows[i]].path), "cluster": number, "similarity": float(nearness[i])}
            for i in np.argsort(-nearness, kind="stable")
        ]
    return assignments


def suggest_k(vectors: np.ndarray) -> int:
    """The number of clusters with the best silhouette."""
    from sklearn.metrics import silhouette_score

    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:_IMAGES_TO_SUGGEST_FROM]]
    distinct = len(np.unique(sample.round(5), axis=0))
    if distinct < 3:
        raise LookalikeError("Suggesting a number of clusters needs three different images. Add some, or give -k.")
    candidates = range(2, min(_MOST_SUGGESTED, max(2, distinct // 2)) + 1)
    scores = {k: silhouette_score(sample, kmeans(sample, k, most_restarts=3)) for k in candidates}
    best, *others = sorted(scores, key=lambda k: -scores[k])[:4]
    runners_up = ", ".join(f"{k} ({scores[k]:.2f})" for k in others)
    note(
        f"Suggesting k = {best}, with a silhouette of {scores[best]:.2f}"
        + (f"; next come {runners_up}." if others else ".")
    )
    return best
