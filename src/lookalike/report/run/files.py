"""The files of an evaluation, in the run's folder or in one of their own."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.data.class_names import ClassNames
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.evaluation.attending import strongest_images
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.gallery.answer import Answer, rows_of
from lookalike.report.picture_file import refuse_among_images
from lookalike.report.run.card import write_card
from lookalike.storage.atomic import is_unfinished, remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import LOCK, RunFolder
from lookalike.storage.spreadsheet import write_csv
from lookalike.storage.versions import read_json, write_json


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
    from lookalike.report.run.page import write_report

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
