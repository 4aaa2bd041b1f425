"""The predictor: calibrated probabilities, the differential, and the test for unfamiliar images."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from lookalike.data.labels import UNKNOWN, Classes, LabelKind
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.inference.encoded import Encoded
from lookalike.inference.whitening import whitening_of
from lookalike.metrics.probes import (
    conformal_thresholds,
    fewest_groups,
    fit_probe,
    fit_scales,
    held_out_probabilities,
    logits_of,
)
from lookalike.prediction.answer import Answer, Frames
from lookalike.prediction.frames import predict_case
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import FORMAT_VERSIONS, check_version

FAMILIARITY_FILE = "familiarity.safetensors"
FEWEST_IMAGES = 8
_SHARE_FLAGGED = 0.05
# The share of ordinary images that a prediction flags as unfamiliar. It is lower than the share that a search flags
# (`_SHARE_FLAGGED`), since a flagged image gets no prediction.
_SHARE_UNFAMILIAR = 0.01
# The web page shows a warning heading above any note that contains the words "not calibrated".
_BY_FRAME_NOTE = (
    "The model learned single images, so each frame, slice or tile was scored alone. The probabilities of such a case "
    "are the mean over the frames that show its predicted class, or over all frames if none stands out. They are "
    "not calibrated for whole cases. A class that one frame shows at 99% is never ruled out."
)


@dataclass(frozen=True)
class Familiarity:
    """A test of whether an image is unlike a set of known images.

    An image is unfamiliar if the Mahalanobis distance of its appearance (its mean frozen features) from the known
    images' appearances exceeds `limit`.
    """

    mean: np.ndarray
    whitening: np.ndarray
    limit: np.ndarray

    @classmethod
    def fit(cls, appearances: np.ndarray, ordinary: np.ndarray, share: float = _SHARE_FLAGGED) -> "Familiarity":
        """Fit the test to the known images' `appearances`, and set its limit to flag `share` of the `ordinary` images.

        `ordinary` holds the appearances of images of the same kind that are not among the known images.
        """
        whitening = whitening_of(appearances)
        unlimited = cls(appearances.mean(axis=0), whitening, np.array([np.inf]))
        # With the limit at this rank, a new ordinary image exceeds it with a probability of about `share`.
        rank = min(len(ordinary), math.ceil((1 - share) * (len(ordinary) + 1)))
        return cls(unlimited.mean, whitening, np.sort(unlimited.distances(ordinary))[rank - 1 : rank])

    def distances(self, appearances: np.ndarray) -> np.ndarray:
        return np.linalg.norm((appearances - self.mean) @ self.whitening, axis=1)

    def is_unfamiliar(self, appearances: np.ndarray) -> np.ndarray:
        return self.distances(appearances) > self.limit * (1 + 1e-4)

    def write(self, folder: Path) -> None:
        write_bytes(folder / FAMILIARITY_FILE, save(vars(self)))

    @classmethod
    def read(cls, folder: Path) -> "Familiarity | None":
        try:
            return cls(**load((folder / FAMILIARITY_FILE).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, SafetensorError, TypeError) as error:
            raise LookalikeError(
                f"{folder / FAMILIARITY_FILE} is damaged. Delete it, and run `lookalike index` again."
            ) from error


@dataclass(frozen=True)
class Predictor:
    """Turns embeddings into calibrated class probabilities, and into the classes that cannot be ruled out."""

    probe: np.ndarray
    """The (D + A + 1, C) matrix that maps an embedding, its appearance and a constant 1 to calibrated logits."""
    scores: np.ndarray
    """The conformal scores (V,): each validation image's held-out probability for its true class or each finding."""
    score_labels: np.ndarray
    """The number (V,) of the class or finding that each entry of `scores` belongs to."""
    score_groups: np.ndarray | None
    """The number (V,) of the group that each score came from, or None for a predictor of release 0.2.0."""
    training_images: int
    familiarity: Familiarity | None
    validation_images: int
    base_rates: np.ndarray | None = None
    """For a model of findings, the share (C,) of the training images that have each finding. Otherwise None."""

    @classmethod
    def fit(
        cls,
        train: Encoded,
        truths: np.ndarray,
        val: Encoded,
        val_truths: np.ndarray,
        val_groups: np.ndarray,
        ordinary: tuple[Encoded, Encoded] | None = None,
        *,
        kind: LabelKind,
    ) -> "Predictor":
        """Fit a predictor to the training images, and calibrate it on the validation images.

        Two linear probes are fitted, one on the embeddings and one on the frozen features, and validation decides their
        weights. The first alone would be overconfident, since the model has fitted these images, and it sees only what
        training kept.

        The truths have the form of `Labels.truths`. `ordinary` are the two sets of images on which the test for
        unfamiliar images is fitted and calibrated, which are `train` and `val` by default.
        """
        fitted = []
        for labels, val_labels in zip(kind.questions(truths), kind.questions(val_truths), strict=True):
            probes = _fit_probes(train, labels, val, val_labels)
            fitted.append(_calibrated(probes, _logits(probes, val), val_labels, val_groups))
        return cls._from_fitted(fitted, truths, val_truths, val_groups, ordinary or (train, val), kind)[0]

    @classmethod
    def fit_by_folds(
        cls,
        train: Encoded,
        truths: np.ndarray,
        groups: np.ndarray,
        folds: np.ndarray,
        by_fold: list[Encoded],
        ordinary: tuple[Encoded, Encoded],
        kind: LabelKind,
    ) -> tuple["Predictor", np.ndarray]:
        """Fit a predictor that is calibrated by cross-validation, and return it with the held-out probabilities.

        `folds` gives each image's fold, or a negative number if it is never held out. `by_fold` holds the embeddings of
        the same images under each fold's model.
        """
        fitted, held_out = [], folds >= 0
        for labels in kind.questions(truths):
            logits = np.empty((2, len(labels), max(2, labels.max() + 1)))
            for fold, encoded in enumerate(by_fold):
                probes = _fit_probes(encoded[folds != fold], labels[folds != fold], encoded[:0], labels[:0])
                logits[:, folds == fold] = _logits(probes, encoded[folds == fold])
            probes = _fit_probes(train, labels, train[:0], labels[:0])
            fitted.append(_calibrated(probes, logits[:, held_out], labels[held_out], groups[held_out]))
        return cls._from_fitted(fitted, truths, truths[held_out], groups[held_out], ordinary, kind)

    @classmethod
    def _from_fitted(
        cls,
        fitted: list[tuple[np.ndarray, np.ndarray]],
        truths: np.ndarray,
        val_truths: np.ndarray,
        val_groups: np.ndarray,
        ordinary: tuple[Encoded, Encoded],
        kind: LabelKind,
    ) -> tuple["Predictor", np.ndarray]:
        """Assemble a predictor from the fitted probes, and return it with the joined held-out probabilities.

        `fitted` has a probe and its held-out probabilities for each question: one for classes, or one for each finding.
        """
        probe = kind.join_probes([probe for probe, _ in fitted])
        held_out = kind.join_probabilities([probabilities for _, probabilities in fitted])
        base_rates = kind.base_rates(truths)
        known, new = (part.appearances for part in ordinary)
        can_tell = min(len(known), len(new)) >= FEWEST_IMAGES
        familiarity = Familiarity.fit(known, new, _SHARE_UNFAMILIAR) if can_tell else None
        rows, labels = kind.conformal_pairs(val_truths)
        scores, groups = held_out[rows, labels], np.unique(val_groups[rows], return_inverse=True)[1]
        return cls(probe, scores, labels, groups, len(truths), familiarity, len(val_truths), base_rates), held_out

    def with_groups(self, val_truths: np.ndarray, val_groups: np.ndarray, kind: LabelKind) -> "Predictor | None":
        """Return a copy of a predictor of release 0.2.0 with the groups of its validation images filled in.

        The result is None if the given images are not the ones that the predictor was calibrated on.
        """
        rows, labels = kind.conformal_pairs(val_truths)
        if len(val_truths) != self.validation_images or not np.array_equal(labels, self.score_labels):
            return None
        return replace(self, score_groups=np.unique(val_groups[rows], return_inverse=True)[1])

    def answer(self, encoded: Encoded, classes: list[str], level: float, kind: LabelKind | None = None) -> Answer:
        """Predict each case's class, with a differential that holds the true class with probability `level`.

        A case that carries separate embeddings of its images (`Parts.alone`) is scored frame by frame.
        """
        if not 0.5 <= level < 1:
            raise LookalikeError(Message(f"The level must be at least 0.5 and below 1, such as 0.9, not {level:g}."))
        kind, thresholds = kind or Classes(), self._thresholds(len(classes), level)
        uninformed = np.full(len(classes), 1 / len(classes)) if self.base_rates is None else self.base_rates
        probabilities, unfamiliar = self._probabilities(encoded, kind)
        probabilities[unfamiliar] = uninformed
        named, possible = kind.said(probabilities), kind.differential(probabilities, thresholds) | unfamiliar[:, None]
        frames: list[Frames | None] = [None] * len(probabilities)
        for row, parts in enumerate(() if encoded.parts is None else encoded.parts):
            if parts is None or parts.alone is None or len(parts.images) == 1:
                continue
            numbers, images = parts.as_single_images()
            of_frames, unfamiliar_frames = self._probabilities(images, kind)
            case = predict_case(of_frames, unfamiliar_frames, uninformed, thresholds, classes, kind)
            probabilities[row], unfamiliar[row] = case.probabilities, case.unfamiliar
            named[row], possible[row] = case.named, case.possible
            likeliest_first = sorted(case.shown_in, key=lambda number: -probabilities[row, number])
            shown_in = {classes[number]: numbers[case.shown_in[number]].tolist() for number in likeliest_first}
            frames[row] = Frames(len(numbers), shown_in, numbers[unfamiliar_frames].tolist())

        def names_of(chosen: np.ndarray) -> list[list[str]]:
            orders = np.argsort(-probabilities, axis=1, kind="stable")
            return [
                [classes[number] for number in order[mask[order]]] for order, mask in zip(orders, chosen, strict=True)
            ]

        predicted = [
            None if is_unfamiliar else kind.label_of(names)
            for names, is_unfamiliar in zip(names_of(named), unfamiliar, strict=True)
        ]
        grade = kind.expected_grade(np.where(unfamiliar[:, None], np.nan, probabilities), classes)
        notes = self._notes(classes, level, kind) + [_BY_FRAME_NOTE] * any(frames)
        by_frame = frames if any(frames) else None
        return Answer(probabilities, predicted, names_of(possible), unfamiliar, notes, list(classes), grade, by_frame)

    def _probabilities(self, encoded: Encoded, kind: LabelKind) -> tuple[np.ndarray, np.ndarray]:
        """Return the images' class probabilities (N, C), and whether each image is unfamiliar (N,)."""
        probabilities = kind.probabilities(logits_of(self.probe, np.hstack([encoded.vectors, encoded.appearances])))
        if self.familiarity is None:
            return probabilities, np.zeros(len(probabilities), bool)
        return probabilities, self.familiarity.is_unfamiliar(encoded.appearances)

    def _thresholds(self, classes: int, level: float) -> np.ndarray:
        """Return for each class (C,) the probability below which it is ruled out, which is never above 1 - `level`."""
        if self.score_groups is None:
            return np.zeros(classes)
        conformal = conformal_thresholds(self.scores, self.score_labels, self.score_groups, classes, level)
        return np.minimum(conformal, round(1 - level, 12))

    def _notes(self, classes: list[str], level: float, kind: LabelKind) -> list[str]:
        basis = (
            f"The prediction rests on {self.training_images:,} training images "
            f"of the model's {len(classes):,} {kind.name}"
        )
        cannot_flag = ["The run has too few images to recognise an image that is unlike them, so none is flagged."] * (
            self.familiarity is None
        )
        if not len(self.scores):
            return [
                f"{basis}. No validation image of those classes was held out of training, so the probabilities are "
                "not calibrated, and no class is ruled out.",
                *cannot_flag,
            ]
        notes = [f"{basis}, and is calibrated on {self.validation_images:,} validation images."]
        if self.score_groups is None:
            notes.append(
                "This predictor was made by 0.2.0, which did not store the groups of those images, so no class is "
                "ruled out. Run `lookalike predict` once with the run that trained it, and copy `model/` again."
            )
            return notes + cannot_flag
        pairs = np.unique(np.column_stack([self.score_labels, self.score_groups]), axis=0)
        counts, needed = np.bincount(pairs[:, 0], minlength=len(classes)), fewest_groups(level)
        if rare := [name for name, count in zip(classes, counts, strict=True) if count < needed]:
            apart = ", each from another patient or group" * (len(pairs) < len(self.scores))
            notes.append(
                f"Ruling a class out at {100 * level:g}% takes {needed} validation images of it{apart}. These "
                f"classes have fewer, so they are in every differential: {some_of(rare)}."
            )
        return notes + cannot_flag

    def write(self, path: Path, model: str) -> None:
        """Save the predictor with the identity (`model`) of the encoder whose embeddings it was fitted to."""
        arrays = {name: np.ascontiguousarray(getattr(self, name)) for name in ("probe", "scores", "score_labels")}
        metadata = {"format_version": FORMAT_VERSIONS["model"], "model": model, "training_images": self.training_images}
        arrays |= asdict(self.familiarity) if self.familiarity else {}
        arrays |= {name: array for name in ("base_rates", "score_groups") if (array := getattr(self, name)) is not None}
        metadata["validation_images"] = self.validation_images
        write_bytes(path, save(arrays, {key: str(value) for key, value in metadata.items()}))

    @classmethod
    def read(cls, path: Path, model: str) -> "Predictor | None":
        """Load a stored predictor, or return None if there is none or it was fitted for another model than `model`."""
        if not path.exists():
            return None
        try:
            with safe_open(path, "np") as file:
                metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            check_version("model", int(metadata["format_version"]), path)
            probe, scores, score_labels = (arrays.pop(name) for name in ("probe", "scores", "score_labels"))
            base_rates, calibrated_on = arrays.pop("base_rates", None), int(metadata["validation_images"])
            # An older predictor has no groups. `RunPredictor` adds them from the run's split, if there are scores.
            groups = arrays.pop("score_groups", None if len(scores) else np.empty(0, np.int64))
            familiarity = Familiarity(**arrays) if arrays else None
            predictor = cls(
                probe,
                scores,
                score_labels,
                groups,
                int(metadata["training_images"]),
                familiarity,
                calibrated_on,
                base_rates,
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise LookalikeError(
                f"{path} is damaged. Delete it, and the next prediction will rebuild it from the run's images."
            ) from error
        return predictor if metadata["model"] == model else None


def _fit_probes(train: Encoded, labels: np.ndarray, val: Encoded, val_labels: np.ndarray) -> list[np.ndarray]:
    """Fit one linear probe to the embeddings and one to the appearances, ignoring images whose label is unknown."""
    train, val = train[labels != UNKNOWN], val[val_labels != UNKNOWN]
    pairs = (train.vectors, val.vectors), (train.appearances, val.appearances)
    return [
        fit_probe(train_features, labels[labels != UNKNOWN], val_features, val_labels[val_labels != UNKNOWN])
        for train_features, val_features in pairs
    ]


def _calibrated(
    probes: list[np.ndarray], logits: np.ndarray, val_labels: np.ndarray, val_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the two probes into one calibrated probe, and return it with the held-out validation probabilities."""
    scales, bias = fit_scales(logits, val_labels)
    first, second = (scale * probe for scale, probe in zip(scales, probes, strict=True))
    probe = np.vstack([first[:-1], second[:-1], first[-1] + second[-1] + bias])
    return probe, held_out_probabilities(logits, val_labels, val_groups)


def _logits(probes: list[np.ndarray], encoded: Encoded) -> np.ndarray:
    """Return the logits (2, N, C) of the probe on the embeddings and of the probe on the appearances."""
    return np.stack(list(map(logits_of, probes, (encoded.vectors, encoded.appearances))))
