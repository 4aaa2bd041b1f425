"""Predicting with a run's model. The predictor is read from the model's folder, or fitted once and stored there."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lookalike.cache.images import ImageCache
from lookalike.cache.run_data import open_run_data, read_run_split
from lookalike.console import muted, note
from lookalike.data.cases import CaseInput
from lookalike.data.dataset import Dataset
from lookalike.data.labels.text import folded
from lookalike.data.leaks import leaked_queries
from lookalike.data.sampling import at_most
from lookalike.data.split_file import read_split
from lookalike.data.splits import deal_folds
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.evaluation.precision import awaits_trial_of_predictions, finish_trial
from lookalike.evaluation.reliability import useless_model_notes
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.operating_points import Goal, OperatingPoint
from lookalike.metrics.predictions import Answers, answers_of
from lookalike.networks.opening import for_own_images
from lookalike.prediction.answer import Answer
from lookalike.prediction.predictor import FROM_EARLIER_RELEASE, Examples, Predictor
from lookalike.prediction.priors import Priors
from lookalike.prediction.regressor import predictor_class
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of, locked

if TYPE_CHECKING:
    from lookalike.gallery.filters import Filters

_IMAGES_IN_A_CHUNK = 2048
_SINGLE_IMAGES_NOTE = (
    "The model learned whole cases, so its probabilities are not calibrated for single images of a case."
)


class RunPredictor:
    """Makes predictions with a run's model, and attaches any warnings about their reliability."""

    def __init__(
        self, run: RunFolder, encoder: Encoder, cache_dir: str | Path | None = None, reads_gallery: bool = True
    ) -> None:
        """`run` may also be a `model/` folder without its run. That folder must already hold a fitted predictor.

        The run's gallery is read only for a note about classes that the model never learned.
        """
        self._reads_gallery = reads_gallery
        self._run, self._encoder, self._cache_dir = run, encoder, cache_dir
        self.classes, self._kind = encoder.description.classes, encoder.description.label_kind
        self._file = run.predictor if run.marker.exists() else run.path / run.predictor.name
        self._loaded: tuple[object, Predictor, list[str]] | None = None

    def answer(self, encoded: Encoded, level: float, priors: Priors = None) -> Answer:
        """Return the predictions for encoded cases. The differential holds the true class with probability `level`."""
        by_frame = not self._encoder.description.cases.whole
        if (
            by_frame
            and encoded.parts is not None
            and any(part and part.alone is None and part.images[1:] for part in encoded.parts)
        ):
            raise LookalikeError(
                Message(
                    "An earlier release indexed this case without its frames, which a prediction needs. To "
                    "predict, give the case's file."
                )
            )
        predictor, cautions = self._current()
        if priors is not None and predictor.priors is None:
            predictor = self.completed()
        answer = predictor.answer(encoded, self.classes, level, self._kind, priors)
        answer = replace(answer, notes=[*cautions, *answer.notes])
        labels = self._gallery_filters.values("label") if self._gallery_filters else []
        if answer.classes and (unknown := sorted(set(self._kind.classes(labels)) - set(self.classes))):
            remark = (
                f"The gallery also has classes that the model never learned, and cannot name: {some_of(unknown)}. "
                "They are never predicted."
            )
            return replace(answer, notes=[*answer.notes, remark])
        return answer

    def answer_each(
        self,
        items: Sequence[CaseInput],
        skipped: dict[str, str] | None,
        level: float,
        per_image: bool,
        priors: Priors,
    ) -> Iterator[tuple[Answer, Encoded]]:
        """Yield predictions with their embeddings for a few cases at a time, which limits the use of memory.

        The first result has no rows. It makes a model that cannot predict raise its error before any image is read.
        """
        encoder = self._encoder.with_image_embeddings() if per_image else self._encoder
        _ = self._gallery_filters  # Open the gallery now, while the graph may still be compiling.
        cases_before = 0
        for encoded in chain([encoder.encode_all([])], _in_chunks(encoder.encode_files(items, skipped))):
            if not per_image:
                yield self.answer(encoded, level, priors), encoded
                continue
            cases, numbers, images = encoded.by_image()
            answer = self.answer(images, level, priors)
            notes = answer.notes + [_SINGLE_IMAGES_NOTE] * encoder.description.cases.whole
            seconds = encoded.seconds(cases, numbers)
            yield replace(answer, notes=notes, case=cases_before + cases, number=numbers, seconds=seconds), encoded
            cases_before += len(encoded.vectors)

    def logits(self, encoded: Encoded) -> np.ndarray:
        return self._current()[0].logits(encoded)

    def directions(self) -> np.ndarray:
        """Return the weights (D, C) with which each dimension of an embedding contributes to each class's logit."""
        return self._current()[0].probe[: self._encoder.subspaces.dim]

    def shift_of(self, appearances: np.ndarray, probabilities: np.ndarray, groups: np.ndarray) -> Metrics | None:
        """Test whether unlabelled images differ from the training images as a whole."""
        return self._current()[0].shift_of(appearances, probabilities, groups)

    def set_operating_point(self, goal: Goal) -> OperatingPoint:
        """Choose an operating point on the validation images, and store it in place of any earlier one."""
        if not (held_out := (predictor := self.completed()).held_out):
            raise LookalikeError(FROM_EARLIER_RELEASE)
        point = OperatingPoint.choose(goal, held_out, self.classes, self._kind)
        if point != predictor.operating_point:
            with locked(self._run.path) if self._run.marker.exists() else nullcontext():
                replace(predictor, operating_point=point).write(self._file, self._encoder.identity)
        return point

    def completed(self) -> Predictor:
        """Return the predictor, after adding to an older one its results on the run's images, if those can be read.

        The predictor's probabilities do not change.
        """
        predictor = self.load_or_fit()
        if predictor.held_out is None and self._run.marker.exists():
            with suppress(LookalikeError), muted():  # The images may be gone, and the run may be read-only.
                predictor = predictor.with_summaries(*_examples(*self._run_data())[:2], self._kind)
                predictor.write(self._file, self._encoder.identity)
        return predictor

    def _current(self) -> tuple[Predictor, list[str]]:
        """Return the predictor and the cautions about it. A new operating point in its file takes effect at once."""
        if not self._loaded or self._stamp() not in (None, self._loaded[0]):
            stamp, predictor = self._stamp(), self.load_or_fit()
            self._loaded = stamp, predictor, useless_model_notes(self._run, predictor)
        return self._loaded[1:]

    def _stamp(self) -> tuple[int, int] | None:
        try:
            return (status := self._file.stat()).st_ino, status.st_mtime_ns
        except OSError:
            return None

    def load_or_fit(self) -> Predictor:
        """Return the stored predictor. If there is none, fit one to the run's images and store it.

        If bfloat16 has not been tried on predictions yet, it is tried now, which may turn the encoder to float32.
        """
        if not self.classes:
            raise LookalikeError(Message("This model has no classes, so it cannot predict. Train one on labels."))
        is_run, file = self._run.marker.exists(), self._file
        if stored := predictor_class(self._kind).read(file, self._encoder.identity):
            predictor = self._with_groups(stored, file) if stored.score_groups is None and is_run else stored
            if awaits_trial_of_predictions(self._encoder):
                finish_trial(self._encoder, self._run, predictor)
            return predictor
        if not (is_run and read_split(self._run.split).cases):
            raise LookalikeError(
                "This model has no predictor yet, and fitting one needs the training images. Run `lookalike "
                "predict` once with the run that the model came from, and copy `model/` again."
            )
        fitted = self._fit()
        if awaits_trial_of_predictions(self._encoder):
            finish_trial(self._encoder, self._run, fitted)
            if self._encoder.backend.precision == "float32":  # The calibration must fit the vectors that it will get.
                fitted = fit_predictor(*self._run_data())
        with suppress(LookalikeError):  # The run may be read-only.
            fitted.write(file, self._encoder.identity)
        return fitted

    def settle_precision(self) -> None:
        """Finish any open trial of bfloat16, so that everything that is embedded afterwards has one precision."""
        if awaits_trial_of_predictions(self._encoder):
            with suppress(LookalikeError):  # This model cannot predict.
                self.load_or_fit()

    def _with_groups(self, stored: Predictor, file: Path) -> Predictor:
        """Add the validation groups, taken from the run's split, to a predictor that release 0.2.0 stored without them.

        The predictor's probabilities do not change, and no image is read.
        """
        from lookalike.config.settings import read_config  # Imported late, since a stored predictor needs no settings.

        dataset = read_run_split(self._run)
        if not dataset.cases:
            return stored
        truths, is_known = _truths(dataset, self.classes)
        if self._run.read_manifest().folds is not None:
            data, train = read_config(self._run.config).data, dataset.rows("train")
            labels, groups = dataset.numbered(self.classes).numbers[train], dataset.groups()[train]
            rows = train[deal_folds(labels, groups, data.validation_folds, data.split_seed) >= 0]
        else:
            rows = (val := _unleaked_validation(dataset))[is_known[val]]
        if upgraded := stored.with_groups(truths[rows], dataset.groups()[rows], dataset.kind):
            with suppress(LookalikeError):  # The run may be read-only.
                upgraded.write(file, self._encoder.identity)
        return upgraded or stored

    @cached_property
    def _gallery_filters(self) -> "Filters | None":
        if not (self._reads_gallery and self._run.gallery.exists()):
            return None
        # Imported late, since LanceDB is slow to load.
        from lookalike.gallery.edited import EditedGallery
        from lookalike.gallery.filters import Filters

        if not EditedGallery.exists(self._run.gallery):
            return None
        return Filters(EditedGallery(self._run, self._encoder.identity))

    def _fit(self) -> Predictor:
        if len(self.classes) > MOST_CLASSES_TO_PREDICT:
            limit = (
                f"Predicting takes up to {MOST_CLASSES_TO_PREDICT} classes, and the model has {len(self.classes):,}."
            )
            raise LookalikeError(Message(f"{limit} Use `lookalike search`, which gives the vote of the nearest cases."))
        note("Fitting the predictor to the run's images. This is done only once.")
        return fit_predictor(*self._run_data())

    def _run_data(self) -> tuple[Encoder, list[str], Dataset, ImageCache, bool, Cache]:
        """Return the arguments of `fit_predictor` for this run."""
        from lookalike.config.settings import read_config  # Imported late, since a stored predictor needs no settings.

        cache, config = cache_of(self._run, self._cache_dir), read_config(self._run.config)
        dataset, images = open_run_data(self._run, self._encoder.views, cache)
        encoder = for_own_images(self._encoder, config.is_scored_from_features)
        return encoder, self.classes, dataset, images, config.budget.refit, cache


