"""External validation: scoring a run's model on other data, without the images that the run trained on."""

from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from lookalike.cache.images import ImageCache, decode_dataset
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.options import Split
from lookalike.config.settings import Config
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.reading import convert_labels_for_model
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.change_from_test import change_from_test
from lookalike.evaluation.protocols import against_gallery
from lookalike.evaluation.run_evaluation import OTHER, Evaluation, score_rows
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.evaluation.seen_cases import SeenCases, in_spelling_of, with_training_cases
from lookalike.inference.encoder import Encoder
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.retrieval import Embedded
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


@dataclass(frozen=True)
class UnseenData:
    """Other data without the images that a run trained on."""

    dataset: Dataset
    """The run's training cases, followed by the new cases in the split `OTHER`."""
    images: ImageCache
    leaked: np.ndarray
    """Whether each new case shares a group or a duplicate with the images that made the model."""
    left_out: Metrics


def unseen_data(
    run: RunFolder, config: Config, encoder: Encoder, given: Dataset, on: Split | None, cache: Cache
) -> UnseenData:
    """Prepare the `given` data for the run's model, leaving out its training images and their near copies.

    `on` selects one split. It refers to the split that the given data state, or else to the run's split.
    """
    model = encoder.description
    if model.classes:
        given.kind.check_can_score(model.label_kind)
    convert_labels_for_model(given, model.label_kind, model.classes)
    inspect_dataset(given, config.views.window, cache, encoder.views)
    given.check_skipped()
    seen = SeenCases(run, config, given)
    rows, identical = seen.unseen_rows(on)
    new = [replace(given.cases[row], split=OTHER) for row in rows]
    dataset, near_copies = with_training_cases(given, new, seen.trained, config, cache)
    if not len(dataset.rows(OTHER)):
        part = f"the {on} split of these data has" if on else "these data have"
        raise LookalikeError(f"Apart from images that the run trained on, {part} none to score. Give other data.")
    if dataset.kind.predicts_classes:
        _warn_of_classes(dataset, encoder.description.classes)
    images = decode_dataset(dataset, encoder.views, cache)
    leaked = seen.leaks([dataset.cases[row] for row in dataset.rows(OTHER)])
    return UnseenData(
        dataset, images, leaked, {"trained_images_left_out": identical, "near_copies_left_out": near_copies}
    )


def score_other_data(
    run: RunFolder, config: Config, encoder: Encoder, given: Dataset, on: Split | None, cache: Cache
) -> Evaluation:
    """Score the run's model on the part of the `given` data that `unseen_data` keeps."""
    data = unseen_data(run, config, encoder, given, on, cache)
    dataset, leaked = data.dataset, data.leaked
    evaluation = score_rows(run, config, encoder, dataset, data.images, dataset.rows(OTHER), OTHER, leaked, cache)
    whole = evaluation.with_leaks or evaluation
    whole.metrics["protocols"] |= _against_stored_gallery(run, whole)
    if evaluation.with_leaks and not leaked.all():
        evaluation.metrics["protocols"] |= _against_stored_gallery(run, evaluation)
    if not ({"recall_at_1", "accuracy", "mean_error"} & set(whole.metrics) or len(whole.metrics["protocols"]) > 1):
        raise LookalikeError(
            "Nothing can be scored. Apart from images that the run trained on, these data have fewer than two "
            "classes, or no class has images from two groups. The model knows none of their classes either. "
            "Check --label."
        )
    metrics: Metrics = evaluation.metrics | data.left_out | _shift(run, evaluation, cache)
    return replace(evaluation, metrics=metrics | change_from_test(run, metrics))


def _shift(run: RunFolder, evaluation: Evaluation, cache: Cache) -> Metrics:
    """Return the test of whether the scored images differ from the training images, if the model can make it."""
    if not (answers := evaluation.answers):
        return {}
    predictor = RunPredictor(run, evaluation.encoder, cache.folder).load_or_fit()
    appearances = evaluation.encoder.encode_rows(evaluation.images, evaluation.rows, cache).appearances
    indicators = np.where(answers.is_known[:, None], answers.true_classes == 1, answers.probabilities)
    shift = predictor.shift_of(appearances, indicators, answers.groups)
    return {"is_recalibrated": predictor.is_recalibrated} | ({"shift": shift} if shift else {})


def _warn_of_classes(dataset: Dataset, classes: list[str]) -> None:
    in_data, in_model = dataset.classes(OTHER), set(map(folded, classes))
    if classes and (unknown := [label for label in in_data if folded(label) not in in_model]):
        dataset.warn(
            f"The model does not know {some_of(unknown)}, so its predictions are not scored for those classes. If "
            f"they are the model's classes under other names, relabel them as {some_of(classes)}."
        )
    present = set(map(folded, in_data))
    if present & in_model and (absent := [label for label in classes if folded(label) not in present]):
        dataset.warn(
            f"These data have no {some_of(absent)}, so the means over classes cover only the remaining classes."
        )


def _against_stored_gallery(run: RunFolder, evaluation: Evaluation) -> Metrics:
    """Return the metrics of searching the run's stored gallery with the evaluation's queries.

    The result is empty if the gallery has no labelled cases, or if they are exactly the training images.
    """
    if not run.gallery.exists():
        return {}
    # Imported late, since LanceDB is slow to load.
    from lookalike.gallery.edited import EditedGallery
    from lookalike.gallery.stale import renew_if_stale
    from lookalike.gallery.store import Gallery, matrix

    if not Gallery.exists(run.gallery):
        return {}
    renew_if_stale(run, evaluation.encoder)
    stored = EditedGallery(run, evaluation.encoder.identity).select(["label", "group", "digest", "vector"])
    all_cases, count = evaluation.dataset.cases, len(evaluation.rows)
    queries = [all_cases[row] for row in evaluation.rows]
    pictures = {case.digest: case.duplicate_of for case in all_cases}
    cases = [
        Case(Path(), **record, duplicate_of=pictures.get(record["digest"], ""))
        for record in stored.drop_columns("vector").to_pylist()
    ]
    cases = in_spelling_of(queries, cases)
    is_labelled = np.array([evaluation.dataset.kind.can_score(case.label) for case in cases], bool)
    labelled = list(compress(cases, is_labelled))
    training = [all_cases[row] for row in evaluation.dataset.rows("train")]
    if not labelled or _contents(labelled) == _contents(training):
        return {}
    both = Dataset([*queries, *labelled], kind=evaluation.dataset.kind)
    labels, groups = both.numbered(), both.groups()
    embedded = Embedded.of(
        np.vstack([evaluation.queries.model.vectors, matrix(stored["vector"])[is_labelled]]), labels, groups
    )
    systems = against_gallery(embedded[:count], embedded[count:], labels.names)
    return {"against_gallery": systems} if systems else {}


def _contents(cases: list[Case]) -> set[tuple[str, str]]:
    return {(case.digest, case.label) for case in cases}
