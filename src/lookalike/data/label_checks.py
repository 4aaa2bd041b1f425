"""Converting the labels of a data set once they are read, and advice about them."""

from dataclasses import replace

from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.data.labels import Grades, LabelKind
from lookalike.data.settings import DataSettings


def order_as_grades(dataset: Dataset, settings: DataSettings) -> None:
    if settings.grades:
        dataset.kind.check_can_be_ordered(settings.source)
        as_the_models(dataset, Grades(settings.grades), [])


def as_the_models(dataset: Dataset, kind: LabelKind, classes: list[str]) -> None:
    """Convert the labels of other data for a model that learned this kind of label and these classes."""
    _relabel(dataset, *kind.adopt(_distinct_labels(dataset), dataset.kind, classes, dataset.finding_columns))


def label_for_segmenter(dataset: Dataset, kind: LabelKind, background: str | None) -> None:
    """Convert the labels for the segmenter of a model that learned this kind of label."""
    if background:
        _relabel(dataset, *kind.for_segmenter(_distinct_labels(dataset), dataset.kind, background))


def suggest_grades(dataset: Dataset) -> None:
    """Tell the user if the labels look like another kind than the one that they were read as."""
    for sentence in dataset.kind.advice(_distinct_labels(dataset)):
        note(sentence)


def _distinct_labels(dataset: Dataset) -> set[str]:
    return {case.label for case in dataset.cases}


def _relabel(dataset: Dataset, kind: LabelKind, texts: dict[str, str]) -> None:
    dataset.kind = kind
    if texts:
        dataset.cases = [replace(case, label=texts.get(case.label, case.label)) for case in dataset.cases]
