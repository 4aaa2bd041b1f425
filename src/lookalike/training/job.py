"""A whole training as rank 0 runs it, from the user's settings to a run folder with a model.

The training may be new, or resumed from a checkpoint.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lookalike.cache.images import ImageCache, decode_dataset
from lookalike.cache.run_data import require_images
from lookalike.checks.inspection import Inspection, inspect_dataset
from lookalike.config.backbone import choose_backbone
from lookalike.config.effort import ImageSizeRule
from lookalike.config.plan import Plan, resolve_length, resolve_model
from lookalike.config.request import layered, make_request, refuse_other_settings
from lookalike.config.rules import DataSummary
from lookalike.config.settings import Config, HardwareSettings, read_config, write_config
from lookalike.console import duration, muted, note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.patients import with_known_groups
from lookalike.data.split_file import read_split, write_split
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, some_of
from lookalike.networks.backbones.family import fits_float16
from lookalike.networks.backbones.sources import locate
from lookalike.networks.devices import Runtime, choose_runtime, is_present
from lookalike.networks.distributed import ProcessGroup
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.networks.network import Network
from lookalike.networks.saving import save_network
from lookalike.settings import Table, flatten, merge, nest, updated
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import RunFolder, locked, record_training_cache
from lookalike.training.checkpoint import read_checkpoint
from lookalike.training.data import read_and_split
from lookalike.training.finishing import Fallback, can_fall_back, finish
from lookalike.training.fitting import Fitting, reusing_memory
from lookalike.training.learners import Assignment, Trained, train_learners
from lookalike.training.loop import recorded_steps
from lookalike.training.trainer import check_tensorboard


@dataclass(frozen=True, kw_only=True)
class Job:
    """One training, which writes its model and its records into the folder `run`."""

    run: RunFolder
    cache: Cache
    write_inspection: Callable[[RunFolder, Config, Inspection], None] | None
    write_card: Callable[[RunFolder, Config, Network], None]
    started: float = field(default_factory=time.monotonic)
    prepare_evaluation: Callable[[RunFolder, Config, Network, Dataset, ImageCache, Cache, Network], None] | None = None
    """A function that does the part of the evaluation that needs no trained model, and whose last argument is the
    untrained baseline. It is given if the command must also evaluate within its time budget. It runs before the
    training, so that the training can use exactly the time that remains."""
    check_data: Callable[[Dataset], None] | None = None
    """Raises an error, before anything is trained or written, if the data do not suit the rest of the command."""
    stands_alone: bool = True
    """False if the training is one of the runs of a comparison. Such a run saves no untrained baseline."""
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    def train(self, overrides: Table, resume: bool, overwrite: bool) -> None:
        """Train a model with the settings in `overrides`, or with `resume` continue the run's interrupted training."""
        run, stamp = self.run, self.run.stamp()
        resuming = resume and run.marker.exists() and run.config.exists()
        if resume and run.checkpoint.exists() and not resuming:
            raise LookalikeError(
                f"The run {run.path} cannot be resumed, because it has lost the file {run.config.name} or "
                f"{run.marker.name}. Restore the missing file from a backup."
            )
        request = _stored_request(run, overrides) if resuming else make_request(overrides)
        if resuming and run.model.exists():
            # The user's data may still list images that were removed from the run, and these must not be read again.
            if self.stands_alone and not run.read_manifest().withdrawn:
                _require_same_data(run, read_and_split(request, self.cache), self.cache)
            note(f"{run.path} is already trained.")
            self.process_group.broadcast(None)
            return
        if request.start_from and Path(request.start_from).resolve().is_relative_to(run.path.resolve()):
            raise LookalikeError(
                f"The model given to --start-from lies inside the output folder {run.path}, and would be lost. Choose "
                "another folder with -o."
            )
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
                        f"Another command wrote to {run.path} while this command was starting. Run this command again."
                    )
                run.check_can_start(may_replace)
                remove_unfinished(run.path)
                self._begin(request, fitting, None if resuming else inspection)
                # Free the inspection's thumbnails, which take a gigabyte for each million images.
                del inspection
                may_fall_back = self.stands_alone and can_fall_back(fitting.plan.config)
                fallback = Fallback(fitting, self.cache) if may_fall_back else None
                if self.prepare_evaluation and fitting.plan.costs:
                    config, images, baseline = fitting.plan.config, fitting.features.images, fitting.networks.baseline
                    self.prepare_evaluation(run, config, fitting.network, fitting.dataset, images, self.cache, baseline)
                    baseline.cpu()
                self.process_group.broadcast(Assignment(fitting.plan, fitting.dataset, checkpoint))
                self._conclude(fitting, fallback, train_learners(fitting, run, started, checkpoint))
        if self.stands_alone:
            note(f"The model is in {run.model}")

    def _prepare(self, request: Config, resuming: bool) -> tuple[Inspection, Fitting]:
        runtime = _runtime_for(request)
        size_rule = ImageSizeRule(request, runtime)
        inspection = read_and_split(request, self.cache, size_rule)
        if resuming:
            inspection = _require_same_data(self.run, inspection, self.cache)
        dataset = inspection.dataset
        if self.check_data:
            self.check_data(dataset)
        summary = DataSummary.of(inspection, request.views)
        plan = resolve_model(request, summary, runtime, size_rule)
        images = decode_dataset(dataset, Views(plan.config.views), self.cache)
        networks, uncached_share = plan.networks(), 1.0
        if request.trains and request.budget.is_timed:
            frozen = networks.to_train.to(runtime.device).frozen
            rows = np.union1d(dataset.rows("train"), dataset.rows("val"))
            missing = FeatureCache(images, frozen, runtime, self.cache).missing(plain_views(rows))
            uncached_share = missing / len(rows)
        spent, evaluates = time.monotonic() - self.started, bool(self.prepare_evaluation)
        plan = resolve_length(plan, networks, summary, runtime, spent, evaluates, uncached_share)
        for warning in plan.warnings:
            dataset.warn(warning)
        fitting = Fitting(plan, networks, dataset, images, self.cache, self.process_group)
        size, backbone = f"{images.views.height}×{images.views.width}", plan.config.backbone.name
        note(f"{request.method} on {backbone} at {size} pixels, on {runtime.device} in {runtime.precision}.")
        if plan.learners:
            note(f"The model combines up to {1 + len(plan.learners)} networks, called learners. This is the first.")
        if plan.costs and request.budget.minutes:
            note(
                f"The command will take at most about {duration(60 * request.budget.minutes)}. Give --minutes for a "
                "quicker or a better model."
            )
        return inspection, fitting

    def _begin(self, request: Config, fitting: Fitting, inspection: Inspection | None) -> None:
        """Write the run's first files.

        `inspection` is None for a resumed run, which has most of these files already.
        """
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
            # The config is written last, because --resume takes a run with a config as having all its first files.
            write_config(run.config, config)
        elif (stored := read_config(run.config)).hardware != config.hardware:
            write_config(run.config, updated(stored, hardware=config.hardware))
        if untrained:
            save_network(untrained, run.untrained)
        record_training_cache(run, self.cache)

    def _conclude(self, fitting: Fitting, fallback: Fallback | None, trained: Trained) -> None:
        run, config, (history, *learner_histories) = self.run, fitting.plan.config, trained.histories
        if history:
            write_config(run.config, config := _with_steps_taken(fitting.plan, trained))
        network, predictor, fold_metrics = finish(fitting, fallback, trained, self.cache)
        run.update_manifest(
            history=history,
            learner_histories=learner_histories,
            joined=trained.metrics,
            untrained=fallback.metrics if fallback else None,
            folds=fold_metrics,
            warnings=list(dict.fromkeys([*run.read_manifest().warnings, *fitting.dataset.warnings])),
            seconds=time.monotonic() - trained.started,
        )
        self.write_card(run, config, network)
        save_network(network, run.model)
        if predictor:
            predictor.write(run.predictor, TorchEncoder(network).identity)
        remove(run.replaced)
        remove(run.learner_checkpoints)


