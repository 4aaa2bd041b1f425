"""External validation: scoring a run's model on images from elsewhere."""

from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from lookalike.cache.images import decode_dataset
from lookalike.cache.survey import survey
from lookalike.checks.duplicates import mark_duplicates
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.options import Split
from lookalike.config.settings import Config
from lookalike.console import muted, note
from lookalike.data.cases import files_of
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.patients import apart_from_strangers, share_a_patients_picture, with_known_groups
from lookalike.data.reading import as_the_models
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.protocols import against_gallery
from lookalike.evaluation.run_evaluation import OTHER, Evaluation, score_rows
from lookalike.io.archives import file_of
from lookalike.metrics.intervals import Estimate, Metrics, as_gap, mean_of
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.trivial import kind_of
from lookalike.networks.encoder import TorchEncoder
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

# --- How the metrics on other data differ from those of the run's own test split.


def change_from_test(run: RunFolder, other: Metrics) -> Metrics:
    """From the run's stored metrics, since looking at its test split is the user's decision."""
    own = read_json(run.metrics, "metrics") if run.metrics.exists() else {}
    if own.get("split") not in ("test", "folds"):
        if run.history.exists():
            note("For the change from the run's own test split, score that first with `lookalike evaluate RUN`.")
        return {}
    if "accuracy" in other and "accuracy" not in own["intervals"]:
        note("The run's stored metrics lack its answers. For their change too, repeat `lookalike evaluate RUN` first.")
    change = _gaps(other, own, "accuracy", "kappa", "differential_coverage", "unfamiliar_share")
    if shared := _shared(other.get("answers_per_class", {}), own.get("answers_per_class", {}), "sensitivity"):
        # Of the classes that both have, or the change would be that of the classes.
        if name := kind_of(other).mean_sensitivity:
            change[name] = as_gap(*map(mean_of, zip(*shared.values(), strict=True)))
        if len(shared) == len(other["answers_per_class"]):
            change |= _gaps(other, own, "auroc")
    searches = [one["protocols"].get("against_training", {}).get("model", {}) for one in (other, own)]
    change |= _gaps(searches[0], searches[1], "recall_at_1", "ndcg_at_10")
    if recalls := _shared(searches[0].get("per_class", {}), searches[1].get("per_class", {}), "recall_at_1"):
        change["balanced_recall_at_1"] = as_gap(*map(mean_of, zip(*recalls.values(), strict=True)))
    if not change:
        return {}
    return {
        "change_from_test": change
        | {"split": own["split"], "sensitivity": {label: as_gap(*pair) for label, pair in shared.items()}}
    }


def _gaps(other: Metrics, own: Metrics, *names: str) -> Metrics:
    return {name: as_gap(_stored(other, name), _stored(own, name)) for name in names if _both_have(other, own, name)}


def _shared(other: Metrics, own: Metrics, name: str) -> dict[str, tuple[Estimate, Estimate]]:
    """`other` and `own` have the metrics of each class."""
    by_spelling = {folded(label): one for label, one in own.items()}
    return {
        label: (_stored(one, name), _stored(by_spelling[folded(label)], name))
        for label, one in other.items()
        if _both_have(one, by_spelling.get(folded(label), {}), name)
    }


def _both_have(other: Metrics, own: Metrics, name: str) -> bool:
    return all(name in one.get("intervals", {}) for one in (other, own))


def _stored(metrics: Metrics, name: str) -> Estimate:
    return Estimate(metrics[name], *metrics["intervals"][name])


# --- Keeping what a model has seen out of its evaluation.


