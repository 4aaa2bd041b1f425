"""A run's cases with their current labels, as a table to train on."""

from dataclasses import dataclass, replace
from typing import Any

from lookalike.data.cases.joining import SERIES
from lookalike.data.cases.stack import as_stack
from lookalike.data.split_file import read_split
from lookalike.data.tables.cells import column_key
from lookalike.data.tables.ids import spelling_key
from lookalike.gallery.case import Case
from lookalike.gallery.edited import EditedGallery
from lookalike.models.network import Description
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import csv_text

# A table's reader gives these a meaning.
_OWN_COLUMNS = ("path", "label", "group", "split", "case", SERIES, "edited", "columns")


@dataclass(frozen=True)
class LabelTable:
    rows: list[dict[str, Any]]
    """One for each file."""
    flags: list[str]
    """What `run` needs for its labels, cases, columns and split."""
    strays: int
    """How many edited pictures the run no longer has."""

    @property
    def text(self) -> str:
        return csv_text(self.rows, ["path", "label"], is_input=True)


def label_table(run: RunFolder, gallery: EditedGallery, model: Description) -> LabelTable:
    """The held-out images are in it too, since a gallery has only the training split."""
    cases, edits, samples = {case.path: case for case in gallery.cases()}, gallery.log.labels(), read_split(run.split)
    for one in samples.samples:
        if one.split in ("val", "test") and str(one.path) not in cases:
            held_out = Case(str(one.path), one.label, one.group, one.digest, images=one.images)
            cases[held_out.path] = replace(held_out, label=edits.get(one.digest, one.label))
    has_groups, has_cases = (any(getattr(case, name) for case in cases.values()) for name in ("group", "images"))
    kept = {name: f"kept_{name}" if column_key(name) in _OWN_COLUMNS else name for name in gallery.kept_columns()}
    is_by_column = has_cases and (model.cases.by or "").casefold() != SERIES
    spellings = {spelling_key(name): name for name in model.classes}

    def in_one_spelling(label: str) -> str:
        return model.label_kind.respelt(label, lambda name: spellings.setdefault(spelling_key(name), name))

    rows = [
        {"path": str(file), "label": in_one_spelling(case.label)}
        | ({"group": case.group} if has_groups else {})
        | ({"case": number} if is_by_column else {})
        | {"edited": case.picture in edits}
        | {title: case.columns.get(name, "") for name, title in kept.items()}
        for number, (_, case) in enumerate(sorted(cases.items()), 1)
        for file in as_stack(case.item).members
    ]
    flags = {
        "--label-separator": "|" * model.label_kind.findings,
        "--grades": ",".join(model.label_kind.grades),
        "--case": ("case" if is_by_column else SERIES) * has_cases,
        "--keep-columns": ",".join(kept.values()),
        "--split-from": str(run.path) * any(one.split in ("val", "test") for one in samples.samples),
    }
    strays = len(edits.keys() - {case.picture for case in cases.values()})
    return LabelTable(rows, [word for pair in flags.items() if pair[1] for word in pair], strays)
