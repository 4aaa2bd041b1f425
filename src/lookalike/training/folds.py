"""What the folds of a training with few labels show: its history, its metrics and its calibration."""

from dataclasses import dataclass, replace

import numpy as np

from lookalike.cache.images import ImageCache
from lookalike.inference.encoded import Encoded
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.predictions import answers_of, joined
from lookalike.metrics.retrieval import Embedded, always_commonest
from lookalike.metrics.scoring import metrics_of
from lookalike.metrics.summary import Summary, summarise_folds
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.prediction.predictor import Predictor
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.training.data import Examples


@dataclass(frozen=True)
class Folds:
    examples: Examples
    numbers: np.ndarray
    """The fold of each of `examples.train`."""
    images: ImageCache
    cache: Cache
    has_groups: bool

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1

    def examples_of(self, fold: int) -> Examples:
        rows, labels = self.examples.train, self.examples.labels
        train = rows[self.numbers != fold]
        # An image that is left alone in its class is paired with other views of itself.
        alone = train[np.bincount(labels[train])[labels[train]] == 1]
        return replace(self.examples, train=np.r_[train, alone], val=rows[self.numbers == fold], is_fold=True)

    def summarise(self, networks: list[Network]) -> Summary:
        """`networks` are those of the folds."""
        return summarise_folds([self._embedded(self._encode(one)) for one in networks], self.numbers)

    def assess(
        self, final: Network, networks: list[Network], baseline: Network, others: tuple[Encoded, np.ndarray] | None
    ) -> tuple[Metrics, Predictor]:
        """`others` are further images with their groups, by which to tell what is familiar."""
        rows, classes, whole = self.examples.train, final.description.classes, self._encode(final)
        labels, groups, held_out = self.examples.labels[rows], self.examples.groups[rows], self.numbers >= 0
        names = self.examples.truth.names
        own, embedded = self.summarise(networks), self._embedded(whole)
        commonest = always_commonest(embedded[held_out], embedded, own.retrieval)
        systems = {
            "model": metrics_of(own, embedded, names),
            "untrained": self.summarise([baseline] * len(self)).metrics(names),
            "commonest_class": Summary(embedded[held_out], commonest, 0 * labels[held_out]).metrics(names),
        }
        by_fold = list(map(self._encode, networks))
        ordinary, units = max((whole, groups), others or (whole, groups), key=lambda one: len(np.unique(one[1])))
        is_new = np.unique(units, return_inverse=True)[1] % 4 == 0
        truth, kind = self.examples.truth[rows], final.description.label_kind
        predictor, probabilities = Predictor.fit_by_folds(
            whole,
            truth.truths(len(classes)),
            groups,
            self.numbers,
            by_fold,
            (ordinary[~is_new], ordinary[is_new]),
            kind,
        )
        answers = answers_of(kind, probabilities, None, None, truth[held_out], groups[held_out])
        metrics = joined(systems["model"], answers.metrics())
        return metrics | {"folds": len(self), "protocols": {"against_each_other": systems}}, predictor

    def _encode(self, network: Network) -> Encoded:
        return TorchEncoder(network).encode_rows(self.images, self.examples.train, self.cache)

    def _embedded(self, encoded: Encoded) -> Embedded:
        rows = self.examples.train
        return Embedded.of(encoded.vectors, self.examples.truth[rows], self.examples.groups[rows], self.has_groups)


def mean_history(histories: list[list[Round]]) -> list[Round]:
    return [
        replace(own[0], metrics={name: float(np.mean([one.metrics[name] for one in own])) for name in own[0].metrics})
        for own in zip(*histories, strict=True)
    ]
