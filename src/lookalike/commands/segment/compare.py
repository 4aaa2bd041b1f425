"""The `segment compare` command: ADSL's table VI."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lookalike.commands.evaluate import check_split_is_unseen
from lookalike.commands.opening import open_segmenter
from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.evaluation.masks.comparison import Measurer
from lookalike.evaluation.masks.sources import SOURCES, rows_of
from lookalike.metrics.summary import Metrics
from lookalike.planning.config import read_config
from lookalike.planning.options import SegmentOptions, Split
from lookalike.report.masks.comparison import without_examples, write_mask_comparison
from lookalike.segment.settings import LENGTHS, segment_settings
from lookalike.segment.setup import prepare
from lookalike.storage.atomic import remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import LOCK, RunFolder, locked
from lookalike.storage.versions import read_json, write_json

_MARKER, _KIND = "mask-comparison-settings.json", "mask comparison"
# So that the rows differ only in their source: one look at the image, and a hard threshold.
_PLAIN_MAPS = {"flips": False, "spread": False, "uncertain": 0}
_MINUTES = 3


def compare_masks(
    run: RunFolder,
    masks: Path,
    out: Path | None,
    sources: Sequence[str],
    classifiers: Sequence[str],
    options: SegmentOptions,
    more: Mapping[str, Any] | None = None,
    on: Split = "test",
) -> Metrics:
    run.require_model()
    config, out = read_config(run.config), out or run.mask_comparison
    check_split_is_unseen(config, on)
    if unknown := [name for name in sources if name not in SOURCES]:
        raise LookalikeError(f"Unknown source {unknown[0]!r}. Choose from: {', '.join(SOURCES)}.")
    if config.data.unseen_classes:
        raise LookalikeError("A classifier has no map for an unseen class. Compare on a run without --unseen-classes.")
    overrides = {**_PLAIN_MAPS, **(more or {}), **options.given()}
    if overrides.get("recipe") != "paper" and not overrides.keys() & LENGTHS:
        overrides["minutes"] = _MINUTES
    if out.is_file() or (out.exists() and not (out / _MARKER).exists() and any(p.name != LOCK for p in out.iterdir())):
        raise LookalikeError(f"{out} already exists, and is not a comparison of masks. Choose another -o.")

    setup = prepare(run, segment_settings(overrides), masks, Cache(options.cache_dir), options.device)
    measurer = Measurer(setup, on)
    rows = rows_of(list(sources) or SOURCES, list(classifiers) or ["resnet50"], run, setup, out, options)
    with locked(out), torch.random.fork_rng(devices=[]):
        _claim(out, measurer.conditions(), options.overwrite)
        done, failed = [], {}
        for row in rows:
            file = out / "rows" / f"{hashlib.sha256(row.title.encode()).hexdigest()[:12]}.json"
            note(f"{row.title}{' is already done.' if file.exists() else ':'}")
            try:
                if not file.exists():
                    write_json(file, _KIND, measurer.measure(row))
                done.append(read_json(file, _KIND))
            except (LookalikeError, MemoryError, torch.OutOfMemoryError) as error:
                warn(f"{row.title} failed. {error}")
                failed[row.title] = str(error)
        if not done:
            raise LookalikeError(f"Every source failed. {next(iter(failed.values()))}")
        if run.segmenter.exists():
            done.append(measurer.stored(open_segmenter(run, options.device)))
        result: Metrics = measurer.facts() | {"rows": [*measurer.simple_rows, *done], "failed": failed}
        write_mask_comparison(result, measurer.examples, out)
    note(f"The comparison is {out / 'comparison.html'}")
    return without_examples(result)


def _claim(out: Path, conditions: dict[str, Any], overwrite: bool) -> None:
    if overwrite:
        for name in ("rows", "runs"):
            remove(out / name)
    elif (out / _MARKER).exists() and read_json(out / _MARKER, _KIND) != conditions:
        raise LookalikeError(f"{out} began with another model, masks or settings. Choose another -o, or --overwrite.")
    write_json(out / _MARKER, _KIND, conditions)
