"""Scoring a run's model on some images, beside its untrained backbone. A report is made from that."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from lookalike.cache.images import ImageCache
from lookalike.config.backbone import choose_backbone
from lookalike.config.options import DEFAULT_LEVEL
from lookalike.config.settings import Config
from lookalike.console import warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.settings import PATH_SETTINGS, DataSettings
from lookalike.errors import LookalikeError, Message, without_names
from lookalike.evaluation.protocols import (
    Paired,
    TrainingGallery,
    evaluate_protocols,
    metrics_without_labels,
    subspace_metrics,
)
from lookalike.evaluation.run_predictor import RunPredictor, beside_truth
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.predictions import Answers, joined
from lookalike.metrics.retrieval import Embedded, Retrieval, retrieve
from lookalike.networks.building import build_untrained
from lookalike.networks.devices import choose_runtime
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.networks.saving import load_network
from lookalike.prediction.answer import Answer
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Manifest, Round, numbered
from lookalike.storage.run_folder import RunFolder

OTHER = "other"
"""The split of images that are not the run's own."""
NO_QUERIES: Metrics = {"queries": 0, "queries_left_out": 0, "intervals": {}}
_MOST_DESCRIBED = 20_000


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    config: Config
    history: list[Round]
    warnings: list[Message]
    skipped: dict[str, str]
    dataset: Dataset
    images: ImageCache
    rows: np.ndarray
    """The data set's row of each query."""
    class_names: list[str]
    queries: Paired
    searched: Embedded
    searched_rows: np.ndarray
    """Where the examples find their neighbours: among the queries, or for other data among the training images."""
    encoder: TorchEncoder
    retrieval: Retrieval | None = None
    """Of that search. None if it was not scored: there are no labels, or the folds' models stood in."""
    answer: Answer | None = None
    answers: Answers | None = None
    """That beside the truth."""
    subgroups: dict[str, list[str]] = field(default_factory=dict)
    """Column → each query's subgroup."""
    with_leaks: "Evaluation | None" = None
    """The same for all images of the split, if some of them leak. The other fields leave those images out."""

    def for_results(self) -> "Evaluation":
        """A copy with no file name, path or id. Reports, plots and cards are made from it, so they can show none."""
        cases = [Case(Path(), one.label, split=one.split) for one in self.dataset.cases]
        return replace(
            self,
            config=self.config.model_copy(update={"data": _for_results(self.config.data)}),
            warnings=list(map(without_names, self.warnings)),
            skipped=numbered(self.skipped),
            dataset=Dataset(cases, kind=self.dataset.kind),
            with_leaks=None,
        )


def _for_results(settings: DataSettings) -> DataSettings:
    return settings.model_copy(update=dict.fromkeys((*PATH_SETTINGS, "group_pattern")) | {"source": "these data"})


def score_rows(
    run: RunFolder,
    config: Config,
    encoder: TorchEncoder,
    dataset: Dataset,
    images: ImageCache,
    rows: np.ndarray,
    split: str,
    leaked: np.ndarray,
    cache: Cache,
) -> Evaluation:
    """`split` is val or test for the run's own data, or else `OTHER`. `leaked` marks the rows to leave out."""
    labels, groups = dataset.numbered(), dataset.groups()
    untrained = untrained_encoder(run, config, encoder.runtime.device)

    def embedded(one: TorchEncoder, rows: np.ndarray) -> Embedded:
        return Embedded.of(one.encode_rows(images, rows, cache).vectors, labels[rows], groups[rows], has_groups)

    has_groups, train, training = any(dataset.cases[row].group for row in rows), dataset.rows("train"), None
    queries = Paired(embedded(encoder, rows), embedded(untrained, rows) if untrained else None)
    has_known_classes = not config.data.unseen_classes
    if split == OTHER:
        has_known_classes = bool(np.isin(dataset.memberships(rows)[1], dataset.memberships(train)[1]).any())
    if untrained and has_known_classes:
        some = _baseline_gallery(config, dataset)
        training = TrainingGallery(embedded(encoder, train), embedded(untrained, some), np.isin(train, some))
    answer = answers = None
    if (training or split == OTHER) and 0 < len(encoder.description.classes) <= MOST_CLASSES_TO_PREDICT:
        answer, answers = _answers(run, encoder, dataset, images, rows, cache)
    shared = {"split": split, "leaked_queries": int(leaked.sum())}

    def scored(chosen: np.ndarray) -> Evaluation:
        own, own_answers = queries[chosen], None if answers is None else answers[chosen]
        metrics = evaluate_protocols(own, training, labels.names)
        metrics["subspaces"] = subspace_metrics(own.model, encoder.subspaces, "recall_at_1" in metrics)
        metrics = joined(metrics, own_answers.metrics()) if own_answers else metrics
        evaluation = _evaluation(run, config, encoder, dataset, images, rows[chosen], metrics | shared, own)
        evaluation = replace(evaluation, answers=own_answers)
        if split == OTHER and training and "against_training" in metrics["protocols"]:
            evaluation = replace(evaluation, searched=training.model, searched_rows=train)
        elif "recall_at_1" not in metrics:
            return evaluation
        return replace(evaluation, retrieval=retrieve(own.model, evaluation.searched))

    whole = replace(scored(np.ones(len(rows), bool)), answer=answer)
    if not leaked.any():
        return whole
    if not leaked.all():
        return replace(scored(~leaked), with_leaks=whole)
    # Nothing is scored, and the images serve only as examples.
    metrics = NO_QUERIES | shared | {"protocols": {"against_each_other": {"model": NO_QUERIES}}}
    metrics["subspaces"] = subspace_metrics(queries.model, encoder.subspaces, is_scored=False)
    return replace(_evaluation(run, config, encoder, dataset, images, rows, metrics, queries), with_leaks=whole)


