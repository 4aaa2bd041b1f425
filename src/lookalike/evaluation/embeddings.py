"""Reading embeddings that were made elsewhere, and matching them to the cases of a data set for `score`."""

import zipfile
from pathlib import Path, PurePosixPath

import numpy as np

from lookalike.data.dataset import SPLITS, Case
from lookalike.data.tables.images import PathEndings
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.io.files import absolute, without_suffix


def read_embeddings(file: Path) -> tuple[list[str], np.ndarray]:
    """Return the image paths and their embeddings (N, D) from an .npz file."""
    try:
        with np.load(file, allow_pickle=False) as arrays:
            paths, vectors = arrays["paths"].astype(str), arrays["embeddings"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise LookalikeError(
            f"Cannot read {file} ({error}). It must be an .npz file with `paths`, an array of text, and `embeddings`."
        ) from error
    if paths.ndim != 1 or vectors.ndim != 2 or len(paths) != len(vectors):
        raise LookalikeError(
            f"{file} has paths of shape {paths.shape} and embeddings of shape {vectors.shape}. Give a row per "
            "path in `embeddings`."
        )
    return paths.tolist(), vectors


def matching_cases(paths: list[str], cases: list[Case], file: Path, data: Path) -> list[Case]:
    """Return the case that each path in the embeddings `file` refers to.

    The file may come from another machine, so a path is matched with the case whose path shares its longest ending.
    """
    by_path = {case.path: case for case in cases}
    forms = ((case, name) for case in cases for name in {case.path.name, without_suffix(case.path.name)})
    endings = PathEndings(((*case.path.parent.parts, name), case) for case, name in forms)

    # File names such as 1.png recur in many folders, so a match by name must not cross class or split folders.
    folders = {case.label for case in cases if case.label in case.path.parts}
    folders |= set(SPLITS) if any(set(SPLITS) & set(case.path.parts[-3:]) for case in cases) else set()
    matched, unknown = [], []
    for path in paths:
        parts = PurePosixPath(path.replace("\\", "/")).parts
        if exact := by_path.get(absolute(path)):
            matched.append(exact)
            continue
        candidates = next((matches for _, matches in endings.matches(parts)), [])
        if len(candidates) > 1:
            raise LookalikeError(
                f"{path!r} in {file} matches several images: {some_of(case.path for case in candidates)}. Store "
                "longer paths, so that each path names one image."
            )
        if candidates and (other_folders := folders.intersection(parts[-3:-1]) - set(candidates[0].path.parts)):
            raise LookalikeError(
                f"{path!r} in {file} lies under {min(other_folders)}, unlike {candidates[0].path}, which has the "
                "same name. Check that the embeddings were made from DATA."
            )
        matched += candidates
        unknown += [] if candidates else [path]
    if unknown:
        raise LookalikeError(
            f"{data} has no label for {counted(len(unknown), 'path')} of {file}: {some_of(unknown)}. Check that the "
            "embeddings were made from DATA."
        )
    if len(set(matched)) < len(matched):
        raise LookalikeError(f"Several paths of {file} mean the same image of {data}. Give each image once.")
    return matched
