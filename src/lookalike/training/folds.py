"""Cross-validation for a training with too few labels for a validation split.

The folds provide the training's history, its metrics and the calibration of its predictor.
"""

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
from lookalike.prediction.regressor import predictor_class
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.training.data import Examples


@dataclass(frozen=True)
class Folds:
    """A division of the training images into folds for cross-validation."""

    examples: Examples
    numbers: np.ndarray
    """The fold number of each row in `examples.train`. It is negative for an image that is never held out."""
    images: ImageCache
    cache: Cache
    has_groups: bool

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1

    def examples_of(self, fold: int) -> Examples:
        """Return the examples that validate on the given fold and train on all other images."""
        rows, labels = self.examples.train, self.examples.labels
        train = rows[self.numbers != fold]
        # The only training image of a class is listed twice, so that two views of it can form a positive pair.
        alone = train[np.bincount(labels[train])[labels[train]] == 1]
        return replace(self.examples, train=np.r_[train, alone], val=rows[self.numbers == fold], is_fold=True)

    def summarise(self, networks: list[Network]) -> Summary:
        """Score each fold with the network that was trained without it, and pool the results.

        `networks` holds one network for each fold.
        """
        return summarise_folds([self._embedded(self._encode(network)) for network in networks], self.numbers)

    def assess(
        self, final: Network, networks: list[Network], baseline: Network, unlabelled: tuple[Encoded, np.ndarray] | None
    ) -> tuple[Metrics, Predictor]:
        """Return the cross-validated metrics, and a predictor for the `final` network that is calibrated on the folds.

        `networks` holds one network for each fold. `unlabelled` holds the embeddings and groups of further images,
        which help to set the threshold beyond which an image counts as unfamiliar.
        """
        rows, classes, encoded = self.examples.train, final.description.classes, self._encode(final)
        labels, groups, held_out = self.examples.labels[rows], self.examples.groups[rows], self.numbers >= 0
        names = self.examples.truth.names
        summary, embedded = self.summarise(networks), self._embedded(encoded)
        commonest = always_commonest(embedded[held_out], embedded, summary.retrieval)
        systems = {
            "model": metrics_of(summary, embedded, names),
            "untrained": self.summarise([baseline] * len(self)).metrics(names),
            "commonest_class": Summary(embedded[held_out], commonest, 0 * labels[held_out]).metrics(names),
        }
        by_fold = list(map(self._encode, networks))
        familiar, familiar_groups = max(
            (encoded, groups), unlabelled or (encoded, groups), key=lambda pair: len(np.unique(pair[1]))
        )
        is_new = np.unique(familiar_groups, return_inverse=True)[1] % 4 == 0
        truth, kind = self.examples.truth[rows], final.description.label_kind
        predictor, outputs = predictor_class(kind).fit_by_folds(
            encoded,
            truth.truths(len(classes)),
            groups,
            self.numbers,
            by_fold,
            (familiar[~is_new], familiar[is_new]),
            kind,
        )
        answers = answers_of(kind, outputs, None, None, truth[held_out], groups[held_out])
        answers = replace(answers, priors=None if predictor.priors is None else tuple(predictor.priors))
        metrics = joined(systems["model"], answers.metrics())
        return metrics | {"folds": len(self), "protocols": {"against_each_other": systems}}, predictor

    def _encode(self, network: Network) -> Encoded:
        return TorchEncoder(network).encode_rows(self.images, self.examples.train, self.cache)

    def _embedded(self, encoded: Encoded) -> Embedded:
        rows = self.examples.train
        return Embedded.of(encoded.vectors, self.examples.truth[rows], self.examples.groups[rows], self.has_groups)


def mean_history(histories: list[list[Round]]) -> list[Round]:
    """Combine the histories of the folds into one history, by averaging each round's metrics."""
    return [
        replace(
            rounds[0],
            metrics={name: float(np.mean([past.metrics[name] for past in rounds])) for name in rounds[0].metrics},
        )
        for rounds in zip(*histories, strict=True)
    ]
