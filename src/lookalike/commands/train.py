"""The `train` command."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lookalike.data.checks.inspection import Inspection
from lookalike.data.class_names import ClassNames
from lookalike.evaluation.run_evaluation import prepare_scoring
from lookalike.models.distributed import init_process_group
from lookalike.models.saving import model_folder
from lookalike.planning.config import Config, read_config
from lookalike.planning.options import Split, TrainOptions, refuse_resume_with_overwrite
from lookalike.planning.request import flags_of, overrides_of
from lookalike.report.inspection.page import write_inspection
from lookalike.report.run.card import write_card
from lookalike.settings import Table, merge
from lookalike.storage.cache import Cache
from lookalike.storage.run_caches import cache_of
from lookalike.storage.run_folder import RunFolder
from lookalike.training.job import Job
from lookalike.training.worker import work


def train(
    data: str | Path | None,
    out: str | Path,
    options: TrainOptions,
    settings: Mapping[str, Any] | None = None,
    started: float | None = None,
    evaluates_on: Split | None = None,
) -> RunFolder:
    """`started` is when the command began, by `time.monotonic`."""
    overrides = overrides_of(flags_of(data, options, settings), options.config)
    refuse_resume_with_overwrite(options.resume, options.overwrite, "a run")
    run, start, given_names = RunFolder(out), overrides.get("start_from"), ClassNames.given(options.class_names)
    cache = cache_of(RunFolder(start) if start and not run.marker.exists() else run, options.cache_dir)
    names = ClassNames.read(model_folder(Path(start))) if start and not given_names else given_names
    stored_device = read_config(run.config).hardware.device if options.resume and run.config.exists() else None
    with init_process_group(overrides.get("hardware", {}).get("device") or stored_device) as process_group:
        if process_group.is_rank_zero:
            Job(
                run=run,
                cache=cache,
                write_inspection=partial(_write_inspection, names, given_names),
                write_card=partial(write_card, names=names),
                started=started or time.monotonic(),
                prepare_evaluation=partial(prepare_scoring, evaluates_on) if evaluates_on else None,
                process_group=process_group,
            ).train(overrides, options.resume, options.overwrite)
            if names:
                names.write(run.model)
        else:
            work(run, cache, process_group)
    return run


def train_cell(run: RunFolder, overrides: Table, cache: Cache) -> None:
    """One run of a comparison, continued if it was begun."""
    job = Job(run=run, cache=cache, write_inspection=None, write_card=write_card, stands_alone=False)
    job.train(merge(overrides, {"data": {"validation_folds": 0}}), resume=True, overwrite=False)


def _write_inspection(
    names: ClassNames, given: ClassNames, run: RunFolder, config: Config, inspection: Inspection
) -> None:
    """Only the `given` names must fit the classes. Inherited names may be those of other classes."""
    given.warn_of_misfits(inspection.dataset.classes())
    write_inspection(inspection, Path(config.data.source), run.inspection, config.data.hide_names, names)
