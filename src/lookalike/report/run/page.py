"""The report: one HTML file that needs no other."""

from collections import Counter
from pathlib import Path
from typing import Any

import tomli_w

from lookalike.data.settings import PATH_SETTINGS
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.explain.attending import Attended
from lookalike.report.drawing import publish, style, unpublish
from lookalike.report.masks.page import with_mask_section
from lookalike.report.plot_labels import PlotLabels
from lookalike.report.rendering import render
from lookalike.report.run.answer_tables import answer_tables, mistakes
from lookalike.report.run.cautions import warnings_of
from lookalike.report.run.methods import Methods
from lookalike.report.run.plots import PLOT_NAMES, report_plots
from lookalike.report.run.subgroup_tables import subgroup_remarks, subgroup_tables
from lookalike.report.tables import NOUNS, SPLIT_NAMES, class_name, class_table, protocol_tables, subspace_table
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import RunFolder

_MOST_WEAK_CLASSES, _MOST_FINDINGS = 7, 3


def write_report(
    evaluation: Evaluation,
    attended: list[list[Attended]],
    target: RunFolder,
    source: str,
    run_counts: Counter[str],
    hide_names: bool,
) -> None:
    """`source` is that of the scored data, and `run_counts` are the images of each of the run's own splits."""
    metrics, model = evaluation.metrics, evaluation.encoder.network.description
    with style():
        classes = [
            *evaluation.class_names,
            *set(evaluation.dataset.memberships()[1].tolist()) - set(evaluation.class_names),
            *(evaluation.answers.names if evaluation.answers else ()),
        ]
        labels = PlotLabels(class_name(metrics, label) for label in classes)

        def label_of(label: str, width: int) -> str:
            parts = [labels(class_name(metrics, part), width) for part in evaluation.dataset.kind.parts(label)]
            more = f" +{len(parts) - _MOST_FINDINGS}" if len(parts) > _MOST_FINDINGS else ""
            return "\n".join(parts[:_MOST_FINDINGS]) + more

        plots = report_plots(evaluation, attended, label_of)
        for stale in set(PLOT_NAMES) - set(plots):
            unpublish(target.plots / stale)
        pictures = {name: publish(plot, target.plots / name) for name, plot in plots.items()}

    settings = _shown_settings(evaluation, hide_names)
    files = {"metrics": target.metrics, "card": target.card, "predictions": target.predictions}
    text = render(
        "report.html",
        metrics=metrics,
        is_other=metrics["split"] == OTHER,
        source="these data" if hide_names else Path(source).name,
        split=SPLIT_NAMES[metrics["split"]],
        settings=settings,
        settings_text=tomli_w.dumps(settings) if run_counts else "",
        counts=run_counts,
        queries=len(evaluation.rows),
        class_count=len(evaluation.dataset.classes(OTHER if metrics["split"] == OTHER else None)),
        kind=evaluation.dataset.kind.name,
        noun=NOUNS[evaluation.dataset.kind.name],
        ranked=_findings_by_auroc(metrics),
        warnings=warnings_of(evaluation, with_names=not hide_names),
        skipped={} if hide_names else {Path(path).name: reason for path, reason in evaluation.skipped.items()},
        model=model,
        searches_training=evaluation.searched is not evaluation.queries.model,
        weakest=_weakest_classes(metrics),
        files={name for name, file in (files | {"inspection": target.inspection}).items() if file.exists()},
        answers=answer_tables(metrics),
        subgroups=subgroup_tables(metrics),
        subgroup_remarks=subgroup_remarks(metrics),
        protocols=protocol_tables(metrics),
        classes=class_table(metrics) if "per_class" in metrics else None,
        subspaces=subspace_table(metrics),
        methods=Methods(evaluation, run_counts),
        pictures=pictures,
        stand_ins=labels.stand_ins,
    )
    write_text(target.report, with_mask_section(text, target))


def _shown_settings(evaluation: Evaluation, hide_names: bool) -> dict[str, Any]:
    """A report gets passed on, so it names the data but not where they lie."""
    settings, start = evaluation.config.table(), evaluation.config.start_from
    settings["data"] |= {key: Path(settings["data"][key]).name for key in PATH_SETTINGS if key in settings["data"]}
    settings["backbone"]["name"] = evaluation.encoder.network.description.architecture.name
    if hide_names:
        settings["data"] |= {key: "these data" for key in PATH_SETTINGS if key in settings["data"]}
        settings["data"] |= {"hide_names": True} | (
            {"group_pattern": "hidden"} if evaluation.config.data.group_pattern else {}
        )
    return settings | ({"start_from": Path(start).name} if start else {})


def _weakest_classes(metrics: dict[str, Any]) -> list[tuple[str, dict[str, Any], str]]:
    """Those with any wrong answer, from the lowest sensitivity: the name, the metrics and what it is taken for."""
    missed = {
        label: own for label, own in metrics.get("answers_per_class", {}).items() if own.get("sensitivity", 1) < 1
    }
    order = sorted(missed, key=lambda label: missed[label]["sensitivity"])[:_MOST_WEAK_CLASSES]
    return [(class_name(metrics, label), missed[label], mistakes(metrics, missed[label])) for label in order]


def _findings_by_auroc(metrics: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """From the lowest."""
    scored = [(label, own) for label, own in metrics.get("answers_per_class", {}).items() if "auroc" in own]
    return [(class_name(metrics, label), own) for label, own in sorted(scored, key=lambda one: one[1]["auroc"])]
