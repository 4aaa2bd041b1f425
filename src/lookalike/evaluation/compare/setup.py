"""The variants of a comparison, and the data and settings that they all share."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lookalike.config.budget import DEFAULT_STEPS_OF_A_CELL, choose_comparison_steps
from lookalike.config.effort import ImageSizeRule
from lookalike.config.options import SETTING_KEYS, UNTRAINED
from lookalike.config.plan import Plan, resolve_model
from lookalike.config.recipes import METHODS
from lookalike.config.request import LENGTHS, layered, make_request
from lookalike.config.rules import DataSummary
from lookalike.config.settings import read_toml
from lookalike.console import muted
from lookalike.data.dataset import Dataset
from lookalike.data.splits import assign_splits
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.compare.folder import (
    ComparisonFolder,
    split_off_hide_names,
    split_off_paths_and_device,
    with_private_values,
    without_private_values,
)
from lookalike.networks.building import build_untrained
from lookalike.networks.devices import choose_runtime
from lookalike.networks.encoder import TorchEncoder
from lookalike.settings import Table, flatten, merge, nest, updated
from lookalike.storage.cache import Cache
from lookalike.training.data import read_and_split

_SHARED_SETTINGS = (
    "data.",
    "seed",
    "backbone.pretrained",
    "views.image_size",
    "budget.minutes",
    "budget.epochs",
    "budget.steps",
    "budget.round_steps",
)


@dataclass(frozen=True)
class SharedSetup:
    """The data and settings that all cells share.

    They are resolved once and stored, so that cells which are added later can be compared with the earlier cells.
    """

    overrides: Table
    """The user's shared settings, with the backbone, the image size and the steps filled in."""
    plan: Plan
    """The training plan of the first variant."""
    dataset: Dataset
    summary: DataSummary
    hides_names: bool

    def untrained(self, variant: Table) -> TorchEncoder:
        """Return an encoder for the untrained backbone that this variant starts from."""
        runtime = self.plan.runtime()
        plan = resolve_model(make_request(layered(self.overrides, variant)), self.summary, runtime)
        network = build_untrained(plan.find_backbone(), plan.config.backbone, plan.config.views, plan.config.seed)
        return TorchEncoder(network.to(runtime.device), runtime.precision)

    def splits(self, folds: int | None) -> list[tuple[Table, Dataset]]:
        """Return the data settings and the split data set of each fold. Without folds, the list has a single entry."""
        splits: list[tuple[Table, Dataset]] = [({}, self.dataset)]
        for fold in range(2, (folds or 1) + 1):
            # This shallow copy shares its list of warnings with the original data set.
            dataset, of_fold = replace(self.dataset), {"test_fold": [fold, folds]}
            with muted():
                assign_splits(dataset, updated(self.plan.config.data, validation_folds=0, **of_fold))
            splits.append(({"data": of_fold}, dataset))
        return splits


def shared_setup(
    folder: ComparisonFolder, stored: Table | None, overrides: Table, first: Table, cells: int, cache: Cache
) -> SharedSetup:
    """Read the data and resolve the shared settings, or check them against the `stored` comparison that continues.

    `first` holds the settings of the first variant, which is used to convert epochs or minutes into steps.
    """
    overrides, hides = split_off_hide_names(overrides)
    if stored and "implied" in stored:
        # Upgrading an old config file adds the settings that were introduced since. They do not count as a change.
        later = nest(
            {key: value for key, value in flatten(stored["implied"]).items() if flatten(overrides).get(key) == value}
        )
        stored = stored | {key: merge(later, stored[key]) for key in ("asked", "settled")}
    hides = hides or bool(stored and stored["hide_names"])

    def recorded(table: Table) -> Table:
        """Return the settings as they are stored, without paths or private values.

        The digest of the data still shows whether the data have changed.
        """
        return without_private_values(split_off_paths_and_device(split_off_hide_names(table)[0])[0])

    if stored and recorded(stored["asked"]) != recorded(overrides):
        before, now = flatten(recorded(stored["asked"])), flatten(recorded(overrides))
        changed = sorted(key for key in before | now if before.get(key) != now.get(key))
        raise LookalikeError(
            f"{folder.path} was made with other settings: {some_of(changed)}. Choose another -o, or pass --overwrite."
        )
    has_length = overrides.get("recipe") == "paper" or any(key in overrides.get("budget", {}) for key in LENGTHS)
    length = {} if has_length else {"budget": {"steps": DEFAULT_STEPS_OF_A_CELL}}
    settled = (
        layered(with_private_values(recorded(stored["settled"]), overrides), split_off_paths_and_device(overrides)[1])
        if stored
        else None
    )
    request = make_request(layered(settled or layered(overrides, length), first))
    runtime = choose_runtime(request.hardware.device, request.hardware.precision)
    size_rule = ImageSizeRule(request, runtime, grows=False)
    # The rows are scored on a test or validation split, so a run's automatic cross-validation is turned off.
    inspection = read_and_split(updated(request, data=updated(request.data, validation_folds=0)), cache, size_rule)
    dataset, summary = inspection.dataset, DataSummary.of(inspection, request.views)
    cases = [(case.digest, case.label, case.group, case.split) for case in dataset.cases]
    digest = hashlib.sha256(repr(cases).encode()).hexdigest()
    # An earlier release grouped the images differently, so its digest may differ. None of its cells is reused anyway.
    if stored and stored["data"] != digest and not stored.get("has_old_digest"):
        raise LookalikeError(
            f"The data have changed since {folder.path} began. Choose another -o, or pass --overwrite."
        )

    plan = resolve_model(request, summary, runtime, size_rule)
    if not settled:
        steps, warnings = choose_comparison_steps(request, plan.network, summary, runtime, cells)
        for warning in warnings:
            dataset.warn(warning)
        backbone = {} if "backbone.name" in flatten(first) else {"name": plan.config.backbone.name}
        views = {"image_size": list(plan.config.views.image_size or ())}
        # Learners that are added by default would give the method `auto` more training than the other rows.
        learners: Table = {} if request.learners else {"learners": []}
        settled = layered(overrides, {"backbone": backbone, "views": views, "budget": {"steps": steps}} | learners)
    conditions = {"asked": recorded(overrides), "settled": recorded(settled), "data": digest, "hide_names": hides}
    folder.begin(conditions, *(() if stored else ("cells",)))
    return SharedSetup(settled, plan, dataset, summary, hides)


