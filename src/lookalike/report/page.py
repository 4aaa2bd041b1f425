"""Write the results of an evaluation: a self-contained HTML report, the metrics, the predictions and the model card."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from lookalike.data.class_names import ClassNames
from lookalike.data.leaks import is_leak_warning, leak_warning
from lookalike.data.nouns import nouns_of
from lookalike.errors import LookalikeError, without_names
from lookalike.evaluation.examples import ClassExample, class_examples
from lookalike.evaluation.protocols import Attended, strongest_images
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.metrics.shift import shift_warnings
from lookalike.metrics.trivial import METRIC_TITLES, kind_of, trivial_results, useless_predictions
from lookalike.prediction.answer import Answer, rows_of, with_joined_lists
from lookalike.report.card import write_card
from lookalike.report.drawing import PlotLabels, publish, render, style, unpublish
from lookalike.report.masks import with_mask_section
from lookalike.report.methods import Methods, RunData
from lookalike.report.picture_file import refuse_among_images
from lookalike.report.plots import PLOT_NAMES, report_plots
from lookalike.report.prediction_tables import answer_tables, subgroup_remarks, subgroup_tables
from lookalike.report.summary import shown_name, summary_values
from lookalike.report.tables import (
    NO_GROUPS,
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
from lookalike.training.trainer import score_name

_MOST_FINDINGS = 3


def write_report(
    evaluation: Evaluation,
    attended: list[list[Attended]],
    of_classes: list[ClassExample],
    target: RunFolder,
    run_data: RunData,
    run_name: str,
) -> None:
    """Write report.html and its plots. `evaluation` must already be free of file names and group ids."""
    metrics, model = evaluation.metrics, evaluation.encoder.description
    with style():
        classes = [
            *evaluation.class_names,
            *set(evaluation.dataset.memberships()[1].tolist()) - set(evaluation.class_names),
            *(evaluation.answers.names if evaluation.answers else ()),
        ]
        labels = PlotLabels(class_name(metrics, label) for label in classes)

        def label_of(label: str, width: int) -> str:
            if caption := evaluation.dataset.kind.caption(label):
                return caption
            parts = [labels(class_name(metrics, part), width) for part in evaluation.dataset.kind.parts(label)]
            more = f" +{len(parts) - _MOST_FINDINGS}" if len(parts) > _MOST_FINDINGS else ""
            return "\n".join(parts[:_MOST_FINDINGS]) + more

        plots = report_plots(evaluation, attended, of_classes, label_of)
        for stale in set(PLOT_NAMES) - set(plots):
            unpublish(target.plots / stale)
        pictures = {name: publish(plot, target.plots / name) for name, plot in plots.items()}

    settings = _shown_settings(evaluation)
    scored_classes = evaluation.dataset.classes(OTHER if metrics["split"] == OTHER else None)
    files = {"metrics": target.metrics, "card": target.card, "predictions": target.predictions}
    text = render(
        "report.html",
        **summary_values(metrics),
        run_name=run_name,
        settings=settings,
        settings_text=tomli_w.dumps(settings) if run_data.splits else "",
        has_validation="val" in run_data.splits,
        data_sentences=run_data.sentences(metrics),
        class_names=[class_name(metrics, label) for label in scored_classes],
        class_noun=evaluation.dataset.kind.class_noun,
        class_count=len(scored_classes),
        warnings=[warning for warning in metrics["warnings"] if warning not in metrics["alarms"]],
        skipped=Counter(evaluation.skipped.values()),
        has_useless_answers=bool(useless_predictions(metrics)),
        leaks=leak_tables(metrics),
        model=model,
        trained_learners=len(evaluation.histories),
        validation_score=score_name(evaluation.histories[0][0].metrics) if evaluation.histories else "",
        searches_training=evaluation.searched is not evaluation.queries.model,
        files={name for name, file in (files | {"inspection": target.inspection}).items() if file.exists()},
        answers=answer_tables(metrics),
        subgroups=subgroup_tables(metrics),
        subgroup_remarks=subgroup_remarks(metrics),
        protocols=protocol_tables(metrics),
        classes=class_table(metrics) if "per_class" in metrics else None,
        subspaces=subspace_table(metrics),
        methods=Methods(evaluation, run_data),
        pictures=pictures,
        stand_ins=labels.stand_ins,
    )
    write_text(target.report, with_mask_section(text, target))


def _shown_settings(evaluation: Evaluation) -> dict[str, Any]:
    """Return the run's settings without local paths, which the backbones and `start_from` may hold."""
    settings = evaluation.config.table()
    settings["backbone"]["name"] = evaluation.encoder.description.architecture.name
    for learner in settings.get("learners", ()):
        learner["backbone"] = Path(learner["backbone"]).name
    return settings | ({"start_from": "an earlier model"} if evaluation.config.start_from else {})


def check_report_folder(out: Path | None, source: str, overwrite: bool) -> None:
    """Raise an error if writing a report to `out` could overwrite other files or put plots among the images."""
    if out is None:
        return
    target = RunFolder(out)
    if target.path.is_file() or target.marker.exists():
        raise LookalikeError(f"{out} is a {'file' if target.path.is_file() else 'run'}. Give -o a new folder.")
    refuse_among_images(out, source, "plots")
    if target.path.exists() and any(file.name != LOCK and not is_unfinished(file) for file in target.path.iterdir()):
        if not (target.metrics.exists() and "protocols" in read_json(target.metrics, "metrics")):
            raise LookalikeError(f"{out} already exists and holds files that are not a report. Choose another -o.")
        if not overwrite:
            raise LookalikeError(f"{out} already holds a report. Choose another -o, or pass --overwrite.")


