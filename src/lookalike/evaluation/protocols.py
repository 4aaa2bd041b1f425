"""A model's metrics under both protocols, beside the baselines that put them in proportion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lookalike.metrics.retrieval import Embedded, always_commonest, retrieve
from lookalike.metrics.scoring import metrics_of, summarise
from lookalike.metrics.summary import Metrics, Summary


@dataclass(frozen=True)
class Paired:
    """The same images as the model and as the untrained backbone embed them."""

    model: Embedded
    untrained: Embedded


def evaluate_protocols(queries: Paired, gallery: Paired | None, class_names: Sequence[str]) -> tuple[Metrics, Summary]:
    """The metrics, and the model's summary under the first protocol."""
    own = summarise(queries.model)
    ungrouped = replace(queries.model, groups=np.arange(len(queries.model)))
    commonest = always_commonest(queries.model, queries.model, own.retrieval)
    within = {
        "model": metrics_of(own, queries.model, class_names),
        "untrained": metrics_of(summarise(queries.untrained), queries.untrained, class_names),
        "commonest_class": Summary(queries.model, commonest, np.zeros(len(queries.model), int)).metrics(class_names),
    }
    if len(np.unique(queries.model.groups)) < len(queries.model):
        within["own_group_allowed"] = Summary(ungrouped, retrieve(ungrouped, ungrouped)).metrics(class_names)
    protocols = {"against_each_other": within}

    if gallery and (found := retrieve(queries.model, gallery.model)).scored.any():
        systems = {
            "model": found,
            "untrained": retrieve(queries.untrained, gallery.untrained),
            "commonest_class": always_commonest(queries.model, gallery.model, found),
        }
        protocols["against_training"] = {
            name: Summary(queries.model, retrieval).metrics(class_names) for name, retrieval in systems.items()
        }
    return within["model"] | {"protocols": protocols}, own


def metrics_without(queries: Paired, leaked: np.ndarray, class_names: Sequence[str]) -> Metrics | None:
    """The first protocol among the other queries. None if they are too few."""
    rest = Paired(queries.model[~leaked], queries.untrained[~leaked])
    if len(np.unique(rest.model.labels)) < 2 or not retrieve(rest.model, rest.model).scored.any():
        return None
    return evaluate_protocols(rest, None, class_names)[0]["protocols"]["against_each_other"]


def subspace_metrics(queries: Embedded, sizes: list[int], weights: list[float]) -> list[Metrics]:
    """How well each subspace retrieves alone."""
    metrics = []
    for part, weight in zip(np.split(queries.vectors, np.cumsum(sizes)[:-1], axis=1), weights, strict=True):
        alone = replace(queries, vectors=part / weight**0.5)
        means = Summary(alone, retrieve(alone, alone)).means()
        metrics.append(
            {"size": part.shape[1], "weight": weight} | {k: means[k] for k in ("recall_at_1", "balanced_recall_at_1")}
        )
    return metrics
