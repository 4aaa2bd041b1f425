"""What all cells share. It is resolved once and stored, so that a continued comparison stays comparable."""

import hashlib
from dataclasses import dataclass

import numpy as np

from lookalike.data.cache.images import decode_dataset
from lookalike.data.dataset import Dataset
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.compare.folder import ComparisonFolder
from lookalike.metrics.retrieval import Embedded
from lookalike.models.building import build_untrained
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import Encoder
from lookalike.planning.data_summary import DataSummary
from lookalike.planning.options import Split
from lookalike.planning.plan import Plan, resolve_model
from lookalike.planning.request import LENGTHS, layered, make_request
from lookalike.planning.rules.budget import DEFAULT_STEPS_OF_A_CELL, choose_comparison_steps
from lookalike.planning.rules.image_size import ImageSizeRule
from lookalike.settings import Table, flatten
from lookalike.storage.cache import Cache
from lookalike.training.data import read_and_split


@dataclass(frozen=True)
class SharedSetup:
    overrides: Table
    """The user's shared settings, with the backbone, the image size and the steps filled in."""
    plan: Plan
    """That of the first variant."""
    dataset: Dataset

    def untrained(self) -> Encoder:
        config, runtime = self.plan.config, self.plan.runtime()
        network = build_untrained(self.plan.find_backbone(), config.backbone, config.views, config.seed)
        return Encoder(network.to(runtime.device), runtime.precision)

    def queries(self, encoder: Encoder, on: Split, cache: Cache) -> Embedded:
        dataset = self.dataset
        images, rows = decode_dataset(dataset, encoder.views, cache), dataset.rows(on)
        vectors = encoder.encode_rows(images, rows, cache).vectors
        return Embedded(vectors, np.unique(dataset.labels(), return_inverse=True)[1][rows], dataset.groups()[rows])


def shared_setup(
    folder: ComparisonFolder, stored: Table | None, overrides: Table, first: Table, cells: int, cache: Cache
) -> SharedSetup:
    """`first` is the first variant, by which epochs and minutes are turned into steps."""
    if stored and stored["asked"] != overrides:
        before, now = flatten(stored["asked"]), flatten(overrides)
        changed = sorted(key for key in before | now if before.get(key) != now.get(key))
        raise LookalikeError(
            f"{folder.path} was made with other settings: {some_of(changed)}. Choose another -o, or pass --overwrite."
        )
    has_length = overrides.get("recipe") == "paper" or any(key in overrides.get("budget", {}) for key in LENGTHS)
    length = {} if has_length else {"budget": {"steps": DEFAULT_STEPS_OF_A_CELL}}
    request = make_request(layered(stored["settled"] if stored else layered(overrides, length), first))
    runtime = choose_runtime(request.hardware.device, request.hardware.precision)
    size_rule = ImageSizeRule(request, runtime)
    inspection = read_and_split(request, cache, size_rule)
    dataset, summary = inspection.dataset, DataSummary.of(inspection.dataset, inspection.sizes)
    samples = [(sample.digest, sample.label, sample.group, sample.split) for sample in dataset.samples]
    digest = hashlib.sha256(repr(samples).encode()).hexdigest()
    if stored and stored["data"] != digest:
        raise LookalikeError(
            f"The data have changed since {folder.path} began. Choose another -o, or pass --overwrite."
        )

    plan = resolve_model(request, summary, runtime, size_rule)
    if stored:
        return SharedSetup(stored["settled"], plan, dataset)
    steps, warnings = choose_comparison_steps(request, plan.network, summary, runtime, cells)
    for warning in warnings:
        dataset.warn(warning)
    backbone, views = {"name": plan.config.backbone.name}, {"image_size": list(plan.config.views.image_size or ())}
    shared = layered(overrides, {"backbone": backbone, "views": views, "budget": {"steps": steps}})
    folder.begin({"asked": overrides, "settled": shared, "data": digest}, "cells")
    return SharedSetup(shared, plan, dataset)