def unseen_rows(run: RunFolder, config: Config, dataset: Dataset, on: Split | None) -> tuple[np.ndarray, int]:
    """The rows of other data that the run did not train on, and how many it did."""
    own = _own_samples(run, dataset)
    if not own:
        dataset.warn("This model came without the list of its training images. If some are among these, they leak.")
    trained = _trained(own, config)
    split_of, digests = {one.digest: one.split for one in own}, [one.digest for one in dataset.cases]
    chosen = [row for row, one in enumerate(dataset.cases) if on in (None, one.split or split_of.get(one.digest))]
    learned = {one.digest for one in trained}
    # A case's images may come alone, or joined in another way.
    files = {file for one in trained if one.images for file in files_of(one.input)}
    rows = np.array([row for row in chosen if digests[row] not in learned], dtype=int)
    if files:
        rows = rows[[files.isdisjoint(files_of(dataset.cases[row].input)) for row in rows]]
    if left_out := len(chosen) - len(rows):
        note(f"Leaving out {left_out:,} images that the run trained on.")
    scored = [dataset.cases[row] for row in rows]
    if on is None:
        warn_of_validation_images(dataset, scored, own, "To leave them out, pass --on test.")
    return rows, left_out


def warn_of_validation_images(dataset: Dataset, scored: list[Case], own: list[Case], advice: str) -> None:
    digests = {one.digest for one in own if one.split == "val"}
    if validated := sum(one.digest in digests for one in scored):
        dataset.warn(f"{validated:,} of these images chose the model as its validation split. {advice}")


def trained_samples(run: RunFolder, config: Config, other: Dataset) -> list[Case]:
    """With their groups in the form that the `other` data give them."""
    with muted():
        return _trained(_own_samples(run, other), config)


def _own_samples(run: RunFolder, other: Dataset) -> list[Case]:
    return with_known_groups(read_split(run.split).cases, other.cases) if run.marker.exists() else []


def _trained(cases: list[Case], config: Config) -> list[Case]:
    return [one for one in cases if one.split == "train" or (one.split == "val" and config.budget.refit)]


def check_split_is_unseen(config: Config, on: Split) -> None:
    if on == "val" and config.budget.refit:
        raise LookalikeError(
            "A refitted model has trained on the validation split, so it can only be scored --on test."
        )


# --- External validation: a run's model on images from elsewhere, searched against the run's own cases.


def score_other_data(
    run: RunFolder, config: Config, encoder: TorchEncoder, given: Dataset, on: Split | None, cache: Cache
) -> Evaluation:
    """Without what the run trained on, and near copies of that. `on` takes their split, or else the run's."""
    model = encoder.description
    if model.classes:
        given.kind.check_can_score(model.label_kind)
    as_the_models(given, model.label_kind, model.classes)
    inspect_dataset(given, config.views.window, cache, encoder.views)
    given.check_skipped()
    rows, identical = unseen_rows(run, config, given, on)
    trained = trained_samples(run, config, given)
    new = [replace(given.cases[row], split=OTHER) for row in rows]
    dataset, near_copies = beside_training(given, new, trained, config, cache)
    if not len(dataset.rows(OTHER)):
        part = f"their {on} split has" if on else "these data have"
        raise LookalikeError(f"Apart from images that the run trained on, {part} none to score.")
    _warn_of_classes(dataset, encoder.description.classes)
    images = decode_dataset(dataset, encoder.views, cache)
    rows = dataset.rows(OTHER)
    leaked = leaked_samples(run, [dataset.cases[row] for row in rows], trained, given)
    evaluation = score_rows(run, config, encoder, dataset, images, rows, OTHER, leaked, cache)
    whole = evaluation.with_leaks or evaluation
    whole.metrics["protocols"] |= _against_stored_gallery(run, whole)
    if evaluation.with_leaks and not leaked.all():
        evaluation.metrics["protocols"] |= _against_stored_gallery(run, evaluation)
    if not ({"recall_at_1", "accuracy"} & set(whole.metrics) or len(whole.metrics["protocols"]) > 1):
        raise LookalikeError(
            "Apart from images that the run trained on, these data have fewer than two classes to score, or no "
            "image has a classmate outside its group. The model knows none of their classes either. Check --label."
        )
    metrics: Metrics = evaluation.metrics | {"trained_images_left_out": identical, "near_copies_left_out": near_copies}
    return replace(evaluation, metrics=metrics | change_from_test(run, metrics))


