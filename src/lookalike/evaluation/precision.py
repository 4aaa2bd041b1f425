"""Trying whether a model's graph may run in bfloat16, which is nearly twice as fast as float32.

The trial compares what users see: each image's nearest neighbours, and the predictions.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from lookalike.config.options import DEFAULT_LEVEL
from lookalike.console import muted
from lookalike.data.cases import CaseFiles
from lookalike.data.dataset import Case
from lookalike.data.planes import open_as_seen
from lookalike.data.split_file import read_split
from lookalike.data.views import Views, read_pictures
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.inference.graph import GraphBackend, StoredGraph
from lookalike.inference.runtime import has_bfloat16
from lookalike.prediction.predictor import Predictor
from lookalike.storage.run_folder import RunFolder

_MOST_IMAGES, _FEWEST_IMAGES, _IMAGES_OF_A_CASE, _NEIGHBOURS = 128, 32, 4, 10
_LEAST_NEIGHBOURS_KEPT, _MOST_CHANGE_OF_A_PREDICTION = 0.93, 0.02
# A smaller network takes less time than decoding its images does.
_FEWEST_BYTES_OF_WEIGHTS = 4_000_000


def try_bfloat16(
    stored: StoredGraph, description: Description, cases: Sequence[Case], predictor: Predictor | None
) -> dict[str, Any] | None:
    """Run the graph in both precisions on a sample of the cases, and return how much the results differ.

    Validation cases are sampled first, and test cases never. The result is None if bfloat16 would gain nothing on this
    CPU, or if too few images can be read.
    """
    if not stored.content or len(stored.network.weights) < _FEWEST_BYTES_OF_WEIGHTS or not has_bfloat16():
        return None
    shuffled = (cases[row] for row in np.random.default_rng(0).permutation(len(cases)))
    sample = sorted((case for case in shuffled if case.split != "test"), key=lambda case: case.split != "val")
    with muted():
        images = list(islice(_images_of(sample[:_MOST_IMAGES], Views(description.views)), _MOST_IMAGES))
    if len(images) < _FEWEST_IMAGES:
        return None
    backends = GraphBackend(stored, description), GraphBackend(stored, description, "bfloat16")
    exact, rounded = (Encoder(backend).encode_images(images) for backend in backends)
    return compare_precisions(exact, rounded, description, predictor)


def awaits_trial_of_predictions(encoder: Encoder) -> bool:
    """Return whether the encoder runs in bfloat16 after a trial that had no predictor, and judged only neighbours."""
    backend = encoder.backend
    if not isinstance(backend, GraphBackend) or backend.precision == "float32":
        return False
    trial = backend.stored.facts.get("bfloat16")
    return trial is not None and trial.get("prediction_change") is None


def finish_trial(encoder: Encoder, run: RunFolder, predictor: Predictor) -> None:
    """Repeat the trial with the predictor and store its result. Unless it shows no harm, the encoder turns to float32.

    If the run's images cannot be read or the result cannot be stored, the trial is left to a later command.
    """
    backend = encoder.backend
    assert isinstance(backend, GraphBackend)
    trial: dict[str, Any] | None = None
    if run.split.exists() and os.access(run.model, os.W_OK):
        with suppress(LookalikeError):
            if trial := try_bfloat16(backend.stored, backend.description, read_split(run.split).cases, predictor):
                backend.stored.facts["bfloat16"] = trial
                backend.stored.write(run.model)
    if not (trial and trial["is_harmless"]):
        backend.stop_rounding()


def compare_precisions(
    exact: Encoded, rounded: Encoded, description: Description, predictor: Predictor | None
) -> dict[str, Any]:
    """Return how much two embeddings of the same images differ, and whether the difference `is_harmless`.

    `neighbours_kept` is the share of each image's ten nearest neighbours that stay. `prediction_change` is the mean of
    the largest change in any of an image's probabilities, or None without a predictor. The change in a predicted number
    is taken as a share of the range of the images' predictions.
    """
    if not (np.isfinite(rounded.vectors).all() and np.isfinite(rounded.appearances).all()):
        return {"images": len(exact.vectors), "is_harmless": False}
    before, after = (_similarities_to_others(encoded.vectors) for encoded in (exact, rounded))
    # Similarities are compared and not row numbers, since duplicates are equally near.
    found = np.take_along_axis(before, np.argsort(-after)[:, :_NEIGHBOURS], axis=1)
    kept, change = float((found >= np.sort(before)[:, [-_NEIGHBOURS]]).mean()), None
    if predictor:
        first, second = (
            predictor.answer(encoded, description.classes, DEFAULT_LEVEL, description.label_kind)
            for encoded in (exact, rounded)
        )
        if first.value is None or second.value is None:
            change = float(np.abs(first.probabilities - second.probabilities).max(axis=1).mean())
        else:
            change = float(np.abs(first.value - second.value).mean() / max(np.ptp(first.value), 1e-12))
    return {
        "images": len(exact.vectors),
        "neighbours_kept": kept,
        "prediction_change": change,
        "is_harmless": kept >= _LEAST_NEIGHBOURS_KEPT and (change or 0) <= _MOST_CHANGE_OF_A_PREDICTION,
    }


def _similarities_to_others(vectors: np.ndarray) -> np.ndarray:
    return np.where(np.eye(len(vectors), dtype=bool), -np.inf, vectors @ vectors.T)


def _images_of(cases: Sequence[Case], views: Views) -> Iterator[Image.Image]:
    """Yield the cases' readable images. A case of many images gives a few that are evenly spaced."""
    for batch in read_pictures(views, [case.path for case in cases if not case.images], skipped={}):
        yield from (picture.reduced for picture in batch)
    for files in (case.input for case in cases):
        if isinstance(files, CaseFiles):
            with suppress(LookalikeError):
                contents = open_as_seen(files, views.settings)
                contents.thin_out(max(1, len(contents.parts) // _IMAGES_OF_A_CASE))
                yield from (image for image in contents.reduced(views) if image is not None)
