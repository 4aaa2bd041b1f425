"""The report: one HTML file that needs no other."""

from collections import Counter
from typing import Any

import tomli_w

from lookalike.evaluation.attending import Attended
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.metrics.trivial import main_protocol, useless_predictions
from lookalike.report.drawing import publish, style, unpublish
from lookalike.report.masks.page import with_mask_section
from lookalike.report.plot_labels import PlotLabels
from lookalike.report.rendering import render
from lookalike.report.run.answer_tables import answer_tables, mistakes
from lookalike.report.run.methods import Methods
from lookalike.report.run.plots import PLOT_NAMES, report_plots
from lookalike.report.run.subgroup_tables import subgroup_remarks, subgroup_tables
from lookalike.report.tables import (
    SPLIT_NAMES,
    class_name,
    class_table,
    leak_tables,
    protocol_tables,
    subspace_table,
)
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import RunFolder

_MOST_WEAK_CLASSES, _MOST_FINDINGS = 7, 3


def write_report(
    evaluation: Evaluation,
    attended: list[list[Attended]],
    target: RunFolder,
    run_counts: Counter[str],
) -> None:
    """`evaluation` holds no names. `run_counts` are the images of each of the run's own splits."""
    metrics, model = evaluation.metrics, evaluation.encoder.description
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

    settings = _shown_settings(evaluation)
    files = {"metrics": target.metrics, "card": target.card, "predictions": target.predictions}
    text = render(
        "report.html",
        metrics=metrics,
        is_other=metrics["split"] == OTHER,
        split=SPLIT_NAMES[metrics["split"]],
        settings=settings,
        settings_text=tomli_w.dumps(settings) if run_counts else "",
        counts=run_counts,
        queries=len(evaluation.rows),
        class_count=len(evaluation.dataset.classes(OTHER if metrics["split"] == OTHER else None)),
        kind=evaluation.dataset.kind,
        ranked=_findings_by_auroc(metrics),
        warnings=[warning for warning in metrics["warnings"] if warning not in metrics["alarms"]],
        skipped=Counter(evaluation.skipped.values()),
        protocol=main_protocol(metrics),
        has_useless_answers=bool(useless_predictions(metrics)),
        leaks=leak_tables(metrics),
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


def _shown_settings(evaluation: Evaluation) -> dict[str, Any]:
    """The backbone and the model to start from may be given as paths, which a report never shows."""
    settings = evaluation.config.table()
    settings["backbone"]["name"] = evaluation.encoder.description.architecture.name
    return settings | ({"start_from": "an earlier model"} if evaluation.config.start_from else {})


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