def leaked_samples(run: RunFolder, cases: list[Case], trained: list[Case], given: Dataset) -> np.ndarray:
    """For each sample, whether it shares a group or a duplicate with an image that trained or validated the run.

    The `cases` are among the `given` data. The run's validation images themselves leak only through training
    images, as they do with `--on val`.
    """
    with muted():
        own = with_known_groups(read_split(run.split).cases, given.cases) if trained else []
    own, learned = apart_from_strangers(own, given), {one.path for one in trained}
    trained, validated = [one for one in own if one.path in learned], [one for one in own if one.split == "val"]
    pictures, digests = {one.digest: one.duplicate_of for one in own}, {one.digest for one in validated}
    cases = [replace(one, duplicate_of=pictures.get(one.digest) or one.duplicate_of) for one in cases]

    def are_tied_to(seen: list[Case]) -> np.ndarray:
        groups = Dataset([*cases, *seen]).groups()
        return np.isin(groups[: len(cases)], groups[len(cases) :])

    is_validated = np.array([one.digest in digests for one in cases], bool)
    return are_tied_to(trained) | (are_tied_to(validated) & ~is_validated)


def beside_training(
    given: Dataset, new: list[Case], trained: list[Case], config: Config, cache: Cache
) -> tuple[Dataset, int]:
    """The training split and then the new images, without their near copies of it; and how many those were."""
    present = _in_spelling_of(new, [one for one in trained if file_of(one.path).exists()])
    both = Dataset([replace(one, duplicate_of="") for one in (*present, *new)])
    if present and new:
        with muted():
            mark_duplicates(both, survey(both, config.views.window, cache).thumbnails)
    own = [one for one in both.cases if one.split != OTHER]
    if new and len(own) < len(trained):
        given.warn(
            f"{len(trained) - len(own):,} of the run's {len(trained):,} training images can no longer be read, so "
            "near copies of them go unseen. If they have moved, use `lookalike relocate`."
        )
    if given.same_patients is None and share_a_patients_picture(own, (one for one in both.cases if one.split == OTHER)):
        given.same_patients = True
    pictures = {one.duplicate_of for one in own} - {""}
    kept = [one for one in (both.cases if present else new) if one.split == OTHER and one.duplicate_of not in pictures]
    if copies := len(new) - len(kept):
        note(f"Leaving out {copies:,} near copies of images that the run trained on.")
    return replace(given, cases=[*(one for one in own if one.split == "train"), *kept]), copies


def _in_spelling_of(new: list[Case], cases: list[Case]) -> list[Case]:
    """`MEL` and `mel` are one class."""
    spellings = {folded(label): label for label in {one.label for one in new}}
    return [replace(one, label=spellings.get(folded(one.label), one.label)) for one in cases]


def _warn_of_classes(dataset: Dataset, classes: list[str]) -> None:
    ours, theirs = dataset.classes(OTHER), set(map(folded, classes))
    if classes and (unknown := [label for label in ours if folded(label) not in theirs]):
        dataset.warn(
            f"The model does not know {some_of(unknown)}, so its answers are not scored for those. "
            f"If they are its classes under other names, relabel them as {some_of(classes)}."
        )
    present = set(map(folded, ours))
    if present & theirs and (absent := [label for label in classes if folded(label) not in present]):
        dataset.warn(f"These data have no {some_of(absent)}, so means over the classes are of the others alone.")


def _against_stored_gallery(run: RunFolder, evaluation: Evaluation) -> Metrics:
    """Empty unless the gallery has labelled cases, and they are not just the training images."""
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
    samples, count = evaluation.dataset.cases, len(evaluation.rows)
    queries, pictures = [samples[row] for row in evaluation.rows], {one.digest: one.duplicate_of for one in samples}
    cases = [
        Case(Path(), **own, duplicate_of=pictures.get(own["digest"], ""))
        for own in stored.drop_columns("vector").to_pylist()
    ]
    cases = _in_spelling_of(queries, cases)
    is_labelled = np.array([evaluation.dataset.kind.can_score(one.label) for one in cases], bool)
    labelled = list(compress(cases, is_labelled))
    training = [samples[row] for row in evaluation.dataset.rows("train")]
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
    return {(one.digest, one.label) for one in cases}
