"""The tables, plots and pages that report on predicted masks.

The plots follow figures 6 and 7 of the ADSL paper. The section on masks lies between HTML comments in report.html, so
that it and the rest of the report can each be rewritten without the other.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from lookalike.console import note
from lookalike.data.class_names import ClassNames
from lookalike.errors import counted
from lookalike.evaluation.masks import RULE_TITLES, Example
from lookalike.io.mask_writing import COLOURS, colour_of
from lookalike.io.masks import at_size
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.overlap import THRESHOLDS
from lookalike.metrics.trivial import trivial_masks
from lookalike.report.comparison import write_tables
from lookalike.report.drawing import PlotLabels, plot_url, publish, render, style, unpublish, with_contents
from lookalike.report.summary import shown_name
from lookalike.report.tables import SPLIT_NAMES, Cell, TextTable, leak_tables, metric_cell
from lookalike.segment.mask_files import with_outline
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

_OTHER_DATA = (
    "The sources of maps and their U-Nets were trained on the run's training images. The validation masks, the scored "
    "images and the training images of the supervised upper bound come from another data set."
)

_START, _END = "<!-- masks -->", "<!-- end of masks -->"
_ALARMS_START, _ALARMS_END = "<!-- alarms about masks -->", "<!-- end of alarms about masks -->"
_PLOTS = ("threshold", "drawn", "worst")


def threshold_curves(curves: Mapping[str, tuple[Sequence[float], float]]) -> Figure:
    """Plot the mean Dice against the threshold for each source of maps.

    `curves` maps a source's name to its Dice at each of `THRESHOLDS` and the threshold that was used.
    """
    figure = Figure(figsize=(8 if len(curves) > 1 else 6, 3.6))
    axes = figure.subplots()
    for name, (curve, used) in curves.items():
        (line,) = axes.plot(THRESHOLDS, 100 * np.array(curve), label=name)
        axes.plot(used, 100 * np.interp(used, THRESHOLDS, curve), "o", color=line.get_color())
    axes.set(xlabel="Threshold on the map", ylabel="Mean Dice, %", xlim=(0, 1), ylim=(0, 100))
    if len(curves) > 1:
        figure.legend(loc="outside right center")
    return figure


def examples_plot(examples: Sequence[Example], class_names: ClassNames) -> Figure:
    structures = examples[0].structures
    labels = PlotLabels(class_names(example.label) for example in examples)
    has_maps, has_truths = examples[0].map is not None, examples[0].truth is not None
    titles = ["Image", *["Map", "Proxy mask"] * has_maps, "Prediction", *["Truth"] * has_truths]
    figure, grid = _grid(len(examples), len(titles), examples[0].image)
    for line, example in zip(grid, examples, strict=True):
        line[0].imshow(example.image)
        line[0].set_ylabel(
            labels(class_names(example.label), 16)
            + ("" if example.dice is None else f"\nDice {100 * example.dice:.0f}")
        )
        if example.map is not None and example.proxy is not None:
            drawn = line[1].imshow(example.map, cmap="magma", vmin=0, vmax=1)
            line[2].imshow(example.proxy, cmap="gray", vmin=0, vmax=1)
        line[titles.index("Prediction")].imshow(with_outline(example.image, example.prediction))
        if example.truth is not None:
            line[-1].imshow(with_outline(example.image, example.truth))
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=10)
    if has_maps:
        figure.colorbar(
            drawn, cax=grid[-1, 1].inset_axes((0.1, -0.2, 0.8, 0.08)), orientation="horizontal", label="Map"
        )
    if structures[1:]:
        names = PlotLabels(structures)
        keys = [
            Patch(color=np.divide(colour_of(k), 255).tolist(), label=names(name, 20))
            for k, name in enumerate(structures[: len(COLOURS)])
        ]
        figure.legend(handles=keys, loc="outside upper center", ncols=4)
    return figure


def sources_plot(rows: Sequence[Mapping[str, Any]], examples: Sequence[tuple[Image.Image, Any]]) -> Figure:
    """Plot one row for each source of maps, showing its map and its U-Net's mask for each example image."""
    figure, grid = _grid(1 + len(rows), 2 * len(examples), examples[0][0])
    for index, (image, truth) in enumerate(examples):
        left, right, size = grid[:, 2 * index], grid[:, 2 * index + 1], image.size[::-1]
        left[0].imshow(image)
        right[0].imshow(with_outline(image, at_size(truth, size) > 0.5))
        for line, row in enumerate(rows, 1):
            outputs = {kind: at_size(np.array(values[index]), size) for kind, values in row["examples"].items()}
            if "maps" in outputs:
                left[line].imshow(outputs["maps"], cmap="magma", vmin=0, vmax=100)
            right[line].imshow(with_outline(image, outputs["predictions"] > 50))
    for axes, name in zip(grid[:, 0], ["Image and truth", *(row["name"] for row in rows)], strict=True):
        axes.set_ylabel(name.replace(", ", ",\n").replace(" (", "\n("), rotation=0, ha="right", va="center", fontsize=9)
    return figure


