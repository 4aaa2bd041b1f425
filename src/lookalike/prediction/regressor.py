"""The predictor of a model that learned a number: a value for each case, with a conformal interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, cast

import numpy as np

from lookalike.data.labels import LabelKind, Numbers
from lookalike.errors import LookalikeError, Message
from lookalike.inference.encoded import Encoded
from lookalike.metrics.operating_points import HeldOut
from lookalike.metrics.probes import conformal_thresholds, fewest_groups, logits_of
from lookalike.metrics.ridge import blended_probe, ridge_probes
from lookalike.metrics.shift import Reference
from lookalike.prediction.answer import Answer
from lookalike.prediction.familiarity import CANNOT_FLAG, Familiarity
from lookalike.prediction.predictor import Examples, Predictor, check_level, probed_features
from lookalike.prediction.priors import Priors

_BY_FRAME_NOTE = (
    "The model learned single images, so the value of a case of many images is the mean over its frames, slices or "
    "tiles. Its interval is not calibrated for whole cases."
)


@dataclass(frozen=True, kw_only=True)
class Regressor(Predictor):
    """Turns embeddings into values. `probe` has one column, and `scores` are the held-out absolute errors, negated."""

    usual_values: np.ndarray
    """The 1st percentile, the median and the 99th percentile of the training values."""
    floor: np.ndarray
    """(1,): the least value to predict, which is 0 if no known value is negative, and otherwise minus infinity."""
    median_error: np.ndarray
    """(1,): the mean absolute error on the validation images of always answering the median."""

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
    ) -> "Regressor":
        """Fit ridge regressions to each learner's part and to the frozen features, and blend them on validation."""
        fitted_to = Examples(train, truths, np.arange(len(truths)) if groups is None else groups)
        probes = _fit_probes(train, truths, bool(len(val_truths)), cuts)
        held_out = Examples(val, val_truths, val_groups)
        return cls._blended(probes, _values(probes, val, cuts), fitted_to, held_out, ordinary or (train, val))[0]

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
    ) -> tuple["Regressor", np.ndarray]:
        """Fit a predictor that is calibrated by cross-validation, and return it with the held-out `Answer.outputs`."""
        probes, is_held_out = _fit_probes(train, truths), folds >= 0
        candidates, medians = np.empty((2, probes[0].shape[1], len(truths))), np.empty(len(truths))
        for fold, encoded in enumerate(by_fold):
            inside = folds == fold
            candidates[:, :, inside] = _values(_fit_probes(encoded[~inside], truths[~inside]), encoded[inside])
            medians[inside] = np.median(truths[~inside, 1])
        val = Examples(train[is_held_out], truths[is_held_out], groups[is_held_out])
        predictor, values = cls._blended(
            probes, candidates[:, :, is_held_out], Examples(train, truths, groups), val, ordinary
        )
        no_interval = np.full(len(values), np.nan)
        return predictor, np.column_stack([values, no_interval, no_interval, medians[is_held_out]])

    @classmethod
    def _blended(
        cls,
        probes: list[np.ndarray],
        candidates: np.ndarray,
        train: Examples,
        val: Examples,
        ordinary: tuple[Encoded, Encoded],
    ) -> tuple["Regressor", np.ndarray]:
        """Assemble a predictor from the probes and their values for `val`, and return it with the held-out values."""
        known, true = train.truths[:, 1], val.truths[:, 1]
        probe, held_out = blended_probe(probes, candidates, true, val.groups)
        floor, count = -np.inf if (np.r_[known, true] < 0).any() else 0.0, len(true)
        held_out = held_out.clip(floor)
        predictor = cls(
            probe=probe,
            training_images=len(known),
            familiarity=Familiarity.for_predictions(*ordinary),
            validation_images=count,
            reference=Reference.fit(train.encoded.appearances, np.empty((len(known), 0), bool), train.groups),
            usual_values=np.percentile(known, [1, 50, 99]),
            floor=np.array([floor]),
            median_error=np.array([np.abs(true - np.median(known)).sum() / max(1, count)]),
            **held_out_errors(held_out, val),
        )
        return predictor, held_out

    def answer(
        self, encoded: Encoded, classes: list[str], level: float, kind: LabelKind | None = None, priors: Priors = None
    ) -> Answer:
        """Predict each case's value, with an interval that holds the true value with probability `level`.

        An unfamiliar image gets the median of the training values, and their usual range as its interval.
        """
        check_level(level)
        if priors is not None:
            raise LookalikeError(Message("This model predicts a number, so it has no classes to give --priors to."))
        numbers = cast(Numbers, kind)
        values, unfamiliar = self._values(encoded)
        by_frame = False
        for row, parts in enumerate(() if encoded.parts is None else encoded.parts):
            if parts is not None and parts.alone is not None and len(parts.images) > 1:
                of_frames, is_odd = self._values(parts.as_single_images()[1])
                by_frame, unfamiliar[row] = True, is_odd.mean() > 0.5
                values[row] = of_frames[~is_odd | unfamiliar[row]].mean()
        margin = self._margin(level)
        outputs = np.array([values, (values - margin).clip(self.floor), values + margin])
        outputs[:, unfamiliar] = self.usual_values[[1, 0, 2], None]
        return Answer(
            probabilities=np.empty((len(values), 0)),
            predicted=[None if odd else numbers.rounded(value) for value, odd in zip(values, unfamiliar, strict=True)],
            differential=[[] for _ in values],
            unfamiliar=unfamiliar,
            notes=self._notes_on(numbers, level) + [_BY_FRAME_NOTE] * by_frame,
            classes=[],
            value=outputs[0],
            low=outputs[1],
            high=outputs[2],
            median=float(self.usual_values[1]),
        )

    def _values(self, encoded: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """Return the images' values (N,), and whether each image is unfamiliar (N,)."""
        return self.logits(encoded)[:, 0].clip(self.floor), self._unfamiliar(encoded)

    def _margin(self, level: float) -> float:
        """Return the error that a case of a new group stays within with probability `level`, or NaN if unknown."""
        assert self.score_groups is not None
        if len(np.unique(self.score_groups)) < fewest_groups(level):
            return np.nan
        return -float(conformal_thresholds(self.scores, self.score_labels, self.score_groups, 1, level)[0])

    def _notes_on(self, kind: Numbers, level: float) -> list[str]:
        basis = f"The prediction of {kind.column} rests on {self.training_images:,} training images."
        if len(self.scores):
            basis += (
                f" On {self.validation_images:,} validation images it was off by {kind.rounded(-self.scores.mean())} "
                f"on average, against {kind.rounded(self.median_error[0])} for always answering the median."
            )
        interval = (
            f"The interval is made to hold the true value {100 * level:g}% of the time over all cases. It does so less "
            "often for cases with very low or very high values."
        )
        if np.isnan(self._margin(level)):
            interval = (
                f"An interval at {100 * level:g}% takes {fewest_groups(level)} validation images, each from another "
                "patient or group. The run has fewer, so the values are not calibrated and have no interval."
            )
        return [basis, interval] + [CANNOT_FLAG] * (self.familiarity is None)


@singledispatch
def predictor_class(kind: LabelKind) -> type[Predictor]:
    """Return the class that fits, stores and applies the predictor for this kind of label."""
    return Predictor


@predictor_class.register
def _of_numbers(kind: Numbers) -> type[Predictor]:
    return Regressor


def held_out_errors(values: np.ndarray, val: Examples) -> dict[str, Any]:
    """Return a regressor's `scores`, `score_labels`, `score_groups` and `held_out`, from held-out values (V,)."""
    count, groups = len(values), np.unique(val.groups, return_inverse=True)[1]
    return {
        "scores": -np.abs(values - val.truths[:, 1]),
        "score_labels": np.zeros(count, np.int64),
        "score_groups": groups,
        "held_out": HeldOut(np.empty((count, 0)), np.empty((count, 0), np.int8), groups, np.zeros(count, bool)),
    }


def _fit_probes(
    train: Encoded, truths: np.ndarray, can_validate: bool = True, cuts: Sequence[int] = ()
) -> list[np.ndarray]:
    return [ridge_probes(features, truths[:, 1], can_validate) for features in probed_features(train, cuts)]


def _values(probes: list[np.ndarray], encoded: Encoded, cuts: Sequence[int] = ()) -> np.ndarray:
    """Return the values (S, P, N) that the S sets of `probed_features` give, under each of P penalties."""
    return np.stack([logits_of(*pair).T for pair in zip(probes, probed_features(encoded, cuts), strict=True)])
