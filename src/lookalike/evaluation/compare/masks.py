"""Comparing sources of masks, as ADSL's table VI does."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lookalike.errors import LookalikeError, without_names
from lookalike.evaluation.compare.code import code_digest
from lookalike.evaluation.compare.folder import ComparisonFolder, Work, complete, refuse_if_all_failed
from lookalike.evaluation.compare.mask_rows import RowScorer
from lookalike.evaluation.compare.mask_sources import Row
from lookalike.metrics.intervals import Metrics
from lookalike.segment.segmenter import Segmenter
from lookalike.storage.atomic import remove
from lookalike.storage.versions import read_json, write_json

_KIND = "mask comparison"


def mask_comparison_folder(out: Path) -> ComparisonFolder:
    return ComparisonFolder(out, "mask-comparison-settings.json", _KIND)


@contextmanager
def compare_rows(
    folder: ComparisonFolder, rows: list[Row], scorer: RowScorer, own: Segmenter | None, overwrite: bool
) -> Iterator[Metrics]:
    """Yields the result while the folder is still locked. `own` is the run's segmenter, which gets a row too."""

    def score(row: Row, file: Path) -> None:
        write_json(file, _KIND, scorer.measure(row))

    with folder.opened(overwrite) as stored:
        if stored is None:
            folder.begin(scorer.conditions(), "rows", "runs")
        elif stored != scorer.conditions():
            raise LookalikeError(
                f"{folder.path} began with another model, masks or settings. Choose another -o, or --overwrite."
            )
        keys = (hashlib.sha256(row.title.encode() + code_digest()).hexdigest()[:12] for row in rows)
        files = [folder.path / "rows" / f"{key}.json" for key in keys]
        work = [Work(row.title, file, partial(score, row, file)) for row, file in zip(rows, files, strict=True)]
        failures = complete(work)
        refuse_if_all_failed(work, failures)
        done = [read_json(one.result, _KIND) for one in work if one.title not in failures]
        done += [scorer.stored(own)] if own else []
        remove(folder.path / "runs")  # Their records hold paths, and their rows are scored.
        failed = {title: without_names(cause) for title, cause in failures.items()}
        yield scorer.facts() | {"rows": [*scorer.simple_rows, *done], "failed": failed, "alarms": scorer.alarms(done)}
