"""Every finding of an inspection, with its files and its remedy."""

from dataclasses import dataclass

from lookalike.data.checks.inspection import Inspection
from lookalike.data.checks.leaks import leaking_duplicates, leaking_groups
from lookalike.data.dataset import differing, duplicate_sets, rows_by
from lookalike.data.splits import unscored_classes

_NEW_SPLIT = (
    "Pass --split none for a split that keeps them together. If you keep your split, the headline figures leave out "
    "the leaked images, and `with_leaks` has the figures of the whole split."
)
_MOVE = "move them out of the data, or list only the images in a table."
_SUSPECTS = {
    "blank": (
        "Images of one tone",
        "If they are empty, take them out. If DICOM files lose their content, pass --window CENTRE,WIDTH.",
    ),
    "mask": ("Images that look like masks", f"If they are masks, {_MOVE}"),
    "capture": ("Derived captures", f"If they are dose reports or saved screens, {_MOVE}"),
    "case": (
        "Cases with gaps, uneven spacing or no resolution",
        "They are read as they are. Export a series with gaps again. A slide's resolution belongs in its file.",
    ),
}
"""The title and the remedy of each of `Inspection.suspects`."""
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
    classes = {label: members[places] for label, places in rows_by(labels)}
    conflicts, leaks = differing(dataset, sets, "label"), leaking_duplicates(dataset)
    listed = {rows[0] for rows in conflicts + leaks}
    found = [
        Problem(
            "Duplicates with different labels",
            "Look at the images side by side. If they show the same picture, correct the wrong label.",
            conflicts,
        ),
        Problem("Duplicates across splits", _NEW_SPLIT, leaks),
        Problem("Groups across splits", _NEW_SPLIT, leaking_groups(dataset)),
        Problem(
            "Other duplicates",
            "Nothing is needed, since each set counts as one group and stays in one split.",
            [rows for rows in sets if rows[0] not in listed],
        ),
        Problem(
            "Classes too small to evaluate",
            "Add cases, or give them the label of a related class. Six groups are enough.",
            [classes[label].tolist() for label in unscored_classes(dataset)],
        ),
        *(Problem(*_SUSPECTS[kind], [[row] for row in rows]) for kind, rows in inspection.suspects.items()),
    ]
    return [problem for problem in found if problem.sets]
