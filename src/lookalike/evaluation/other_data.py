"""External validation: scoring a run's model on other data, without the images that the run trained on."""

from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from lookalike.cache.images import ImageCache, decode_dataset
from lookalike.cache.survey import survey
from lookalike.checks.duplicates import mark_duplicates
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.ancestors import UNKNOWN_ANCESTOR, Ancestors
from lookalike.config.options import Split
from lookalike.config.settings import Config, read_config
from lookalike.console import muted, note
from lookalike.data.cases import files_of
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.patients import rename_coinciding_groups, share_picture_with_same_id, with_known_groups
from lookalike.data.reading import convert_labels_for_model
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.evaluation.protocols import against_gallery
from lookalike.evaluation.run_evaluation import OTHER, Evaluation, score_rows
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.inference.encoder import Encoder
from lookalike.io.archives import file_of
from lookalike.metrics.intervals import Estimate, Metrics, as_gap, mean_of
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.trivial import kind_of
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

CALIBRATION = "calibration"
"""The split name of the images that a run was recalibrated to. They are left out of other data as training images are.
"""
_EARLIER = "earlier"
"""The split name of the images that a model had learned before its run began, by way of `--start-from`."""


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
    rows, identical = unseen_rows(run, config, given, on)
    trained = trained_cases(run, config, given)
    new = [replace(given.cases[row], split=OTHER) for row in rows]
    dataset, near_copies = with_training_cases(given, new, trained, config, cache)
    if not len(dataset.rows(OTHER)):
        part = f"the {on} split of these data has" if on else "these data have"
        raise LookalikeError(f"Apart from images that the run trained on, {part} none to score. Give other data.")
    if dataset.kind.predicts_classes:
        _warn_of_classes(dataset, encoder.description.classes)
    images = decode_dataset(dataset, encoder.views, cache)
    leaked = leaked_cases(run, [dataset.cases[row] for row in dataset.rows(OTHER)], trained, given)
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


def change_from_test(run: RunFolder, other: Metrics) -> Metrics:
    """Return how the metrics on other data differ from those on the run's test split or folds.

    Only stored metrics are used, because the user decides when the test split is scored. Without them, the result is
    empty.
    """
    test = read_json(run.metrics, "metrics") if run.metrics.exists() else {}
    if test.get("split") not in ("test", "folds"):
        if run.history.exists():
            note(
                "To compare these metrics with the run's own test split, first score that split with `lookalike "
                "evaluate RUN`."
            )
        return {}
    if "accuracy" in other and "accuracy" not in test["intervals"]:
        note(
            "The run's stored test metrics do not cover its predictions, so only the search is compared with "
            "them. To compare the predictions too, repeat `lookalike evaluate RUN` first."
        )
    change = _gaps(other, test, "accuracy", "kappa", "differential_coverage", "unfamiliar_share")
    change |= _gaps(other, test, "mean_error", "mean_signed_error", "interval_coverage")
    if shared := _estimates_of_shared_classes(
        other.get("answers_per_class", {}), test.get("answers_per_class", {}), "sensitivity"
    ):
        # Average over the classes that both data sets have, or a different mix of classes would look like a change.
        if name := kind_of(other).mean_sensitivity:
            change[name] = as_gap(*map(mean_of, zip(*shared.values(), strict=True)))
        if len(shared) == len(other["answers_per_class"]):
            change |= _gaps(other, test, "auroc")
    points = [metrics.get("operating_point", {}) for metrics in (other, test)]
    if points[0] and points[0]["threshold"] == points[1].get("threshold"):
        change["operating_point"] = _gaps(points[0], points[1], "sensitivity", "specificity")
    searches = [metrics["protocols"].get("against_training", {}).get("model", {}) for metrics in (other, test)]
    change |= _gaps(searches[0], searches[1], "recall_at_1", "ndcg_at_10")
    if recalls := _estimates_of_shared_classes(
        searches[0].get("per_class", {}), searches[1].get("per_class", {}), "recall_at_1"
    ):
        change["balanced_recall_at_1"] = as_gap(*map(mean_of, zip(*recalls.values(), strict=True)))
    if not change:
        return {}
    return {
        "change_from_test": change
        | {"split": test["split"], "sensitivity": {label: as_gap(*pair) for label, pair in shared.items()}}
    }


def _gaps(other: Metrics, test: Metrics, *names: str) -> Metrics:
    return {
        name: as_gap(_stored_estimate(other, name), _stored_estimate(test, name))
        for name in names
        if _both_have(other, test, name)
    }


