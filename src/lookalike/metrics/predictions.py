"""The metrics of predictions: accuracy, AUROC, calibration, and the coverage of the differential."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, singledispatch
from typing import Any, Self

import numpy as np

from lookalike.data.dataset import rows_by
from lookalike.data.labels import UNKNOWN, Classes, Findings, Grades, LabelKind, Labels, Numbers
from lookalike.metrics.intervals import (
    Estimate,
    Metrics,
    Z,
    as_metrics,
    effective_groups,
    from_influence,
    mean_of,
    share,
)
from lookalike.metrics.operating_points import Decisions, sides_of
from lookalike.metrics.thresholds import rates

NO_ANSWER = -1
"""The predicted class number of an image that is too unfamiliar to get a prediction."""
_CALIBRATION_BINS = 10
_KEYS_OF_A_CLASS = {"ppv": "positive_predictive_value", "npv": "negative_predictive_value"}


class Ranking:
    """The area under a ROC curve: the chance that a positive case scores above a negative case. A tie counts half."""

    def __init__(self, scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray | None = None) -> None:
        """There must be both positive and negative cases.

        By default, every case that is not positive is negative. With `is_negative`, a case that is neither is ignored.
        """
        self._ranks, self._is_positive = np.unique(scores, return_inverse=True)[1], is_positive
        self._is_negative = ~is_positive if is_negative is None else is_negative

    def area(self, weights: np.ndarray | None = None) -> float:
        """Return the AUROC under these weights of the cases, or NaN if all positives or all negatives have weight 0."""
        weights = np.ones(len(self._ranks)) if weights is None else weights
        positives, negatives = weights * self._is_positive, weights * self._is_negative
        with np.errstate(invalid="ignore"):
            return float(positives @ self._below(negatives) / (positives.sum() * negatives.sum()))

    @cached_property
    def influence(self) -> np.ndarray:
        """Each case's contribution (N,) to the sampling error of the AUROC, computed from DeLong's placement values."""
        positive, negative, area = self._is_positive, self._is_negative, self.area()
        positives, negatives = positive.sum(), negative.sum()
        of_positives = (self._below(negative) / negatives - area) / positives
        of_negatives = (1 - self._below(positive) / positives - area) / negatives
        return np.where(positive, of_positives, of_negatives * negative)

    def estimate(self, groups: np.ndarray, z: float = Z) -> Estimate:
        """Return the AUROC with a confidence interval that allows for the cases' groups."""
        # Near 1, an AUROC varies like a proportion of twice as many cases as the rarer side has (Hanley and McNeil).
        units = 2 * min(effective_groups(groups[side]) for side in (self._is_positive, self._is_negative))
        return from_influence(self.area(), self.influence, groups, units, z)

    def _below(self, weights: np.ndarray) -> np.ndarray:
        """Return for each case the total weight of the cases that score below it. Equal scores count half."""
        at = np.bincount(self._ranks, weights)
        return (at.cumsum() - at / 2)[self._ranks]


