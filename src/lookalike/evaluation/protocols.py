"""A model's retrieval metrics under both protocols, beside their baselines."""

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
from lookalike.networks.positions import own_shares
from lookalike.storage.cache import Cache

# --- A model's metrics under both protocols, beside the baselines that put them in proportion.

_OF_A_SUBSPACE = ("recall_at_1", "balanced_recall_at_1", "same_group_recall_at_1", "nmi")


@dataclass(frozen=True)
class Paired:
    """The same images as the model and as the untrained backbone embed them."""

    model: Embedded
    untrained: Embedded | None
    """A model that came without its run has none."""

    def __getitem__(self, rows: np.ndarray) -> "Paired":
        return Paired(self.model[rows], None if self.untrained is None else self.untrained[rows])


@dataclass(frozen=True)
class TrainingGallery:
    model: Embedded
    untrained: Embedded
    in_baseline: np.ndarray
    """Which of the model's images the untrained backbone has embedded too."""


def evaluate_protocols(queries: Paired, gallery: TrainingGallery | None, class_names: Sequence[str]) -> Metrics:
    """Those of the model under the first protocol, with all others under `protocols`."""
    protocols = {"against_each_other": _against_each_other(queries, class_names)}
    if gallery and queries.untrained and (found := against_gallery(queries.model, gallery.model, class_names)):
        systems = {"model": found["model"], "untrained": _searching(queries.untrained, gallery.untrained, class_names)}
        systems["commonest_class"] = found["commonest_class"]
        if not gallery.in_baseline.all():
            systems["model_on_same_gallery"] = _searching(
                queries.model, gallery.model[gallery.in_baseline], class_names
            )
        protocols["against_training"] = {name: own for name, own in systems.items() if own}
    return protocols["against_each_other"]["model"] | {"protocols": protocols}


def against_gallery(queries: Embedded, gallery: Embedded, class_names: Sequence[str]) -> Metrics:
    """The model and the commonest class. Empty if no query has a classmate there."""
    if not (found := retrieve(queries, gallery)).scored.any():
        return {}
    systems = {"model": found, "commonest_class": always_commonest(queries, gallery, found)}
    metrics = {
        name: Summary(queries, own).metrics(class_names) | {"gallery": len(gallery)} for name, own in systems.items()
    }
    return metrics | {"model": metrics["model"] | chance_metrics(queries, gallery)}


def _searching(queries: Embedded, gallery: Embedded, class_names: Sequence[str]) -> Metrics:
    return against_gallery(queries, gallery, class_names).get("model", {})


def _against_each_other(queries: Paired, class_names: Sequence[str]) -> Metrics:
    model = queries.model
    if not can_search_each_other(model):
        return {"model": metrics_without_labels(model)}
    own = summarise(model)
    systems = {"model": metrics_of(own, model, class_names)}
    if queries.untrained:
        systems["untrained"] = metrics_of(summarise(queries.untrained), queries.untrained, class_names)
    commonest = Summary(model, always_commonest(model, model, own.retrieval), np.zeros(len(model), int))
    systems["commonest_class"] = commonest.metrics(class_names)
    if len(np.unique(model.groups)) < len(model):
        ungrouped = replace(model, groups=np.arange(len(model)))
        systems["own_group_allowed"] = Summary(model, retrieve(ungrouped, ungrouped)).metrics(class_names)
    return systems


def metrics_without_labels(queries: Embedded) -> Metrics:
    """Groups alone can tell whether neighbours look alike."""
    estimates = own_group_estimate(own_group_first(queries), queries.groups)
    return {"queries": len(queries), "queries_left_out": 0} | as_metrics(estimates)


def subspace_metrics(queries: Embedded, subspaces: Subspaces, is_scored: bool = True) -> list[Metrics]:
    """Each subspace's size and weight and, if the queries are scored, how well it does alone."""
    metrics, parts = [], np.split(queries.vectors, np.cumsum(subspaces.sizes)[:-1], axis=1)
    for part, name, weight in zip(parts, subspaces.names, subspaces.weights, strict=True):
        means = summarise(replace(queries, vectors=part / weight**0.5)).means() if is_scored else {}
        own = {key: means[key] for key in _OF_A_SUBSPACE if key in means}
        metrics.append({"name": name, "size": part.shape[1], "weight": weight} | own)
    return metrics


# --- The images on which each subspace concentrates most.

STRONGEST = 12
_MOST_CANDIDATES = 600


@dataclass(frozen=True)
class Attended:
    row: int
    map: np.ndarray


def strongest_images(encoder: TorchEncoder, images: ImageCache, rows: np.ndarray, cache: Cache) -> list[list[Attended]]:
    """For each subspace, ranked by the map's peak. Empty if the head can give no map."""
    network = encoder.network
    if type(network.trainable.head).spread is Head.spread:
        return []
    features = encoder.cached_features(images, rows, cache)
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_CANDIDATES])
    maps = torch.cat([own_shares(network, batch) for batch in features.batches(rows)]).cpu().numpy()
    order = np.argsort(-maps.max(axis=(2, 3)), axis=0, kind="stable")[:STRONGEST]
    return [[Attended(int(rows[i]), maps[i, subspace]) for i in best] for subspace, best in enumerate(order.T)]
