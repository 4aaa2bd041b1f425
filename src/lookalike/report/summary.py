"""The main results in sentences, which open the report, the model card and the terminal's output alike."""

import re
from typing import Any

from markupsafe import Markup

from lookalike.data.nouns import nouns_of
from lookalike.metrics.operating_points import DECIDING_SIDE
from lookalike.metrics.trivial import kind_of, main_protocol
from lookalike.report.drawing import render
from lookalike.report.operating_point import basis_of, mean_rates, positive_name, threshold_text
from lookalike.report.prediction_tables import mistakes
from lookalike.report.tables import SPLIT_NAMES, class_name
from lookalike.storage.run_folder import RunFolder

_MOST_WEAK_CLASSES = 7
# The summary mentions equal priors only if some class is this much rarer than they assume, and they gain this much.
_LEAST_IMBALANCE, _LEAST_GAIN = 1.5, 0.01


def shown_name(run: RunFolder) -> str:
    """Return the name of the run's folder for the top of a page, or an empty text if the run hides names."""
    return "" if run.hides_names else run.path.absolute().name


def summary_values(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the template `report/summary.html` needs. All of them come from the metrics."""
    per_class = [(class_name(metrics, label), scores) for label, scores in metrics.get("answers_per_class", {}).items()]
    present = [(name, scores) for name, scores in per_class if "sensitivity" in scores]
    missed = sorted(
        (entry for entry in present if entry[1]["sensitivity"] < 1), key=lambda entry: entry[1]["sensitivity"]
    )
    equal = metrics.get("equal_priors", {})
    return {
        "metrics": metrics,
        "has_rare_classes": equal.get("imbalance", 1) >= _LEAST_IMBALANCE
        and equal.get("balanced_accuracy", 0) - metrics.get("balanced_accuracy", 0) >= _LEAST_GAIN,
        "mean_rates": mean_rates(metrics),
        "kind": kind_of(metrics),
        "nouns": nouns_of(metrics),
        "split": SPLIT_NAMES[metrics["split"]],
        "is_other": metrics["split"] == "other",
        "protocol": main_protocol(metrics),
        "operating_point": (point := metrics.get("operating_point"))
        and {
            "name": positive_name(metrics),
            "threshold": threshold_text(point),
            "basis": basis_of(metrics),
            "side": DECIDING_SIDE[next(iter(point["chosen_for"]))],
        },
        "present": present,
        "weakest": [(name, scores, mistakes(metrics, scores)) for name, scores in missed[:_MOST_WEAK_CLASSES]],
        "ranked": sorted((entry for entry in per_class if "auroc" in entry[1]), key=lambda entry: entry[1]["auroc"]),
    }


def summary_lines(metrics: dict[str, Any]) -> list[str]:
    """Return the summary as plain text, with a line for each paragraph, after a line that counts the scored cases.

    An item of a list begins with "- ".
    """
    page = render("report/summary.html", **summary_values(metrics)).replace("<li>", "- ")
    lines = list(filter(None, (Markup(block).striptags() for block in re.split(r"</p>|</li>", page))))
    if lines and (counts := metrics.get("counts")):
        lines.insert(0, f"Results for {nouns_of(metrics).count(counts, SPLIT_NAMES[metrics['split']])}.")
    return lines