@dataclass(frozen=True)
class Answers:
    """A model's predictions for N images with their true labels, from which the metrics of predictions are computed.

    An image that got no prediction counts as wrong, and as a negative prediction for every class.
    """

    probabilities: np.ndarray
    """Each image's probability (N, C) for each of the model's C classes."""
    predicted: np.ndarray
    """The number of each image's likeliest class (N,), or `NO_ANSWER` for an unfamiliar image."""
    differential: np.ndarray | None
    """Whether each class is in each image's differential (N, C), which lists the classes that cannot be ruled out."""
    labels: np.ndarray
    groups: np.ndarray
    names: list[str]
    """The names of the model's C classes, followed by any classes in the data that the model does not know."""
    tells_unfamiliar: bool = True
    """Whether the model can detect unfamiliar images. If it cannot, every image got a prediction."""
    kind: LabelKind = field(default_factory=Classes)
    priors: tuple[float, ...] | None = None
    """The share of each class that the probabilities assume, if it is known."""
    decisions: Decisions | None = None
    """The images' scores at the model's operating point, if it has one."""

    def __getitem__(self, rows: np.ndarray) -> Self:
        given = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        by_image: dict[str, Any] = {
            name: value[rows] for name, value in given.items() if isinstance(value, np.ndarray | Decisions)
        }
        return replace(self, **by_image)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def is_known(self) -> np.ndarray:
        """Whether each image's true class (N,) is among the model's classes."""
        return self.labels < self.probabilities.shape[1]

    @cached_property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    def sides(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Return two boolean arrays (N,): the images that are known to have this class, and those known to lack it."""
        return self.labels == label, self.labels != label

    def said(self, label: int) -> np.ndarray:
        """Return whether the model predicted this class for each image (N,)."""
        return self.predicted == label

    @cached_property
    def true_classes(self) -> np.ndarray:
        """Whether each image has each of the model's classes (N, C), as 1, 0 or `UNKNOWN`."""
        has, lacks = np.stack([self.sides(label) for label in range(self.probabilities.shape[1])], axis=-1)
        return np.where(has | lacks, has, np.int8(UNKNOWN))

    def rates_at_threshold(self, z: float = Z) -> dict[str, Estimate]:
        """Return the sensitivity and specificity at the operating point, by which subgroups are compared too."""
        if not self.decisions:
            return {}
        sides = sides_of(self.true_classes, self.decisions.point.positive)
        estimates = rates(self.decisions.called[:, 0], *sides, self.groups, z)
        return {f"{name}_at_threshold": estimates[name] for name in ("sensitivity", "specificity") if name in estimates}

    def means_at_threshold(self, weights: np.ndarray) -> dict[str, float]:
        """Return the values of `rates_at_threshold`, counting each image by its weight."""
        if not self.decisions:
            return {}
        (has, lacks), called = sides_of(self.true_classes, self.decisions.point.positive), self.decisions.called[:, 0]
        sides = {"sensitivity_at_threshold": (called, has), "specificity_at_threshold": (~called, lacks)}
        return {
            name: float(weights @ (hits & among) / total) if (total := weights @ among) else 0.5
            for name, (hits, among) in sides.items()
        }

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """The ROC ranking of each class against all others, for the classes with positive and negative images."""
        sides = {label: self.sides(label) for label in range(self.probabilities.shape[1])}
        return {
            label: Ranking(self.probabilities[:, label], has, lacks)
            for label, (has, lacks) in sides.items()
            if has.any() and (lacks & self.is_known).any()
        }

    def headlines(self, z: float = Z) -> dict[str, Estimate]:
        """Return the main metrics with their intervals, such as accuracy. Subgroups are compared by these metrics."""
        by_class = self.sensitivities(z)
        overall = {"accuracy": share(self.right, self.groups, z), "balanced_accuracy": mean_of(list(by_class.values()))}
        return overall | self._extra_estimates(z)

    def sensitivities(self, z: float = Z) -> dict[int, Estimate]:
        cases = {label: self.sides(label)[0] for label in range(self.probabilities.shape[1])}
        return {label: share(self.said(label)[has], self.groups[has], z) for label, has in cases.items() if has.any()}

    def means(self, weights: np.ndarray) -> dict[str, float]:
        """Return the metrics by which methods are compared, counting each image by its weight, as in a bootstrap."""
        areas = [area for ranking in self.rankings.values() if not np.isnan(area := ranking.area(weights))]
        return {
            "accuracy": float(weights @ self.right / weights.sum()),
            "balanced_accuracy": self._balanced_accuracy(weights),
            "auroc": float(np.mean(areas)) if areas else 0.5,
        }

    def subgroup_means(self, weights: np.ndarray) -> dict[str, float]:
        """Return the weighted metrics by which subgroups are compared at the same mix of labels."""
        return self.means(weights) | self.means_at_threshold(weights)

    def metrics(self) -> Metrics:
        """Return all metrics of the predictions, ready for JSON.

        Images of classes that the model does not know cannot be predicted correctly, so they are reported separately,
        under `unknown_classes`.
        """
        unknown = self._of_unknown_classes()
        metrics = self[self.is_known]._of_known_classes() if self.is_known.any() else {"intervals": {}}
        unfamiliar = as_metrics({"unfamiliar_share": share(self.predicted == NO_ANSWER, self.groups)})
        return (joined(metrics, unfamiliar) if self.tells_unfamiliar else metrics) | {"unknown_classes": unknown}

    def reliability(self) -> list[tuple[float, Estimate]]:
        """Return the points of a reliability diagram: the mean confidence and the accuracy in each bin of confidence.

        There are ten bins of equal width, and empty bins are left out.
        """
        confidence, came_true, groups = self._calibration_data()
        return [
            (float(confidence[rows].mean()), share(came_true[rows], groups[rows]))
            for _, rows in rows_by(_bins_of(confidence))
        ]

    def accuracy_by_share_answered(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the share of images at or above each confidence threshold, and the accuracy on those images.

        The thresholds run from the highest confidence to the lowest.
        """
        levels = np.unique(-self.confidence, return_inverse=True)[1]
        counts = np.bincount(levels).cumsum()
        return counts / len(self), np.bincount(levels, self.right).cumsum() / counts

    def _calibration_data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the probabilities whose calibration is measured, whether each came true, and the group of each."""
        return self.confidence, self.right, self.groups

    def _calibration_error(self) -> float:
        return calibration_error(self.confidence, self.right)

    def _balanced_accuracy(self, weights: np.ndarray) -> float:
        right, counts = np.bincount(self.labels, weights * self.right), np.bincount(self.labels, weights)
        return float(np.mean(right[counts > 0] / counts[counts > 0]))

    def _extra_estimates(self, z: float) -> dict[str, Estimate]:
        """Return the metrics that only this kind of label has, such as kappa for grades."""
        return {}

    def _of_unknown_classes(self) -> Metrics:
        return {
            self.names[label]: {"images": len(rows)} | self[rows]._taken_for()
            for label, rows in rows_by(self.labels)
            if label >= self.probabilities.shape[1]
        }

    def _of_known_classes(self) -> Metrics:
        by_class = [self._of_class(label) for label in range(self.probabilities.shape[1])]
        estimates = self.headlines()
        if self.rankings and "auroc" not in estimates:
            estimates["auroc"] = self._macro_area()
        plain: Metrics = {"calibration_error": self._calibration_error()}
        if self.differential is not None:
            rows, labels = np.nonzero(np.column_stack([self.sides(label)[0] for label in range(len(by_class))]))
            if len(rows):
                estimates["differential_coverage"] = share(self.differential[rows, labels], self.groups[rows])
            plain["differential_size"] = float(self.differential.sum(axis=1).mean())
        plain["answers_per_class"] = {
            name: {"images": int(self.sides(label)[0].sum())} | as_metrics(of_class) | self._taken_for(label)
            for label, (name, of_class) in enumerate(zip(self.names, by_class, strict=False))
        }
        if self.priors:
            plain["equal_priors"] = self._with_equal_priors(np.array(self.priors))
        if self.decisions:
            plain["operating_point"] = self._at_operating_point(self.decisions)
        return as_metrics(estimates) | plain

    def _with_equal_priors(self, priors: np.ndarray) -> Metrics:
        """Return the accuracies and each class's rates for the predictions that `predict --priors equal` makes.

        `imbalance` is the factor by which equal priors raise the prior of the rarest class.
        """
        probabilities = self.kind.probabilities(self.kind.logits(self.probabilities) - self.kind.logits(priors))
        predicted = np.where(self.predicted == NO_ANSWER, NO_ANSWER, probabilities.argmax(axis=1))
        equal = replace(self, probabilities=probabilities, predicted=predicted)
        overall = {name: value for name, value in equal.headlines().items() if name.endswith("accuracy")}
        by_class: dict[str, Metrics] = {}
        for label in range(len(priors)):
            if "sensitivity" in (of_class := rates(equal.said(label), *self.sides(label), self.groups)):
                kept = {name: rate for name, rate in of_class.items() if name not in ("ppv", "npv")}
                by_class[self.names[label]] = as_metrics(kept)
        imbalance = float(np.max(self.kind.probabilities(np.zeros((1, len(priors)))) / priors.clip(1e-9)))
        return as_metrics(overall) | {"answers_per_class": by_class, "imbalance": imbalance}

    def _at_operating_point(self, decisions: Decisions) -> Metrics:
        metrics = decisions.point.metrics(decisions.called, self.true_classes, self.groups, self.names)
        has, lacks = sides_of(self.true_classes, decisions.point.positive)
        if not (has.any() and lacks.any()):
            return metrics
        return joined(metrics, as_metrics({"auroc": Ranking(decisions.scores[:, 0], has, lacks).estimate(self.groups)}))

    def _of_class(self, label: int) -> dict[str, Estimate]:
        has, lacks = self.sides(label)
        of_decisions = rates(self.said(label), has, lacks, self.groups)
        estimates = {_KEYS_OF_A_CLASS.get(name, name): estimate for name, estimate in of_decisions.items()}
        if self.differential is not None and has.any():
            estimates["coverage"] = share(self.differential[has, label], self.groups[has])
        return estimates | ({"auroc": self.rankings[label].estimate(self.groups)} if label in self.rankings else {})

    def _macro_area(self, z: float = Z) -> Estimate:
        """Return the mean AUROC over the classes. With two classes both AUROCs are equal, so the first is returned."""
        if self.probabilities.shape[1] == 2:
            return next(iter(self.rankings.values())).estimate(self.groups, z)
        return self._mean_area(z)

    def _mean_area(self, z: float) -> Estimate:
        """Return the mean of the classes' AUROCs.

        The AUROCs come from the same images and are not independent, so their errors are added image by image.
        """
        areas = [ranking.estimate(self.groups, z) for ranking in self.rankings.values()]
        mean, influence = (
            mean_of(areas),
            sum(ranking.influence for ranking in self.rankings.values()) / np.float64(len(areas)),
        )
        return mean.widened_to(from_influence(mean.value, np.asarray(influence), self.groups, np.inf, z))

    def _taken_for(self, label: int | None = None) -> Metrics:
        """Return the share of images that were mistaken for each other class, and the share that got no prediction.

        With `label`, only the images of that class count. The commonest mistake comes first.
        """
        said = self.predicted if label is None else self.predicted[self.labels == label]
        wrong, counts = np.unique(said[(said != label) & (said != NO_ANSWER)], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return {
            "taken_for": {self.names[wrong[place]]: float(counts[place] / len(said)) for place in order},
            **({"unfamiliar_share": float((said == NO_ANSWER).mean())} if len(said) and self.tells_unfamiliar else {}),
        }


def _bins_of(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum((probabilities * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)


def calibration_error(probabilities: np.ndarray, came_true: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between probability and frequency, over ten equal bins."""
    return float(np.abs(np.bincount(_bins_of(probabilities), probabilities - came_true)).sum() / len(probabilities))


def joined(first: Metrics, second: Metrics) -> Metrics:
    """Merge two sets of metrics, keeping the `intervals` of both."""
    return first | second | {"intervals": first["intervals"] | second["intervals"]}


def answers_of(
    kind: LabelKind,
    probabilities: np.ndarray,
    unfamiliar: np.ndarray | None,
    differential: np.ndarray | None,
    truth: Labels,
    groups: np.ndarray,
) -> Answers:
    """Pair predicted probabilities with the true labels, in the subclass of `Answers` that suits the kind of label.

    For numbers, `probabilities` are the `Answer.outputs`.
    `truth` must number the model's classes first. `unfamiliar` is None if the model cannot detect unfamiliar images.
    """
    predicted = np.where(False if unfamiliar is None else unfamiliar, NO_ANSWER, probabilities.argmax(axis=1))
    shared = probabilities, predicted, differential, truth.numbers, groups, truth.names, unfamiliar is not None
    return _answers(kind, truth, *shared, kind)


@singledispatch
def _answers(kind: LabelKind, truth: Labels, *shared: Any) -> Answers:
    """Return plain `Answers`. A kind of label that has further metrics registers a function that returns a subclass."""
    return Answers(*shared)


@_answers.register
def _of_findings(kind: Findings, truth: Labels, *shared: Any) -> Answers:
    return FindingAnswers(*shared, indicators=truth.values)


@_answers.register
def _of_grades(kind: Grades, truth: Labels, *shared: Any) -> Answers:
    return GradeAnswers(*shared, places=tuple(kind.values_of(truth.names).tolist()), span=kind.span)


@_answers.register
def _of_numbers(kind: Numbers, truth: Labels, outputs: np.ndarray, predicted: np.ndarray, *shared: Any) -> Answers:
    from lookalike.metrics.numbers import NumberAnswers  # Imported late, since that module imports this one.

    return NumberAnswers(outputs[:, :0], predicted.clip(max=0), *shared, outputs=outputs, truths=truth.values)


@dataclass(frozen=True, kw_only=True)
class FindingAnswers(Answers):
    """Predictions for images that can have several findings.

    Each finding is predicted separately, as present if its probability is above 50%. A finding whose true state is
    unknown counts in no metric.
    """

    indicators: np.ndarray
    """The true label indicators, with a row for each image and a column for each of `names`: 1, 0 or `UNKNOWN`."""

    @cached_property
    def is_known(self) -> np.ndarray:
        """Whether each image (N,) has a known label for at least one of the model's findings."""
        return (self._model_indicators != UNKNOWN).any(axis=1)

    @cached_property
    def right(self) -> np.ndarray:
        """For each image (N,), the share of its known findings that were predicted correctly."""
        said = np.column_stack([self.said(label) for label in range(self.probabilities.shape[1])])
        return (said == self._model_indicators).sum(axis=1) / (self._model_indicators != UNKNOWN).sum(axis=1).clip(1)

    def sides(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        return self.indicators[:, label] == 1, self.indicators[:, label] == 0

    def said(self, label: int) -> np.ndarray:
        return (self.probabilities[:, label] > 0.5) & (self.predicted != NO_ANSWER)

    def headlines(self, z: float = Z) -> dict[str, Estimate]:
        estimates = {"accuracy": share(self.right, self.groups, z)}
        rates = [share(hits[among], self.groups[among], z) for hits, among in self._hits_and_images]
        return estimates | ({"balanced_accuracy": mean_of(rates), "auroc": self._macro_area(z)} if rates else {})

    @property
    def _model_indicators(self) -> np.ndarray:
        return self.indicators[:, : self.probabilities.shape[1]]

    @cached_property
    def _hits_and_images(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the sensitivity and the specificity of each finding: which images are hits, and which images count."""
        return [
            pair
            for label in self.rankings
            for pair in zip((self.said(label), ~self.said(label)), self.sides(label), strict=True)
        ]

    def _macro_area(self, z: float = Z) -> Estimate:
        return self._mean_area(z)

    def _balanced_accuracy(self, weights: np.ndarray) -> float:
        rates = [
            weights @ (hits & among) / total for hits, among in self._hits_and_images if (total := weights @ among)
        ]
        return float(np.mean(rates)) if rates else 0.5

    def _calibration_data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, labels = np.nonzero(self._model_indicators != UNKNOWN)
        return self.probabilities[rows, labels], self.indicators[rows, labels] == 1, self.groups[rows]

    def _calibration_error(self) -> float:
        by_finding = zip(
            self.probabilities.T, self._model_indicators.T, (self._model_indicators != UNKNOWN).T, strict=True
        )
        return float(
            np.mean(
                [
                    calibration_error(column[known], indicators[known])
                    for column, indicators, known in by_finding
                    if known.any()
                ]
            )
        )

    def _of_unknown_classes(self) -> Metrics:
        # The column after the model's findings stands for "no finding", so the unknown findings begin after it.
        first = self.probabilities.shape[1] + 1
        counts = (self.indicators[:, first:] == 1).sum(axis=0).tolist()
        return {name: {"images": n, "taken_for": {}} for name, n in zip(self.names[first:], counts, strict=True) if n}

    def _taken_for(self, label: int | None = None) -> Metrics:
        return {"taken_for": {}}


@dataclass(frozen=True, kw_only=True)
class GradeAnswers(Answers):
    """Predictions of ordered grades, which add quadratic kappa and the mean error to the metrics.

    Both metrics use the expected grade, rounded to a whole grade, and measure distances in steps between grades.
    """

    places: tuple[int, ...]
    """The position of each class in the order of the grades, indexed by the class's number."""
    span: int
    """The number of steps from the lowest grade to the highest."""

    def means(self, weights: np.ndarray) -> dict[str, float]:
        said, true = self._graded
        errors = {"mean_error": float(np.average(np.abs(said - true), weights=weights))}
        return super().means(weights) | {"kappa": _kappa(said, true, weights / weights.sum())[0]} | errors

    def metrics(self) -> Metrics:
        """Return all metrics. Kappa and the mean error also count images of grades that the model never learned."""
        return joined(super().metrics(), as_metrics(self._extra_estimates(Z)))

    @cached_property
    def _graded(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions (N,) of each image's rounded expected grade and its true grade, in the order of the grades."""
        places = np.array(self.places)
        return np.round(self.probabilities @ places[: self.probabilities.shape[1]]), places[self.labels]

    def _extra_estimates(self, z: float) -> dict[str, Estimate]:
        said, true = self._graded
        kappa, influence = _kappa(said, true, np.full(len(self), 1 / len(self)))
        # Both intervals are computed on a scale from 0 to 1, and then stretched to the range of the metric.
        of_kappa = from_influence((kappa + 1) / 2, influence / 2, self.groups, effective_groups(self.groups), z)
        of_error = share(np.abs(said - true) / self.span, self.groups, z)
        return {
            "kappa": Estimate(kappa, 2 * of_kappa.low - 1, 2 * of_kappa.high - 1),
            "mean_error": Estimate(*(self.span * value for value in vars(of_error).values())),
        }


def _kappa(said: np.ndarray, true: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
    """Return Cohen's kappa with quadratic weights, and each image's contribution to its sampling error.

    `shares` are the weights of the images, and sum to 1.
    """
    observed = (said - true) ** 2
    by_chance = said**2 + true**2 - 2 * (said * (shares @ true) + true * (shares @ said))
    expected = shares @ (said**2 + true**2) - 2 * (shares @ said) * (shares @ true)
    if expected < 1e-9:
        return 0.0, np.zeros(len(said))
    ratio = shares @ observed / expected
    influence = ratio * (by_chance - shares @ by_chance) - (observed - shares @ observed)
    return float(1 - ratio), shares * influence / expected
