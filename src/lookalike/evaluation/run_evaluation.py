"""Scoring a run's model beside its untrained backbone. The resulting `Evaluation` is the input of the report."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lookalike.cache.images import ImageCache
from lookalike.config.backbone import choose_backbone
from lookalike.config.options import DEFAULT_LEVEL
from lookalike.config.settings import Config
from lookalike.console import warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.nouns import Nouns, counts_of
from lookalike.data.settings import PATH_SETTINGS, DataSettings
from lookalike.errors import LookalikeError, Message, without_names
from lookalike.evaluation.protocols import (
    Paired,
    TrainingGallery,
    evaluate_protocols,
    metrics_without_labels,
    subspace_metrics,
)
from lookalike.evaluation.run_predictor import RunPredictor, paired_with_truth
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT
from lookalike.inference.encoder import Encoder
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.predictions import Answers, joined
from lookalike.metrics.retrieval import Embedded, Retrieval, retrieve
from lookalike.networks.building import build_untrained
from lookalike.networks.encoder import TorchEncoder, like_training
from lookalike.networks.network import Network
from lookalike.networks.opening import device_of, network_of
from lookalike.networks.saving import load_network
from lookalike.prediction.answer import Answer
from lookalike.prediction.regressor import predictor_class
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Manifest, Round, numbered
from lookalike.storage.run_folder import RunFolder

OTHER = "other"
"""The split name given to images from other data, which are in none of the run's splits."""
_NO_QUERIES: Metrics = {"queries": 0, "queries_left_out": 0, "intervals": {}}
_MOST_UNLABELLED_QUERIES = 20_000


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a model on some query images, with the images and embeddings that the report shows."""

    metrics: Metrics
    config: Config
    histories: list[list[Round]]
    """The rounds of each learner that was trained. It is empty for a model that was not trained in this run."""
    joined: dict[str, float] | None
    """The validation metrics of all learners together, if any were added."""
    warnings: list[Message]
    skipped: dict[str, str]
    dataset: Dataset
    images: ImageCache
    rows: np.ndarray
    """Each query's row in the data set."""
    class_names: list[str]
    queries: Paired
    searched: Embedded
    """The embeddings that the report's example queries search: the queries, or for other data the training images."""
    searched_rows: np.ndarray
    """The row in the data set of each embedding in `searched`."""
    encoder: Encoder
    retrieval: Retrieval | None = None
    """Each query's metrics when it searches `searched`.

    It is None if that search was not scored, because there are no labels or the metrics come from cross-validation.
    """
    answer: Answer | None = None
    """The model's predictions for the queries, if it made any."""
    answers: Answers | None = None
    """The model's predictions paired with the true labels, ready to be scored."""
    subgroups: dict[str, list[str]] = field(default_factory=dict)
    """For each column that `--by` names, the subgroup of each query."""
    with_leaks: "Evaluation | None" = None
    """The evaluation of the whole split, including leaked images, or None if no image leaks.

    All other fields leave the leaked images out.
    """

    @cached_property
    def in_pytorch(self) -> TorchEncoder:
        """The model in PyTorch, for the parts of a report that look inside the network."""
        return like_training(network_of(self.encoder), self.config.hardware.precision)

    def for_results(self) -> "Evaluation":
        """Return a copy without file names, paths or ids.

        Reports, plots and model cards are made from this copy, so that they cannot reveal any of those.
        """
        cases = [Case(Path(), case.label, split=case.split) for case in self.dataset.cases]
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
    encoder: Encoder,
    dataset: Dataset,
    images: ImageCache,
    rows: np.ndarray,
    split: str,
    leaked: np.ndarray,
    cache: Cache,
) -> Evaluation:
    """Score the model's search and predictions on these rows of the data set.

    `split` is "val" or "test" for the run's own data, and `OTHER` for other data. `leaked` says for each of the rows
    whether the main metrics must leave it out.
    """
    labels, groups = dataset.numbered(), dataset.groups()
    untrained = untrained_encoder(run, config, device_of(encoder))

    def embedded(embedder: Encoder, rows: np.ndarray) -> Embedded:
        return Embedded.of(embedder.encode_rows(images, rows, cache).vectors, labels[rows], groups[rows], has_groups)

    has_groups, train, training = any(dataset.cases[row].group for row in rows), dataset.rows("train"), None
    queries = Paired(embedded(encoder, rows), embedded(untrained, rows) if untrained else None)
    has_known_classes = not config.data.unseen_classes
    if split == OTHER:
        has_known_classes = bool(np.isin(dataset.memberships(rows)[1], dataset.memberships(train)[1]).any())
    if untrained and has_known_classes:
        sampled = _baseline_gallery(config, dataset)
        training = TrainingGallery(embedded(encoder, train), embedded(untrained, sampled), np.isin(train, sampled))
    answer = answers = None
    if (training or split == OTHER) and 0 < len(encoder.description.classes) <= MOST_CLASSES_TO_PREDICT:
        answer, answers = _answers(run, encoder, dataset, images, rows, cache)
    shared = {"split": split, "leaked_queries": int(leaked.sum())}

    def scored(chosen: np.ndarray) -> Evaluation:
        chosen_queries, predictions = queries[chosen], None if answers is None else answers[chosen]
        metrics = evaluate_protocols(chosen_queries, training, labels.names)
        metrics["subspaces"] = subspace_metrics(chosen_queries.model, encoder.subspaces, "recall_at_1" in metrics)
        metrics = joined(metrics, predictions.metrics()) if predictions else metrics
        evaluation = _evaluation(run, config, encoder, dataset, images, rows[chosen], metrics | shared, chosen_queries)
        evaluation = replace(evaluation, answers=predictions)
        if split == OTHER and training and "against_training" in metrics["protocols"]:
            evaluation = replace(evaluation, searched=training.model, searched_rows=train)
        elif "recall_at_1" not in metrics:
            return evaluation
        return replace(evaluation, retrieval=retrieve(chosen_queries.model, evaluation.searched))

    whole = replace(scored(np.ones(len(rows), bool)), answer=answer)
    if not leaked.any():
        return whole
    if not leaked.all():
        return replace(scored(~leaked), with_leaks=whole)
    # Every image leaks, so the main metrics are empty and the images serve only as examples.
    metrics = _NO_QUERIES | shared | {"protocols": {"against_each_other": {"model": _NO_QUERIES}}}
    metrics["subspaces"] = subspace_metrics(queries.model, encoder.subspaces, is_scored=False)
    return replace(_evaluation(run, config, encoder, dataset, images, rows, metrics, queries), with_leaks=whole)


