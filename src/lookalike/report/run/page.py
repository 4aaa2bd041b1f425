"""The report: one HTML file that needs no other."""

from collections import Counter
from pathlib import Path

import tomli_w
from matplotlib.figure import Figure

from lookalike.data.settings import PATH_SETTINGS
from lookalike.errors import without_names
from lookalike.evaluation.findings import Findings
from lookalike.explain.attending import Attended
from lookalike.report.drawing import publish, style
from lookalike.report.masks.page import with_mask_section
from lookalike.report.rendering import render
from lookalike.report.run import embedding_plots, overview, training_plots
from lookalike.report.run.examples import attention_plot, choose_queries, neighbours_plot, random_queries
from lookalike.report.tables import SPLIT_NAMES, class_table, protocol_tables, subspace_table
from lookalike.storage.atomic import remove, write_text
from lookalike.storage.run_folder import RunFolder


def write_report(findings: Findings, attended: list[list[Attended]], run: RunFolder) -> None:
    with style():
        plots = _plots(findings, attended)
        for stale in {"successes", "failures"} - set(plots):
            for suffix in ("png", "pdf"):
                remove(run.plots / f"{stale}.{suffix}")
        pictures = {name: publish(plot, run.plots / name) for name, plot in plots.items()}

    metrics, config = findings.metrics, findings.config
    # A report gets passed on, so it names the data but not where they lie.
    settings = config.table()
    settings["data"] |= {key: Path(settings["data"][key]).name for key in PATH_SETTINGS if key in settings["data"]}
    settings["backbone"]["name"] = findings.encoder.network.description.architecture.name
    if config.start_from:
        settings["start_from"] = Path(config.start_from).name
    warnings, skipped = findings.warnings, {Path(path).name: reason for path, reason in findings.skipped.items()}
    if run.hides_names:
        warnings, skipped = list(dict.fromkeys(map(without_names, warnings))), {}
        settings["data"] |= {key: "these data" for key in PATH_SETTINGS if key in settings["data"]}
        settings["data"]["hide_names"] = True
    text = render(
        "report.html",
        metrics=metrics,
        systems=metrics["protocols"]["against_each_other"],
        split=SPLIT_NAMES[metrics["split"]],
        settings=settings,
        settings_text=tomli_w.dumps(settings),
        counts=Counter(sample.split for sample in findings.dataset.samples),
        class_count=len(findings.dataset.classes()),
        has_groups=findings.dataset.has_groups,
        warnings=warnings,
        skipped=skipped,
        model=findings.encoder.network.description,
        has_inspection=run.inspection.exists(),
        protocols=protocol_tables(metrics),
        classes=class_table(metrics) if "per_class" in metrics else None,
        subspaces=subspace_table(metrics),
        pictures=pictures,
    )
    write_text(run.report, with_mask_section(text, run))


def _plots(findings: Findings, attended: list[list[Attended]]) -> dict[str, Figure]:
    plots = {}
    if findings.history:
        plots["training"] = training_plots.training_curves(findings.history)
        if len(findings.encoder.network.trainable.sizes) > 1:
            plots["subspaces"] = training_plots.subspace_sizes(findings.history)
    if attended:
        plots["attention"] = attention_plot(findings, attended)
    if not (findings.history and findings.retrieval):
        clusters = overview.clusters_of(findings)
        plots |= {
            "map": overview.picture_map(findings, clusters),
            "clusters": overview.cluster_sheets(findings, clusters),
        }
    if findings.retrieval is None:
        return plots | {"neighbours": neighbours_plot(findings, random_queries(findings))}
    plots["confusion"] = embedding_plots.confusion_matrix(findings, findings.retrieval)
    plots |= {"tsne": embedding_plots.tsne_map(findings), "spectrum": embedding_plots.singular_values(findings)}
    for name, right in (("successes", True), ("failures", False)):
        if len(queries := choose_queries(findings, findings.retrieval, right)):
            plots[name] = neighbours_plot(findings, queries)
    return plots
