"""The kinds of label that a case can have: a class, several findings, or a grade. Each is a `LabelKind`."""

from lookalike.data.labels.classes import Classes
from lookalike.data.labels.findings import Findings
from lookalike.data.labels.grades import Grades
from lookalike.data.labels.kind import KINDS, UNKNOWN, LabelKind, Labels, read_kind

__all__ = ["KINDS", "UNKNOWN", "Classes", "Findings", "Grades", "LabelKind", "Labels", "read_kind"]
