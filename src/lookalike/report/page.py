"""A run's report: one HTML file that needs no other, and the files beside it."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from lookalike.data.class_names import ClassNames
from lookalike.data.leaks import leak_warning
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, without_names
from lookalike.evaluation.protocols import Attended, strongest_images
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.metrics.trivial import METRIC_TITLES, kind_of, main_protocol, trivial_results, useless_predictions
from lookalike.prediction.answer import Answer, rows_of
from lookalike.report.card import write_card
from lookalike.report.drawing import PlotLabels, publish, render, style, unpublish
from lookalike.report.masks import with_mask_section
from lookalike.report.methods import Methods
from lookalike.report.picture_file import refuse_among_images
from lookalike.report.plots import PLOT_NAMES, report_plots
from lookalike.report.prediction_tables import answer_tables, mistakes, subgroup_remarks, subgroup_tables
from lookalike.report.tables import (
    NO_GROUPS,
    SPLIT_NAMES,
    SYNTHETIC,
    class_name,
    class_table,
    leak_tables,
    protocol_tables,
    subspace_table,
)
from lookalike.storage.atomic import is_unfinished, remove, write_text
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import LOCK, RunFolder
from lookalike.storage.spreadsheet import write_csv
from lookalike.storage.versions import read_json, write_json

# --- The report: one HTML file that needs no other.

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


# --- The files of an evaluation, in the run's folder or in one of their own.


def check_report_folder(out: Path | None, source: str, overwrite: bool) -> None:
    if out is None:
        return
    target = RunFolder(out)
    if target.path.is_file() or target.marker.exists():
        raise LookalikeError(f"{out} is a {'file' if target.path.is_file() else 'run'}. Give -o a new folder.")
    refuse_among_images(out, source, "plots")
    if target.path.exists() and any(one.name != LOCK and not is_unfinished(one) for one in target.path.iterdir()):
        if not (target.metrics.exists() and "protocols" in read_json(target.metrics, "metrics")):
            raise LookalikeError(f"{out} already exists and holds files that are not a report. Choose another -o.")
        if not overwrite:
            raise LookalikeError(f"{out} already holds a report. Choose another -o, or pass --overwrite.")


def write_evaluation(evaluation: Evaluation, run: RunFolder, target: RunFolder, hide_names: bool, cache: Cache) -> None:
    """The caller holds the target's lock. `hide_names` is for predictions.csv, the only file that can hold names."""
    # Matplotlib is slow to import.
    pass

    metrics, encoder = evaluation.metrics, evaluation.encoder
    write_json(target.metrics, "metrics", metrics)
    whole = evaluation.with_leaks or evaluation
    if whole.answer:
        rows = _predictions(whole, whole.answer, hide_names)
        if evaluation.with_leaks:
            leaked = ~np.isin(whole.rows, evaluation.rows) | (metrics["leaked_queries"] == len(rows))
            rows = [row | {"leaked": own} for row, own in zip(rows, leaked.tolist(), strict=True)]
        write_csv(target.predictions, rows)
    else:
        remove(target.predictions)
    evaluation = evaluation.for_results()
    if run.untrained.exists() or run.history.exists():
        names = ClassNames(metrics["class_names"].items())
        write_card(run, evaluation.config, encoder.network, metrics, names, target.card)
    else:
        remove(target.card)
    attends = evaluation.history or (metrics["split"] == OTHER and encoder.description.method != "untrained")
    attended = strongest_images(encoder, evaluation.images, evaluation.rows, cache) if attends else []
    counts = Counter(one.split for one in read_split(run.split).cases) if run.split.exists() else Counter()
    write_report(evaluation, attended, target, counts)


def _predictions(evaluation: Evaluation, answer: Answer, hide_names: bool) -> list[dict[str, Any]]:
    """The columns of `predict`, with each image's truth, group and subgroups."""
    cases = [evaluation.dataset.cases[row] for row in evaluation.rows]
    groups = np.unique(evaluation.queries.model.groups, return_inverse=True)[1] + 1
    # A class that the data spell differently takes their spelling, so that the columns can be compared.
    spellings = dict(zip(answer.classes, evaluation.answers.names if evaluation.answers else (), strict=False))
    answer = replace(
        answer,
        classes=list(spellings.values()),
        predicted=[name and spellings.get(name, name) for name in answer.predicted],
        differential=[[spellings[name] for name in own] for own in answer.differential],
    )
    return [
        {
            "path": f"image {place + 1}" if hide_names else str(case.path),
            "group": f"group {groups[place]}" if hide_names and case.group else case.group,
            "label": case.label,
        }
        | row
        | {"differential": "|".join(row["differential"])}
        | {f"by_{title}": members[place] for title, members in evaluation.subgroups.items()}
        for place, (case, row) in enumerate(zip(cases, rows_of(answer), strict=True))
    ]


# --- What must be said wherever a run's metrics are shown.


def alarms_of(evaluation: Evaluation) -> list[str]:
    """What comes before any figure: results that are no better than a trivial baseline, and leaked images."""
    metrics, alarms = evaluation.metrics, trivial_results(evaluation.metrics)
    if whole := evaluation.with_leaks:
        leaked = metrics["leaked_queries"]
        alarms.append(leak_warning(leaked, len(whole.rows) - leaked, metrics["split"]))
    return alarms


def warnings_of(evaluation: Evaluation) -> list[str]:
    """The other warnings, without names."""
    return list(dict.fromkeys([*_of_the_metrics(evaluation), *map(without_names, evaluation.warnings)]))


def _of_the_metrics(evaluation: Evaluation) -> list[str]:
    metrics, protocols, found = evaluation.metrics, evaluation.metrics["protocols"], []
    if evaluation.config.data.synthetic and metrics["split"] != OTHER:
        found.append(SYNTHETIC)
    if metrics["split"] == "folds":
        found.append(
            f"The labels were too few for a split. Each image was scored by one of {metrics['folds']} models that had "
            "not learned it. The final model, which the pictures show, has learned them all."
        )
    if metrics["split"] == "val" and evaluation.history:
        found.append(
            "The validation images chose this model, so these metrics are a little optimistic. "
            "Report those of the test split."
        )
    untrained = protocols["against_each_other"].get("untrained")
    is_trained = evaluation.encoder.description.method != "untrained"
    name = kind_of(metrics).search_metric
    if untrained and is_trained and metrics["intervals"][name][1] < untrained[name]:
        found.append(f"The untrained backbone's {METRIC_TITLES[name]} lies above this model's whole interval.")
    if "recall_at_1" in metrics and not metrics["has_groups"]:
        found.append(NO_GROUPS)
    return found
