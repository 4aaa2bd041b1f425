"""A run's predictor: read from its model's folder, or fitted to its images and stored there."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lookalike.cache.images import ImageCache
from lookalike.cache.run_data import open_run_data, read_run_split
from lookalike.console import note
from lookalike.data.cases import CaseInput
from lookalike.data.dataset import Dataset
from lookalike.data.labels.text import folded
from lookalike.data.leaks import leaked_queries
from lookalike.data.sampling import at_most
from lookalike.data.split_file import read_split
from lookalike.data.splits import deal_folds
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.evaluation.reliability import useless_model_notes
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.metrics.predictions import Answers, answers_of
from lookalike.prediction.answer import Answer
from lookalike.prediction.predictor import Predictor
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of

if TYPE_CHECKING:
    from lookalike.gallery.filters import Filters

_IMAGES_IN_A_CHUNK = 2048
_LEARNED_CASES = "The model learned whole cases, so its probabilities are not calibrated for their single images."


class RunPredictor:
    def __init__(self, run: RunFolder, encoder: Encoder, cache_dir: str | Path | None = None) -> None:
        """`run` may be a `model/` folder alone, which must then hold its predictor."""
        self._run, self._encoder, self._cache_dir = run, encoder, cache_dir
        self.classes, self._kind = encoder.description.classes, encoder.description.label_kind

    def answer(self, encoded: Encoded, level: float) -> Answer:
        by_frame = not self._encoder.description.cases.whole
        if (
            by_frame
            and encoded.parts is not None
            and any(one and one.alone is None and one.images[1:] for one in encoded.parts)
        ):
            raise LookalikeError(
                Message("An earlier release indexed this case without its frames. To predict, give its file.")
            )
        answer = self._predictor.answer(encoded, self.classes, level, self._kind)
        answer = replace(answer, notes=[*self._cautions, *answer.notes])
        labels = self._gallery_filters.values("label") if self._gallery_filters else []
        if unknown := sorted(set(self._kind.classes(labels)) - set(self.classes)):
            also = f"The gallery also has classes that the model never learned, and cannot name: {some_of(unknown)}."
            return replace(answer, notes=[*answer.notes, also])
        return answer

    def answer_each(
        self, items: Sequence[CaseInput], skipped: dict[str, str] | None, level: float, per_image: bool
    ) -> Iterator[tuple[Answer, Encoded]]:
        """The answers for a few items at a time, with their vectors, so that memory holds the frames of few cases.

        The first answer has no rows, so that a model which cannot answer says so before the long work.
        """
        encoder = self._encoder.keeping_images() if per_image else self._encoder
        cases_before = 0
        for encoded in chain([encoder.encode_all([])], _in_chunks(encoder.encode_files(items, skipped))):
            if not per_image:
                yield self.answer(encoded, level), encoded
                continue
            cases, numbers, images = encoded.by_image()
            answer = self.answer(images, level)
            notes = answer.notes + [_LEARNED_CASES] * encoder.description.cases.whole
            yield replace(answer, notes=notes, case=cases_before + cases, number=numbers), encoded
            cases_before += len(encoded.vectors)

    def directions(self) -> np.ndarray:
        """(D, C): what each number of an embedding adds to each class's logit."""
        return self._predictor.probe[: self._encoder.subspaces.dim]

    @cached_property
    def _predictor(self) -> Predictor:
        return self.load_or_fit()

    @cached_property
    def _cautions(self) -> list[str]:
        return useless_model_notes(self._run, self._predictor)

    def load_or_fit(self) -> Predictor:
        if not self.classes:
            raise LookalikeError(Message("This model has no classes, so it cannot predict. Train one on labels."))
        is_run = self._run.marker.exists()
        file = self._run.predictor if is_run else self._run.path / self._run.predictor.name
        if stored := Predictor.read(file, self._encoder.identity):
            return self._with_groups(stored, file) if stored.score_groups is None and is_run else stored
        if not (is_run and read_split(self._run.split).cases):
            raise LookalikeError(
                "This model has no predictor yet. Run `lookalike predict` once with its run, and copy `model/` again."
            )
        fitted = self._fit()
        with suppress(LookalikeError):  # The run may be read-only.
            fitted.write(file, self._encoder.identity)
        return fitted

    def _with_groups(self, stored: Predictor, file: Path) -> Predictor:
        """Upgrade a predictor of 0.2.0 from the run's split. Its probabilities stay, and no image is read."""
        from lookalike.config.settings import read_config  # Imported late, since planning loads PyTorch.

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
        if not self._run.gallery.exists():
            return None
        # Imported late, since LanceDB is slow to load.
        from lookalike.gallery.edited import EditedGallery
        from lookalike.gallery.filters import Filters

        if not EditedGallery.exists(self._run.gallery):
            return None
        return Filters(EditedGallery(self._run, self._encoder.identity))

    def _fit(self) -> Predictor:
        from lookalike.config.settings import read_config  # Imported late, since planning loads PyTorch.

        if len(self.classes) > MOST_CLASSES_TO_PREDICT:
            limit = (
                f"Predicting takes up to {MOST_CLASSES_TO_PREDICT} classes, and the model has {len(self.classes):,}."
            )
            raise LookalikeError(Message(f"{limit} Use the vote of `search`."))
        note("Fitting the predictor, which is done once.")
        cache = cache_of(self._run, self._cache_dir)
        dataset, images = open_run_data(self._run, self._encoder.views, cache)
        return fit_predictor(
            self._encoder, self.classes, dataset, images, read_config(self._run.config).budget.refit, cache
        )


