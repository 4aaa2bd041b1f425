"""The `segment compare` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lookalike.commands.train import train
from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.mask_rows import RowScorer
from lookalike.evaluation.compare.mask_sources import checked_sources, rows_of
from lookalike.evaluation.compare.masks import compare_rows, mask_comparison_folder
from lookalike.evaluation.masks.other_masks import with_other_masks
from lookalike.evaluation.unseen import check_split_is_unseen
from lookalike.metrics.intervals import Metrics
from lookalike.planning.config import read_config
from lookalike.planning.options import ColumnOptions, SegmentOptions, Split
from lookalike.planning.rules.segmenter import DEFAULT_CLASSIFIER
from lookalike.planning.segmenter import comparison_settings
from lookalike.report.masks.comparison import without_examples, write_mask_comparison
from lookalike.segment.segmenter import open_segmenter
from lookalike.segment.setup import prepare
from lookalike.storage.run_caches import cache_of
from lookalike.storage.run_folder import RunFolder


def compare_masks(
    run: RunFolder,
    masks: Path,
    out: Path | None,
    sources: Sequence[str],
    classifiers: Sequence[str],
    options: SegmentOptions,
    more: Mapping[str, Any] | None = None,
    on: Split = "test",
    data: Path | None = None,
    columns: ColumnOptions | None = None,
) -> Metrics:
    """With `data`, the masks are of those images, and not of the run's."""
    run.require_model()
    columns = columns or ColumnOptions()
    columns.refuse_without(data)
    config, out = read_config(run.config), out or run.mask_comparison
    if not data:
        check_split_is_unseen(config, on)
    if config.data.unseen_classes:
        raise LookalikeError("A classifier has no map for an unseen class. Compare on a run without --unseen-classes.")
    folder, request = mask_comparison_folder(out), comparison_settings({**(more or {}), **options.given()})
    folder.check()
    sources = checked_sources(sources)

    cache = cache_of(run, options.cache_dir)
    mixed = with_other_masks(run, config, data, columns, cache) if data else None
    setup = prepare(run, request, masks, cache, options.device, mixed)
    rows = rows_of(sources, list(classifiers) or [DEFAULT_CLASSIFIER], run, setup, out, options, train)
    scorer, own = RowScorer(setup, on), open_segmenter(run, options.device) if run.segmenter.exists() else None
    with compare_rows(folder, rows, scorer, own, options.overwrite) as result:
        result["warnings"] = [*result["alarms"], *run.warnings_for_results(setup.dataset.warnings)]
        for alarm in result["alarms"]:
            warn(alarm)
        write_mask_comparison(result, scorer.examples, out)
    note(f"The comparison is {out / 'comparison.html'}")
    return without_examples(result)
