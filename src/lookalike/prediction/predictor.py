"""The predictor: calibrated probabilities, the differential, and the decision at an operating point."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy.special import softmax

from lookalike.data.labels import UNKNOWN, Classes, LabelKind
from lookalike.errors import LookalikeError, Message, in_words, some_of
from lookalike.inference.encoded import Encoded
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.operating_points import Decisions, HeldOut, OperatingPoint
from lookalike.metrics.probes import (
    conformal_thresholds,
    fewest_groups,
    fit_probe,
    fit_scales,
    held_out_probabilities,
    logits_of,
)
from lookalike.metrics.shift import Reference
from lookalike.prediction.answer import Answer, Frames
from lookalike.prediction.familiarity import CANNOT_FLAG, Familiarity
from lookalike.prediction.frames import predict_case
from lookalike.prediction.priors import Priors, shares_of
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import FORMAT_VERSIONS, check_version

FROM_EARLIER_RELEASE = (
    "This model's predictor is from an earlier release, which did not keep its results on the validation images. Run "
    "`lookalike evaluate` once with the run that trained it, and copy `model/` again."
)
# The web page shows a warning heading above any note that contains the words "not calibrated".
_BY_FRAME_NOTE = (
    "The model learned single images, so each frame, slice or tile was scored alone. The probabilities of such a case "
    "are the mean over the frames that show its predicted class, or over all frames if none stands out. They are "
    "not calibrated for whole cases. A class that one frame shows at 99% is never ruled out."
)
_MOST_NAMED = 8


def _too_rare_note(rare: list[str], needed: int, unit: str) -> str:
    """Name the classes that are in every differential. The web page finds their names by the words around them."""
    names = in_words(rare) if len(rare) <= _MOST_NAMED else some_of(rare, _MOST_NAMED)
    noun, each = ("class", "it") if len(rare) == 1 else ("classes", "each")
    return f"The {noun} {names} can never be ruled out, because {each} has fewer than {needed} validation {unit}."


class Examples(NamedTuple):
    """Labelled images, with their `truths` in the form of `Labels.truths`."""

    encoded: Encoded
    truths: np.ndarray
    groups: np.ndarray


class _Calibrated(NamedTuple):
    """A calibrated probe, with two sets of probabilities (V, C) for the validation images."""

    probe: np.ndarray
    cross_fitted: np.ndarray
    """From calibrations that were fitted without each image's group. The conformal scores are taken from these."""
    final: np.ndarray
    """From the probe's calibration. An operating point needs these, because the differences between the other
    calibrations would spread the scores and put its threshold too far out."""


