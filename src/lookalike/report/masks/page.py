"""The report's section on masks. It is kept apart, so that either part of the page can be renewed alone."""

from collections.abc import Mapping, Sequence

from lookalike.console import note
from lookalike.data.class_names import ClassNames
from lookalike.evaluation.masks.assessment import Example
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.trivial import trivial_masks
from lookalike.report.drawing import publish, style, unpublish
from lookalike.report.masks.plots import examples_plot, threshold_curves
from lookalike.report.masks.tables import mask_tables
from lookalike.report.rendering import png_url, render
from lookalike.report.tables import SPLIT_NAMES
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

_START, _END = "<!-- masks -->", "<!-- end of masks -->"
_ALARMS_START, _ALARMS_END = "<!-- alarms about masks -->", "<!-- end of alarms about masks -->"
_PLOTS = ("threshold", "drawn", "worst")


def write_mask_report(
    run: RunFolder, metrics: Metrics, examples: Mapping[str, Sequence[Example]], curve: Sequence[float] | None
) -> None:
    with style():
        plots = {name: examples_plot(own, ClassNames.read(run.model)) for name, own in examples.items() if own}
        if curve:
            plots["threshold"] = threshold_curves({"": (curve, metrics["training"]["threshold"])})
        for name in _PLOTS:
            unpublish(run.plots / f"masks-{name}")
            if name in plots:
                publish(plots[name], run.plots / f"masks-{name}")
    write_json(run.mask_metrics, "mask metrics", metrics)
    page = run.report.read_text("utf-8", "surrogateescape") if run.report.exists() else ""
    if _ALARMS_END not in page:
        # An earlier release's report lacks this mark. It may hold names and leaked metrics, so none of it is kept.
        if page:
            note("The rest of the report was an earlier release's. Write it anew with `lookalike evaluate`.")
        page = render("masks_alone.html", warnings=run.warnings_for_results())
    write_text(run.report, with_mask_section(page, run))
    note(f"The report is {run.report}")


def drop_stored_mask_names(run: RunFolder) -> None:
    """Store the metrics in today's format, which lacks the paths that earlier releases listed."""
    if run.mask_metrics.exists():
        write_json(run.mask_metrics, "mask metrics", read_json(run.mask_metrics, "mask metrics"))


def with_mask_section(page: str, run: RunFolder) -> str:
    """Users' text is escaped, so it cannot hold the marks."""
    if not run.mask_metrics.exists():
        return page
    metrics, files = read_json(run.mask_metrics, "mask metrics"), {n: run.plots / f"masks-{n}.png" for n in _PLOTS}
    section = render(
        "masks.html",
        metrics=metrics,
        split=SPLIT_NAMES[metrics["split"]],
        tables=mask_tables(metrics, ClassNames.read(run.model)) if "unusable_masks" in metrics else [],
        pictures={name: png_url(file.read_bytes()) for name, file in files.items() if file.exists()},
    )
    alarms = render("mask_alarms.html", alarms=trivial_masks(metrics, metrics.get("simple", {})))
    return _between(_between(page, _START, _END, section), _ALARMS_START, _ALARMS_END, alarms)


def _between(page: str, start: str, end: str, text: str) -> str:
    return page.partition(start)[0] + start + text + end + page.partition(end)[2]
