"""Comparing sources of masks on the same images, as table VI of the ADSL paper does.

Each row takes the maps of one source, thresholds them into proxy masks, and trains a U-Net on those. The thresholded
maps are scored as "raw", and the U-Net's masks as "refined".
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lookalike.cache.run_data import read_run_split, require_images
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.options import JobOptions, OtherDataOptions, Split, TrainOptions, data_settings
from lookalike.config.segmenter import SegmentSettings
from lookalike.config.settings import Config, read_config
from lookalike.console import muted, note
from lookalike.data.dataset import SPLITS, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.leaks import leak_warning, leaked_rows
from lookalike.data.patients import rename_coinciding_groups, with_known_groups
from lookalike.data.reading import read_dataset
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, counted, without_names
from lookalike.evaluation.compare.cells import code_digest
from lookalike.evaluation.compare.folder import ComparisonFolder, Work, complete, refuse_if_all_failed
from lookalike.evaluation.masks import RULE_TITLES, Predict, cut_at, score_masks
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.evaluation.seen_cases import SeenCases, warn_of_validation_images, with_training_cases
from lookalike.io.masks import at_size
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.trivial import trivial_masks
from lookalike.networks.backbones.sources import locate
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.saving import load_network
from lookalike.papers.mask_baselines import (
    WITH_MASKS,
    Arl,
    Baseline,
    ComparisonSetup,
    Edam,
    GatedClassifier,
    GradCam,
    train_baseline,
)
from lookalike.segment.job import SegmenterSetup
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.prediction import Record
from lookalike.segment.proxies import MapSource
from lookalike.segment.segmenter import Segmenter
from lookalike.segment.simple import SIMPLE_RULE_NAMES
from lookalike.segment.truths import sample_of_masks
from lookalike.settings import Table, flatten, updated
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

_BASELINES: dict[str, tuple[str, type[Baseline]]] = {
    "attention": ("Attention", GatedClassifier),
    "grad-cam": ("Grad-CAM", GradCam),
    "arl": ("ARL", Arl),
    "edam": ("EDAM", Edam),
}
_METHODS = {"adsl": "ADSL", "a-grouping": "A-grouping"}
Train = Callable[[None, Path, TrainOptions, Table], RunFolder]
"""The type of the function behind the `train` command, which the caller passes in."""
SOURCES = [*_BASELINES, *_METHODS, "supervised"]

_EXAMPLES, _EXAMPLE_SIZE = 4, (48, 64)

_KIND = "mask comparison"

# Groups are assigned to splits in this cycle. It gives the paper's proportions for ISIC 2018, and five groups are
# enough to fill every split.
_SPLIT_CYCLE = ("train", "val", "test", "train", "test")


@dataclass(frozen=True)
class Row:
    """One row of the table: a source of maps, with its title."""

    title: str
    make: Callable[[], MapSource] | None
    """A function that trains the source and returns it. It is None for the upper bound, which trains on true masks."""


def checked_sources(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in SOURCES]:
        raise LookalikeError(f"Unknown source {unknown[0]!r}. Choose from: {', '.join(SOURCES)}.")
    return list(names) or SOURCES


def rows_of(
    names: list[str],
    classifiers: list[str],
    run: RunFolder,
    setup: SegmenterSetup,
    out: Path,
    options: JobOptions,
    train: Train,
) -> list[Row]:
    """Return a row for each named source, and for Grad-CAM and the attention gate a row for each classifier."""
    trainer, rows = setup.trainer, []
    backbone = setup.network.description.architecture.name.rpartition("/")[2]
    pretrained = setup.network.description.backbone.pretrained

    def baseline(kind: type[Baseline], classifier: str) -> MapSource:
        return train_baseline(kind, locate(classifier, pretrained), trainer, _deadline_of(trainer.settings))

    def method(name: str) -> MapSource:
        network = setup.network
        if name != network.description.method:
            network = load_network(_train_other_method(name, run, out, trainer.settings, options, train).model)
        # A-grouping's attention sums to 1 over the positions, so most of it lies below the lowest threshold.
        settings = updated(trainer.settings, scale_maps=True) if name == "a-grouping" else trainer.settings
        return AttentionMaps(network, settings, trainer.runtime)

    if len({Path(classifier).name for classifier in classifiers}) < len(classifiers):
        raise LookalikeError("Two of --classifiers have the same name, and would share a row. Rename one folder.")
    for name in names:
        if name in _BASELINES:
            title, kind = _BASELINES[name]
            for classifier in classifiers[: 1 if kind in (Arl, Edam) else None]:
                rows.append(Row(f"{title}, {Path(classifier).name}", partial(baseline, kind, classifier)))
        elif name in _METHODS:
            rows.append(Row(f"{_METHODS[name]}, {backbone}", partial(method, name)))
        else:
            rows.append(Row("True masks (upper bound)", None))
    return rows


def _deadline_of(settings: SegmentSettings) -> float:
    return time.monotonic() + settings.seconds


def _train_other_method(
    method: str, run: RunFolder, out: Path, settings: SegmentSettings, options: JobOptions, train: Train
) -> RunFolder:
    """Train another method on the run's split, backbone and views, which lets it share the run's caches."""
    if run.read_manifest().withdrawn:
        raise LookalikeError(f"Images were withdrawn from {run.path}, so its split cannot be repeated. Train it again.")
    table = read_config(run.config).table()
    backbone = {key: table["backbone"][key] for key in ("name", "pretrained", "stage", "frozen")}
    shared = flatten({"recipe": table["recipe"], "data": table["data"], "views": table["views"], "backbone": backbone})
    train_options = TrainOptions(
        method=method,
        seed=settings.seed,
        minutes=settings.minutes,
        epochs=settings.epochs,
        steps=settings.steps,
        device=options.get("device"),
        cache_dir=options.get("cache_dir"),
        resume=True,
    )
    sibling = train(None, out / "runs" / f"{method}-{code_digest().hex()[:8]}", train_options, shared)
    run_cases = read_split(run.split).cases
    if with_known_groups(read_split(sibling.split).cases, run_cases) != run_cases:
        raise LookalikeError(f"The data have changed since {run.path} was trained. Restore them, or train it again.")
    return sibling


class RowScorer:
    """Trains and scores the rows of a comparison of masks, all on the same images."""

    def __init__(self, setup: ComparisonSetup, on: Split) -> None:
        assert setup.masks
        self._setup, self._trainer, self._on = setup, setup.trainer, on
        self._truths = truths = setup.masks.again()
        rules = self._trainer.simple_rules
        listed = truths.listed(setup.dataset.rows(on))
        scores = score_masks(truths, listed, lambda batch, _: np.zeros((len(batch), 1, 1)), cut_at(0.5), rules)
        truths.tell_unusable(len(scores.rows), f"{on} images")
        self._scored = scores.rows.tolist()
        self._is_clean = ~np.isin(scores.rows, leaked_rows(setup.dataset, on))
        if not self._is_clean.any():
            raise LookalikeError(
                f"Every {on} image with a mask shares a group or a duplicate with images that the model was "
                "trained or validated on, so no source can be scored honestly. Train again with --split none, "
                "and without --start-from or --split-from, or give other data."
            )
        self._rules_with_leaks = scores.rule_metrics(setup.dataset)
        scores = scores.among(self._is_clean)
        self._rules = scores.rule_metrics(setup.dataset)
        self.simple_rows: list[dict[str, Any]] = [
            {"name": RULE_TITLES[name], "raw": self._with_leaks(metrics, self._rules_with_leaks[name])}
            for name, metrics in self._rules.items()
        ]
        shown = np.random.default_rng(0).permutation(scores.rows[scores.has_object])[:_EXAMPLES].tolist()
        self.examples = [(one.read(), one.regions.union()) for one in truths.each(shown)]
        self._example_labels = [setup.dataset.cases[row].label for row in shown]

    def conditions(self) -> dict[str, Any]:
        """Return the model, split, data and settings of this comparison.

        Stored rows are reused only if these are equal.
        """
        true_masks = self._trainer.true_masks
        assert true_masks
        digests = [self._trainer.images.digests[row] for row in self._scored]
        simple = [self._rules_with_leaks[name]["dice"] for name in SIMPLE_RULE_NAMES]
        data = hashlib.sha256(repr((digests, simple)).encode() + b"".join(true_masks.bits())).hexdigest()
        settings = self._trainer.settings.model_dump(mode="json")
        return {
            "model": TorchEncoder(self._setup.network).identity,
            "split": self._on,
            "data": data,
            "settings": settings,
        }

    def facts(self) -> dict[str, Any]:
        """Return the keys of the comparison's result that describe its images and settings."""
        trainer = self._trainer
        return {
            "split": self._on,
            "images": int(self._is_clean.sum()),
            "leaked_queries": int((~self._is_clean).sum()),
            "other_data": self._setup.has_other_masks,
            "unusable_masks": len(self._truths.unusable),
            "masks_seen": len(trainer.true_masks.rows) if trainer.true_masks else 0,
            "run_method": self._setup.network.description.method,
            "settings": trainer.settings.model_dump(mode="json", exclude={"encoder"}),
            "simple_rules": trainer.simple_rules.model_dump(),
        }

    def alarms(self, rows: Sequence[dict[str, Any]]) -> list[str]:
        """Return a warning for each row that is no better than a simple rule, and a warning if any images leak."""
        alarms = [
            sentence
            for row in rows
            for sentence in trivial_masks(row["refined"], self._rules, f"The refined masks of “{row['name']}” are")
        ]
        clean, leaked = int(self._is_clean.sum()), int((~self._is_clean).sum())
        split = "other" if self._setup.has_other_masks else self._on
        return [*alarms, leak_warning(leaked, clean, split)] if leaked else alarms

    def measure(self, row: Row) -> dict[str, Any]:
        """Train the row's source and its U-Net, and return the row's metrics and examples."""
        if row.make is None:
            return self._refined(row.title, self._supervised())
        source: MapSource = row.make()
        deadline = _deadline_of(self._trainer.settings)
        segmenter = self._trainer.from_proxies(self._trainer.proxies(source, deadline), deadline)
        record, result = segmenter.description.record, self._refined(row.title, segmenter)

        def maps(images: Sequence[Image.Image], labels: Sequence[str]) -> np.ndarray:
            return source(images, labels).numpy()

        result["examples"]["maps"] = self._drawn(maps)
        raw = self._metrics(maps, record.threshold)
        return result | {"raw": raw, "threshold": record.threshold, "curve": record.curve}

    def stored(self, segmenter: Segmenter) -> dict[str, Any]:
        """Return the row for the run's existing segmenter, which needs no training."""
        record = segmenter.description.record
        seen = "" if record.masks_seen else ", which saw no mask"
        if record.masks_learned_from:
            seen = f", which learned from {counted(record.masks_learned_from, 'drawn mask')}"
        return self._refined(f"The run's segmenter{seen}", segmenter, exact=True)

    def _supervised(self) -> Segmenter:
        """Train the upper bound: a U-Net on the true masks of training images.

        No other code reads those masks. The U-Net is scored and then discarded.
        """
        trainer, setup = self._trainer, self._setup
        assert setup.masks and trainer.true_masks
        rows = setup.dataset.rows(WITH_MASKS) if setup.has_other_masks else trainer.train
        masks = sample_of_masks(setup.masks.again(), rows, trainer.images, trainer.size, "training")
        targets, seen = torch.from_numpy(masks.stacked()), len(masks.rows) + len(trainer.true_masks.rows)
        record = Record(masks_seen=seen, proxies=0, steps=0, threshold=0.5, chosen_by="setting")
        chances = trainer.favouring_objects(np.full(len(masks), 1 / len(masks)), masks.present.max(axis=1))
        deadline = _deadline_of(trainer.settings)
        return trainer.from_targets(np.array(masks.rows), targets.__getitem__, record, deadline, None, None, chances)

    def _refined(self, title: str, segmenter: Segmenter, exact: bool = False) -> dict[str, Any]:
        runtime = self._trainer.runtime.exact() if exact else self._trainer.runtime

        def probabilities(images: Sequence[Image.Image], labels: Sequence[str]) -> np.ndarray:
            with runtime.autocast():
                return segmenter.probabilities([segmenter.views.reduce(image) for image in images])

        drawn = self._drawn(lambda images, labels: probabilities(images, labels) > segmenter.threshold)
        metrics, record = self._metrics(probabilities, segmenter.threshold), segmenter.description.record
        return {"name": title, "refined": metrics, "steps": record.steps, "examples": {"predictions": drawn}}

    def _metrics(self, predict: Predict, threshold: float) -> Metrics:
        scores, dataset = score_masks(self._truths, self._scored, predict, cut_at(threshold)), self._setup.dataset
        return self._with_leaks(
            scores.among(self._is_clean).metrics("model", dataset), scores.metrics("model", dataset)
        )

    def _with_leaks(self, clean: Metrics, whole: Metrics) -> Metrics:
        return clean if self._is_clean.all() else clean | {"with_leaks": whole}

    def _drawn(self, predict: Predict) -> list[list[list[int]]]:
        """Return the output of `predict` for the example images, as small grids of percentages for JSON."""
        values = list(predict([image for image, _ in self.examples], self._example_labels)) if self.examples else []
        return [np.rint(100 * at_size(output, _EXAMPLE_SIZE)).astype(int).tolist() for output in values]


