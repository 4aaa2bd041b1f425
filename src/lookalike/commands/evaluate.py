"""The `evaluate` command."""

from pathlib import Path

import numpy as np
import torch

from lookalike.commands.opening import open_own_data
from lookalike.console import note, warn
from lookalike.data.cache.images import ImageCache
from lookalike.data.checks.inspection import inspect_dataset
from lookalike.data.checks.leaks import leaked_queries
from lookalike.data.dataset import Dataset
from lookalike.data.patients import with_known_groups
from lookalike.data.reading import read_dataset
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.evaluation.findings import Findings
from lookalike.evaluation.protocols import Paired, evaluate_protocols, metrics_without, subspace_metrics
from lookalike.explain.attending import strongest_images
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.summary import Metrics
from lookalike.models.building import build_untrained, find_backbone
from lookalike.models.devices import HardwareSettings, choose_runtime
from lookalike.models.embedding import encode_rows
from lookalike.models.feature_cache import FeatureCache, plain_views
from lookalike.models.network import Network
from lookalike.models.saving import load_network
from lookalike.planning.config import Config, read_config
from lookalike.planning.options import ColumnOptions, Split
from lookalike.report.run.card import write_card
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json, write_json
from lookalike.training.history import Round


def evaluate(
    run: RunFolder,
    on: Split,
    cache: Cache,
    device: str | None = None,
    report: bool | None = None,
    hide_names: bool = False,
) -> Metrics:
    """Score a split of the run's own data. By default the run keeps the metrics, unless they would replace test's."""
    from lookalike.report.run.page import write_report

    run.require_model()
    config = read_config(run.config)
    check_split_is_unseen(config, on)
    config.data.hide_names |= hide_names
    network = load_network(run.model)
    dataset, images = open_own_data(run, network.views, cache)
    gallery = None if config.data.unseen_classes else dataset.rows("train")
    findings = _Evaluation(run, config, network, cache, device).of(dataset, images, dataset.rows(on), on, gallery)

    if report is None:
        report = on == "test" or not run.metrics.exists() or read_json(run.metrics, "metrics")["split"] != "test"
    if report:
        with locked(run.path):
            write_json(run.metrics, "metrics", findings.metrics)
            write_card(run, config, network, findings.metrics)
            inputs = FeatureCache(
                images, network.frozen, choose_runtime(HardwareSettings(device=device)).exact(), cache
            )
            inputs.store(plain_views(findings.rows), "Features")
            write_report(findings, strongest_images(network, inputs, findings.rows), run)
        note(f"The report is {run.report}")
    return findings.metrics


def evaluate_other(
    run: RunFolder, data: str | Path, columns: ColumnOptions, on: Split | None, cache: Cache, device: str | None = None
) -> Metrics:
    """Score another data set, less any image that the run trained on. `on` takes its split, or else the run's."""
    run.require_model()
    config, network = read_config(run.config), load_network(run.model)
    dataset = read_dataset(columns.data_settings(data), like=config.data)
    inspect_dataset(dataset, config.views.window, cache)
    images = ImageCache(dataset, network.views, cache)
    rows, left_out = unseen_rows(run, config, dataset, on)
    if len(np.unique(dataset.labels()[rows])) < 2:
        part = f"the {on} split of {data}" if on else data
        raise LookalikeError(f"Apart from images that the run trained on, {part} has fewer than two classes to score.")
    findings = _Evaluation(run, config, network, cache, device).of(dataset, images, rows, "other", None)
    return findings.metrics | {"trained_images_left_out": left_out}


def unseen_rows(run: RunFolder, config: Config, dataset: Dataset, on: Split | None) -> tuple[np.ndarray, int]:
    """The rows of other data that the run did not train on, and how many it did."""
    own = with_known_groups(read_split(run.split).samples, dataset.samples)
    trained_splits = ("train", "val") if config.budget.refit else ("train",)
    trained = {one.digest for one in own if one.split in trained_splits}
    split_of, digests = {one.digest: one.split for one in own}, [one.digest for one in dataset.samples]
    chosen = [row for row, one in enumerate(dataset.samples) if on in (None, one.split or split_of.get(one.digest))]
    rows = np.array([row for row in chosen if digests[row] not in trained], dtype=int)
    if left_out := len(chosen) - len(rows):
        note(f"Leaving out {left_out:,} images that the run trained on.")
    if on is None and (validated := sum(split_of.get(digests[row]) == "val" for row in rows)):
        warn(
            f"{validated:,} of these images chose the model as its validation split. To leave them out, pass --on test."
        )
    groups = {one.group for one in own if one.split in trained_splits} - {""}
    if shared := sum(dataset.samples[row].group in groups for row in rows):
        warn(f"{shared:,} of these images have the group of a training image. If it is the same patient, they leak.")
    return rows, left_out


def check_split_is_unseen(config: Config, on: Split) -> None:
    if on == "val" and config.budget.refit:
        raise LookalikeError(
            "A refitted model has trained on the validation split, so it can only be scored --on test."
        )


def _add_leaks(metrics: Metrics, queries: Paired, leaked: np.ndarray, class_names: list[str]) -> None:
    metrics["leaked_queries"] = int(leaked.sum())
    if leaked.any():
        warn(
            f"THE SPLIT LEAKS. {leaked.sum():,} of the {len(leaked):,} {metrics['split']} images share a group or a "
            "duplicate with images that made the model. Prefer the figures without them."
        )
        if clean := metrics_without(queries, leaked, class_names):
            metrics["protocols"]["without_leaks"] = clean


class _Evaluation:
    def __init__(self, run: RunFolder, config: Config, network: Network, cache: Cache, device: str | None) -> None:
        self._run, self._config, self._cache = run, config, cache
        self._runtime = choose_runtime(HardwareSettings(device=device))
        self._network = network.to(self._runtime.device)
        with torch.random.fork_rng(devices=[]):
            untrained = (
                load_network(run.untrained)
                if run.untrained.exists()
                else build_untrained(config, find_backbone(config))
            )
        self._untrained = untrained.to(self._runtime.device)

    def of(
        self, dataset: Dataset, images: ImageCache, rows: np.ndarray, split: str, gallery: np.ndarray | None
    ) -> Findings:
        names, labels = np.unique(dataset.labels(), return_inverse=True)
        groups, trainable = dataset.groups(), self._network.trainable

        def paired(rows: np.ndarray) -> Paired:
            model = encode_rows(self._network, images, rows, self._runtime.exact(), self._cache)
            untrained = encode_rows(self._untrained, images, rows, self._runtime, self._cache)
            return Paired(*(Embedded(one.vectors, labels[rows], groups[rows]) for one in (model, untrained)))

        queries = paired(rows)
        training = None if gallery is None else paired(gallery)
        metrics, summary = evaluate_protocols(queries, training, names.tolist())
        metrics |= {"split": split, "subspaces": subspace_metrics(queries.model, trainable.sizes, trainable.weights)}
        if split != "other":
            _add_leaks(metrics, queries, leaked_queries(dataset, split), names.tolist())
        facts = self._run.read_facts()
        return Findings(
            metrics=metrics,
            config=self._config,
            history=[Round.from_json(past) for past in facts["history"]],
            warnings=[*facts["warnings"], *dataset.warnings],
            skipped=facts["skipped"] | dataset.skipped,
            dataset=dataset,
            images=images,
            rows=rows,
            class_names=names.tolist(),
            queries=queries,
            retrieval=summary.retrieval,
            network=self._network,
        )