def _grid(lines: int, columns: int, image: Image.Image) -> tuple[Figure, np.ndarray]:
    width = min(1.8, 8.6 / columns)
    figure = Figure(figsize=(width * columns + 0.9, lines * width * min(image.height / image.width, 1.3) + 0.3))
    grid = figure.subplots(lines, columns, squeeze=False)
    axes: Axes
    for axes in grid.ravel():
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, grid


def supervision_sentence(training: Mapping[str, Any]) -> str:
    """Say how many true masks a segmenter learned from, so that nobody takes it for weakly supervised."""
    if learned := training["masks_learned_from"]:
        return f"The segmenter learned from {counted(learned, 'true mask')}, so it is not weakly supervised."
    return "The segmenter learned from class labels, and from 0 true masks."


def training_sentences(training: Mapping[str, Any]) -> list[str]:
    """Describe a segmenter's training from its record, for the terminal and the report."""
    sentences, kind = [supervision_sentence(training)], (training["probe"] or {}).get("maps", "attention")
    teacher = "the drawn masks" if training["masks_learned_from"] else "the model's attention"
    source = "of attention" if kind == "attention" else f"learned from {teacher}"
    if training["proxies"] and (training["probe"] or not training["masks_learned_from"]):
        sentences.append(
            f"The U-Net trained on {counted(training['proxies'], 'proxy mask')}, which are maps {source}, cut at a "
            f"threshold of {training['threshold']:.2f}."
        )
    if training["sharpened"]:
        sentences.append(f"SAM sharpened {training['sharpened']:,} of them.")
    if training["masks_seen"]:
        seen = counted(training["masks_seen"], "held-out true mask")
        sentences.append(f"{seen} helped to choose the thresholds and the U-Net's checkpoint.")
    if estimate := training["cross_validation"]:
        low, high = (100 * end for end in estimate["interval"])
        sentences.append(
            f"Cross-validation over {counted(estimate['masks'], 'drawn mask')} with an object gives the proxy masks "
            f"a Dice of {100 * estimate['dice']:.0f}, with a 95% interval from {low:.0f} to {high:.0f}. The U-Net was "
            "not cross-validated, and may do better or worse."
        )
    elif training["probe"] and training["masks_learned_from"]:
        sentences.append("The drawn masks with an object all belong to one group, so no Dice could be cross-validated.")
    return sentences