def mask_comparison_folder(out: Path) -> ComparisonFolder:
    return ComparisonFolder(out, "mask-comparison-settings.json", _KIND)


@contextmanager
def compare_rows(
    folder: ComparisonFolder, rows: list[Row], scorer: RowScorer, segmenter: Segmenter | None, overwrite: bool
) -> Iterator[Metrics]:
    """Score the rows that are not stored yet, and yield the comparison's result while the folder is still locked.

    If the run has a `segmenter`, that gets a row too.
    """

    def score(row: Row, file: Path) -> None:
        write_json(file, _KIND, scorer.measure(row))

    with folder.opened(overwrite) as stored:
        if stored is None:
            folder.begin(scorer.conditions(), "rows", "runs")
        elif stored != scorer.conditions():
            raise LookalikeError(
                f"{folder.path} began with another model, masks or settings. Choose another -o, or --overwrite."
            )
        keys = (hashlib.sha256(row.title.encode() + code_digest()).hexdigest()[:12] for row in rows)
        files = [folder.path / "rows" / f"{key}.json" for key in keys]
        work = [Work(row.title, file, partial(score, row, file)) for row, file in zip(rows, files, strict=True)]
        failures = complete(work)
        refuse_if_all_failed(work, failures)
        done = [read_json(task.result, _KIND) for task in work if task.title not in failures]
        done += [scorer.stored(segmenter)] if segmenter else []
        # The runs of the other methods are no longer needed, and their records hold file paths.
        remove(folder.path / "runs")
        failed = {title: without_names(cause) for title, cause in failures.items()}
        yield scorer.facts() | {"rows": [*scorer.simple_rows, *done], "failed": failed, "alarms": scorer.alarms(done)}


