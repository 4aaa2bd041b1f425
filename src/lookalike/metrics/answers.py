"""How good predictions are: their accuracy, their ranking of cases, their calibration, and their differentials."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lookalike.data.dataset import rows_by
from lookalike.metrics.intervals import Estimate, Metrics, as_metrics, from_influence, mean_of, share
from lookalike.metrics.roc import Ranking

NO_ANSWER = -1
_BINS = 10


@dataclass(frozen=True)
class Answers:
    """What a model said of N images, and the truth. An image with no answer is wrong, and negative for every class."""

    probabilities: np.ndarray
    """(N, C), for the model's classes."""
    predicted: np.ndarray
    """(N,) a class's number, or `NO_ANSWER`."""
    differential: np.ndarray | None
    """(N, C) whether each class is in it."""
    labels: np.ndarray
    groups: np.ndarray
    names: list[str]
    """The model's C classes, and then those of the images that it does not know."""
    tells_unfamiliar: bool = True
    """If not, every image got an answer, however odd."""

    def __getitem__(self, rows: np.ndarray) -> "Answers":
        arrays = {name: own[rows] for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        return replace(self, **arrays)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_known(self) -> np.ndarray:
        return self.labels < self.probabilities.shape[1]

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """Each class that occurs, against the rest."""
        present = np.unique(self.labels[self.is_known]).tolist()
        return {one: Ranking(self.probabilities[:, one], self.labels == one) for one in present if len(present) > 1}

    def means(self, weights: np.ndarray) -> dict[str, float]:
        """Those by which systems are compared, under any weighting of the images."""
        right, counts = np.bincount(self.labels, weights * self.right), np.bincount(self.labels, weights)
        areas = [area for one in self.rankings.values() if not np.isnan(area := one.area(weights))]
        return {
            "accuracy": float(right.sum() / counts.sum()),
            "balanced_accuracy": float(np.mean(right[counts > 0] / counts[counts > 0])),
            "auroc": float(np.mean(areas)) if areas else 0.5,
        }

    def metrics(self) -> Metrics:
        """Ready for JSON. No answer can be right for a class that the model does not know, so those stand apart."""
        strangers = {
            self.names[label]: {"images": len(rows)} | self[rows]._taken_for()
            for label, rows in rows_by(self.labels)
            if label >= self.probabilities.shape[1]
        }
        metrics = self[self.is_known]._of_known_classes() if self.is_known.any() else {"intervals": {}}
        unfamiliar = as_metrics({"unfamiliar_share": share(self.predicted == NO_ANSWER, self.groups)})
        return (joined(metrics, unfamiliar) if self.tells_unfamiliar else metrics) | {"unknown_classes": strangers}

    def reliability(self) -> list[tuple[float, Estimate]]:
        """The mean confidence and the accuracy, in each of ten equal bins of the confidence that holds an image."""
        return [
            (float(self.confidence[rows].mean()), share(self.right[rows], self.groups[rows]))
            for _, rows in rows_by(self._bins())
        ]

    def accuracy_by_share_answered(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of the images at or above each confidence, from the highest, and their accuracy."""
        levels = np.unique(-self.confidence, return_inverse=True)[1]
        counts = np.bincount(levels).cumsum()
        return counts / len(self), np.bincount(levels, self.right).cumsum() / counts

    def _of_known_classes(self) -> Metrics:
        each = [self._of_class(label) for label in range(self.probabilities.shape[1])]
        estimates = {
            "accuracy": share(self.right, self.groups),
            "balanced_accuracy": mean_of([own["sensitivity"] for own in each if "sensitivity" in own]),
        }
        if self.rankings:
            estimates["auroc"] = self._macro_area([own["auroc"] for own in each if "auroc" in own])
        gaps = np.bincount(self._bins(), self.confidence - self.right)
        plain: Metrics = {"calibration_error": float(np.abs(gaps).sum() / len(self))}
        if self.differential is not None:
            estimates["differential_coverage"] = share(
                self.differential[np.arange(len(self)), self.labels], self.groups
            )
            plain["differential_size"] = float(self.differential.sum(axis=1).mean())
        plain["answers_per_class"] = {
            name: {"images": int((self.labels == label).sum())} | as_metrics(own) | self._taken_for(label)
            for label, (name, own) in enumerate(zip(self.names, each, strict=False))
        }
        return as_metrics(estimates) | plain

    def _of_class(self, label: int) -> dict[str, Estimate]:
        has, said = self.labels == label, self.predicted == label
        # Name → what counts as a hit, and among which images.
        shares = {
            "sensitivity": (said, has),
            "specificity": (~said, ~has),
            "positive_predictive_value": (has, said),
            "negative_predictive_value": (~has, ~said),
        }
        if self.differential is not None:
            shares["coverage"] = self.differential[:, label], has
        found = {name: share(hits[among], self.groups[among]) for name, (hits, among) in shares.items() if among.any()}
        return found | ({"auroc": self.rankings[label].estimate(self.groups)} if label in self.rankings else {})

    def _macro_area(self, each: list[Estimate]) -> Estimate:
        """The classes' areas are of the same images, so their errors are added image by image."""
        if self.probabilities.shape[1] == 2:
            return each[0]
        mean, influence = mean_of(each), sum(one.influence() for one in self.rankings.values()) / np.float64(len(each))
        return mean.widened_to(from_influence(mean.value, np.asarray(influence), self.groups, np.inf))

    def _taken_for(self, label: int | None = None) -> Metrics:
        """Of one class's images or of all: the share with each wrong answer, the commonest first, and with none."""
        said = self.predicted if label is None else self.predicted[self.labels == label]
        wrong, counts = np.unique(said[(said != label) & (said != NO_ANSWER)], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return {
            "taken_for": {self.names[wrong[place]]: float(counts[place] / len(said)) for place in order},
            **({"unfamiliar_share": float((said == NO_ANSWER).mean())} if len(said) and self.tells_unfamiliar else {}),
        }

    def _bins(self) -> np.ndarray:
        return np.minimum((self.confidence * _BINS).astype(int), _BINS - 1)


def joined(first: Metrics, second: Metrics) -> Metrics:
    """With the intervals of both."""
    return first | second | {"intervals": first["intervals"] | second["intervals"]}
