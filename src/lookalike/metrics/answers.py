"""How good predictions are: their accuracy, their ranking of cases, their calibration, and their differentials."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from lookalike.data.dataset import rows_by
from lookalike.data.labels import Classes, LabelKind
from lookalike.metrics.intervals import Estimate, Metrics, Z, as_metrics, from_influence, mean_of, share
from lookalike.metrics.roc import Ranking

NO_ANSWER = -1
_BINS = 10


@dataclass(frozen=True)
class Answers:
    """What a model said of N images, and the truth. An image with no answer is wrong, and negative for every class."""

    probabilities: np.ndarray
    """(N, C), for the model's classes."""
    predicted: np.ndarray
    """(N,) the likeliest class's number, or `NO_ANSWER`."""
    differential: np.ndarray | None
    """(N, C) whether each class is in it."""
    labels: np.ndarray
    groups: np.ndarray
    names: list[str]
    """The model's C classes, and then those of the images that it does not know."""
    tells_unfamiliar: bool = True
    """If not, every image got an answer, however odd."""
    kind: LabelKind = field(default_factory=Classes)

    def __getitem__(self, rows: np.ndarray) -> Self:
        given = {one.name: getattr(self, one.name) for one in fields(self)}
        return replace(self, **{name: own[rows] for name, own in given.items() if isinstance(own, np.ndarray)})

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def is_known(self) -> np.ndarray:
        return self.labels < self.probabilities.shape[1]

    @cached_property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    def sides(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """(N,) each: whether an image is known to have the class, and whether it is known to lack it."""
        return self.labels == label, self.labels != label

    def said(self, label: int) -> np.ndarray:
        return self.predicted == label

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """Each class that occurs, against the rest."""
        sides = {label: self.sides(label) for label in range(self.probabilities.shape[1])}
        return {
            label: Ranking(self.probabilities[:, label], has, lacks)
            for label, (has, lacks) in sides.items()
            if has.any() and (lacks & self.is_known).any()
        }

    def headlines(self, z: float = Z) -> dict[str, Estimate]:
        """The metrics by which two sets of images are compared."""
        each = self.sensitivities(z)
        overall = {"accuracy": share(self.right, self.groups, z), "balanced_accuracy": mean_of(list(each.values()))}
        return overall | self._of_the_kind(z)

    def sensitivities(self, z: float = Z) -> dict[int, Estimate]:
        cases = {label: self.sides(label)[0] for label in range(self.probabilities.shape[1])}
        return {label: share(self.said(label)[has], self.groups[has], z) for label, has in cases.items() if has.any()}

    def means(self, weights: np.ndarray) -> dict[str, float]:
        """Those by which systems are compared, under any weighting of the images."""
        areas = [area for one in self.rankings.values() if not np.isnan(area := one.area(weights))]
        return {
            "accuracy": float(weights @ self.right / weights.sum()),
            "balanced_accuracy": self._balanced_accuracy(weights),
            "auroc": float(np.mean(areas)) if areas else 0.5,
        }

    def metrics(self) -> Metrics:
        """Ready for JSON. No answer can be right for a class that the model does not know, so those stand apart."""
        strangers = self._of_unknown_classes()
        metrics = self[self.is_known]._of_known_classes() if self.is_known.any() else {"intervals": {}}
        unfamiliar = as_metrics({"unfamiliar_share": share(self.predicted == NO_ANSWER, self.groups)})
        return (joined(metrics, unfamiliar) if self.tells_unfamiliar else metrics) | {"unknown_classes": strangers}

    def reliability(self) -> list[tuple[float, Estimate]]:
        """The mean confidence and the accuracy, in each of ten equal bins of the confidence that holds an image."""
        confidence, came_true, groups = self._claims()
        return [
            (float(confidence[rows].mean()), share(came_true[rows], groups[rows]))
            for _, rows in rows_by(_bins_of(confidence))
        ]

    def accuracy_by_share_answered(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of the images at or above each confidence, from the highest, and their accuracy."""
        levels = np.unique(-self.confidence, return_inverse=True)[1]
        counts = np.bincount(levels).cumsum()
        return counts / len(self), np.bincount(levels, self.right).cumsum() / counts

    def _claims(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities whose calibration is judged, whether each came true, and its group."""
        return self.confidence, self.right, self.groups

    def _calibration_error(self) -> float:
        return calibration_error(self.confidence, self.right)

    def _balanced_accuracy(self, weights: np.ndarray) -> float:
        right, counts = np.bincount(self.labels, weights * self.right), np.bincount(self.labels, weights)
        return float(np.mean(right[counts > 0] / counts[counts > 0]))

    def _of_the_kind(self, z: float) -> dict[str, Estimate]:
        return {}

    def _of_unknown_classes(self) -> Metrics:
        return {
            self.names[label]: {"images": len(rows)} | self[rows]._taken_for()
            for label, rows in rows_by(self.labels)
            if label >= self.probabilities.shape[1]
        }

    def _of_known_classes(self) -> Metrics:
        each = [self._of_class(label) for label in range(self.probabilities.shape[1])]
        estimates = self.headlines()
        if self.rankings and "auroc" not in estimates:
            estimates["auroc"] = self._macro_area()
        plain: Metrics = {"calibration_error": self._calibration_error()}
        if self.differential is not None:
            rows, labels = np.nonzero(np.column_stack([self.sides(label)[0] for label in range(len(each))]))
            if len(rows):
                estimates["differential_coverage"] = share(self.differential[rows, labels], self.groups[rows])
            plain["differential_size"] = float(self.differential.sum(axis=1).mean())
        plain["answers_per_class"] = {
            name: {"images": int(self.sides(label)[0].sum())} | as_metrics(own) | self._taken_for(label)
            for label, (name, own) in enumerate(zip(self.names, each, strict=False))
        }
        return as_metrics(estimates) | plain

    def _of_class(self, label: int) -> dict[str, Estimate]:
        (has, lacks), said = self.sides(label), self.said(label)
        # Name → what counts as a hit, and among which images.
        shares = {
            "sensitivity": (said, has),
            "specificity": (~said, lacks),
            "positive_predictive_value": (has, said & (has | lacks)),
            "negative_predictive_value": (lacks, ~said & (has | lacks)),
        }
        if self.differential is not None:
            shares["coverage"] = self.differential[:, label], has
        found = {name: share(hits[among], self.groups[among]) for name, (hits, among) in shares.items() if among.any()}
        return found | ({"auroc": self.rankings[label].estimate(self.groups)} if label in self.rankings else {})

    def _macro_area(self, z: float = Z) -> Estimate:
        """With two classes, each has the same area."""
        if self.probabilities.shape[1] == 2:
            return next(iter(self.rankings.values())).estimate(self.groups, z)
        return self._mean_area(z)

    def _mean_area(self, z: float) -> Estimate:
        """The classes' areas are of the same images, so their errors are added image by image."""
        each = [one.estimate(self.groups, z) for one in self.rankings.values()]
        mean, influence = mean_of(each), sum(one.influence for one in self.rankings.values()) / np.float64(len(each))
        return mean.widened_to(from_influence(mean.value, np.asarray(influence), self.groups, np.inf, z))

    def _taken_for(self, label: int | None = None) -> Metrics:
        """Of one class's images or of all: the share with each wrong answer, the commonest first, and with none."""
        said = self.predicted if label is None else self.predicted[self.labels == label]
        wrong, counts = np.unique(said[(said != label) & (said != NO_ANSWER)], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return {
            "taken_for": {self.names[wrong[place]]: float(counts[place] / len(said)) for place in order},
            **({"unfamiliar_share": float((said == NO_ANSWER).mean())} if len(said) and self.tells_unfamiliar else {}),
        }


def _bins_of(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum((probabilities * _BINS).astype(int), _BINS - 1)


def calibration_error(probabilities: np.ndarray, came_true: np.ndarray) -> float:
    return float(np.abs(np.bincount(_bins_of(probabilities), probabilities - came_true)).sum() / len(probabilities))


def joined(first: Metrics, second: Metrics) -> Metrics:
    """With the intervals of both."""
    return first | second | {"intervals": first["intervals"] | second["intervals"]}