def _with_steps_taken(plan: Plan, trained: Trained) -> Config:
    """Return the plan's config with the number of steps that each round took, so that it repeats the training."""
    first, *added = (
        recorded_steps(history, learner.config.budget.rounds or 0)
        for learner, history in zip((plan, *plan.learners), trained.histories, strict=False)
    )
    config, learners = plan.config, list(plan.config.learners or ())
    for index, steps in enumerate(added):
        learners[index] = updated(learners[index], round_steps=steps, steps=sum(steps))
    return updated(config, budget=updated(config.budget, round_steps=first, steps=sum(first)), learners=learners)


def _runtime_for(request: Config) -> Runtime:
    def backbones_fit_float16() -> bool:
        # Any warning or error about a backbone is shown later, when the plan chooses it. The default learner fits.
        with muted(), suppress(LookalikeError):
            learners = [locate(learner.backbone, pretrained=False) for learner in request.learners or ()]
            return all(fits_float16(source.architecture) for source in (choose_backbone(request)[1], *learners))
        return False

    return choose_runtime(request.hardware.device, request.hardware.precision, backbones_fit_float16)


def _stored_request(run: RunFolder, overrides: Table) -> Config:
    """Return the settings with which to resume a run. Raise an error if `overrides` would change its training."""
    require_images(run, read_split(run.split))
    asked, config = run.read_manifest().asked, read_config(run.config)
    # A run that hides names stores its data settings only in its config, and not in its manifest.
    asked = {"data": config.table()["data"]} | asked
    # Hiding names may have been switched on after the training began.
    if run.hides_names:
        asked = layered(asked, {"data": {"hide_names": True}})
    request = make_request(layered(asked, overrides))
    compared = {key: value for key, value in request.table().items() if key != "hardware"}
    # The current recipe may have settings that the release which began the run lacked. Such settings count as a change
    # only if the user gives them.
    unnamed = {
        key: value for key, value in flatten(make_request(asked).table()).items() if key not in flatten(overrides)
    }
    refuse_other_settings(compared, merge(nest(unnamed), asked), config.table(), run.path)
    given = request.hardware.model_dump(include=set(overrides.get("hardware", {})), exclude_none=True)
    return updated(config, hardware=_hardware_to_resume_on(config.hardware, asked.get("hardware", {}), given))


