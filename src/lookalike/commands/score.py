"""The `score` command: metrics for embeddings made elsewhere."""

import zipfile
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import SPLITS, Sample
from lookalike.data.images.files import absolute, without_suffix
from lookalike.data.path_endings import endings_of
from lookalike.data.reading import read_dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.metrics.scoring import score
from lookalike.metrics.summary import Metrics
from lookalike.planning.options import ColumnOptions, Split


def score_file(file: Path, data: Path, columns: ColumnOptions, on: Split | None) -> Metrics:
    """Score every image in the file or, with `on`, those of that split of the data."""
    paths, vectors = _read_embeddings(file)
    dataset = read_dataset(columns.data_settings(data))
    samples = _matching(paths, dataset.samples, file, data)
    rows = [row for row, sample in enumerate(samples) if on in (None, sample.split)]
    if not rows:
        raise LookalikeError(f"{data} marks none of the embedded images as {on}. Leave out --on, or name the --split.")
    if len(splits := sorted({samples[row].split for row in rows})) > 1:
        note(f"Scoring {some_of(splits)} together. To score the test split alone, pass --on test.")
    return score(vectors[rows], [samples[row].label for row in rows], [samples[row].group for row in rows])


def _read_embeddings(file: Path) -> tuple[list[str], np.ndarray]:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            paths, vectors = arrays["paths"].astype(str), arrays["embeddings"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise LookalikeError(
            f"Cannot read {file} ({error}). It must be an .npz file with `paths`, an array of text, and `embeddings`."
        ) from error
    if paths.ndim != 1 or vectors.ndim != 2 or len(paths) != len(vectors):
        raise LookalikeError(
            f"{file} has paths of shape {paths.shape} and embeddings of {vectors.shape}. Give a row per path."
        )
    return paths.tolist(), vectors


def _matching(paths: list[str], samples: list[Sample], file: Path, data: Path) -> list[Sample]:
    """The sample for each path. The file may come from another machine, so the longest common ending decides."""
    by_path = {sample.path: sample for sample in samples}
    by_ending: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        for parts in {sample.path.parts, (*sample.path.parent.parts, without_suffix(sample.path.name))}:
            for ending in endings_of(parts):
                by_ending[ending].append(sample)

    # Numbered files recur in every folder, so a name alone must not carry an image into another class or split.
    folders = {sample.label for sample in samples if sample.label in sample.path.parts}
    folders |= set(SPLITS) if any(set(SPLITS) & set(sample.path.parts[-3:]) for sample in samples) else set()
    matched, unknown = [], []
    for path in paths:
        parts = PurePosixPath(path.replace("\\", "/")).parts
        if exact := by_path.get(absolute(path)):
            matched.append(exact)
            continue
        found = next((by_ending[ending] for ending in endings_of(parts) if ending in by_ending), [])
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
