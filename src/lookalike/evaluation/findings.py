"""Scoring a run's model on some images, beside its untrained backbone. A report is made from the findings."""

from dataclasses import dataclass

import numpy as np

from lookalike.console import warn
from lookalike.data.cache.images import ImageCache
from lookalike.data.checks.leaks import leaked_queries
from lookalike.data.dataset import Dataset
from lookalike.evaluation.protocols import Paired, evaluate_protocols, metrics_without, subspace_metrics
from lookalike.metrics.retrieval import Embedded, Retrieval
from lookalike.metrics.summary import Metrics
from lookalike.models.building import build_untrained
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import Encoder
from lookalike.models.saving import load_network
from lookalike.planning.config import Config
from lookalike.planning.rules.backbone import choose_backbone
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.training.history import Round


@dataclass(frozen=True)
class Findings:
    metrics: Metrics
    config: Config
    history: list[Round]
    warnings: list[str]
    skipped: dict[str, str]
    dataset: Dataset
    images: ImageCache
    rows: np.ndarray
    """The data set's row of each query."""
    class_names: list[str]
    queries: Paired
    retrieval: Retrieval
    encoder: Encoder


def score_rows(
    run: RunFolder,
    config: Config,
    encoder: Encoder,
    dataset: Dataset,
    images: ImageCache,
    rows: np.ndarray,
    split: str,
    cache: Cache,
) -> Findings:
    """`split` is val or test for the run's own data, and otherwise "other"."""
    names, labels = np.unique(dataset.labels(), return_inverse=True)
    groups, trainable, encoders = (
        dataset.groups(),
        encoder.network.trainable,
        (encoder, _untrained(run, config, encoder)),
    )

    def paired(rows: np.ndarray) -> Paired:
        vectors = (one.encode_rows(images, rows, cache).vectors for one in encoders)
        return Paired(*(Embedded(own, labels[rows], groups[rows]) for own in vectors))

    queries = paired(rows)
    training = None if split == "other" or config.data.unseen_classes else paired(dataset.rows("train"))
    metrics, summary = evaluate_protocols(queries, training, names.tolist())
    metrics |= {"split": split, "subspaces": subspace_metrics(queries.model, trainable.sizes, trainable.weights)}
    if split != "other":
        _add_leaks(metrics, queries, leaked_queries(dataset, split), names.tolist())
    facts = run.read_facts()
    return Findings(
        metrics=metrics,
        config=config,
        history=[Round.from_json(past) for past in facts["history"]],
        warnings=[*facts["warnings"], *dataset.warnings],
        skipped=facts["skipped"] | dataset.skipped,
        dataset=dataset,
        images=images,
        rows=rows,
        class_names=names.tolist(),
        queries=queries,
        retrieval=summary.retrieval,
        encoder=encoder,
    )


def _untrained(run: RunFolder, config: Config, beside: Encoder) -> Encoder:
    if run.untrained.exists():
        network = load_network(run.untrained)
    else:
        network = build_untrained(choose_backbone(config)[1], config.backbone, config.views, config.seed)
    return Encoder(network.to(beside.runtime.device), choose_runtime(str(beside.runtime.device)).precision)


def _add_leaks(metrics: Metrics, queries: Paired, leaked: np.ndarray, class_names: list[str]) -> None:
    metrics["leaked_queries"] = int(leaked.sum())
    if leaked.any():
        warn(
            f"THE SPLIT LEAKS. {leaked.sum():,} of the {len(leaked):,} {metrics['split']} images share a group or a "
            "duplicate with images that made the model. Prefer the metrics without them."
        )
        if clean := metrics_without(queries, leaked, class_names):
            metrics["protocols"]["without_leaks"] = clean