def _hardware_to_resume_on(stored: HardwareSettings, asked: Table, given: Table) -> HardwareSettings:
    """Return the device and precision on which to resume a training, which may differ from the `stored` settings.

    `asked` holds the hardware options of the command that began the run, and `given` holds the options of the resuming
    command.
    """
    device = given.get("device", stored.device)
    if device and not is_present(device) and "device" not in given | asked:
        # The user did not choose the missing device, so the best available device takes its place.
        device = None
    if device == stored.device:
        # The same device name may now mean another card, which may lack the half precision that was chosen before.
        keeps_precision = device == "cpu" or stored.precision == "float32" or "precision" in asked
    else:
        keeps_precision = asked.get("precision") == "float32"
    return updated(stored, **{"device": device, "precision": stored.precision if keeps_precision else None} | given)


def _require_same_data(run: RunFolder, inspection: Inspection, cache: Cache) -> Inspection:
    """Raise an error if the data have changed since the run began, and otherwise return the inspection to resume with.

    A run that an older release began keeps the images, groups and split that it stored.
    """
    before = read_split(run.split).cases
    if release := run.read_manifest().begun_by:
        if [(old.path, old.images) for old in before] != [(new.path, new.images) for new in inspection.dataset.cases]:
            warn(
                f"This run was begun with release {release}, which listed different image files than are found now. "
                "Either that release chose files differently, or the files have changed. Going on with those in "
                f"{run.split}."
            )
            inspection = inspect_dataset(
                Dataset(list(before), unlabelled=inspection.dataset.unlabelled, kind=inspection.dataset.kind),
                inspection.window,
                cache,
            )
        # This release finds groups and duplicates differently, which would change the split.
        inspection.dataset.cases = [
            replace(new, group=old.group, duplicate_of=old.duplicate_of, split=old.split)
            for new, old in zip(inspection.dataset.cases, before, strict=False)
        ]
    if before != (cases := with_known_groups(inspection.dataset.cases, before)):
        changed = sorted({case.path.name for case in set(before) ^ set(cases)})
        raise LookalikeError(
            f"The data have changed since the training in {run.path} began: "
            f"{some_of(changed) or 'the order of the files'}. Restore the data, or start again with --overwrite."
        )
    return inspection
