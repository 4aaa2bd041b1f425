"""All that comes before the first step. It writes nothing into the run, so a mistake found here costs nothing."""

from dataclasses import dataclass

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import SPLITS, Dataset
from lookalike.data.image_cache import ImageCache
from lookalike.data.reading import read_dataset
from lookalike.data.sampling import BalancedSampler
from lookalike.data.splits import assign_splits, check_classes
from lookalike.data.views import Views
from lookalike.errors import some_of
from lookalike.models.backbones.sources import Source
from lookalike.storage.cache import Cache
from lookalike.training.config import Config
from lookalike.training.devices import Runtime, choose_runtime
from lookalike.training.inputs import Inputs, extra_views, plain_views
from lookalike.training.loop import Examples
from lookalike.workflows.networks import find_backbone
from lookalike.workflows.planning import choose_image_size


@dataclass(frozen=True)
class Materials:
    dataset: Dataset
    images: ImageCache
    classes: list[str]
    """Those of the training split."""
    examples: Examples
    source: Source
    runtime: Runtime


def gather(config: Config, cache: Cache) -> Materials:
    """Read, decode and split the data, and find the backbone."""
    runtime = choose_runtime(config.hardware)
    config.hardware.device, config.hardware.precision = str(runtime.device), runtime.precision
    dataset = read_dataset(config.data)
    if len({sample.label for sample in dataset.samples}) < 2:
        check_classes(dataset, config.data.source)
    source = find_backbone(config)
    choose_image_size(config, source, dataset, runtime)
    images = ImageCache(dataset, Views(config.views), cache)
    check_classes(dataset, config.data.source)
    assign_splits(dataset, config.data)

    labels = dataset.labels().tolist()
    classes = sorted({labels[row] for row in dataset.rows("train")})
    numbers = {name: number for number, name in enumerate([*classes, *sorted(set(labels) - set(classes))])}
    examples = Examples(
        dataset.rows("train"), dataset.rows("val"), np.array([numbers[name] for name in labels]), dataset.groups()
    )
    counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in SPLITS)
    note(f"{len(dataset):,} images in {len(numbers):,} classes ({some_of(numbers, 4)}): {counts}.")
    return Materials(dataset, images, classes, examples, source, runtime)


def store_features(config: Config, inputs: Inputs, examples: Examples) -> None:
    inputs.store(plain_views(examples.train), "Features of the training images")
    inputs.store(plain_views(examples.val), "Features of the validation images")
    rows, rates = BalancedSampler(examples.train, examples.labels, config.batch).draw_rates()
    count = round((config.budget.extra_views or 0) * len(examples.train))
    inputs.store(extra_views(rows, rates, count), "Features of augmented views")
