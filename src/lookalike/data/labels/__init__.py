"""The kinds of label that a case can have: a class, several findings, a grade or a number."""

from lookalike.data.labels.classes import Classes
from lookalike.data.labels.findings import Findings
from lookalike.data.labels.grades import Grades
from lookalike.data.labels.kind import KINDS, UNKNOWN, LabelKind, Labels, read_kind
from lookalike.data.labels.numbers import Numbers

__all__ = ["KINDS", "UNKNOWN", "Classes", "Findings", "Grades", "LabelKind", "Labels", "Numbers", "read_kind"]