class _Cases(NamedTuple):
    """The predictions for N cases as arrays. `CasePrediction` describes them, and `scores` meet the thresholds."""

    probabilities: np.ndarray
    unfamiliar: np.ndarray
    named: np.ndarray
    possible: np.ndarray
    scores: np.ndarray
    frames: list[Frames | None]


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
    held_out: HeldOut | None = None
    """The results on the validation images. Like `priors` and `reference`, it is None in an older predictor."""
    priors: np.ndarray | None = None
    """The share (C,) of each class that the probabilities assume, which is their mean over the validation images."""
    reference: Reference | None = None
    operating_point: OperatingPoint | None = None
    is_recalibrated: bool = False
    """Whether a sample from another source has taken the place of the validation images."""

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
        groups: np.ndarray | None = None,
        cuts: Sequence[int] = (),
    ) -> "Predictor":
        """Fit a predictor to the training images, and calibrate it on the validation images.

        Two linear probes are fitted, one on the embeddings and one on the frozen features, and validation decides their
        weights. The first alone would be overconfident, since the model has fitted these images, and it sees only what
        training kept. If `cuts` divide the embedding among learners, each part gets its own probe. A single probe would
        trust most the learner that has best memorised the training images.

        The truths have the form of `Labels.truths`. `ordinary` are the two sets of images on which the test for
        unfamiliar images is fitted and calibrated, which are `train` and `val` by default. `groups` are the training
        images' groups, and by default each image is a group.
        """
        fitted = []
        for labels, val_labels in zip(kind.questions(truths), kind.questions(val_truths), strict=True):
            probes = _fit_probes(train, labels, val, val_labels, cuts)
            fitted.append(_calibrated(probes, _logits(probes, val, cuts), val_labels, val_groups))
        fitted_to = Examples(train, truths, np.arange(len(truths)) if groups is None else groups)
        return cls._from_fitted(
            fitted, fitted_to, Examples(val, val_truths, val_groups), ordinary or (train, val), kind
        )[0]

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
        val = Examples(train[held_out], truths[held_out], groups[held_out])
        return cls._from_fitted(fitted, Examples(train, truths, groups), val, ordinary, kind)

    @classmethod
    def _from_fitted(
        cls,
        fitted: list[_Calibrated],
        train: Examples,
        val: Examples,
        ordinary: tuple[Encoded, Encoded],
        kind: LabelKind,
    ) -> tuple["Predictor", np.ndarray]:
        """Assemble a predictor from the fitted probes, and return it with the joined held-out probabilities.

        `fitted` has an entry for each question: one for classes, or one for each finding.
        """
        held_out = kind.join_probabilities([entry.cross_fitted for entry in fitted])
        scores: dict[str, Any] = conformal_scores(held_out, val, kind)
        predictor = cls(
            probe=kind.join_probes([entry.probe for entry in fitted]),
            training_images=len(train.truths),
            familiarity=Familiarity.for_predictions(*ordinary),
            validation_images=len(val.truths),
            base_rates=kind.base_rates(train.truths),
            **scores,
        )
        final = kind.join_probabilities([entry.final for entry in fitted])
        return predictor.with_summaries(train, val, kind, final), held_out

    def with_groups(self, val_truths: np.ndarray, val_groups: np.ndarray, kind: LabelKind) -> "Predictor | None":
        """Return a copy of a predictor of release 0.2.0 with the groups of its validation images filled in.

        The result is None if the given images are not the ones that the predictor was calibrated on.
        """
        rows, labels = kind.conformal_pairs(val_truths)
        if len(val_truths) != self.validation_images or not np.array_equal(labels, self.score_labels):
            return None
        return replace(self, score_groups=np.unique(val_groups[rows], return_inverse=True)[1])

    def with_summaries(
        self, train: Examples, val: Examples, kind: LabelKind, probabilities: np.ndarray | None = None
    ) -> "Predictor":
        """Return a copy with the `held_out` results, the `priors` and the `reference` of these images.

        `probabilities` (V, C) are the held-out probabilities of `val`. By default the predictor computes them.
        """
        indicators = kind.indicators(train.truths, self.probe.shape[1])
        held_out = self.held_out_on(val, kind, probabilities)
        shares = ((indicators == 1).sum(axis=0) + 0.5) / ((indicators != UNKNOWN).sum(axis=0) + 1)
        return replace(
            self,
            held_out=held_out,
            priors=held_out.probabilities.mean(axis=0, dtype=float) if len(val.truths) else shares,
            reference=Reference.fit(train.encoded.appearances, indicators == 1, train.groups),
        )

    def held_out_on(self, val: Examples, kind: LabelKind, probabilities: np.ndarray | None = None) -> HeldOut:
        computed, unfamiliar = self._probabilities(val.encoded, kind)
        return HeldOut(
            computed if probabilities is None else probabilities,
            kind.indicators(val.truths, self.probe.shape[1]),
            np.unique(val.groups, return_inverse=True)[1],
            unfamiliar,
        )

    def answer(
        self, encoded: Encoded, classes: list[str], level: float, kind: LabelKind | None = None, priors: Priors = None
    ) -> Answer:
        """Predict each case's class, with a differential that holds the true class with probability `level`.

        A case that carries separate embeddings of its images (`Parts.alone`) is scored frame by frame. With `priors`,
        the probabilities are those of a population in which the classes have these shares.
        """
        check_level(level)
        kind = kind or Classes()
        usual = self._predict_cases(encoded, classes, self._thresholds(len(classes), level), kind)
        cases, possible, notes, shares = usual, usual.possible, self._notes(classes, level, kind), self.priors
        if priors is not None:
            adjusted = self._for_priors(priors, classes, kind)
            # A sensitivity does not depend on the priors, so the usual differential and decisions stay valid.
            cases = adjusted._predict_cases(encoded, classes, np.full(len(classes), round(1 - level, 12)), kind)
            possible, shares = kind.without_gaps(possible | cases.possible), adjusted.priors
            notes.append(_priors_note(classes, shares))
        probabilities, unfamiliar = cases.probabilities, cases.unfamiliar

        def names_of(chosen: np.ndarray) -> list[list[str]]:
            orders = np.argsort(-probabilities, axis=1, kind="stable")
            return [
                [classes[number] for number in order[mask[order]]] for order, mask in zip(orders, chosen, strict=True)
            ]

        predicted = [
            None if is_unfamiliar else kind.label_of(names)
            for names, is_unfamiliar in zip(names_of(cases.named), unfamiliar, strict=True)
        ]
        grade = kind.expected_grade(np.where(unfamiliar[:, None], np.nan, probabilities), classes)
        frames = cases.frames if any(cases.frames) else None
        notes += [_BY_FRAME_NOTE] * bool(frames)
        answer = Answer(probabilities, predicted, names_of(possible), unfamiliar, notes, list(classes), grade, frames)
        answer = replace(answer, priors=shares)
        if not self.operating_point:
            return answer
        notes = notes + self.operating_point.notes(classes, kind)
        return replace(answer, notes=notes, decisions=Decisions(self.operating_point, usual.scores))

    def _predict_cases(self, encoded: Encoded, classes: list[str], thresholds: np.ndarray, kind: LabelKind) -> _Cases:
        """Predict each case, and rule out the classes whose probabilities are below their `thresholds` (C,)."""
        uninformed = np.full(len(classes), 1 / len(classes)) if self.base_rates is None else self.base_rates
        probabilities, unfamiliar = self._probabilities(encoded, kind)
        probabilities[unfamiliar] = uninformed
        named, possible = kind.said(probabilities), kind.differential(probabilities, thresholds) | unfamiliar[:, None]
        scores = self._scores(probabilities, unfamiliar, kind)
        frames: list[Frames | None] = [None] * len(probabilities)
        for row, parts in enumerate(() if encoded.parts is None else encoded.parts):
            if parts is None or parts.alone is None or len(parts.images) == 1:
                continue
            numbers, images = parts.as_single_images()
            of_frames, unfamiliar_frames = self._probabilities(images, kind)
            case = predict_case(of_frames, unfamiliar_frames, uninformed, thresholds, classes, kind)
            probabilities[row], unfamiliar[row] = case.probabilities, case.unfamiliar
            named[row], possible[row] = case.named, case.possible
            # A clip is positive if the frames of any class that it shows are, even if other frames dilute its mean.
            views = np.array([case.probabilities, *(of_frames[rows].mean(axis=0) for rows in case.shown_in.values())])
            scores[row] = self._scores(views, np.array(case.unfamiliar), kind).max(axis=0)
            likeliest_first = sorted(case.shown_in, key=lambda number: -probabilities[row, number])
            shown_in = {classes[number]: numbers[case.shown_in[number]].tolist() for number in likeliest_first}
            frames[row] = Frames(len(numbers), shown_in, numbers[unfamiliar_frames].tolist()).timed(parts.seconds)
        return _Cases(probabilities, unfamiliar, named, possible, scores, frames)

    def _scores(self, probabilities: np.ndarray, unfamiliar: np.ndarray, kind: LabelKind) -> np.ndarray:
        point = self.operating_point
        return point.scores(probabilities, unfamiliar, kind) if point else np.empty((len(probabilities), 0))

    def _for_priors(self, priors: str | Mapping[str, float], classes: list[str], kind: LabelKind) -> "Predictor":
        """Return the predictor for a population with these shares of the classes, by Bayes' rule."""
        if self.priors is None:
            raise LookalikeError(Message(FROM_EARLIER_RELEASE))
        shares, probe = shares_of(priors, self.priors, classes, kind), self.probe.copy()
        probe[-1] += kind.logits(shares) - kind.logits(self.priors)
        return replace(self, probe=probe, priors=shares)

    def held_out_operating_point(self, classes: list[str], kind: LabelKind) -> Metrics:
        """Return the cross-validated metrics of the `operating_point` on the held-out images, if there is one."""
        if not (self.operating_point and self.held_out):
            return {}
        return {"operating_point": self.operating_point.cross_validated(self.held_out, classes, kind)}

    def shift_of(self, appearances: np.ndarray, indicators: np.ndarray, groups: np.ndarray) -> Metrics | None:
        """Test whether these images differ from the training images as a whole, or return None if that is unknown."""
        if not (self.reference and self.familiarity and len(groups)):
            return None
        shift = self.reference.compare(appearances, indicators, groups, self.familiarity.whitening)
        return shift | {"is_recalibrated": self.is_recalibrated}

    def logits(self, encoded: Encoded) -> np.ndarray:
        """Return the calibrated logits (N, C) of encoded cases, whether or not they are familiar."""
        return logits_of(self.probe, np.hstack([encoded.vectors, encoded.appearances]))

    def _probabilities(self, encoded: Encoded, kind: LabelKind) -> tuple[np.ndarray, np.ndarray]:
        """Return the images' class probabilities (N, C), and whether each image is unfamiliar (N,)."""
        return kind.probabilities(self.logits(encoded)), self._unfamiliar(encoded)

    def _unfamiliar(self, encoded: Encoded) -> np.ndarray:
        if self.familiarity is None:
            return np.zeros(len(encoded.vectors), bool)
        return self.familiarity.is_unfamiliar(encoded.appearances)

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
        cannot_flag = [CANNOT_FLAG] * (self.familiarity is None)
        if not len(self.scores):
            return [
                f"{basis}. No validation image of those classes was held out of training, so the probabilities are "
                "not calibrated, and no class is ruled out.",
                *cannot_flag,
            ]
        notes = [f"{basis}, and is calibrated on {self.validation_images:,} validation images."]
        if self.is_recalibrated:
            notes.append(
                "Those validation images are a sample from another source, to which the model was recalibrated."
            )
        if self.score_groups is None:
            notes.append(
                "This predictor was made by 0.2.0, which did not store the groups of those images, so no class is "
                "ruled out. Run `lookalike predict` once with the run that trained it, and copy `model/` again."
            )
            return notes + cannot_flag
        pairs = np.unique(np.column_stack([self.score_labels, self.score_groups]), axis=0)
        counts, needed = np.bincount(pairs[:, 0], minlength=len(classes)), fewest_groups(level)
        if rare := [name for name, count in zip(classes, counts, strict=True) if count < needed]:
            unit = "patients or groups" if len(pairs) < len(self.scores) else "images"
            notes.append(_too_rare_note(rare, needed, unit))
        return notes + cannot_flag

    def write(self, path: Path, model: str) -> None:
        """Save the predictor with the identity (`model`) of the encoder whose embeddings it was fitted to."""
        arrays = {name: array for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        for name, (prefix, _) in _STORED_PARTS.items():
            if part := getattr(self, name):
                arrays |= {prefix + key: array for key, array in vars(part).items()}
        metadata = {
            "format_version": FORMAT_VERSIONS["model"],
            "model": model,
            "training_images": self.training_images,
            "validation_images": self.validation_images,
            "is_recalibrated": json.dumps(self.is_recalibrated),
            "operating_point": json.dumps(self.operating_point and asdict(self.operating_point)),
        }
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_bytes(path, save(arrays, {key: str(value) for key, value in metadata.items()}))

    @classmethod
    def read(cls, path: Path, model: str | None) -> "Predictor | None":
        """Load a stored predictor, or return None if there is none or a `model` is given that it was not fitted for."""
        if not path.exists():
            return None
        try:
            with safe_open(path, "np") as file:
                metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            check_version("model", int(metadata["format_version"]), path)
            for name, (prefix, part) in _STORED_PARTS.items():
                keys = [prefix + attribute.name for attribute in fields(part)]
                arrays[name] = part(*map(arrays.pop, keys)) if keys[0] in arrays else None
            # An older predictor has no groups. `RunPredictor` adds them from the run's split, if there are scores.
            arrays.setdefault("score_groups", None if len(arrays["scores"]) else np.empty(0, np.int64))
            point = json.loads(metadata.get("operating_point", "null"))
            predictor = cls(
                **arrays,
                training_images=int(metadata["training_images"]),
                validation_images=int(metadata.get("validation_images", len(arrays["scores"]))),
                operating_point=point and OperatingPoint.from_stored(point),
                is_recalibrated=json.loads(metadata.get("is_recalibrated", "false")),
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise LookalikeError(
                f"{path} is damaged. Delete it, and the next prediction will rebuild it from the run's images."
            ) from error
        return predictor if model in (None, metadata["model"]) else None


# The attributes of a predictor that hold several arrays, each with the prefix of its arrays' names in the file.
_STORED_PARTS: dict[str, tuple[str, Any]] = {
    "familiarity": ("", Familiarity),
    "held_out": ("held_out.", HeldOut),
    "reference": ("reference.", Reference),
}


def check_level(level: float) -> None:
    if not 0.5 <= level < 1:
        raise LookalikeError(Message(f"The level must be at least 0.5 and below 1, such as 0.9, not {level:g}."))


def conformal_scores(probabilities: np.ndarray, val: Examples, kind: LabelKind) -> dict[str, np.ndarray]:
    """Return a predictor's `scores`, `score_labels` and `score_groups`, from held-out probabilities (V, C)."""
    rows, labels = kind.conformal_pairs(val.truths)
    groups = np.unique(val.groups[rows], return_inverse=True)[1]
    return {"scores": probabilities[rows, labels], "score_labels": labels, "score_groups": groups}


def _priors_note(classes: list[str], shares: Any) -> str:
    listed = some_of(f"{name} {100 * share:.3g}%" for name, share in zip(classes, shares, strict=True))
    return f"The probabilities are for a population with these shares: {listed}."


def probed_features(encoded: Encoded, cuts: Sequence[int]) -> list[np.ndarray]:
    """Return the features that each probe reads: the parts of the embeddings, and then the appearances."""
    return [*np.hsplit(encoded.vectors, cuts), encoded.appearances]


def _fit_probes(
    train: Encoded, labels: np.ndarray, val: Encoded, val_labels: np.ndarray, cuts: Sequence[int] = ()
) -> list[np.ndarray]:
    """Fit a linear probe to each set of `probed_features`, ignoring images whose label is unknown."""
    train, val = train[labels != UNKNOWN], val[val_labels != UNKNOWN]
    pairs = zip(probed_features(train, cuts), probed_features(val, cuts), strict=True)
    return [
        fit_probe(train_features, labels[labels != UNKNOWN], val_features, val_labels[val_labels != UNKNOWN])
        for train_features, val_features in pairs
    ]


def _calibrated(
    probes: list[np.ndarray], logits: np.ndarray, val_labels: np.ndarray, val_groups: np.ndarray
) -> _Calibrated:
    """Merge P probes into one probe, which is calibrated on their held-out `logits` (P, V, C)."""
    scales, bias = fit_scales(logits, val_labels)
    scaled = [scale * probe for scale, probe in zip(scales, probes, strict=True)]
    probe = np.vstack([*(part[:-1] for part in scaled), sum(part[-1] for part in scaled) + bias])
    final = softmax(np.tensordot(scales, logits, 1) + bias, axis=1)
    return _Calibrated(probe, held_out_probabilities(logits, val_labels, val_groups), final)


def _logits(probes: list[np.ndarray], encoded: Encoded, cuts: Sequence[int] = ()) -> np.ndarray:
    """Return the logits (P, N, C) of the probes that `_fit_probes` fitted."""
    return np.stack(list(map(logits_of, probes, probed_features(encoded, cuts))))
