"""Scoring a run's model on some images, beside its untrained backbone. A report is made from the findings."""

from dataclasses import dataclass

import numpy as np
import torch

from lookalike.console import warn
from lookalike.data.cache.images import ImageCache
from lookalike.data.checks.leaks import leaked_queries
from lookalike.data.dataset import Dataset
from lookalike.errors import LookalikeError
from lookalike.evaluation.protocols import (
    Paired,
    TrainingGallery,
    evaluate_protocols,
    metrics_without,
    metrics_without_labels,
    subspace_metrics,
)
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.metrics.answers import answer_metrics
from lookalike.metrics.retrieval import Embedded, Retrieval
from lookalike.metrics.summary import Metrics
from lookalike.models.building import build_untrained
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import Encoded, Encoder
from lookalike.models.network import Network
from lookalike.models.saving import load_network
from lookalike.planning.config import Config
from lookalike.planning.options import DEFAULT_LEVEL
from lookalike.planning.rules.backbone import choose_backbone
from lookalike.planning.rules.budget import MOST_CLASSES_TO_PREDICT
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.training.history import Round

_MOST_DESCRIBED = 20_000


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
    retrieval: Retrieval | None
    """None if these vectors were not scored: they have no labels, or the folds' models stood in."""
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
    groups, untrained = dataset.groups(), _untrained(run, config, encoder.runtime.device)

    def embedded(one: Encoder, rows: np.ndarray) -> Embedded:
        return Embedded(one.encode_rows(images, rows, cache).vectors, labels[rows], groups[rows], dataset.has_groups)

    queries, training = Paired(embedded(encoder, rows), embedded(untrained, rows) if untrained else None), None
    if untrained and split != "other" and not config.data.unseen_classes:
        train, some = dataset.rows("train"), _baseline_gallery(config, dataset)
        training = TrainingGallery(embedded(encoder, train), embedded(untrained, some), np.isin(train, some))
    metrics, summary = evaluate_protocols(queries, training, names.tolist())
    metrics |= {"split": split, "subspaces": subspace_metrics(queries.model, encoder.network.subspaces)}
    if training and len(encoder.network.description.classes) <= MOST_CLASSES_TO_PREDICT:
        metrics |= _score_answers(run, encoder, encoder.encode_rows(images, rows, cache), dataset.labels()[rows], cache)
    if split != "other":
        _add_leaks(metrics, queries, leaked_queries(dataset, split), names.tolist())
    return _findings(run, config, encoder, dataset, images, rows, metrics, queries, summary.retrieval)


def describe_rows(
    run: RunFolder, config: Config, encoder: Encoder, dataset: Dataset, images: ImageCache, on: str, cache: Cache
) -> Findings:
    """For a run with no labelled split to score. It has the metrics of its folds, or those that need no labels."""
    is_given = bool(len(dataset.rows(on)))
    groups, folds = dataset.groups(), run.read_facts().get("folds")
    rows = dataset.rows(on) if is_given else dataset.rows("train") if folds else np.arange(len(dataset))
    shuffled = np.random.default_rng(0).permutation(groups.max() + 1)[groups[rows]]
    rows = np.sort(rows[np.argsort(shuffled, kind="stable")[:_MOST_DESCRIBED]])
    labels = np.unique(dataset.labels(), return_inverse=True)[1]
    queries, subspaces = (
        Embedded(encoder.encode_rows(images, rows, cache).vectors, labels[rows], groups[rows], dataset.has_groups),
        encoder.network.subspaces,
    )
    metrics = (folds or metrics_without_labels(queries)) | {
        "split": "folds" if folds else on if is_given else "all",
        "leaked_queries": 0,
        "subspaces": [
            {"name": name, "size": size, "weight": weight}
            for name, size, weight in zip(subspaces.names, subspaces.sizes, subspaces.weights, strict=True)
        ],
    }
    return _findings(run, config, encoder, dataset, images, rows, metrics, Paired(queries, None), None)


def _findings(
    run: RunFolder,
    config: Config,
    encoder: Encoder,
    dataset: Dataset,
    images: ImageCache,
    rows: np.ndarray,
    metrics: Metrics,
    queries: Paired,
    retrieval: Retrieval | None,
) -> Findings:
    facts = run.read_facts() if run.marker.exists() else {"history": [], "warnings": [], "skipped": {}}
    return Findings(
        metrics=metrics,
        config=config,
        history=[Round.from_json(past) for past in facts["history"]],
        warnings=[*facts["warnings"], *dataset.warnings],
        skipped=facts["skipped"] | dataset.skipped,
        dataset=dataset,
        images=images,
        rows=rows,
        class_names=np.unique(dataset.labels()).tolist(),
        queries=queries,
        retrieval=retrieval,
        encoder=encoder,
    )


def prepare_scoring(
    on: str, run: RunFolder, config: Config, network: Network, dataset: Dataset, images: ImageCache, cache: Cache
) -> None:
    """Put into the cache all that scoring a split and filling the gallery need, but for the trained stages' part."""
    untrained, rows = _untrained(run, config, network.device), dataset.rows(on)
    Encoder(network).cached_features(images, np.arange(len(dataset)) if on == "test" else _without_test(dataset), cache)
    if not config.data.unseen_classes:
        rows = np.union1d(rows, _baseline_gallery(config, dataset))
    if untrained:
        untrained.encode_rows(images, rows, cache)


def _without_test(dataset: Dataset) -> np.ndarray:
    return np.union1d(dataset.rows("train"), dataset.rows("val"))


def _baseline_gallery(config: Config, dataset: Dataset) -> np.ndarray:
    """Rows of the training split. Chosen by content, so that a new image changes at most one of them."""
    rows = dataset.rows("train")
    order = np.argsort([dataset.samples[row].digest for row in rows], kind="stable")
    return np.sort(rows[order[: config.budget.baseline_gallery or None]])


def _score_answers(run: RunFolder, encoder: Encoder, encoded: Encoded, labels: np.ndarray, cache: Cache) -> Metrics:
    classes = encoder.network.description.classes
    try:
        answer = RunPredictor(run, encoder, cache.folder).load_or_fit().answer(encoded, classes, DEFAULT_LEVEL)
    except LookalikeError as error:
        warn(f"The answers of `predict` are not scored. {error}")
        return {}
    return answer_metrics(answer.probabilities, answer.predicted, answer.differential, labels, classes)


def _untrained(run: RunFolder, config: Config, device: torch.device) -> Encoder | None:
    if run.untrained.exists():
        network = load_network(run.untrained)
    elif not (run.marker.exists() and run.read_facts()["history"]):
        return None
    else:
        network = build_untrained(choose_backbone(config)[1], config.backbone, config.views, config.seed)
    return Encoder(network.to(device), choose_runtime(str(device)).precision)


def _add_leaks(metrics: Metrics, queries: Paired, leaked: np.ndarray, class_names: list[str]) -> None:
    metrics["leaked_queries"] = int(leaked.sum())
    if leaked.any():
        warn(
            f"THE SPLIT LEAKS. {leaked.sum():,} of the {len(leaked):,} {metrics['split']} images share a group or a "
            "duplicate with images that made the model. Prefer the metrics without them."
        )
        if clean := metrics_without(queries, leaked, class_names):
            metrics["protocols"]["without_leaks"] = clean
