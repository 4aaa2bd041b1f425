"""The `train` command: from data to a run folder with a model."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.data.patients import with_known_groups
from lookalike.data.split_file import read_split, write_split
from lookalike.errors import LookalikeError, some_of
from lookalike.models.building import build_network, build_objective, build_untrained
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.network import Network
from lookalike.models.process_group import ProcessGroup, init_process_group
from lookalike.models.saving import save_network
from lookalike.planning.budget import plan_budget
from lookalike.planning.config import Config, read_config, write_config
from lookalike.planning.options import TrainOptions
from lookalike.planning.request import configure, flags_of, layered, overrides_of
from lookalike.report.inspection.page import write_inspection
from lookalike.report.run.card import write_card
from lookalike.settings import Table, flatten
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.training.checkpoint import read_checkpoint
from lookalike.training.data import TrainingData, gather, store_features
from lookalike.training.fallback import better_network
from lookalike.training.fitting import Fitting
from lookalike.training.history import Round
from lookalike.training.memory import reusing_memory
from lookalike.training.tensorboard_log import check_tensorboard
from lookalike.training.worker import Briefing, assist


def train(
    data: str | Path | None,
    out: str | Path,
    options: TrainOptions,
    settings: Mapping[str, Any] | None = None,
    started: float | None = None,
    will_evaluate: bool = False,
) -> RunFolder:
    """`started` is when the command began, by `time.monotonic`."""
    overrides = overrides_of(flags_of(data, options, settings), options.config)
    if options.resume and options.overwrite:
        raise LookalikeError("--resume continues a run and --overwrite replaces it. Choose one.")
    run, cache = RunFolder(out), Cache(options.cache_dir)
    with init_process_group(
        overrides.get("hardware", {}).get("device") or _stored_device(run, options.resume)
    ) as process_group:
        if process_group.is_rank_zero:
            job = Job(run, cache, started or time.monotonic(), will_evaluate, process_group=process_group)
            job.train(overrides, options.resume, options.overwrite)
        else:
            assist(run, cache, process_group)
    return run


def _stored_device(run: RunFolder, resume: bool) -> str | None:
    return read_config(run.config).hardware.device if resume and run.config.exists() else None


class Job:
    def __init__(
        self,
        run: RunFolder,
        cache: Cache,
        started: float,
        will_evaluate: bool,
        stands_alone: bool = True,
        process_group: ProcessGroup | None = None,
    ) -> None:
        """A run that is one of a comparison's does not stand alone, and has no baseline or inspection of its own."""
        self.run, self._cache, self._started, self._process_group = run, cache, started, process_group or ProcessGroup()
        self._will_evaluate, self._stands_alone, self._stamp = will_evaluate, stands_alone, run.stamp()

    def train(self, overrides: Table, resume: bool, overwrite: bool) -> None:
        run = self.run
        if resume and run.checkpoint.exists() and not (run.marker.exists() and run.config.exists()):
            raise LookalikeError(
                f"{run.path} is damaged: it has lost {run.config.name} or {run.marker.name}. Restore it from a copy."
            )
        resuming = resume and run.marker.exists() and run.config.exists()
        config = _resumed_config(run, overrides) if resuming else configure(overrides)
        if resuming and run.model.exists():
            if self._stands_alone:
                _refuse_changed_data(read_split(run.split), gather(config, self._cache).dataset, run)
            note(f"{run.path} is already trained.")
            self._process_group.broadcast(None)
            return
        if config.tensorboard:
            check_tensorboard()
        may_replace = overwrite or (resume and not run.model.exists())
        run.check_can_start(may_replace)
        # Our seeding must not show in the caller's random numbers.
        with torch.random.fork_rng(devices=[]), reusing_memory():
            self._train(config, resuming, may_replace)

    def _train(self, config: Config, resuming: bool, may_replace: bool) -> None:
        run, asked = self.run, config.table()
        checkpoint = read_checkpoint(run.checkpoint) if resuming and run.checkpoint.exists() else None
        started = self._started - (checkpoint["seconds"] if checkpoint else 0)
        data = gather(config, self._cache)
        dataset, runtime = data.dataset, data.runtime
        if resuming:
            _refuse_changed_data(read_split(run.split), dataset, run)
        network = build_network(config, data.source, data.classes).to(runtime.device)
        objective = build_objective(config, network)
        untrained = build_untrained(config, data.source).to(runtime.device) if self._stands_alone else None
        seconds_left = 60 * (config.budget.minutes or 0) - (time.monotonic() - self._started)
        costs = plan_budget(config, dataset, network, untrained if self._will_evaluate else None, runtime, seconds_left)
        size = "×".join(map(str, config.views.image_size or ()))
        note(f"{config.method} on {config.backbone.name} at {size} pixels, on {runtime.device} in {runtime.precision}.")

        with locked(run.path):
            if run.stamp() != self._stamp:
                raise LookalikeError(f"Another command wrote {run.path} while this one was starting. Repeat this one.")
            run.check_can_start(may_replace)
            remove_unfinished(run.path)
            if not resuming:
                self._begin(config, asked, data)
            if untrained and not run.untrained.exists():
                save_network(untrained, run.untrained)
            del untrained
            self._process_group.broadcast(Briefing(config, data.examples, data.images.digests, checkpoint))
            inputs = FeatureCache(data.images, network.frozen, runtime, self._cache, self._process_group)
            store_features(config, inputs, data.examples)
            network, history = Fitting(config, run, data, inputs, started).fit(network, objective, costs, checkpoint)
            self._conclude(config, data, network, history, started)
        if self._stands_alone:
            note(f"The model is in {run.model}")

    def _begin(self, config: Config, asked: Table, data: TrainingData) -> None:
        run, dataset = self.run, data.dataset
        run.set_old_run_aside()
        run.write_facts({"asked": asked, "warnings": dataset.warnings, "skipped": dataset.skipped})
        write_split(run.split, dataset)
        if self._stands_alone:
            write_inspection(data.inspection, Path(config.data.source), run.inspection, config.data.hide_names)
        # Last, since a run with a config is resumed and not begun again.
        write_config(run.config, config)

    def _conclude(
        self, config: Config, data: TrainingData, network: Network, history: list[Round], started: float
    ) -> None:
        run = self.run
        config.budget.round_steps = [past.steps for past in history]
        config.budget.steps = sum(config.budget.round_steps)
        write_config(run.config, config)
        facts = run.read_facts() | {"history": [past.as_json() for past in history]}
        if config.fall_back and config.backbone.pretrained and self._stands_alone:
            network, facts["untrained"] = better_network(network, history, config, data, self._cache)
        facts["warnings"] = list(dict.fromkeys([*facts["warnings"], *data.dataset.warnings]))
        run.write_facts(facts | {"seconds": time.monotonic() - started})
        write_card(run, config, network)
        save_network(network, run.model)
        remove(run.replaced)


def _resumed_config(run: RunFolder, overrides: Table) -> Config:
    asked, config = run.read_facts()["asked"], read_config(run.config)
    before, settled = flatten(asked), flatten(config.table())
    now = flatten(configure(layered(asked, overrides)).table())
    if changed := [key for key, value in now.items() if value not in (before.get(key), settled.get(key))]:
        raise LookalikeError(
            f"{run.path} began with other settings: {some_of(changed)}. Omit them, or start anew with --overwrite."
        )
    return config


def _refuse_changed_data(before: Dataset, now: Dataset, run: RunFolder) -> None:
    if before.samples != (samples := with_known_groups(now.samples, before.samples)):
        changed = sorted({sample.path.name for sample in set(before.samples) ^ set(samples)})
        raise LookalikeError(
            f"The data have changed since {run.path} began: {some_of(changed) or 'their order'}. "
            "Restore them, or start anew with --overwrite."
        )
