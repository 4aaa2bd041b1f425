"""Rank 0's part of a training: from a request to a run folder with a model, begun anew or resumed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lookalike.cache.images import ImageCache, decode_dataset
from lookalike.cache.run_data import require_images
from lookalike.checks.inspection import Inspection, inspect_dataset
from lookalike.config.backbone import choose_backbone
from lookalike.config.effort import ImageSizeRule
from lookalike.config.plan import resolve_length, resolve_model
from lookalike.config.request import layered, make_request, refuse_other_settings
from lookalike.config.rules import DataSummary
from lookalike.config.settings import Config, HardwareSettings, read_config, write_config
from lookalike.console import muted, note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.patients import with_known_groups
from lookalike.data.split_file import read_split, write_split
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, some_of
from lookalike.networks.backbones.family import fits_float16
from lookalike.networks.devices import Runtime, choose_runtime, is_present
from lookalike.networks.distributed import ProcessGroup
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.networks.network import Network
from lookalike.networks.saving import save_network
from lookalike.settings import Table, flatten, merge, nest, updated
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Manifest, Round
from lookalike.storage.run_folder import RunFolder, locked, record_training_cache
from lookalike.training.checkpoint import read_checkpoint
from lookalike.training.data import read_and_split
from lookalike.training.finishing import Fallback, can_fall_back, finish
from lookalike.training.fitting import Assignment, Fitting, reusing_memory
from lookalike.training.trainer import check_tensorboard


@dataclass(frozen=True, kw_only=True)
class Job:
    run: RunFolder
    cache: Cache
    write_inspection: Callable[[RunFolder, Config, Inspection], None] | None
    write_card: Callable[[RunFolder, Config, Network], None]
    started: float = field(default_factory=time.monotonic)
    prepare_evaluation: Callable[[RunFolder, Config, Network, Dataset, ImageCache, Cache, Network], None] | None = None
    """Given if the command goes on to evaluate within the same minutes. It does what needs no trained model, so that
    the training gets just the time that is left. Its last argument is the untrained baseline."""
    stands_alone: bool = True
    """A cell of a comparison does not, and has no untrained baseline of its own."""
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    def train(self, overrides: Table, resume: bool, overwrite: bool) -> None:
        run, stamp = self.run, self.run.stamp()
        resuming = resume and run.marker.exists() and run.config.exists()
        if resume and run.checkpoint.exists() and not resuming:
            raise LookalikeError(
                f"{run.path} is damaged: it has lost {run.config.name} or {run.marker.name}. Restore it from a copy."
            )
        request = _stored_request(run, overrides) if resuming else make_request(overrides)
        if resuming and run.model.exists():
            # The data may still list withdrawn images, which must not be read again.
            if self.stands_alone and not run.read_manifest().withdrawn:
                _data_as_begun(run, read_and_split(request, self.cache), self.cache)
            note(f"{run.path} is already trained.")
            self.process_group.broadcast(None)
            return
        if request.start_from and Path(request.start_from).resolve().is_relative_to(run.path.resolve()):
            raise LookalikeError(f"The model to start from lies in {run.path}, and would be lost. Choose another -o.")
        if request.tensorboard:
            check_tensorboard()
        may_replace = overwrite or (resume and not run.model.exists())
        run.check_can_start(may_replace)
        checkpoint = read_checkpoint(run.checkpoint) if resuming and run.checkpoint.exists() else None
        started = self.started - (checkpoint["seconds"] if checkpoint else 0)

        with reusing_memory():
            inspection, fitting = self._prepare(request, resuming)
            with locked(run.path):
                if run.stamp() != stamp:
                    raise LookalikeError(
                        f"Another command wrote {run.path} while this one was starting. Repeat this one."
                    )
                run.check_can_start(may_replace)
                remove_unfinished(run.path)
                self._begin(request, fitting, None if resuming else inspection)
                del inspection  # Its thumbnails take a gigabyte for each million images.
                if self.prepare_evaluation and fitting.plan.costs:
                    config, images, baseline = fitting.plan.config, fitting.features.images, fitting.networks.baseline
                    self.prepare_evaluation(run, config, fitting.network, fitting.dataset, images, self.cache, baseline)
                    baseline.cpu()
                may_fall_back = self.stands_alone and can_fall_back(fitting.plan.config)
                fallback = Fallback(fitting, self.cache) if may_fall_back else None
                self.process_group.broadcast(Assignment(fitting.plan, fitting.dataset, checkpoint))
                self._conclude(fitting, fallback, *fitting.fit(run, started, checkpoint), started)
        if self.stands_alone:
            note(f"The model is in {run.model}")

    def _prepare(self, request: Config, resuming: bool) -> tuple[Inspection, Fitting]:
        runtime = _runtime_for(request)
        size_rule = ImageSizeRule(request, runtime)
        inspection = read_and_split(request, self.cache, size_rule)
        if resuming:
            inspection = _data_as_begun(self.run, inspection, self.cache)
        dataset = inspection.dataset
        images = decode_dataset(dataset, size_rule.choose(inspection.image_sizes), self.cache)
        summary = DataSummary.of(inspection)
        plan = resolve_model(request, summary, runtime, size_rule)
        networks, uncached_share = plan.networks(), 1.0
        if request.trains and request.budget.is_timed:
            frozen = networks.to_train.to(runtime.device).frozen
            rows = np.union1d(dataset.rows("train"), dataset.rows("val"))
            missing = FeatureCache(images, frozen, runtime.exact(), self.cache).missing(plain_views(rows))
            uncached_share = missing / len(rows)
        spent, evaluates = time.monotonic() - self.started, bool(self.prepare_evaluation)
        plan = resolve_length(plan, networks, summary, runtime, spent, evaluates, uncached_share)
        images = images.seen_through(Views(plan.config.views))
        for warning in plan.warnings:
            dataset.warn(warning)
        fitting = Fitting(plan, networks, dataset, images, self.cache, self.process_group)
        size, backbone = f"{images.views.height}×{images.views.width}", plan.config.backbone.name
        note(f"{request.method} on {backbone} at {size} pixels, on {runtime.device} in {runtime.precision}.")
        return inspection, fitting

    def _begin(self, request: Config, fitting: Fitting, inspection: Inspection | None) -> None:
        """Without `inspection` the run was begun before."""
        run, config, dataset = self.run, fitting.plan.config, fitting.dataset
        untrained = None
        if self.stands_alone and (inspection or not run.untrained.exists()):
            untrained = fitting.networks.baseline
        if inspection:
            run.set_old_run_aside()
            manifest = Manifest(
                asked=request.table(),
                warnings=dataset.warnings,
                skipped=dataset.skipped,
                label_kind=dataset.kind.stored(),
                grouped_by=dataset.grouped_by,
                without_label=len(dataset.unlabelled),
                hide_names=request.data.hide_names,
            )
            run.write_manifest(manifest)
            write_split(run.split, dataset)
            if self.write_inspection:
                self.write_inspection(run, config, inspection)
            # Last, since a run with a config is resumed and not begun again.
            write_config(run.config, config)
        elif (stored := read_config(run.config)).hardware != config.hardware:
            write_config(run.config, updated(stored, hardware=config.hardware))
        if untrained:
            save_network(untrained, run.untrained)
        record_training_cache(run, self.cache)

    def _conclude(
        self, fitting: Fitting, fallback: Fallback | None, network: Network, history: list[Round], started: float
    ) -> None:
        run, config = self.run, fitting.plan.config
        if steps := [past.steps for past in history]:
            # With the steps that the clock allowed, so that the file repeats the run.
            config = updated(config, budget=updated(config.budget, round_steps=steps, steps=sum(steps)))
            write_config(run.config, config)
        network, predictor, fold_metrics = finish(fitting, fallback, network, history, self.cache)
        run.update_manifest(
            history=history,
            untrained=fallback.metrics if fallback else None,
            folds=fold_metrics,
            warnings=list(dict.fromkeys([*run.read_manifest().warnings, *fitting.dataset.warnings])),
            seconds=time.monotonic() - started,
        )
        self.write_card(run, config, network)
        save_network(network, run.model)
        if predictor:
            predictor.write(run.predictor, TorchEncoder(network).identity)
        remove(run.replaced)


def _runtime_for(request: Config) -> Runtime:
    def backbone_fits_float16() -> bool:
        with muted():  # Any warning is given when the plan chooses the backbone.
            return fits_float16(choose_backbone(request)[1].architecture)

    return choose_runtime(request.hardware.device, request.hardware.precision, backbone_fits_float16)


def _stored_request(run: RunFolder, overrides: Table) -> Config:
    require_images(run, read_split(run.split))
    asked, config = run.read_manifest().asked, read_config(run.config)
    asked = {"data": config.table()["data"]} | asked  # A run that hides names has these only in its config.
    if run.hides_names:  # It may have begun without the flag.
        asked = layered(asked, {"data": {"hide_names": True}})
    now = make_request(layered(asked, overrides))
    compared = {key: value for key, value in now.table().items() if key != "hardware"}
    # Today's recipe may have settings that the run's release lacked. They are no change, unless the user names them.
    unnamed = {key: one for key, one in flatten(make_request(asked).table()).items() if key not in flatten(overrides)}
    refuse_other_settings(compared, merge(nest(unnamed), asked), config.table(), run.path)
    given = now.hardware.model_dump(include=set(overrides.get("hardware", {})), exclude_none=True)
    return updated(config, hardware=_hardware_to_resume_on(config.hardware, asked.get("hardware", {}), given))


def _hardware_to_resume_on(stored: HardwareSettings, asked: Table, given: Table) -> HardwareSettings:
    """A training can go on with other hardware. `asked` was named by the first command, and `given` by this one."""
    device = given.get("device", stored.device)
    if device and not is_present(device) and "device" not in given | asked:
        device = None  # The device was not the user's choice, so the best one that is present takes its place.
    if device == stored.device:
        # A GPU of the same name may be another card, which lacks the half precision that was chosen for the first.
        keeps_precision = device == "cpu" or stored.precision == "float32" or "precision" in asked
    else:
        keeps_precision = asked.get("precision") == "float32"
    return updated(stored, **{"device": device, "precision": stored.precision if keeps_precision else None} | given)


def _data_as_begun(run: RunFolder, now: Inspection, cache: Cache) -> Inspection:
    """Refuses data that have changed."""
    before = read_split(run.split).cases
    if release := run.read_manifest().begun_by:
        if [(old.path, old.images) for old in before] != [(new.path, new.images) for new in now.dataset.cases]:
            warn(
                f"Release {release}, which began this run, took other files for images, or the files have changed. "
                f"Going on with those in {run.split}."
            )
            now = inspect_dataset(
                Dataset(list(before), unlabelled=now.dataset.unlabelled, kind=now.dataset.kind), now.window, cache
            )
        # Groups and duplicates are found differently today, which would deal another split.
        now.dataset.cases = [
            replace(new, group=old.group, duplicate_of=old.duplicate_of, split=old.split)
            for new, old in zip(now.dataset.cases, before, strict=False)
        ]
    if before != (cases := with_known_groups(now.dataset.cases, before)):
        changed = sorted({case.path.name for case in set(before) ^ set(cases)})
        raise LookalikeError(
            f"The data have changed since {run.path} began: {some_of(changed) or 'their order'}. "
            "Restore them, or start anew with --overwrite."
        )
    return now
