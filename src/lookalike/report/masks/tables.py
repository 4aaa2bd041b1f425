"""The metrics of masks as tables of text."""

from collections.abc import Callable
from typing import Any

from lookalike.evaluation.masks.scoring import RULE_TITLES
from lookalike.report.tables import SPLIT_NAMES, Cell, TextTable, leak_tables, metric_cell

_OTHER_DATA = (
    "The sources and their U-Nets learned on the run's training images. The validation masks, the scored images and "
    "the upper bound's training images are of another data set."
)


def mask_tables(metrics: dict[str, Any], class_name: Callable[[str], str] = str) -> list[TextTable]:
    if "dice" not in metrics:
        return leak_tables(metrics)
    systems = {"Model": metrics} | {RULE_TITLES[name]: own for name, own in metrics["simple"].items()}
    header, counts = ["%", "Dice", "IoU"], f"{metrics['images']:,} images"
    rows = [[Cell(name), metric_cell(own, "dice"), metric_cell(own, "iou")] for name, own in systems.items()]
    if some_are_empty(metrics):
        header.append(f"Dice of the {metrics['with_object']['images']:,} with an object")
        for row, own in zip(rows, systems.values(), strict=True):
            row.append(metric_cell(own["with_object"], "dice"))
    if unusable := len(metrics["unusable_masks"]):
        counts += f"; {unusable:,} more have no usable mask"
    tables = [TextTable(f"Masks of the {SPLIT_NAMES[metrics['split']]} images ({counts})", header, rows)]
    classes = [
        [Cell(class_name(label)), Cell(f"{own['images']:,}"), metric_cell(own, "dice"), metric_cell(own, "iou")]
        for label, own in metrics["per_class"].items()
    ]
    if classes:
        tables.append(TextTable("Masks of each class", ["Class", "Images", "Dice", "IoU"], classes))
    return [*tables, *leak_tables(metrics)]


def some_are_empty(metrics: dict[str, Any]) -> bool:
    return bool(metrics["with_object"]) and metrics["with_object"]["images"] < metrics["images"]


def mask_comparison_table(result: dict[str, Any]) -> TextTable:
    columns = {"Raw": ("raw", False), "Refined": ("refined", False)}
    if some_are_empty(result["rows"][0]["raw"]):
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
        "Raw is the thresholded map, and refined a U-Net trained on such maps. Brackets hold 95% intervals.",
        f"{result['masks_seen']:,} validation masks chose the thresholds, the checkpoints and the simple rules: an "
        f"ellipse of {rules['ellipse']:.0%} of the sides, and the {'dark' if rules['dark'] else 'bright'} side of the "
        f"{rules['channel']} channel.",
        f"A row of the run's own method, {result['run_method']}, uses the run's model, however long that trained.",
        "The maps of Grad-CAM, ARL and EDAM are those of each image's true class"
        + (", or of the predicted one if it has none that the run knows." if result["other_data"] else "."),
        *[_OTHER_DATA] * result["other_data"],
    ]


def mask_comparison_warnings(result: dict[str, Any]) -> list[str]:
    count = result["unusable_masks"]
    unusable = [f"{count:,} images have no usable mask, and are left out."] if count else []
    return [*result["warnings"], *unusable, *(f"{name} failed. {cause}" for name, cause in result["failed"].items())]
