"""The commands that need no model: inspecting data, and scoring embeddings that were made elsewhere."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np

from lookalike.api.arguments import (
    Data,
    check_output_file,
    data_path,
    with_options,
)
from lookalike.checks.inspection import inspect_dataset
from lookalike.config.ancestors import inherited_data_settings
from lookalike.config.options import AnyPath, DataOptions, InspectOptions, Split, data_settings
from lookalike.console import note, warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Unlabelled
from lookalike.data.leaks import leak_warning, leaked_rows, warn_of_leaks
from lookalike.data.reading import check_kind_is_meant, has_unseen_classes, read_dataset, suggest_grades
from lookalike.data.splits import assign_splits, warn_of_unscored
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.evaluation.embeddings import matching_cases, read_embeddings
from lookalike.io.files import absolute
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.scoring import score_as
from lookalike.metrics.trivial import trivial_results
from lookalike.report.inspection import check_findings_file, write_inspection
from lookalike.settings import parse_settings, updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, findings_beside


@with_options
def inspect(data: Data, out: AnyPath | None = None, **options: Unpack[InspectOptions]) -> dict[str, Any]:
    """Check what a folder or table holds and what is wrong with it, and write the findings to an HTML page.

    Args:
        data: A folder of images, a table file or a DataFrame.
        out: The `.html` file to write. By default the page is written to the cache.

    Returns:
        The dictionary that `lookalike inspect --json` prints, with keys such as `classes`, `splits`, `duplicates`,
            `leaks` and `warnings`. `page` is the path of the page.
    """
    with data_path(data, options) as source:
        return _inspect(source, out, options)


def _inspect(data: Path, out: AnyPath | None, options: InspectOptions) -> dict[str, Any]:
    """Inspect the data, write the page, and return the summary.

    Without `out`, the page goes into the cache, where it can neither replace a user's file nor end up among the data.
    """
    overwrite = options.get("overwrite", False)
    source, cache = absolute(data), Cache(options.get("cache_dir"))
    page = absolute(out or cache.path("inspection", str(source)).with_suffix(".html"))
    check_output_file(page, ".html", overwrite or not out)
    check_findings_file(page, overwrite)
    names = ClassNames.given(options.get("class_names"))
    settings = data_settings(source, options)
    window = parse_settings(ViewSettings, {"window": options.get("window")}).window
    settings = updated(settings, **inherited_data_settings({"data": settings.model_dump(exclude_defaults=True)}))
    try:
        dataset = read_dataset(settings)
    except Unlabelled as error:
        dataset = read_dataset(settings, labelled=False)
        dataset.warn(
            "Training needs labels, though searching does not.",
            [str(error).replace(str(source), source.name).removesuffix(".")],
        )

    try:
        check_kind_is_meant(dataset, settings)
    except LookalikeError as error:
        dataset.warn(f"Training would refuse these labels. {error}")
    suggest_grades(dataset)
    inspection = inspect_dataset(dataset, window, cache)
    if dataset.skipped:
        files = (f"{Path(name).name} ({reason})" for name, reason in dataset.skipped.items())
        dataset.warn(f"{counted(len(dataset.skipped), 'image')} could not be read.", files)
    if settings.split_from or settings.unseen_classes:
        unseen_by_default = options.get("unseen_classes") is None and has_unseen_classes(settings.source)
        assign_splits(dataset, updated(settings, unseen_classes=settings.unseen_classes or unseen_by_default))
    else:
        warn_of_leaks(dataset)
        warn_of_unscored(dataset)
    hide_names = settings.hide_names or RunFolder(page.parent).hides_names
    names.warn_of_misfits(dataset.classes())
    summary = write_inspection(inspection, settings, page, hide_names, names)
    return summary | {"page": str(page), "findings": str(findings_beside(page))}


def score_file(file: Path, data: Path, on: Split | None, options: DataOptions) -> Metrics:
    """Score the embeddings in an .npz file against the labels in `data`. With `on`, score only that split."""
    paths, vectors = read_embeddings(file)
    dataset = read_dataset(data_settings(data, options))
    cases = matching_cases(paths, dataset.cases, file, data)
    rows = [row for row, case in enumerate(cases) if on in (None, case.split)]
    if not rows:
        raise LookalikeError(
            f"None of the embedded images is in the {on} split of {data}. Leave out --on, or name the column of "
            "splits with --split."
        )
    if len(splits := sorted({cases[row].split for row in rows})) > 1:
        note(f"Scoring the splits {some_of(splits)} together. To score the test split alone, pass --on test.")
    leaked = np.zeros(len(rows), bool)
    if splits in (["val"], ["test"]):
        # No image is read here, so only groups can show a leak, and duplicates cannot.
        leaked_paths = {dataset.cases[row].path for row in leaked_rows(dataset, splits[0])}
        leaked = np.array([cases[row].path in leaked_paths for row in rows])

    def score_rows(chosen: list[int]) -> Metrics:
        labels, groups = [cases[row].label for row in chosen], [cases[row].group for row in chosen]
        return score_as(dataset.kind, vectors[chosen], labels, groups)

    metrics, leaks = score_rows(rows), []
    if leaked.any():
        with_leaks, unleaked_rows = metrics, np.array(rows)[~leaked].tolist()
        try:
            metrics = score_rows(unleaked_rows)
        except LookalikeError:  # All rows could be scored, so the only possible cause is that too few remain.
            metrics = {
                "queries": 0,
                "queries_left_out": len(unleaked_rows),
                "intervals": {},
                "label_kind": dataset.kind.name,
            }
        metrics |= {"leaked_queries": int(leaked.sum()), "with_leaks": with_leaks}
        leaks = [leak_warning(int(leaked.sum()), len(unleaked_rows), splits[0])]
    alarms = [*trivial_results(metrics), *leaks]
    for alarm in alarms:
        warn(alarm)
    return metrics | {"alarms": alarms, "warnings": alarms}
