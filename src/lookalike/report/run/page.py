"""The report: one HTML file that needs no other."""

from collections import Counter
from pathlib import Path
from typing import Any

import tomli_w
from matplotlib.figure import Figure

from lookalike.data.settings import PATH_SETTINGS
from lookalike.evaluation.findings import OTHER, Findings
from lookalike.explain.attending import Attended
from lookalike.metrics.answers import NO_ANSWER
from lookalike.report.drawing import publish, style
from lookalike.report.masks.page import with_mask_section
from lookalike.report.plot_labels import PlotLabels
from lookalike.report.rendering import render
from lookalike.report.run import answer_plots, embedding_plots, overview, training_plots
from lookalike.report.run.answer_tables import answer_tables, mistakes
from lookalike.report.run.cautions import warnings_of
from lookalike.report.run.channel_plot import channel_plot
from lookalike.report.run.examples import LabelOf, attention_plot, choose_queries, neighbours_plot, random_queries
from lookalike.report.run.methods import Methods
from lookalike.report.run.subgroup_tables import subgroup_remarks, subgroup_tables
from lookalike.report.tables import NOUNS, SPLIT_NAMES, class_name, class_table, protocol_tables, subspace_table
from lookalike.storage.atomic import remove, write_text
from lookalike.storage.run_folder import RunFolder

_PLOTS = (
    *("mistakes", "roc", "reliability", "answered", "confusion", "tsne", "spectrum", "map", "clusters"),
    *("neighbours", "successes", "failures", "attention", "channels", "training", "subspaces"),
)
_MOST_WEAK_CLASSES, _MOST_FINDINGS = 7, 3


def write_report(
    findings: Findings,
    attended: list[list[Attended]],
    target: RunFolder,
    source: str,
    run_counts: Counter[str],
    hide_names: bool,
) -> None:
    """`source` is that of the scored data, and `run_counts` are the images of each of the run's own splits."""
    metrics, model = findings.metrics, findings.encoder.network.description
    with style():
        classes = [
            *findings.class_names,
            *set(findings.dataset.memberships()[1].tolist()) - set(findings.class_names),
            *(findings.answers.names if findings.answers else ()),
        ]
        labels = PlotLabels(class_name(metrics, label) for label in classes)

        def label_of(label: str, width: int) -> str:
            parts = [labels(class_name(metrics, part), width) for part in findings.dataset.kind.parts(label)]
            return "\n".join(parts[:_MOST_FINDINGS]) + f" +{len(parts) - _MOST_FINDINGS}" * (
                len(parts) > _MOST_FINDINGS
            )

        plots = _plots(findings, attended, label_of)
        for stale in set(_PLOTS) - set(plots):
            for suffix in ("png", "pdf"):
                remove(target.plots / f"{stale}.{suffix}")
        pictures = {name: publish(plot, target.plots / name) for name, plot in plots.items()}

    settings = _shown_settings(findings, hide_names)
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
        queries=len(findings.rows),
        class_count=len(findings.dataset.classes(OTHER if metrics["split"] == OTHER else None)),
        kind=findings.dataset.kind.name,
        noun=NOUNS[findings.dataset.kind.name],
        ranked=_findings_by_auroc(metrics),
        warnings=warnings_of(findings, with_names=not hide_names),
        skipped={} if hide_names else {Path(path).name: reason for path, reason in findings.skipped.items()},
        model=model,
        searches_training=findings.searched is not findings.queries.model,
        weakest=_weakest_classes(metrics),
        files={name for name, file in (files | {"inspection": target.inspection}).items() if file.exists()},
        answers=answer_tables(metrics),
        subgroups=subgroup_tables(metrics),
        subgroup_remarks=subgroup_remarks(metrics),
        protocols=protocol_tables(metrics),
        classes=class_table(metrics) if "per_class" in metrics else None,
        subspaces=subspace_table(metrics),
        methods=Methods(findings, run_counts),
        pictures=pictures,
        stand_ins=labels.stand_ins,
    )
    write_text(target.report, with_mask_section(text, target))


def _shown_settings(findings: Findings, hide_names: bool) -> dict[str, Any]:
    """A report gets passed on, so it names the data but not where they lie."""
    settings, start = findings.config.table(), findings.config.start_from
    settings["data"] |= {key: Path(settings["data"][key]).name for key in PATH_SETTINGS if key in settings["data"]}
    settings["backbone"]["name"] = findings.encoder.network.description.architecture.name
    if hide_names:
        settings["data"] |= {key: "these data" for key in PATH_SETTINGS if key in settings["data"]}
        settings["data"] |= {"hide_names": True} | (
            {"group_pattern": "hidden"} if findings.config.data.group_pattern else {}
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


def _plots(findings: Findings, attended: list[list[Attended]], label_of: LabelOf) -> dict[str, Figure]:
    plots, retrieval, is_own = {}, findings.retrieval, findings.metrics["split"] != OTHER
    if answers := findings.answers:
        names = [*(label_of(label, 22) for label in answers.names), "no answer"]
        said = (answers.predicted == NO_ANSWER) * len(names) + answers.predicted
        if answers.names_one_class:
            plots["mistakes"] = embedding_plots.confusion_matrix(answers.labels, said, names, "The model's answer")
        if known := answers[answers.is_known]:
            plots |= {"roc": answer_plots.roc_curves(known, label_of)} if known.rankings else {}
            plots["reliability"] = answer_plots.reliability_diagram(known)
            plots |= {"answered": answer_plots.accuracy_by_share_answered(known)} if answers.names_one_class else {}
    if findings.history and is_own:
        fell_back = findings.encoder.network.description.method == "untrained"
        plots["training"] = training_plots.training_curves(findings.history, marks_kept=not fell_back)
        if len(findings.encoder.network.trainable.sizes) > 1:
            plots["subspaces"] = training_plots.subspace_sizes(findings.history)
    if attended:
        plots["attention"] = attention_plot(findings, attended, label_of)
        if channels := channel_plot(findings):
            plots["channels"] = channels
    if is_own and not (findings.history and retrieval):
        clusters = overview.clusters_of(findings)
        plots["map"] = overview.picture_map(findings, clusters)
        plots["clusters"] = overview.cluster_sheets(findings, clusters)
    if retrieval is None:
        return plots | {"neighbours": neighbours_plot(findings, random_queries(findings), label_of)}
    truths, nearest = findings.queries.model.labels[retrieval.scored], retrieval.answers[retrieval.scored]
    names = [label_of(label, 22) for label in findings.class_names]
    if not findings.dataset.kind.findings:
        plots["confusion"] = embedding_plots.confusion_matrix(truths, nearest, names, "Class of the nearest image")
    if "spectral_decay" in findings.metrics:
        plots |= {
            "tsne": embedding_plots.tsne_map(findings, names),
            "spectrum": embedding_plots.singular_values(findings),
        }
    for name, right in (("successes", True), ("failures", False)):
        if len(queries := choose_queries(findings, retrieval, right)):
            plots[name] = neighbours_plot(findings, queries, label_of)
    return plots