def _estimates_of_shared_classes(other: Metrics, test: Metrics, name: str) -> dict[str, tuple[Estimate, Estimate]]:
    """Return the two estimates of the metric `name` for each class that both data sets have.

    `other` and `test` map class names to the metrics of that class.
    """
    by_spelling = {folded(label): of_class for label, of_class in test.items()}
    return {
        label: (_stored_estimate(of_class, name), _stored_estimate(by_spelling[folded(label)], name))
        for label, of_class in other.items()
        if _both_have(of_class, by_spelling.get(folded(label), {}), name)
    }


def _both_have(other: Metrics, test: Metrics, name: str) -> bool:
    return all(name in metrics.get("intervals", {}) for metrics in (other, test))


def _stored_estimate(metrics: Metrics, name: str) -> Estimate:
    return Estimate(metrics[name], *metrics["intervals"][name])


def unseen_rows(run: RunFolder, config: Config, dataset: Dataset, on: Split | None) -> tuple[np.ndarray, int]:
    """Return the rows of other data that the run did not train on, and the number of rows that it did train on."""
    run_cases = _run_cases(run, dataset)
    if not run_cases:
        dataset.warn(
            "This model came without the list of its training images, so they cannot be left out. If these data "
            "include any of them, the metrics are too high."
        )
    elif not Ancestors.of(config.start_from).is_complete:
        dataset.warn(UNKNOWN_ANCESTOR)
    trained = _trained(run_cases, config)
    split_of, digests = {case.digest: case.split for case in run_cases}, [case.digest for case in dataset.cases]
    chosen = [row for row, case in enumerate(dataset.cases) if on in (None, case.split or split_of.get(case.digest))]
    learned = {case.digest for case in trained}
    # An image that was trained on as part of a case may return on its own, or as part of another case.
    files = {file for case in trained if case.images for file in files_of(case.input)}
    rows = np.array([row for row in chosen if digests[row] not in learned], dtype=int)
    if files:
        rows = rows[[files.isdisjoint(files_of(dataset.cases[row].input)) for row in rows]]
    if left_out := len(chosen) - len(rows):
        note(f"Leaving out {counted(left_out, 'image')} that the run trained on.")
    scored = [dataset.cases[row] for row in rows]
    if on is None:
        warn_of_validation_images(dataset, scored, run_cases, "To leave them out, pass --on test.")
    return rows, left_out


def warn_of_validation_images(dataset: Dataset, scored: list[Case], run_cases: list[Case], advice: str) -> None:
    """Warn if any of the `scored` cases are validation images of the run, which were used to choose its model."""
    digests = {case.digest for case in run_cases if case.split == "val"}
    if validated := sum(case.digest in digests for case in scored):
        dataset.warn(
            f"{validated:,} of these images are in the run's validation split, which chose the model, so their "
            f"results are optimistic. {advice}"
        )


def trained_cases(run: RunFolder, config: Config, other: Dataset) -> list[Case]:
    """Return the cases that the run trained on, with their groups in the form that the `other` data use."""
    with muted():
        return _trained(_run_cases(run, other), config)


def cases_with_digests(run: RunFolder, digests: set[str], other: Dataset, model: str) -> list[Case]:
    """Return these cases of the run's split or gallery, with their groups in the form that the `other` data use."""
    with muted():
        cases = [case for case in _run_cases(run, other) if case.digest in digests]
    if (remaining := digests - {case.digest for case in cases}) and run.gallery.exists():
        from lookalike.gallery.store import Gallery  # Imported late, since LanceDB is slow to load.

        if Gallery.exists(run.gallery):
            found = Gallery(run.gallery, model).cases_with("digest", sorted(remaining))
            added = [Case(Path(one.path), one.label, one.group, digest=one.digest, images=one.images) for one in found]
            cases += with_known_groups(added, other.cases)
    return cases


def _run_cases(run: RunFolder, other: Dataset) -> list[Case]:
    return [case for cases in _cases_by_run(run, other) for case in cases]


def _cases_by_run(run: RunFolder, other: Dataset) -> list[list[Case]]:
    """Return the cases that shaped the model in each of the run's ancestors, and lastly the cases of the run itself.

    An ancestor's case is left out if a later run used it in the same way.
    """
    if not run.marker.exists():
        return [[]]
    by_run = [read_split(run.split).cases]
    uses = {(case.digest, case.split) for case in by_run[0]}
    for cases in Ancestors.of(read_config(run.config).start_from).cases:
        further = [case for case in cases if uses.isdisjoint({(case.digest, case.split), (case.digest, "train")})]
        uses |= {(case.digest, case.split) for case in further}
        by_run.insert(0, [replace(case, split=_EARLIER) if case.split == "train" else case for case in further])
    return [with_known_groups(cases, other.cases) for cases in by_run]


