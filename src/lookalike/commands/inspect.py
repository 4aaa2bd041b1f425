"""The `inspect` command."""

from pathlib import Path
from typing import Any

from lookalike.data.checks.inspection import inspect_dataset
from lookalike.data.checks.leaks import warn_of_leaks
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Unlabelled
from lookalike.data.images.files import absolute
from lookalike.data.label_checks import suggest_grades
from lookalike.data.reading import has_unseen_classes, read_dataset
from lookalike.data.splits import assign_splits, warn_of_unscored
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.planning.options import InspectOptions
from lookalike.planning.start_from import inherited_data_settings
from lookalike.report.inspection.findings import check_findings_file
from lookalike.report.inspection.page import write_inspection
from lookalike.settings import parse_settings, updated
from lookalike.storage.atomic import refuse_existing
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, findings_beside


def inspect(data: str | Path, out: str | Path | None, options: InspectOptions) -> dict[str, Any]:
    """Without `out`, the page goes into the cache, where it neither replaces a user's file nor lies among the data."""
    source, cache = absolute(data), Cache(options.cache_dir)
    page = absolute(out or cache.path("inspection", str(source)).with_suffix(".html"))
    if page.suffix.lower() != ".html":
        raise LookalikeError(f"{out} must end in .html.")
    refuse_existing(page, options.overwrite or not out)
    check_findings_file(page, options.overwrite)
    names = ClassNames.given(options.class_names)
    settings, window = options.data_settings(source), parse_settings(ViewSettings, {"window": options.window}).window
    settings = updated(settings, **inherited_data_settings({"data": settings.model_dump(exclude_defaults=True)}))
    try:
        dataset = read_dataset(settings)
    except Unlabelled as error:
        dataset = read_dataset(settings, labelled=False)
        dataset.warn(
            "Training needs labels, though searching does not.",
            [str(error).replace(str(source), source.name).removesuffix(".")],
        )

    suggest_grades(dataset)
    inspection = inspect_dataset(dataset, window, cache)
    if dataset.skipped:
        files = (f"{Path(name).name} ({reason})" for name, reason in dataset.skipped.items())
        dataset.warn(f"{len(dataset.skipped):,} images could not be read.", files)
    if settings.split_from or settings.unseen_classes:
        usual = options.unseen_classes is None and has_unseen_classes(settings.source)
        assign_splits(dataset, updated(settings, unseen_classes=settings.unseen_classes or usual))
    else:
        warn_of_leaks(dataset)
        warn_of_unscored(dataset)
    hide_names = settings.hide_names or RunFolder(page.parent).hides_names
    names.warn_of_misfits(dataset.classes())
    facts = write_inspection(inspection, source, page, hide_names, names)
    return facts | {"page": str(page), "findings": str(findings_beside(page))}