def mask_tables(metrics: dict[str, Any], class_name: Callable[[str], str] = str) -> list[TextTable]:
    if "dice" not in metrics:
        return leak_tables(metrics)
    systems = {"Model": metrics} | {RULE_TITLES[name]: scores for name, scores in metrics["simple"].items()}
    unit = metrics["unit"]
    header, counts = ["%", "Dice", "IoU"], counted(metrics["images"], unit)
    rows = [[Cell(name), metric_cell(scores, "dice"), metric_cell(scores, "iou")] for name, scores in systems.items()]
    if _some_masks_are_empty(metrics):
        header.append(f"Dice of the {metrics['with_object']['images']:,} with an object")
        for row, scores in zip(rows, systems.values(), strict=True):
            row.append(metric_cell(scores["with_object"], "dice"))
    if without := metrics.get("without_object"):
        counts += f"; {without['empty']:.0%} of the {without['images']:,} without an object get an empty mask"
    if unusable := len(metrics["unusable_masks"]):
        counts += f"; {unusable:,} more have no usable mask"
    tables = [TextTable(f"Masks of the {SPLIT_NAMES[metrics['split']]} {unit}s ({counts})", header, rows)]
    classes = [
        [
            Cell(class_name(label)),
            Cell(f"{scores['images']:,}"),
            metric_cell(scores, "dice"),
            metric_cell(scores, "iou"),
        ]
        for label, scores in metrics["per_class"].items()
    ]
    if classes:
        tables.append(TextTable("Masks of each class", ["Class", f"{unit.title()}s", "Dice", "IoU"], classes))
    present = {name: scores["with_object"] for name, scores in metrics.get("per_structure", {}).items()}
    if structures := [
        [
            Cell(name),
            Cell(f"{scores['images'] if scores else 0:,}"),
            *(metric_cell(scores or {}, key) for key in ("dice", "iou")),
        ]
        for name, scores in present.items()
    ]:
        header = ["Structure", f"{unit.title()}s that show it", "Dice", "IoU"]
        tables.append(TextTable("Masks of each structure, where it is present", header, structures))
    return [*tables, *leak_tables(metrics)]


def _some_masks_are_empty(metrics: dict[str, Any]) -> bool:
    return bool(metrics["with_object"]) and metrics["with_object"]["images"] < metrics["images"]


def mask_comparison_table(result: dict[str, Any]) -> TextTable:
    columns = {"Raw": ("raw", False), "Refined": ("refined", False)}
    if _some_masks_are_empty(result["rows"][0]["raw"]):
        columns |= {"Raw, with an object": ("raw", True), "Refined, with an object": ("refined", True)}

    def cell(metrics: dict[str, Any], with_object: bool) -> Cell:
        return metric_cell(metrics.get("with_object", {}) if with_object else metrics, "dice")

    rows = [
        [Cell(row["name"]), Cell(f"{row['threshold']:.2f}" if "threshold" in row else "–")]
        + [cell(row.get(kind, {}), with_object) for kind, with_object in columns.values()]
        for row in result["rows"]
    ]
    title = f"Mean Dice, %, of {result['images']:,} {SPLIT_NAMES[result['split']]} images"
    return TextTable(title, ["Source", "Threshold", *columns], rows)


def mask_comparison_remarks(result: dict[str, Any]) -> list[str]:
    rules = result["simple_rules"]
    return [
        "Raw is the Dice of the thresholded maps. Refined is the Dice of a U-Net that was trained on those "
        "thresholded maps. Brackets hold 95% intervals.",
        f"{counted(result['masks_seen'], 'validation mask was', 'validation masks were')} used to choose the "
        f"thresholds, the checkpoints and the simple rules. The rules are an ellipse of {rules['ellipse']:.0%} of the "
        f"image's sides, and Otsu's threshold with the {'dark' if rules['dark'] else 'bright'} side of the "
        f"{rules['channel']} channel.",
        f"A row for the run's method, {result['run_method']}, uses the run's existing model, which may have been "
        "trained for longer or shorter than the other sources.",
        "The maps of Grad-CAM, ARL and EDAM are computed for each image's true class"
        + (", or for its predicted class if the run does not know the true class." if result["other_data"] else "."),
        *[_OTHER_DATA] * result["other_data"],
    ]


def mask_comparison_warnings(result: dict[str, Any]) -> list[str]:
    count = result["unusable_masks"]
    unusable = [f"{counted(count, 'image has', 'images have')} no usable mask, and cannot be scored."] if count else []
    return [*result["warnings"], *unusable, *(f"{name} failed. {cause}" for name, cause in result["failed"].items())]


