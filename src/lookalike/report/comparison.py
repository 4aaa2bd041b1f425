"""The page, plots and files that `compare` writes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lookalike.report.comparison_tables import Row, comparison_records, comparison_tables, ranked, scale_of
from lookalike.report.comparison_text import (
    comparison_conclusion,
    comparison_methods,
    comparison_remarks,
    comparison_warnings,
    described_rows,
)
from lookalike.report.drawing import COLOURS, QUIET, PlotLabels, publish, render, style
from lookalike.report.tables import TextTable, heading_of, latex, markdown, markdown_text
from lookalike.storage.atomic import write_text
from lookalike.storage.spreadsheet import write_csv
from lookalike.storage.versions import write_json

_MOST_PANELS_IN_A_LINE = 3


def write_tables(
    out: Path,
    tables: list[TextTable],
    alarms: list[str],
    warnings: list[str],
    remarks: list[str],
    records: Sequence[Mapping[str, Any]],
    conclusion: str = "",
) -> None:
    """Write a comparison's tables as CSV, LaTeX and Markdown.

    `warnings` must include the `alarms`, which the Markdown file prints in bold after any `conclusion`.
    """
    write_csv(out / "comparison.csv", [{**record, "warnings": " ".join(warnings)} for record in records])
    write_text(out / "comparison.tex", "\n".join(latex(table, warnings) for table in tables))
    opening = [f"{markdown_text(conclusion)}\n"] * bool(conclusion) + [f"**{markdown_text(a)}**\n" for a in alarms]
    points = (f"- {markdown_text(remark)}" for remark in (*warnings, *remarks) if remark not in alarms)
    write_text(out / "comparison.md", "\n".join([*opening, *map(markdown, tables), *points, ""]))


def overview_plot(rows: list[Row], judged: list[str]) -> Figure:
    """Plot the `judged` metrics of every compared method, with a dot for the mean and a stroke for each seed."""
    labels = PlotLabels((row["name"] for row in rows), "row")
    names = [labels(row["name"], 32) for row in rows]
    height = 1.0 + len(rows) * (0.16 + 0.16 * max(name.count("\n") + 1 for name in names))
    lines = 2 if len(judged) > _MOST_PANELS_IN_A_LINE else 1
    figure = Figure(figsize=(9.5, lines * height))
    panels = figure.subplots(lines, math.ceil(len(judged) / lines), sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, judged, strict=False):
        for index, row in enumerate(rows):
            values = scale_of(name) * np.array(row["values"][name])
            axes.plot(values, [index] * len(values), "|", color=QUIET, markersize=9)
            axes.plot(values.mean(), index, "o", color=COLOURS[0] if row["method"] else QUIET)
        axes.set_yticks(range(len(rows)), names)
        axes.set(xlabel=heading_of(name), ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="y", color="#eeeeee")
    return figure


def sweep_plot(rows: list[Row], key: str, judged: list[str]) -> Figure:
    """Plot the metrics against the values of the setting `key`, as in figures 2 and 3 of the ADSL paper.

    Rows that vary the setting are drawn as lines, or as bars if the setting is the embedding's dimension or is not
    numeric. Trained rows that vary no setting are drawn as dotted horizontal lines.
    """
    series: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if key in row["varied"]:
            others = (f"{other}={value}" for other, value in row["varied"].items() if other != key)
            series[" ".join([row["family"], *others])].append(row)
    values = [row["varied"][key] for row in rows if key in row["varied"]]
    numeric = all(type(value) in (int, float) for value in values)
    ticks = list(dict.fromkeys(map(str, sorted(values) if numeric else values)))
    levels = [row for row in rows if row["seeds"] and not row["varied"]]
    names = [*series, *(row["name"] for row in levels)]
    labels = PlotLabels([*names, *ticks], "row")

    figure = Figure(figsize=(8, max(6.5, 1.7 * len(judged))))
    for axes, name in zip(figure.subplots(len(judged), sharex=True), judged, strict=True):
        handles: list[Any] = []
        for index, members in enumerate(series.values()):
            members = sorted(members, key=lambda row: ticks.index(str(row["varied"][key])))
            x = np.array([ticks.index(str(row["varied"][key])) for row in members])
            scores = [scale_of(name) * np.array(row["values"][name]) for row in members]
            means = [seed_scores.mean() for seed_scores in scores]
            deviations = [seed_scores.std(ddof=1) if len(seed_scores) > 1 else np.nan for seed_scores in scores]
            colour, width = COLOURS[index % len(COLOURS)], 0.8 / len(series)
            if numeric and key not in ("dim", "embedding.dim"):
                handles.append(axes.errorbar(x, means, deviations, marker="o", capsize=3, color=colour))
            else:
                handles.append(axes.bar(x - 0.4 + (index + 0.5) * width, means, width, yerr=deviations, color=colour))
                axes.bar_label(handles[-1], fmt="%.1f", fontsize=8, label_type="center", color="white")
        for index, row in enumerate(levels, len(series)):
            handles.append(
                axes.axhline(
                    scale_of(name) * np.mean(row["values"][name]), linestyle=":", color=COLOURS[index % len(COLOURS)]
                )
            )
        axes.set_ylabel(heading_of(name))
    axes.set_xticks(range(len(ticks)), list(map(labels, ticks)))
    axes.set_xlabel(key)
    figure.legend(handles, [labels(name, 28) for name in names], loc="outside right upper")
    return figure


def write_comparison(result: dict[str, Any], out: Path) -> None:
    tables, remarks, rows = comparison_tables(result), comparison_remarks(result), result["rows"]
    write_json(out / "comparison.json", "comparison", result)
    warnings, judged, conclusion = comparison_warnings(result), result["judged"], comparison_conclusion(result)
    write_tables(out, tables, result["alarms"], warnings, remarks, comparison_records(result), conclusion)
    with style():
        overview = publish(overview_plot(ranked(rows), judged), out / "figures" / "overview")
        sweeps = {
            key: publish(sweep_plot(rows, key, judged), out / "figures" / f"sweep-{re.sub(r'[^a-z]+', '-', key)}")
            for key in dict.fromkeys(key for row in rows for key in row["varied"])
        }
    page = render(
        "comparison.html",
        run_name="" if result.get("hides_names", True) else out.absolute().name,
        alarms=result["alarms"],
        conclusion=conclusion,
        described=described_rows(result),
        methods=comparison_methods(result),
        is_of_runs=result.get("finished_runs"),
        folds=result["folds"],
        warnings=warnings,
        tables=tables,
        remarks=remarks,
        overview=overview,
        sweeps=sweeps,
    )
    write_text(out / "comparison.html", page)