def fit_predictor(
    encoder: Encoder, classes: list[str], dataset: Dataset, images: ImageCache, is_refitted: bool, cache: Cache
) -> Predictor:
    truth, train, val = dataset.numbered(classes), dataset.rows("train"), _unleaked_validation(dataset)
    labels, is_known = _truths(dataset, classes)
    train = at_most(MOST_IMAGES_FOR_A_PREDICTOR, train, truth.numbers)
    fitted, held_out = (np.union1d(train, val), val[:0]) if is_refitted else (train, val)
    fitted, held_out = fitted[is_known[fitted]], held_out[is_known[held_out]]
    if lost := [name for number, name in enumerate(classes) if not truth[fitted].have(number).any()]:
        raise LookalikeError(Message(f"No training image of {some_of(lost)} is left to learn from. Train anew."))
    rows = np.union1d(train, val)
    encoded = encoder.encode_rows(images, rows, cache)

    def of(some: np.ndarray) -> Encoded:
        return encoded[np.searchsorted(rows, some)]

    groups = dataset.groups()[held_out]
    return Predictor.fit(
        of(fitted), labels[fitted], of(held_out), labels[held_out], groups, (of(train), of(val)), kind=dataset.kind
    )


def _truths(dataset: Dataset, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """What the model should answer for each image, and whether that is among the model's classes."""
    truths = dataset.numbered(classes).truths(len(classes))
    return truths, np.all([own < max(2, len(classes)) for own in dataset.kind.questions(truths)], axis=0)


def _unleaked_validation(dataset: Dataset) -> np.ndarray:
    """The model knows the leaked validation images as well as its training images, so they would make it too sure."""
    return dataset.rows("val")[~leaked_queries(dataset, "val")]


def _in_chunks(batches: Iterable[Encoded]) -> Iterator[Encoded]:
    held, images = [], 0
    for batch in batches:
        held.append(batch)
        images += sum(map(batch.image_count, range(len(batch.vectors))))
        if images >= _IMAGES_IN_A_CHUNK:
            yield Encoded.joining(held)
            held, images = [], 0
    if held:
        yield Encoded.joining(held)


def beside_truth(answer: Answer, dataset: Dataset, rows: np.ndarray) -> Answers:
    """`answer` is for these rows. A class that the data spell differently takes their spelling."""
    labels = dataset.labels()[rows].tolist()
    spellings = {folded(name): name for name in dataset.kind.named(labels)}
    truth = dataset.kind.numbered(labels, [spellings.get(folded(name), name) for name in answer.classes])
    differential = np.zeros(answer.probabilities.shape, bool)
    places = {name: place for place, name in enumerate(answer.classes)}
    for own, names in zip(differential, answer.differential, strict=True):
        own[[places[name] for name in names]] = True
    groups = dataset.groups()[rows]
    return answers_of(dataset.kind, answer.probabilities, answer.unfamiliar, differential, truth, groups)
