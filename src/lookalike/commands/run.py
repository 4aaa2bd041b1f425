"""The `run` and `demo` commands."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed import is_torchelastic_launched

from lookalike.commands.evaluate import ReportOptions, evaluate_own
from lookalike.commands.train import train
from lookalike.console import warn
from lookalike.data.dataset import Unlabelled, UnnamedLabels
from lookalike.data.synthetic import generate
from lookalike.errors import LookalikeError
from lookalike.gallery.hard_links import NoHardLinks
from lookalike.gallery.indexing import index_training_split
from lookalike.metrics.intervals import Metrics
from lookalike.models.distributed import is_worker
from lookalike.models.saving import open_encoder
from lookalike.planning.config import read_config
from lookalike.planning.methods.demo import DEMO_SETTINGS
from lookalike.planning.options import UNTRAINED, Split, TrainOptions
from lookalike.planning.request import flags_of, overrides_of
from lookalike.storage.cache import Cache
from lookalike.storage.run_caches import cache_of
from lookalike.storage.run_folder import RunFolder


def run(
    data: str | Path | None,
    out: str | Path,
    options: TrainOptions,
    settings: Mapping[str, Any] | None = None,
    on: Split = "test",
    started: float | None = None,
) -> Metrics | None:
    """Under `torchrun` only rank 0 goes on after the training, and the others return None."""
    overrides = overrides_of(flags_of(data, options, settings), options.config)
    if on == "val" and overrides.get("budget", {}).get("refit"):
        raise LookalikeError("--refit trains on the validation split, so it cannot be scored --on val. Choose one.")
    try:
        folder = train(data, out, options, settings, started, evaluates_on=on)
    except Unlabelled as error:
        asks_for_training = "method" in overrides or "label" in overrides["data"] or is_torchelastic_launched()
        if isinstance(error, UnnamedLabels) or asks_for_training:
            raise LookalikeError(f"{error} To search without labels, pass --method untrained.") from error
        warn(f"{error} Going on without labels, so nothing is trained.")
        folder = train(data, out, replace(options, method=UNTRAINED), settings, started, evaluates_on=on)
    if is_worker():
        return None
    cache, encoder = cache_of(folder, options.cache_dir), open_encoder(folder.path, options.device)
    metrics, config = evaluate_own(folder, encoder, on, cache, ReportOptions()), read_config(folder.config)
    try:
        index_training_split(folder, encoder, config.data, cache)
    except NoHardLinks as error:
        warn(f"The run has its model and its report, but no gallery. {error} `run --resume` fills it.")
    return metrics


def demo(out: str | Path, options: TrainOptions, started: float | None = None) -> Metrics | None:
    RunFolder(out).check_can_start(options.overwrite)
    table = generate(Cache(options.cache_dir).path("demo"))
    return run(table, out, options, DEMO_SETTINGS, started=started)
