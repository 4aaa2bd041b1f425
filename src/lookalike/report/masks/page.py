"""The report's section on masks. It is kept apart, so that either part of the page can be renewed alone."""

from collections.abc import Mapping, Sequence

from lookalike.console import note
from lookalike.data.class_names import ClassNames
from lookalike.errors import without_names
from lookalike.evaluation.masks.assessment import Example
from lookalike.metrics.intervals import Metrics
from lookalike.report.drawing import publish, style, unpublish
from lookalike.report.masks.plots import examples_plot, threshold_curves
from lookalike.report.masks.tables import mask_tables
from lookalike.report.rendering import png_url, render
from lookalike.report.tables import SPLIT_NAMES
from lookalike.storage.atomic import write_text
from lookalike.storage.reasons import numbered
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

_START, _END = "<!-- masks -->", "<!-- end of masks -->"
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
    write_json(run.mask_metrics, "mask metrics", without_mask_names(metrics) if run.hides_names else metrics)
    page = run.report.read_text("utf-8", "surrogateescape") if run.report.exists() else ""
    if _END not in page:
        page = render("masks_alone.html", warnings=dict.fromkeys(map(without_names, run.read_facts()["warnings"])))
    write_text(run.report, with_mask_section(page, run))
    note(f"The report is {run.report}")


def without_mask_names(metrics: Metrics) -> Metrics:
    unusable = metrics.get("unusable_masks")
    return metrics | {"unusable_masks": numbered(unusable, "no usable mask")} if unusable else metrics


def drop_stored_mask_names(run: RunFolder) -> None:
    if run.mask_metrics.exists():
        write_json(run.mask_metrics, "mask metrics", without_mask_names(read_json(run.mask_metrics, "mask metrics")))


def with_mask_section(page: str, run: RunFolder) -> str:
    """Users' text is escaped, so it cannot hold the marks."""
    if not run.mask_metrics.exists():
        return page
    metrics, files = read_json(run.mask_metrics, "mask metrics"), {n: run.plots / f"masks-{n}.png" for n in _PLOTS}
    section = render(
        "masks.html",
        metrics=metrics,
        split=SPLIT_NAMES[metrics["split"]],
        tables=mask_tables(metrics, ClassNames.read(run.model)) if "dice" in metrics else [],
        pictures={name: png_url(file.read_bytes()) for name, file in files.items() if file.exists()},
    )
    return page.partition(_START)[0] + _START + section + _END + page.partition(_END)[2]
