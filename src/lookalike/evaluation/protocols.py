"""A model's metrics under both protocols, beside the baselines that put them in proportion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lookalike.metrics.retrieval import Embedded, always_commonest, own_group_first, retrieve
from lookalike.metrics.scoring import metrics_of, summarise
from lookalike.metrics.summary import Metrics, Summary, resampled_weights
from lookalike.models.subspaces import Subspaces

_OF_A_SUBSPACE = ("recall_at_1", "balanced_recall_at_1", "same_group_recall_at_1", "nmi")


@dataclass(frozen=True)
class Paired:
    """The same images as the model and as the untrained backbone embed them."""

    model: Embedded
    untrained: Embedded | None
    """A model that came without its run has none."""


@dataclass(frozen=True)
class TrainingGallery:
    model: Embedded
    untrained: Embedded
    in_baseline: np.ndarray
    """Which of the model's images the untrained backbone has embedded too."""


def evaluate_protocols(
    queries: Paired, gallery: TrainingGallery | None, class_names: Sequence[str]
) -> tuple[Metrics, Summary]:
    """The metrics, and the model's summary under the first protocol."""
    own = summarise(queries.model)
    ungrouped = replace(queries.model, groups=np.arange(len(queries.model)))
    commonest = always_commonest(queries.model, queries.model, own.retrieval)
    within = {"model": metrics_of(own, queries.model, class_names)}
    if queries.untrained:
        within["untrained"] = metrics_of(summarise(queries.untrained), queries.untrained, class_names)
    within["commonest_class"] = Summary(queries.model, commonest, np.zeros(len(queries.model), int)).metrics(
        class_names
    )
    if len(np.unique(queries.model.groups)) < len(queries.model):
        within["own_group_allowed"] = Summary(ungrouped, retrieve(ungrouped, ungrouped)).metrics(class_names)
    protocols = {"against_each_other": within}

    if gallery and queries.untrained and (found := retrieve(queries.model, gallery.model)).scored.any():
        systems = {
            "model": found,
            "untrained": retrieve(queries.untrained, gallery.untrained),
            "commonest_class": always_commonest(queries.model, gallery.model, found),
        }
        sizes = {"untrained": len(gallery.untrained), "model_on_same_gallery": len(gallery.untrained)}
        if not gallery.in_baseline.all():
            systems["model_on_same_gallery"] = retrieve(queries.model, gallery.model[gallery.in_baseline])
        protocols["against_training"] = {
            name: Summary(queries.model, retrieval).metrics(class_names)
            | {"gallery": sizes.get(name, len(gallery.model))}
            for name, retrieval in systems.items()
            if retrieval.scored.any()
        }
    return within["model"] | {"protocols": protocols}, own


def metrics_without(queries: Paired, leaked: np.ndarray, class_names: Sequence[str]) -> Metrics | None:
    """The first protocol among the other queries. None if they are too few."""
    rest = Paired(queries.model[~leaked], queries.untrained and queries.untrained[~leaked])
    if len(np.unique(rest.model.labels)) < 2 or not retrieve(rest.model, rest.model).scored.any():
        return None
    return evaluate_protocols(rest, None, class_names)[0]["protocols"]["against_each_other"]


def metrics_without_labels(queries: Embedded) -> Metrics:
    """Groups alone can tell whether neighbours look alike."""
    metrics: Metrics = {"queries": len(queries), "queries_left_out": 0, "intervals": {}}
    firsts = own_group_first(queries)
    if (grouped := ~np.isnan(firsts)).any():
        draws = [np.average(firsts[grouped], weights=own) for own in resampled_weights(queries.groups[grouped])]
        metrics["same_group_recall_at_1"] = float(firsts[grouped].mean())
        metrics["intervals"]["same_group_recall_at_1"] = np.percentile(draws, [2.5, 97.5]).tolist()
    return metrics | {"protocols": {"against_each_other": {"model": metrics}}}


def subspace_metrics(queries: Embedded, subspaces: Subspaces) -> list[Metrics]:
    """How well each subspace does alone."""
    metrics, parts = [], np.split(queries.vectors, np.cumsum(subspaces.sizes)[:-1], axis=1)
    for part, name, weight in zip(parts, subspaces.names, subspaces.weights, strict=True):
        means = summarise(replace(queries, vectors=part / weight**0.5)).means()
        own = {key: means[key] for key in _OF_A_SUBSPACE if key in means}
        metrics.append({"name": name, "size": part.shape[1], "weight": weight} | own)
    return metrics
