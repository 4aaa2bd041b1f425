"""Settling the kind of a data set's labels once they are read, and what to say of them."""

from collections import Counter
from dataclasses import replace

from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import findings_in, folded
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, some_of

# With more, the numbers are probably ids.
_MOST_GRADES_TO_SUGGEST = 11


def order_as_grades(dataset: Dataset, settings: DataSettings) -> None:
    if not settings.grades:
        return
    if dataset.kind.findings:
        raise LookalikeError(f"--grades orders one class for each image, but {settings.source} has several findings.")
    as_the_models(dataset, LabelKind(grades=settings.grades), [])


def as_the_models(dataset: Dataset, kind: LabelKind, classes: list[str]) -> None:
    """Other data take the kind of label that a model learned. A finding for which they have no column is unknown."""
    labels = {sample.label for sample in dataset.samples}
    if kind.grades:
        texts = kind.as_grades(labels)
    elif kind.findings:
        spellings = {folded(name): name for name in classes}
        texts = {label: kind.respelt(label, lambda name: spellings.get(folded(name), name)) for label in labels}
        unspoken = [
            name
            for name in classes
            if dataset.finding_columns and folded(name) not in map(folded, dataset.finding_columns)
        ]
        texts = {label: kind.with_unknown(text, unspoken) for label, text in texts.items()}
    else:
        return
    dataset.samples, dataset.kind = [replace(one, label=texts[one.label]) for one in dataset.samples], kind


def as_one_finding(dataset: Dataset, finding: str, without: str) -> None:
    """Two classes: the images with this finding, and those `without`. Where it is unknown there is no label."""

    def class_of(label: str) -> str:
        present, unknown = (list(map(folded, own)) for own in findings_in(label))
        return finding if folded(finding) in present else without if label and folded(finding) not in unknown else ""

    dataset.samples, dataset.kind = [replace(one, label=class_of(one.label)) for one in dataset.samples], LabelKind()


def suggest_grades(dataset: Dataset) -> None:
    classes = dataset.classes()
    numbers = list(map(str, range(len(classes))))
    if dataset.kind == LabelKind() and 2 < len(classes) <= _MOST_GRADES_TO_SUGGEST and set(classes) == set(numbers):
        note(f"The classes are the numbers 0 to {numbers[-1]}. If they are ordered, pass --grades {','.join(numbers)}.")


def check_findings(dataset: Dataset, source: str) -> None:
    """A finding is learned from images with it and images without."""
    counts, unknown = Counter[str](), Counter[str]()
    for label, count in Counter(sample.label for sample in dataset.samples).items():
        for tally, names in zip((counts, unknown), findings_in(label), strict=True):
            tally.update(dict.fromkeys(names, count))
    never_absent = sorted(name for name, count in counts.items() if count + unknown[name] == len(dataset))
    if not counts or len(never_absent) == len(counts) or any(unknown[name] for name in never_absent):
        raise LookalikeError(
            f"A finding is learned from images with it and images without, but {source} has none "
            f"{f'without {some_of(never_absent)}' if counts else 'with a finding'}. "
            "If a blank cell means that a finding is absent, pass --blank absent. Or leave its column out of --label."
        )
    if unknown:
        note(
            f"{unknown.total():,} findings are uncertain or blank, and enter no loss and no metric. "
            "To count them, pass --uncertain or --blank."
        )
