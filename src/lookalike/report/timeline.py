"""The picture that `predict --plot` draws: predictions over the time of a video, or over the images of a case."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lookalike.gallery.store import as_unicode
from lookalike.report.drawing import COLOURS, QUIET, PlotLabels

_MOST_CLASSES, _MOST_MARKED_IMAGES = 7, 60
_UNFAMILIAR_COLOUR = "#dddddd"
# A step between two frames that is this many times the usual step is a gap, which the lines do not cross.
_GAP = 2.5

Row = dict[str, Any]
"""A row of `predict --per-image`."""


def timeline_plot(
    cases: Sequence[tuple[str, Sequence[Row]]], hide_names: bool, class_names: Callable[[str], str]
) -> Figure:
    """Draw a panel for each case from its name and rows. Of many classes, those with the highest peaks are drawn."""
    rows = [row for _, case in cases for row in case]
    classes = [key.removeprefix("p_") for key in rows[0] if key.startswith("p_")]
    peaks = {name: max((row[f"p_{name}"] for row in rows if not row["unfamiliar"]), default=0) for name in classes}
    shown = sorted(sorted(classes, key=lambda name: -peaks[name])[:_MOST_CLASSES], key=classes.index)
    names = [f"Case {number}" if hide_names else as_unicode(name) for number, (name, _) in enumerate(cases, 1)]
    labels, titles = PlotLabels(map(class_names, shown)), PlotLabels(names, "case")
    columns = {f"p_{name}": labels(class_names(name)) for name in shown} or {"value": "Predicted value"}

    figure = Figure(figsize=(11, 0.6 + 2.4 * len(cases)))
    panels = figure.subplots(len(cases), squeeze=False)[:, 0]
    for axes, (_, case), name in zip(panels, cases, names, strict=True):
        _draw_case(axes, case, columns)
        axes.set_title(titles(name, 100), loc="left", fontsize=10)
    handles = {handle.get_label(): handle for axes in panels for handle in axes.get_legend_handles_labels()[0]}
    legend_title = f"The likeliest {len(shown)} of {len(classes):,}" if len(shown) < len(classes) else None
    figure.legend(handles=list(handles.values()), loc="outside right upper", title=legend_title)
    figure.supxlabel("Each image is scored alone. A research tool, not a medical device.", color=QUIET, fontsize=9)
    return figure


def _draw_case(axes: Axes, rows: Sequence[Row], columns: dict[str, str]) -> None:
    """Draw a line for each column under its label. The lines break at lost frames and at unfamiliar ones."""
    times = np.array([row.get("seconds") for row in rows], float)
    is_timed = bool(np.isfinite(times).all() and (np.diff(times) > 0).all())  # A case may hold several videos.
    places = times if is_timed else np.array([row["number"] + 1 for row in rows], float)
    step = float(np.median(np.diff(places))) if len(rows) > 1 else 1
    gaps = np.flatnonzero(np.diff(places) > _GAP * step) + 1
    unfamiliar = np.array([row["unfamiliar"] for row in rows])
    # An image between two breaks has no line, and so needs a marker.
    is_drawn = np.pad(np.insert(~unfamiliar, gaps, False), 1)
    marked = is_drawn[1:-1] & (len(rows) <= _MOST_MARKED_IMAGES or ~(is_drawn[:-2] | is_drawn[2:]))
    for (column, label), colour in zip(columns.items(), COLOURS, strict=False):
        values = np.where(unfamiliar, np.nan, [row[column] for row in rows])
        line = np.insert(places, gaps, np.nan), np.insert(values, gaps, np.nan)
        axes.plot(*line, ".-", markevery=marked.tolist(), color=colour, label=label, linewidth=1.2)
    if "value" in columns:
        low, high = (
            np.where(unfamiliar, np.nan, np.array([row[end] for row in rows], float)) for end in ("low", "high")
        )
        places_with_gaps, low, high = (np.insert(values, gaps, np.nan) for values in (places, low, high))
        axes.fill_between(places_with_gaps, low, high, color=COLOURS[0], alpha=0.2, linewidth=0, label="Its interval")
        axes.set_ylabel("Value")
    else:
        axes.set(ylabel="Probability", ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if unfamiliar.any():
        spans = [(place - step / 2, step) for place in places[unfamiliar]]
        label, full_height = "Unlike the training\nimages: no prediction", axes.get_xaxis_transform()
        axes.broken_barh(spans, (0, 1), color=_UNFAMILIAR_COLOUR, label=label, transform=full_height)
    axes.set(
        xlabel="Seconds" if is_timed else "Image, in the case's order",
        xlim=((not is_timed) - step / 2, places[-1] + step / 2),
    )
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=not is_timed, steps=[1, 2, 3, 5, 6, 10]))