def describe_rows(
    run: RunFolder, config: Config, encoder: Encoder, dataset: Dataset, images: ImageCache, on: str, cache: Cache
) -> Evaluation:
    """Return the evaluation of a run that has no labelled split to score.

    It holds the run's cross-validation metrics if there are any, and otherwise the metrics that need no labels.
    """
    is_given = bool(len(dataset.rows(on)))
    groups, folds = dataset.groups(), run.read_manifest().folds
    rows = dataset.rows(on) if is_given else dataset.rows("train") if folds else np.arange(len(dataset))
    shuffled = np.random.default_rng(0).permutation(groups.max() + 1)[groups[rows]]
    rows = np.sort(rows[np.argsort(shuffled, kind="stable")[:_MOST_UNLABELLED_QUERIES]])
    labels = dataset.numbered()
    queries = Embedded.of(
        encoder.encode_rows(images, rows, cache).vectors, labels[rows], groups[rows], dataset.has_groups
    )
    if folds and (predictor := predictor_class(dataset.kind).read(run.predictor, encoder.identity)):
        folds = folds | predictor.held_out_operating_point(encoder.description.classes, dataset.kind)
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
    encoder: Encoder,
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
    cases = [dataset.cases[row] for row in rows]
    # Other data may have been joined into cases in another way than the run's own.
    joined_by = None if metrics["split"] == OTHER else config.data.case_kind.by
    described = {
        "has_groups": queries.model.has_groups,
        "grouped_by": grouped_by,
        "label_kind": dataset.kind.name,
        "nouns": asdict(Nouns.of(cases, joined_by, grouped_by)),
        "counts": counts_of(cases, images.total_as_read(rows)),
    }
    return Evaluation(
        metrics=metrics | described,
        config=config,
        histories=manifest.histories,
        joined=manifest.joined,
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
    """Cache the embeddings of the untrained network `baseline`, which scoring the split `on` will need later."""
    untrained, rows = like_training(baseline.to(network.device), config.hardware.precision), dataset.rows(on)
    if not config.data.unseen_classes:
        rows = np.union1d(rows, _baseline_gallery(config, dataset))
    untrained.encode_rows(images, rows, cache)


def _baseline_gallery(config: Config, dataset: Dataset) -> np.ndarray:
    """Return the rows of the training images that the untrained backbone searches.

    The sample is chosen by the images' digests, so that adding one image changes at most one member of it.
    """
    rows = dataset.rows("train")
    order = np.argsort([dataset.cases[row].digest for row in rows], kind="stable")
    return np.sort(rows[order[: config.budget.baseline_gallery or None]])


def _answers(
    run: RunFolder, encoder: Encoder, dataset: Dataset, images: ImageCache, rows: np.ndarray, cache: Cache
) -> tuple[Answer | None, Answers | None]:
    try:
        predictor = RunPredictor(run, encoder, cache.folder).completed()
    except LookalikeError as error:
        warn(f"The model's predictions are not scored. {error}")
        return None, None
    answer = predictor.answer(
        encoder.encode_rows(images, rows, cache), encoder.description.classes, DEFAULT_LEVEL, dataset.kind
    )
    return answer, replace(paired_with_truth(answer, dataset, rows), tells_unfamiliar=predictor.familiarity is not None)


def untrained_encoder(run: RunFolder, config: Config, device: str) -> TorchEncoder | None:
    """Return the network that the run's training started from, or None if the model was trained elsewhere."""
    if run.untrained.exists():
        network = load_network(run.untrained)
    elif not (run.marker.exists() and run.read_manifest().history):
        return None
    else:
        network = build_untrained(choose_backbone(config)[1], config.backbone, config.views, config.seed)
    return like_training(network.to(device), config.hardware.precision)
