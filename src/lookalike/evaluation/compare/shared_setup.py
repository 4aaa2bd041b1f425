"""What all cells share. It is resolved once and stored, so that a continued comparison stays comparable."""

import hashlib
from dataclasses import dataclass, replace

from lookalike.console import muted
from lookalike.data.dataset import Dataset
from lookalike.data.splits import assign_splits
from lookalike.errors import LookalikeError, some_of
from lookalike.evaluation.compare.folder import ComparisonFolder
from lookalike.evaluation.compare.hiding import (
    split_off_flag,
    split_off_places,
    with_private_values,
    without_private_values,
)
from lookalike.models.building import build_untrained
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import TorchEncoder
from lookalike.planning.data_summary import DataSummary
from lookalike.planning.plan import Plan, resolve_model
from lookalike.planning.request import LENGTHS, layered, make_request
from lookalike.planning.rules.budget import DEFAULT_STEPS_OF_A_CELL, choose_comparison_steps
from lookalike.planning.rules.image_size import ImageSizeRule
from lookalike.settings import Table, flatten, merge, nest, updated
from lookalike.storage.cache import Cache
from lookalike.training.data import read_and_split


@dataclass(frozen=True)
class SharedSetup:
    overrides: Table
    """The user's shared settings, with the backbone, the image size and the steps filled in."""
    plan: Plan
    """That of the first variant."""
    dataset: Dataset
    summary: DataSummary
    hides_names: bool

    def untrained(self, variant: Table) -> TorchEncoder:
        """The backbone that this variant starts from."""
        runtime = self.plan.runtime()
        plan = resolve_model(make_request(layered(self.overrides, variant)), self.summary, runtime)
        network = build_untrained(plan.find_backbone(), plan.config.backbone, plan.config.views, plan.config.seed)
        return TorchEncoder(network.to(runtime.device), runtime.precision)

    def splits(self, folds: int | None) -> list[tuple[Table, Dataset]]:
        """The one split, or that of each fold, with the settings that make it."""
        splits: list[tuple[Table, Dataset]] = [({}, self.dataset)]
        for fold in range(2, (folds or 1) + 1):
            # It shares the list of warnings.
            dataset, own = replace(self.dataset), {"test_fold": [fold, folds]}
            with muted():
                assign_splits(dataset, updated(self.plan.config.data, validation_folds=0, **own))
            splits.append(({"data": own}, dataset))
        return splits


def shared_setup(
    folder: ComparisonFolder, stored: Table | None, overrides: Table, first: Table, cells: int, cache: Cache
) -> SharedSetup:
    """`first` is the first variant, by which epochs and minutes are turned into steps."""
    overrides, hides = split_off_flag(overrides)
    if stored and "implied" in stored:
        # A config file of an earlier release now also states the later settings, which changes nothing.
        later = nest(
            {key: one for key, one in flatten(stored["implied"]).items() if flatten(overrides).get(key) == one}
        )
        stored = stored | {key: merge(later, stored[key]) for key in ("asked", "settled")}
    hides = hides or bool(stored and stored["hide_names"])

    def recorded(table: Table) -> Table:
        """Without their paths and pattern, the digest of the data still tells whether they are the same."""
        return without_private_values(split_off_places(split_off_flag(table)[0])[0])

    if stored and recorded(stored["asked"]) != recorded(overrides):
        before, now = flatten(recorded(stored["asked"])), flatten(recorded(overrides))
        changed = sorted(key for key in before | now if before.get(key) != now.get(key))
        raise LookalikeError(
            f"{folder.path} was made with other settings: {some_of(changed)}. Choose another -o, or pass --overwrite."
        )
    has_length = overrides.get("recipe") == "paper" or any(key in overrides.get("budget", {}) for key in LENGTHS)
    length = {} if has_length else {"budget": {"steps": DEFAULT_STEPS_OF_A_CELL}}
    settled = (
        layered(with_private_values(recorded(stored["settled"]), overrides), split_off_places(overrides)[1])
        if stored
        else None
    )
    request = make_request(layered(settled or layered(overrides, length), first))
    runtime = choose_runtime(request.hardware.device, request.hardware.precision)
    size_rule = ImageSizeRule(request, runtime, grows=False)
    # The rows are scored on a split, which folds would not leave.
    inspection = read_and_split(updated(request, data=updated(request.data, validation_folds=0)), cache, size_rule)
    dataset, summary = inspection.dataset, DataSummary.of(inspection)
    cases = [(case.digest, case.label, case.group, case.split) for case in dataset.cases]
    digest = hashlib.sha256(repr(cases).encode()).hexdigest()
    # An earlier release found other groups. Its cells were made by other code, so none of them is used again.
    if stored and stored["data"] != digest and "implied" not in stored:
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
        settled = layered(overrides, {"backbone": backbone, "views": views, "budget": {"steps": steps}})
    conditions = {"asked": recorded(overrides), "settled": recorded(settled), "data": digest, "hide_names": hides}
    folder.begin(conditions, *(() if stored else ("cells",)))
    return SharedSetup(settled, plan, dataset, summary, hides)