def write_evaluation(evaluation: Evaluation, run: RunFolder, target: RunFolder, hide_names: bool, cache: Cache) -> None:
    """Write metrics.json, predictions.csv, the model card and the report to `target`, whose lock the caller holds.

    `hide_names` affects only predictions.csv and the run's name in the report. Nothing else here can hold a name.
    """
    metrics, encoder = evaluation.metrics, evaluation.encoder
    write_json(target.metrics, "metrics", metrics)
    whole = evaluation.with_leaks or evaluation
    if whole.answer:
        rows = _prediction_rows(whole, whole.answer, hide_names)
        if evaluation.with_leaks:
            leaked = ~np.isin(whole.rows, evaluation.rows) | (metrics["leaked_queries"] == len(rows))
            rows = [row | {"leaked": is_leaked} for row, is_leaked in zip(rows, leaked.tolist(), strict=True)]
        write_csv(target.predictions, rows)
    else:
        remove(target.predictions)
    run_data = RunData.of(run, evaluation.config, evaluation)
    evaluation = evaluation.for_results()
    network = evaluation.in_pytorch.network
    if run.untrained.exists() or run.history.exists():
        names = ClassNames(metrics["class_names"].items())
        write_card(run, evaluation.config, network, metrics, names, target.card, run_data)
    else:
        remove(target.card)
    attends = evaluation.histories or (metrics["split"] == OTHER and encoder.description.method != "untrained")
    attended = strongest_images(evaluation.in_pytorch, evaluation.images, evaluation.rows, cache) if attends else []
    of_classes = class_examples(evaluation, RunPredictor(run, encoder, cache.folder, reads_gallery=False))
    write_report(evaluation, attended, of_classes, target, run_data, "" if hide_names else shown_name(run))


def _prediction_rows(evaluation: Evaluation, answer: Answer, hide_names: bool) -> list[dict[str, Any]]:
    """Return the rows of predictions.csv: the columns of `predict`, with each image's label, group and subgroups."""
    cases = [evaluation.dataset.cases[row] for row in evaluation.rows]
    groups = np.unique(evaluation.queries.model.groups, return_inverse=True)[1] + 1
    # Where the evaluated data spell a class differently from the model, use the data's spelling, so that the predicted
    # and the true labels can be compared.
    spellings = dict(zip(answer.classes, evaluation.answers.names if evaluation.answers else (), strict=False))
    answer = replace(
        answer,
        classes=list(spellings.values()),
        predicted=[name and spellings.get(name, name) for name in answer.predicted],
        differential=[[spellings[name] for name in differential] for differential in answer.differential],
    )
    return [
        {
            "path": f"image {place + 1}" if hide_names else str(case.path),
            "group": f"group {groups[place]}" if hide_names and case.group else case.group,
            "label": case.label,
        }
        | with_joined_lists(row)
        | {f"by_{title}": members[place] for title, members in evaluation.subgroups.items()}
        for place, (case, row) in enumerate(zip(cases, rows_of(answer), strict=True))
    ]


def alarms_of(evaluation: Evaluation) -> list[str]:
    """Return the warnings to show before any metric: shifted data, results no better than a baseline, and leaks."""
    metrics = evaluation.metrics
    alarms = [*map(nouns_of(metrics).reword, shift_warnings(metrics.get("shift"))), *trivial_results(metrics)]
    if whole := evaluation.with_leaks:
        leaked = metrics["leaked_queries"]
        alarms.append(nouns_of(metrics).reword(leak_warning(leaked, len(whole.rows) - leaked, metrics["split"])))
    return alarms


def warnings_of(evaluation: Evaluation) -> list[str]:
    """Return the evaluation's warnings other than its alarms, without file names or group ids."""
    # If any scored image leaks, an alarm already says so.
    of_data = [text for text in evaluation.warnings if not (evaluation.with_leaks and is_leak_warning(text))]
    return list(dict.fromkeys([*_metric_warnings(evaluation), *map(without_names, of_data)]))


def _metric_warnings(evaluation: Evaluation) -> list[str]:
    metrics, protocols, warnings = evaluation.metrics, evaluation.metrics["protocols"], []
    if evaluation.config.data.synthetic and metrics["split"] != OTHER:
        warnings.append(SYNTHETIC)
    if metrics["split"] == "folds":
        warnings.append(
            "There were too few labels for a split into training and test images. Each image was scored by one of "
            f"{metrics['folds']} cross-validation models that was not trained on it. The pictures show the final "
            "model, which has learned from all labelled images."
        )
    if metrics["split"] == "val" and evaluation.histories:
        warnings.append(
            "The validation images were used to choose this model, so these metrics are a little optimistic. "
            "Report the metrics of the test split."
        )
    untrained = protocols["against_each_other"].get("untrained")
    is_trained = evaluation.encoder.description.method != "untrained"
    name = kind_of(metrics).search_metric
    if untrained and is_trained and metrics["intervals"][name][1] < untrained[name]:
        warnings.append(
            f"Training may have made the search worse: the untrained backbone's {METRIC_TITLES[name]} lies above "
            "this model's whole 95% interval."
        )
    if "recall_at_1" in metrics and not metrics["has_groups"]:
        warnings.append(NO_GROUPS)
    return list(map(nouns_of(metrics).reword, warnings))
