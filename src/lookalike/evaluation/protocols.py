"""A model's retrieval metrics beside their baselines, and the metrics and example images of its subspaces.

There are two protocols: the queries search each other, or they search the training images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lookalike.cache.images import ImageCache
from lookalike.inference.description import Subspaces
from lookalike.metrics.intervals import Metrics, as_metrics
from lookalike.metrics.retrieval import (
    Embedded,
    always_commonest,
    can_search_each_other,
    chance_metrics,
    own_group_first,
    retrieve,
)
from lookalike.metrics.scoring import metrics_of, summarise
from lookalike.metrics.summary import Summary, own_group_estimate
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.heads import Head
from lookalike.networks.positions import position_shares
from lookalike.storage.cache import Cache

_SUBSPACE_METRICS = ("recall_at_1", "balanced_recall_at_1", "same_group_recall_at_1", "nmi")

EXAMPLES_PER_SUBSPACE = 12
"""How many example images are shown for each subspace."""
_MOST_CANDIDATES = 600


@dataclass(frozen=True)
class Paired:
    """The embeddings of the same images by the trained model and by the untrained backbone."""

    model: Embedded
    untrained: Embedded | None
    """The untrained backbone's embeddings, or None if the model came without its run."""

    def __getitem__(self, rows: np.ndarray) -> "Paired":
        return Paired(self.model[rows], None if self.untrained is None else self.untrained[rows])


@dataclass(frozen=True)
class TrainingGallery:
    """The training images as a gallery. To save time, the untrained backbone may embed only a sample of them."""

    model: Embedded
    untrained: Embedded
    in_baseline: np.ndarray
    """For each training image in `model`, whether the untrained backbone has embedded it too."""


def evaluate_protocols(queries: Paired, gallery: TrainingGallery | None, class_names: Sequence[str]) -> Metrics:
    """Return the retrieval metrics of the model and its baselines under each protocol, in the key `protocols`.

    The model's metrics for queries that search each other are repeated at the top level.
    """
    protocols = {"against_each_other": _against_each_other(queries, class_names)}
    if gallery and queries.untrained and (searched := against_gallery(queries.model, gallery.model, class_names)):
        systems = {
            "model": searched["model"],
            "untrained": _search_metrics(queries.untrained, gallery.untrained, class_names),
        }
        systems["commonest_class"] = searched["commonest_class"]
        if not gallery.in_baseline.all():
            systems["model_on_same_gallery"] = _search_metrics(
                queries.model, gallery.model[gallery.in_baseline], class_names
            )
        protocols["against_training"] = {name: metrics for name, metrics in systems.items() if metrics}
    return protocols["against_each_other"]["model"] | {"protocols": protocols}


def against_gallery(queries: Embedded, gallery: Embedded, class_names: Sequence[str]) -> Metrics:
    """Return the metrics of searching the gallery, for the model and for always returning the commonest class.

    The result is empty if no query has an image of its class in the gallery.
    """
    if not (retrieval := retrieve(queries, gallery)).scored.any():
        return {}
    systems = {"model": retrieval, "commonest_class": always_commonest(queries, gallery, retrieval)}
    metrics = {
        name: Summary(queries, result).metrics(class_names) | {"gallery": len(gallery)}
        for name, result in systems.items()
    }
    return metrics | {"model": metrics["model"] | chance_metrics(queries, gallery)}


def _search_metrics(queries: Embedded, gallery: Embedded, class_names: Sequence[str]) -> Metrics:
    return against_gallery(queries, gallery, class_names).get("model", {})


def _against_each_other(queries: Paired, class_names: Sequence[str]) -> Metrics:
    model = queries.model
    if not can_search_each_other(model):
        return {"model": metrics_without_labels(model)}
    summary = summarise(model)
    systems = {"model": metrics_of(summary, model, class_names)}
    if queries.untrained:
        systems["untrained"] = metrics_of(summarise(queries.untrained), queries.untrained, class_names)
    commonest = Summary(model, always_commonest(model, model, summary.retrieval), np.zeros(len(model), int))
    systems["commonest_class"] = commonest.metrics(class_names)
    if len(np.unique(model.groups)) < len(model):
        ungrouped = replace(model, groups=np.arange(len(model)))
        systems["own_group_allowed"] = Summary(model, retrieve(ungrouped, ungrouped)).metrics(class_names)
    return systems


def metrics_without_labels(queries: Embedded) -> Metrics:
    """Return the one metric that needs no labels: how often an image's nearest neighbour is from the same group."""
    estimates = own_group_estimate(own_group_first(queries), queries.groups)
    return {"queries": len(queries), "queries_left_out": 0} | as_metrics(estimates)


def subspace_metrics(queries: Embedded, subspaces: Subspaces, is_scored: bool = True) -> list[Metrics]:
    """Return each subspace's name, size and weight and, if `is_scored`, the metrics of that subspace used alone."""
    metrics, parts = [], np.split(queries.vectors, np.cumsum(subspaces.sizes)[:-1], axis=1)
    for part, name, weight in zip(parts, subspaces.names, subspaces.weights, strict=True):
        means = summarise(replace(queries, vectors=part / weight**0.5)).means() if is_scored else {}
        scores = {key: means[key] for key in _SUBSPACE_METRICS if key in means}
        metrics.append({"name": name, "size": part.shape[1], "weight": weight} | scores)
    return metrics


@dataclass(frozen=True)
class Attended:
    """An image's row in the data set, with the map of where one subspace attends in that image."""

    row: int
    map: np.ndarray


def strongest_images(encoder: TorchEncoder, images: ImageCache, rows: np.ndarray, cache: Cache) -> list[list[Attended]]:
    """Return for each subspace the images in which its map has the highest peak.

    The result is empty if the model's head gives no attribution maps.
    """
    network = encoder.network
    if type(network.trainable.head).spread is Head.spread:
        return []
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_CANDIDATES])
    features = encoder.cached_features(images, rows, cache)
    maps = torch.cat([position_shares(network, batch.float()) for batch in features.batches(rows)]).cpu().numpy()
    order = np.argsort(-maps.max(axis=(2, 3)), axis=0, kind="stable")[:EXAMPLES_PER_SUBSPACE]
    return [[Attended(int(rows[i]), maps[i, subspace]) for i in best] for subspace, best in enumerate(order.T)]