def with_other_masks(run: RunFolder, config: Config, data: Path, options: OtherDataOptions, cache: Cache) -> Dataset:
    """Return a data set of the run's training images and the images of other `data` that have masks.

    The other images form the splits `val`, `test` and `WITH_MASKS`, without any copy of an image that the run trained
    on. They keep a label only if the run has that class, and then take the run's spelling of it. The data set's
    warnings concern the other images.
    """
    run_data = read_run_split(run)
    require_images(run, run_data)
    given = read_dataset(data_settings(data, options), labelled=False, like=config.data)
    inspect_dataset(given, config.views.window, cache)
    given.check_skipped()
    splits = dict(zip((case.path for case in given.cases), _splits(given, data), strict=True))
    with muted():  # `with_known_groups` gives the same note below.
        trained = SeenCases(run, config, given).trained
    learned = {case.digest for case in trained}
    new = [replace(case, split=OTHER) for case in given.cases if case.digest not in learned]
    if len(new) < len(given):
        note(f"Leaving out {counted(len(given) - len(new), 'image')} that the run trained on.")
    both, _ = with_training_cases(given, new, trained, config, cache)
    training = [case for case in run_data.cases if case.split == "train"]
    spellings = {folded(case.label): case.label for case in training}
    others = [
        replace(case, split=splits[case.path], label=spellings.get(folded(case.label), ""))
        for case in both.cases
        if case.split == OTHER
    ]
    if lacking := [split for split in SPLITS[1:] if not any(case.split == split for case in others)]:
        raise LookalikeError(
            f"Apart from images that the run trained on, {data} has none for a {lacking[0]} split. Give other data, "
            "or leave out DATA to use the run's own."
        )
    tested = [case for case in others if case.split == "test"]
    warn_of_validation_images(
        given, tested, run_data.cases, "They are in the test split here, which may favour the run."
    )
    known = rename_coinciding_groups(with_known_groups(run_data.cases, given.cases), given)
    training = [case for case in known if case.split == "train"]
    return replace(run_data, cases=[*training, *others], warnings=given.warnings)


def _splits(given: Dataset, data: Path) -> list[str]:
    """Return each case's split: as given if the data have all three splits, and otherwise at random by group."""
    splits = [case.split for case in given.cases]
    if not set(SPLITS) <= set(splits):
        note(
            f"{data} has no three splits (train, val and test), so its groups are split at random: 40% train the "
            "supervised upper bound, 20% validate and 40% test."
        )
        groups = given.groups()
        splits = [
            _SPLIT_CYCLE[place % len(_SPLIT_CYCLE)]
            for place in np.random.default_rng(0).permutation(groups.max() + 1)[groups]
        ]
    return [split if split in SPLITS[1:] else WITH_MASKS for split in splits]