def _trained(cases: list[Case], config: Config) -> list[Case]:
    splits = ["train", CALIBRATION, _EARLIER] + ["val"] * config.budget.refit
    return [case for case in cases if case.split in splits]


def check_split_is_unseen(config: Config, on: Split) -> None:
    """Refuse to score the validation split of a model that was refitted on that split."""
    if on == "val" and config.budget.refit:
        raise LookalikeError(
            "A refitted model has trained on the validation split, so it can only be scored --on test."
        )


def leaked_cases(run: RunFolder, cases: list[Case], trained: list[Case], given: Dataset) -> np.ndarray:
    """Return whether each case shares a group or a duplicate with a training or validation image of the run.

    The `cases` are a subset of the `given` data. A case that is itself a validation image of the run counts as leaked
    only if it is tied to a training image, as with `--on val`.
    """
    with muted():
        *of_ancestors, own = _cases_by_run(run, given) if trained else [[]]
    in_splits = {case.path for of_run in (*of_ancestors, own) for case in of_run}
    own += [case for case in trained if case.path not in in_splits]  # A segmenter also learns from the gallery.
    run_cases = [case for of_run in (*of_ancestors, own) for case in rename_coinciding_groups(of_run, given)]
    learned = {case.path for case in trained}
    trained, validated = (
        [case for case in run_cases if case.path in learned],
        [case for case in run_cases if case.split == "val"],
    )
    pictures, digests = {case.digest: case.duplicate_of for case in run_cases}, {case.digest for case in validated}
    cases = [replace(case, duplicate_of=pictures.get(case.digest) or case.duplicate_of) for case in cases]

    def are_tied_to(seen: list[Case]) -> np.ndarray:
        groups = Dataset([*cases, *seen]).groups()
        return np.isin(groups[: len(cases)], groups[len(cases) :])

    is_validated = np.array([case.digest in digests for case in cases], bool)
    return are_tied_to(trained) | (are_tied_to(validated) & ~is_validated)


def with_training_cases(
    given: Dataset, new: list[Case], trained: list[Case], config: Config, cache: Cache
) -> tuple[Dataset, int]:
    """Return a data set of the run's training cases followed by the `new` cases, and the number of copies left out.

    A new case is left out if it is a near copy of a case that the run trained on.
    """
    present = _in_spelling_of(new, [case for case in trained if file_of(case.path).exists()])
    both = Dataset([replace(case, duplicate_of="") for case in (*present, *new)])
    if present and new:
        with muted():
            mark_duplicates(both, survey(both, config.views.window, cache).thumbnails)
    readable = [case for case in both.cases if case.split != OTHER]
    if new and len(readable) < len(trained):
        given.warn(
            f"{len(trained) - len(readable):,} of the run's {len(trained):,} training images can no longer be "
            "read, so near copies of them cannot be found and left out. If the images have moved, use `lookalike "
            "relocate`."
        )
    if given.same_patients is None and share_picture_with_same_id(
        readable, (case for case in both.cases if case.split == OTHER)
    ):
        given.same_patients = True
    pictures = {case.duplicate_of for case in readable} - {""}
    kept = [
        case for case in (both.cases if present else new) if case.split == OTHER and case.duplicate_of not in pictures
    ]
    if copies := len(new) - len(kept):
        note(f"Leaving out {counted(copies, 'near copy', 'near copies')} of images that the run trained on.")
    return replace(given, cases=[*(case for case in readable if case.split == "train"), *kept]), copies


def _in_spelling_of(new: list[Case], cases: list[Case]) -> list[Case]:
    """Return `cases` with their labels spelt as in the `new` cases, so that `MEL` and `mel` are one class."""
    spellings = {folded(label): label for label in {case.label for case in new}}
    return [replace(case, label=spellings.get(folded(case.label), case.label)) for case in cases]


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
    queries, pictures = (
        [all_cases[row] for row in evaluation.rows],
        {case.digest: case.duplicate_of for case in all_cases},
    )
    cases = [
        Case(Path(), **record, duplicate_of=pictures.get(record["digest"], ""))
        for record in stored.drop_columns("vector").to_pylist()
    ]
    cases = _in_spelling_of(queries, cases)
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