def write_mask_report(
    run: RunFolder, metrics: Metrics, examples: Mapping[str, Sequence[Example]], curve: Sequence[float] | None
) -> None:
    with style():
        plots = {name: examples_plot(chosen, ClassNames.read(run.model)) for name, chosen in examples.items() if chosen}
        if curve:
            plots["threshold"] = threshold_curves({"": (curve, metrics["training"]["threshold"])})
        for name in _PLOTS:
            unpublish(run.plots / f"masks-{name}")
            if name in plots:
                publish(plots[name], run.plots / f"masks-{name}")
    write_json(run.mask_metrics, "mask metrics", metrics)
    page = run.report.read_text("utf-8", "surrogateescape") if run.report.exists() else ""
    if _ALARMS_END not in page:
        # A report from an earlier release lacks this marker. It may hold file names, and metrics that include leaked
        # images, so none of it is kept.
        if page:
            note(
                "The existing report came from an earlier release, so it was replaced by one on the masks alone. "
                "Run `lookalike evaluate` to add the other sections again."
            )
        page = render("masks_alone.html", warnings=run.warnings_for_results(), run_name=shown_name(run))
    write_text(run.report, with_mask_section(page, run))
    note(f"The report is {run.report}")


def with_mask_section(page: str, run: RunFolder) -> str:
    """Return the report's HTML with its section and alarms on masks filled in from the run's stored mask metrics.

    Users' text in the page is escaped, so it cannot be mistaken for the HTML comments that mark these places.
    """
    if not run.mask_metrics.exists():
        return page
    metrics, files = read_json(run.mask_metrics, "mask metrics"), {n: run.plots / f"masks-{n}.png" for n in _PLOTS}
    section = render(
        "masks.html",
        metrics=metrics,
        sentences=training_sentences(metrics["training"]),
        split=SPLIT_NAMES[metrics["split"]],
        tables=mask_tables(metrics, ClassNames.read(run.model)) if "unusable_masks" in metrics else [],
        pictures={
            name: plot_url(file.read_bytes(), file.with_suffix("")) for name, file in files.items() if file.exists()
        },
    )
    alarms = render("mask_alarms.html", alarms=trivial_masks(metrics, metrics.get("simple", {})))
    page = _replace_between(_replace_between(page, _START, _END, section), _ALARMS_START, _ALARMS_END, alarms)
    return with_contents(page)


def _replace_between(page: str, start: str, end: str, text: str) -> str:
    return page.partition(start)[0] + start + text + end + page.partition(end)[2]


def without_examples(result: dict[str, Any]) -> dict[str, Any]:
    """Return a mask comparison without its example maps and masks, which are needed only for the plots."""
    return result | {"rows": [{key: row[key] for key in row if key != "examples"} for row in result["rows"]]}


def write_mask_comparison(result: dict[str, Any], examples: Sequence[tuple[Image.Image, Any]], out: Path) -> None:
    table, remarks, rows = mask_comparison_table(result), mask_comparison_remarks(result), result["rows"]
    write_json(out / "comparison.json", "mask comparison", without_examples(result))
    records = [
        {"source": row["name"], "threshold": row.get("threshold")}
        | {f"{kind}_{name}": row.get(kind, {}).get(name) for kind in ("raw", "refined") for name in ("dice", "iou")}
        for row in rows
    ]
    warnings = mask_comparison_warnings(result)
    write_tables(out, [table], result["alarms"], warnings, remarks, records)
    pictures = {}
    with style():
        if curves := {row["name"]: (row["curve"], row["threshold"]) for row in rows if row.get("curve")}:
            pictures["thresholds"] = publish(threshold_curves(curves), out / "figures" / "thresholds")
        if examples:
            drawn = sources_plot([row for row in rows if "examples" in row], examples)
            pictures["examples"] = publish(drawn, out / "figures" / "examples")
    write_text(
        out / "comparison.html",
        render(
            "mask_comparison.html",
            table=table,
            alarms=result["alarms"],
            warnings=warnings,
            remarks=remarks,
            pictures=pictures,
        ),
    )