def fit_predictor(
    encoder: Encoder, classes: list[str], dataset: Dataset, images: ImageCache, is_refitted: bool, cache: Cache
) -> Predictor:
    """Fit a predictor to the training split, and calibrate it on the validation images that do not leak.

    A model that `is_refitted` has trained on both splits, so both are used for fitting and none is left to calibrate.
    """
    train, val, ordinary = _examples(encoder, classes, dataset, images, is_refitted, cache)
    cuts = encoder.description.cuts_between_learners
    return predictor_class(dataset.kind).fit(
        train.encoded, train.truths, *val, ordinary, kind=dataset.kind, groups=train.groups, cuts=cuts
    )


def _examples(
    encoder: Encoder, classes: list[str], dataset: Dataset, images: ImageCache, is_refitted: bool, cache: Cache
) -> tuple[Examples, Examples, tuple[Encoded, Encoded]]:
    """Return the images to fit a predictor to, those to calibrate it on, and the two sets of ordinary images."""
    truth, train, val = dataset.numbered(classes), dataset.rows("train"), _unleaked_validation(dataset)
    labels, is_known = _truths(dataset, classes)
    train = at_most(MOST_IMAGES_FOR_A_PREDICTOR, train, truth.numbers)
    fitted, held_out = (np.union1d(train, val), val[:0]) if is_refitted else (train, val)
    fitted, held_out = fitted[is_known[fitted]], held_out[is_known[held_out]]
    if lost := [name for number, name in enumerate(classes) if not truth[fitted].have(number).any()]:
        raise LookalikeError(
            Message(
                f"No training image of {some_of(lost)} is left, so the predictor cannot be fitted. Train a new run."
            )
        )
    rows = np.union1d(train, val)
    encoded = encoder.encode_rows(images, rows, cache)

    def encoded_of(subset: np.ndarray) -> Encoded:
        return encoded[np.searchsorted(rows, subset)]

    groups = dataset.groups()
    to_fit, to_calibrate = (Examples(encoded_of(part), labels[part], groups[part]) for part in (fitted, held_out))
    return to_fit, to_calibrate, (encoded_of(train), encoded_of(val))


