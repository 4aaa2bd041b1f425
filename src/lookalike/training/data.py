"""All that comes before the first step. It writes nothing into the run, so a mistake found here costs nothing."""

from dataclasses import dataclass

import numpy as np

from lookalike.console import note
from lookalike.data.cache.images import ImageCache
from lookalike.data.checks.duplicates import duplicate_sets
from lookalike.data.checks.inspection import Inspection, inspect_dataset
from lookalike.data.dataset import SPLITS, Dataset
from lookalike.data.reading import read_dataset
from lookalike.data.sampling import BalancedSampler
from lookalike.data.splits import assign_splits, check_classes
from lookalike.data.views import Views
from lookalike.errors import some_of
from lookalike.models.backbones.portable import Source
from lookalike.models.building import find_backbone
from lookalike.models.devices import Runtime, choose_runtime
from lookalike.models.feature_cache import FeatureCache, extra_views, plain_views
from lookalike.planning.budget import choose_image_size
from lookalike.planning.config import Config
from lookalike.storage.cache import Cache
from lookalike.training.loop import Examples


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    inspection: Inspection
    images: ImageCache
    classes: list[str]
    """Those of the training split."""
    examples: Examples
    source: Source
    runtime: Runtime


def gather(config: Config, cache: Cache) -> TrainingData:
    """Read, inspect, split and decode the data, and find the backbone."""
    runtime = choose_runtime(config.hardware)
    config.hardware.device, config.hardware.precision = str(runtime.device), runtime.precision
    dataset = read_dataset(config.data)
    inspection = inspect_dataset(dataset, config.views.window, cache)
    dataset.check_skipped()
    check_classes(dataset, config.data.source)
    assign_splits(dataset, config.data)
    if sets := duplicate_sets(dataset):
        note(f"{sum(map(len, sets)):,} images are duplicates, in {len(sets):,} sets. Each set counts as one group.")
    source = find_backbone(config)
    choose_image_size(config, source, inspection.sizes, runtime)
    images = ImageCache(dataset, Views(config.views), cache)

    labels = dataset.labels().tolist()
    classes = sorted({labels[row] for row in dataset.rows("train")})
    numbers = {name: number for number, name in enumerate([*classes, *sorted(set(labels) - set(classes))])}
    examples = Examples(
        dataset.rows("train"), dataset.rows("val"), np.array([numbers[name] for name in labels]), dataset.groups()
    )
    counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in SPLITS)
    note(f"{len(dataset):,} images in {len(numbers):,} classes ({some_of(numbers, 4)}): {counts}.")
    return TrainingData(dataset, inspection, images, classes, examples, source, runtime)


def store_features(config: Config, inputs: FeatureCache, examples: Examples) -> None:
    inputs.store(plain_views(examples.train), "Features of the training images")
    inputs.store(plain_views(examples.val), "Features of the validation images")
    rows, rates = BalancedSampler(examples.train, examples.labels, config.batch).draw_rates()
    count = round((config.budget.extra_views or 0) * len(examples.train))
    inputs.store(extra_views(rows, rates, count), "Features of augmented views")
