"""Every finding of an inspection, with its files and its remedy."""

from dataclasses import dataclass

from lookalike.data.checks.duplicates import differing, duplicate_sets
from lookalike.data.checks.inspection import Inspection
from lookalike.data.checks.leaks import leaking_duplicates, leaking_groups
from lookalike.data.dataset import rows_by
from lookalike.data.splits import unscored_classes

_NEW_SPLIT = "Pass --split none for a split that keeps them together. Or keep yours, and report `without_leaks`."
_MOVE = "move them out of the data, or list only the images in a table."
_REMEDIES = {
    "Duplicates with different labels": "Correct the label, or take the wrong copy out of your data.",
    "Duplicates across splits": _NEW_SPLIT,
    "Groups across splits": _NEW_SPLIT,
    "Other duplicates": "Nothing is needed, since they count as one group. To count each once, take the copies out.",
    "Classes too small to evaluate": "Add cases, or give them the label of a related class. Six groups are enough.",
    "blank": "If they are empty, take them out. If DICOM files lose their content, pass --window CENTRE,WIDTH.",
    "mask": f"If they are masks, {_MOVE}",
    "capture": f"If they are dose reports or saved screens, {_MOVE}",
    "case": "They are read as they are. Export a series with gaps again. A slide's resolution belongs in its file.",
}
_SUSPECTS = {
    "blank": "Images of one tone",
    "mask": "Images that look like masks",
    "capture": "Derived captures",
    "case": "Cases with gaps, uneven spacing or no resolution",
}
UNREADABLE = "Unreadable or missing"
UNREADABLE_REMEDY = "Restore or export them again. If they lie in another folder, name it with --images."


@dataclass(frozen=True)
class Problem:
    kind: str
    remedy: str
    sets: list[list[int]]
    """The data set's rows that each finding of this kind concerns."""


def problems_of(inspection: Inspection) -> list[Problem]:
    """Those of the images that could be read."""
    dataset, sets = inspection.dataset, duplicate_sets(inspection.dataset)
    members, labels = dataset.memberships()
    classes = {label: members[places].tolist() for label, places in rows_by(labels)}
    conflicts, leaks = differing(dataset, sets, "label"), leaking_duplicates(dataset)
    listed = {rows[0] for rows in conflicts + leaks}
    found = {
        "Duplicates with different labels": conflicts,
        "Duplicates across splits": leaks,
        "Groups across splits": leaking_groups(dataset),
        "Other duplicates": [rows for rows in sets if rows[0] not in listed],
        "Classes too small to evaluate": [classes[label] for label in unscored_classes(dataset)],
    } | {kind: [[row] for row in rows] for kind, rows in inspection.suspects.items()}
    return [Problem(_SUSPECTS.get(kind, kind), _REMEDIES[kind], own) for kind, own in found.items() if own]