def _truths(dataset: Dataset, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's true label in the form that the predictor takes, and whether the model knows that label."""
    truths = dataset.numbered(classes).truths(len(classes))
    return truths, np.all([targets < max(2, len(classes)) for targets in dataset.kind.questions(truths)], axis=0)


def _unleaked_validation(dataset: Dataset) -> np.ndarray:
    """Return the rows of the validation images that share no group or duplicate with a training image.

    Calibrating on leaked images would make the predictor overconfident.
    """
    return dataset.rows("val")[~leaked_queries(dataset, "val")]


def _in_chunks(batches: Iterable[Encoded]) -> Iterator[Encoded]:
    """Join small batches into chunks of at least `_IMAGES_IN_A_CHUNK` images. The last chunk may be smaller."""
    pending, images = [], 0
    for batch in batches:
        pending.append(batch)
        images += sum(map(batch.image_count, range(len(batch.vectors))))
        if images >= _IMAGES_IN_A_CHUNK:
            yield Encoded.joining(pending)
            pending, images = [], 0
    if pending:
        yield Encoded.joining(pending)


def paired_with_truth(answer: Answer, dataset: Dataset, rows: np.ndarray) -> Answers:
    """Pair the predictions for these rows of the data set with their true labels, so that they can be scored.

    If the data spell a class differently from the model, the data's spelling is used.
    """
    labels = dataset.labels()[rows].tolist()
    spellings = {folded(name): name for name in dataset.kind.named(labels)}
    truth = dataset.kind.numbered(labels, [spellings.get(folded(name), name) for name in answer.classes])
    differential = np.zeros(answer.probabilities.shape, bool)
    places = {name: place for place, name in enumerate(answer.classes)}
    for of_case, names in zip(differential, answer.differential, strict=True):
        of_case[[places[name] for name in names]] = True
    groups = dataset.groups()[rows]
    answers = answers_of(dataset.kind, answer.outputs, answer.unfamiliar, differential, truth, groups)
    return replace(answers, priors=None if answer.priors is None else tuple(answer.priors), decisions=answer.decisions)