def describe_rows(
    run: RunFolder, config: Config, encoder: TorchEncoder, dataset: Dataset, images: ImageCache, on: str, cache: Cache
) -> Evaluation:
    """For a run with no labelled split to score. It has the metrics of its folds, or those that need no labels."""
    is_given = bool(len(dataset.rows(on)))
    groups, folds = dataset.groups(), run.read_manifest().folds
    rows = dataset.rows(on) if is_given else dataset.rows("train") if folds else np.arange(len(dataset))
    shuffled = np.random.default_rng(0).permutation(groups.max() + 1)[groups[rows]]
    rows = np.sort(rows[np.argsort(shuffled, kind="stable")[:_MOST_DESCRIBED]])
    labels = dataset.numbered()
    queries = Embedded.of(
        encoder.encode_rows(images, rows, cache).vectors, labels[rows], groups[rows], dataset.has_groups
    )
    unlabelled = metrics_without_labels(queries)
    metrics = (folds or unlabelled | {"protocols": {"against_each_other": {"model": unlabelled}}}) | {
        "split": "folds" if folds else on if is_given else "all",
        "leaked_queries": 0,
        "subspaces": subspace_metrics(queries, encoder.subspaces, is_scored=False),
    }
    return _evaluation(run, config, encoder, dataset, images, rows, metrics, Paired(queries, None))


def _evaluation(
    run: RunFolder,
    config: Config,
    encoder: TorchEncoder,
    dataset: Dataset,
    images: ImageCache,
    rows: np.ndarray,
    metrics: Metrics,
    queries: Paired,
) -> Evaluation:
    manifest = run.read_manifest() if run.marker.exists() else Manifest()
    if metrics["split"] == OTHER:
        warnings = [warning.after("From the run's own data: ") for warning in manifest.warnings]
        manifest = replace(manifest, warnings=warnings, skipped={})
    grouped_by = dataset.grouped_by if metrics["split"] == OTHER else manifest.grouped_by
    described = {"has_groups": queries.model.has_groups, "grouped_by": grouped_by, "label_kind": dataset.kind.name}
    return Evaluation(
        metrics=metrics | described,
        config=config,
        history=manifest.history,
        warnings=[*manifest.warnings, *dataset.warnings],
        skipped=manifest.skipped | dataset.skipped,
        dataset=dataset,
        images=images,
        rows=rows,
        class_names=dataset.numbered().names,
        queries=queries,
        searched=queries.model,
        searched_rows=rows,
        encoder=encoder,
    )


def prepare_scoring(
    on: str,
    run: RunFolder,
    config: Config,
    network: Network,
    dataset: Dataset,
    images: ImageCache,
    cache: Cache,
    baseline: Network,
) -> None:
    """Put into the cache all that scoring a split and filling the gallery need, but for the trained stages' part.

    `baseline` is the untrained network.
    """
    untrained, rows = _encoder_on(baseline, network.device), dataset.rows(on)
    TorchEncoder(network).cached_features(
        images, np.arange(len(dataset)) if on == "test" else _without_test(dataset), cache
    )
    if not config.data.unseen_classes:
        rows = np.union1d(rows, _baseline_gallery(config, dataset))
    untrained.encode_rows(images, rows, cache)


def _without_test(dataset: Dataset) -> np.ndarray:
    return np.union1d(dataset.rows("train"), dataset.rows("val"))


def _baseline_gallery(config: Config, dataset: Dataset) -> np.ndarray:
    """Rows of the training split. Chosen by content, so that a new image changes at most one of them."""
    rows = dataset.rows("train")
    order = np.argsort([dataset.cases[row].digest for row in rows], kind="stable")
    return np.sort(rows[order[: config.budget.baseline_gallery or None]])


def _answers(
    run: RunFolder, encoder: TorchEncoder, dataset: Dataset, images: ImageCache, rows: np.ndarray, cache: Cache
) -> tuple[Answer | None, Answers | None]:
    try:
        predictor = RunPredictor(run, encoder, cache.folder).load_or_fit()
    except LookalikeError as error:
        warn(f"The answers of `predict` are not scored. {error}")
        return None, None
    answer = predictor.answer(
        encoder.encode_rows(images, rows, cache), encoder.description.classes, DEFAULT_LEVEL, dataset.kind
    )
    return answer, replace(beside_truth(answer, dataset, rows), tells_unfamiliar=predictor.familiarity is not None)


def untrained_encoder(run: RunFolder, config: Config, device: torch.device) -> TorchEncoder | None:
    """The network that the run's training started from. None if the model was trained elsewhere."""
    if run.untrained.exists():
        network = load_network(run.untrained)
    elif not (run.marker.exists() and run.read_manifest().history):
        return None
    else:
        network = build_untrained(choose_backbone(config)[1], config.backbone, config.views, config.seed)
    return _encoder_on(network, device)


def _encoder_on(network: Network, device: torch.device) -> TorchEncoder:
    return TorchEncoder(network.to(device), choose_runtime(str(device)).precision)
