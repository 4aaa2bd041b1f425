"""What kind of label there is: one class, several findings, or a grade. All else asks here how alike two cases are."""

from lookalike.data.labels.kind import LabelKind
from lookalike.data.labels.numbered import UNKNOWN, Labels, questions

__all__ = ["UNKNOWN", "LabelKind", "Labels", "questions"]