@dataclass(frozen=True)
class Sweep:
    """One `--vary` option: a setting, and the values to try for it."""

    key: str
    values: list[Any]
    only: str | None = None
    """The method or named variant that this sweep is limited to, or None if it applies to all."""

    @classmethod
    def of(cls, target: str, values: Iterable[Any]) -> "Sweep":
        """Return the sweep of `target`, which is a setting (`dim`) or a setting of a single row (`dcml:subspaces`)."""
        only, _, key = target.rpartition(":")
        listed = [str(value) if isinstance(value, Path) else value for value in values]
        if not key.strip() or not listed or isinstance(values, str):
            raise LookalikeError(f"--vary needs key=value,value such as dim=64,128, not {target!r} alone.")
        return cls(key.strip(), listed, only or None)


@dataclass(frozen=True)
class Variant:
    """One row of a comparison: a method or a named table of settings, with one value from each sweep."""

    family: str
    """The name of the row's method, or the name of its table in the variants file."""
    varied: dict[str, Any]
    overrides: Table

    @property
    def name(self) -> str:
        return " ".join([self.family, *(f"{key}={value}" for key, value in self.varied.items())])

    @property
    def backbone(self) -> str | None:
        """The backbone that this variant sets for itself, or None if it uses the shared backbone."""
        return flatten(self.overrides).get("backbone.name")

    @property
    def untrained(self) -> "Variant":
        """The baseline row for this variant: its backbone without any training."""
        return Variant(UNTRAINED, {"backbone": self.backbone} if self.backbone else {}, {})


def list_variants(
    methods: list[str], file: Path | None, sweeps: list[Sweep], shared_method: str | None
) -> list[Variant]:
    """Return a variant for each method or table of the variants file, and each combination of the swept values."""
    if not methods and not file:
        methods = [shared_method] if shared_method else list(METHODS)
    families: dict[str, Any] = {method: {"method": method} for method in methods}
    for name, overrides in (read_toml(file)[0] if file else {}).items():
        if not isinstance(overrides, dict) or name in (*families, UNTRAINED):
            raise LookalikeError(f"{file}: {name!r} must be a [table] of settings, with a name that no other row has.")
        families[name] = overrides
    if unknown := [sweep.only for sweep in sweeps if sweep.only and sweep.only not in families]:
        raise LookalikeError(f"--vary names {unknown[0]!r}, which is not compared. Choose from: {', '.join(families)}.")

    variants = []
    for family, overrides in families.items():
        applicable = [sweep for sweep in sweeps if sweep.only in (None, family)]
        for values in itertools.product(*(sweep.values for sweep in applicable)):
            varied = {sweep.key: value for sweep, value in zip(applicable, values, strict=True)}
            keyed = {SETTING_KEYS.get(key.replace("-", "_"), key): value for key, value in varied.items()}
            variants.append(Variant(family, varied, merge(overrides, nest(keyed))))
            _check_variant(variants[-1], shared_method)
    if not variants:
        raise LookalikeError("There is nothing to compare. Name some --methods.")
    return list({variant.name: variant for variant in variants}.values())


def _check_variant(variant: Variant, shared_method: str | None) -> None:
    if shared := [key for key in flatten(variant.overrides) if key.startswith(_SHARED_SETTINGS)]:
        raise LookalikeError(
            f"{variant.name} sets {shared[0]}, but all rows share their data, image size, budget and seeds. "
            "Give it as a flag, or make two comparisons."
        )
    if variant.overrides.get("method", shared_method) == UNTRAINED:
        raise LookalikeError("The untrained backbone is a row of every comparison. Name methods that train.")
    if shared_method and variant.overrides.get("method", shared_method) != shared_method:
        raise LookalikeError(
            f"The config file is for the method {shared_method}, so it cannot serve the row {variant.name}, which "
            "has another method. Use --variants to give each method its settings."
        )
