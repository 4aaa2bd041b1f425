"""The interface of a kind of label, and the labels of some cases as numbers.

Other code calls these methods and never asks which kind it has. The defaults here are right for any kind that gives
each case exactly one label, so a new kind overrides only what differs. It is registered with `register_kind`.
"""

# The checks that most kinds pass are empty methods, and not abstract ones.
# ruff: noqa: B027

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from pydantic_core import core_schema
from scipy.special import softmax

from lookalike.data.labels.reporting import Baseline, Wording
from lookalike.data.labels.text import means_absence
from lookalike.errors import LookalikeError, Message, some_of

UNKNOWN = -1
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
WITHOUT = "no "
"""Before a finding's name, this makes the name of the class of the images that lack the finding."""

FindFrames = Callable[[np.ndarray], np.ndarray]
"""From each frame's probability (N,) of one class to the rows of the frames that show the class."""


@dataclass(frozen=True)
class Labels:
    """The labels of N cases as numbers."""

    numbers: np.ndarray
    """(N,) the class of each case. Batches, folds and per-class metrics go by it."""
    names: list[str]
    """The class names by number. A model's classes come first."""
    kind: "LabelKind"
    values: np.ndarray
    """(N, ...) each whole label, in the form from which the kind computes relevance and targets."""

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, numbers=self.numbers[rows], values=self.values[rows])

    def matches(self, other: Self) -> np.ndarray:
        """(N, M) whether one case is a right neighbour for the other."""
        return self.kind.matches(self, other)

    def relevance(self, other: Self) -> np.ndarray:
        """(N, M) how alike two cases should be, from 0 to 1. It is NaN where the labels cannot tell."""
        return self.kind.relevance(self, other)

    def have(self, number: int) -> np.ndarray:
        """(N,) whether each case has the class of this number."""
        return self.kind.have(self, number)

    def truths(self, class_count: int) -> np.ndarray:
        """What a model with this many classes should predict, in the form that `LabelKind.questions` takes."""
        return self.kind.truths(self, class_count)


class TableRules(Protocol):
    """Which typed names an exported table of labels would give back unchanged. Each method raises for any other."""

    def spelling_of(self, name: str) -> str:
        """The spelling that the run has for this name."""

    def check_class(self, name: str) -> None: ...

    def check_findings(self, label: str, names: Iterable[str]) -> None: ...


@dataclass(frozen=True)
class LabelKind(ABC):
    """A kind of label gives a relevance, a class to draw batches by, a prediction and its metrics."""

    name: ClassVar[str]
    """A plural noun. It is the value of `label_kind` in metrics and in the server's API."""
    wording: ClassVar[Wording]
    is_graded: ClassVar[bool] = True
    """Whether a relevance can lie between 0 and 1. Losses and the ranking take a shorter way if it cannot."""
    loss: ClassVar[str] = "cross_entropy"
    """The name of the loss between logits and `targets`, as `objectives.relations` knows it."""
    search_metric: ClassVar[str] = "ndcg_at_10"
    """The one metric by which a search is judged."""
    relevance_metrics: ClassVar[tuple[str, ...]] = ("ndcg_at_10",)
    """The search metrics that validation and the reports' tables add to those of right and wrong neighbours."""
    comparison_metrics: ClassVar[tuple[str, ...]] = ("ndcg_at_10", "kappa", "auroc")
    """The metrics that every comparison of methods measures, as far as the kind has them."""
    subgroup_metrics: ClassVar[tuple[str, ...]]
    """The columns of a table of subgroups."""
    mean_sensitivity: ClassVar[str | None] = "balanced_accuracy"
    """The metric that is the mean of the classes' sensitivities, if there is one."""
    plots_left_out: ClassVar[tuple[str, ...]] = ()
    """The plots of a report that make no sense for this kind."""
    opening_templates: ClassVar[tuple[str, str]] = ("opening_accuracy.html", "opening_ndcg.html")
    """The templates with which a report opens: one for the predictions and one for the search."""

    # The stored form, and the settings that read a table as this kind.

    @classmethod
    @abstractmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        """The kind that `stored` describes, or None if it describes a kind of another class."""

    def stored(self) -> dict[str, Any]:
        """What a model's description and a run's manifest hold as `label_kind`. A kind adds its own keys."""
        return {"findings": False, "grades": []}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """Lets a pydantic model hold a kind as a field, which it reads and writes in the stored form."""
        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, LabelKind) else read_kind(value),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda kind: kind.stored()),
        )

    def cell_settings(self) -> dict[str, Any]:
        """The data settings with which the cells of any other table are parsed as labels of this kind."""
        return {}

    def data_settings(self) -> dict[str, Any]:
        """All data settings that give a new data set this kind."""
        return self.cell_settings()

    def flags(self) -> dict[str, str]:
        """The command-line flags that read an exported table of labels as this kind."""
        return {}

    # Labels as text.

    def parts(self, label: str) -> list[str]:
        """The classes that a case with this label belongs to."""
        return [label]

    def shown(self, label: str, name_of: Callable[[str], str] = str) -> str:
        return ", ".join(map(name_of, self.parts(label)))

    def label_of(self, names: Sequence[str]) -> str:
        """The label that names these classes. The frames of one case may show several."""
        return "|".join(names)

    def named(self, labels: Iterable[str]) -> set[str]:
        """Every class that these labels mention."""
        return set(labels) - {""}

    def classes(self, labels: Iterable[str]) -> list[str]:
        """The classes that a model would learn from these labels, in the model's order."""
        return self.in_order(self.named(labels))

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names)

    def votes(self, labels: Sequence[str]) -> list[tuple[str, float]]:
        """Each class with its share of the labels, the commonest first."""
        return [(name, count / len(labels)) for name, count in Counter(labels).most_common()]

    def can_score(self, label: str) -> bool:
        """Whether this is a label of this kind. A gallery may also hold cases with no label, or with any text."""
        return bool(label)

    def respelt(self, label: str, spelling_of: Callable[[str], str]) -> str:
        """The label with each class name passed through `spelling_of`."""
        return spelling_of(label)

    # Checking a data set, and converting other data.

    def check_for_training(self, labels: Sequence[str], source: str) -> None:
        """Raise if a model cannot learn from these labels."""

    def advice(self, labels: Iterable[str]) -> list[str]:
        """Notes for a user whose labels may be of another kind."""
        return []

    def check_can_hold_out_classes(self) -> None:
        raise LookalikeError(f"--unseen-classes needs unrelated classes, and these are {self.name}. Omit it.")

    def check_can_be_ordered(self, source: str) -> None:
        """Raise if `--grades` cannot apply to labels that were read as this kind."""

    def check_can_score(self, model_kind: "LabelKind") -> None:
        """Raise if data of this kind cannot be used to score a model that learned `model_kind`."""

    def warn_if_misread(self, model_kind: "LabelKind") -> None:
        """Warn if labels of this kind lose their meaning in the gallery of a model that learned `model_kind`."""

    @abstractmethod
    def adopt(
        self, labels: set[str], read_as: "LabelKind", classes: Sequence[str], columns: Sequence[str]
    ) -> tuple["LabelKind", dict[str, str]]:
        """Convert the labels of other data for a model that learned this kind and these `classes`.

        `read_as` is the kind that the data were read as, and `columns` are the titles of their columns of findings.
        Returns the kind that the data have afterwards, and the new text of each label that may change.
        """

    # Labels as numbers: relevance, and the targets of training.

    def numbered(self, labels: Sequence[str], classes: Sequence[str] = ()) -> Labels:
        """`classes` are a model's, and get the first numbers."""
        names = [*classes, *self.in_order(set(labels) - set(classes))]
        number_of = {name: number for number, name in enumerate(names)}
        numbers = np.array([number_of[label] for label in labels], np.int64)
        return Labels(numbers, names, self, self.values_of(names)[numbers])

    def from_codes(self, codes: np.ndarray, names: list[str]) -> Labels:
        """As `numbered`, for labels that a caller of `score` gave, as indices (N,) into their distinct `names`."""
        return self.numbered([names[code] for code in codes])

    def values_of(self, names: Sequence[str]) -> np.ndarray:
        """For each of these labels, its row of `Labels.values`."""
        return np.arange(len(names))

    @abstractmethod
    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray: ...

    def matches(self, ours: Labels, theirs: Labels) -> np.ndarray:
        return ours.numbers[:, None] == theirs.numbers

    def have(self, labels: Labels, number: int) -> np.ndarray:
        return labels.numbers == number

    def truths(self, labels: Labels, class_count: int) -> np.ndarray:
        return labels.numbers

    def targets(self, labels: Labels, class_count: int) -> np.ndarray:
        """What the logits of training aim at, in the form that the kind's `loss` takes."""
        return self.truths(labels, class_count)

    def batch_class_count(self, class_count: int) -> int:
        """How many class numbers a batch can hold, if the model has this many classes."""
        return class_count

    def check_objective(self, name: str, takes_findings: bool) -> None:
        """Raise if this objective cannot learn this kind."""

    def usable_emphasis(self, emphasis: float) -> float:
        """How much of the requested emphasis on the likeliest class suits this kind."""
        return emphasis

    # The predictor.

    def questions(self, truths: np.ndarray) -> list[np.ndarray]:
        """The multiple-choice questions for which a probe is fitted, each as every case's answer (N,) or `UNKNOWN`."""
        return [truths]

    def join_probes(self, probes: list[np.ndarray]) -> np.ndarray:
        """From the probe of each question to one probe with a column for each class."""
        return probes[0]

    def join_probabilities(self, probabilities: list[np.ndarray]) -> np.ndarray:
        """From the probabilities of each question's answers to those of the classes (N, C)."""
        return probabilities[0]

    def base_rates(self, truths: np.ndarray) -> np.ndarray | None:
        """(C,) the probabilities that an unfamiliar image gets. None stands for equal probabilities."""
        return None

    def conformal_pairs(self, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and the class of each conformal score. A case gives one score for each class that it has."""
        return np.arange(len(truths)), truths

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """(N, C) from logits (N, C)."""
        return softmax(logits, axis=1)

    def said(self, probabilities: np.ndarray) -> np.ndarray:
        """(N, C) whether the prediction names each class."""
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])

    def differential(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """(N, C) whether each class cannot be ruled out."""
        is_likeliest = probabilities == probabilities.max(axis=1, keepdims=True)
        return self.without_gaps((probabilities >= thresholds) | is_likeliest)

    def without_gaps(self, possible: np.ndarray) -> np.ndarray:
        """(N, C) the differentials, with each class added that cannot be ruled out because of the others."""
        return possible

    def expected_grade(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray | None:
        """(N,) the prediction as one number, if the labels lie on a scale."""
        return None

    def classes_with_evidence(self, classes: Sequence[str]) -> Sequence[str]:
        """Those of a model's classes that have a map of evidence, and by which a search can be narrowed."""
        return []

    # From the frames of a clip to its prediction.

    def frames_by_class(self, probabilities: np.ndarray, find: FindFrames) -> dict[int, np.ndarray]:
        """From the frames' probabilities (N, C) to the rows of the frames that show each class, by class number.

        The class that is likeliest on average is shown by every frame in which it is likeliest.
        """
        commonest, likeliest = int(probabilities.mean(axis=0).argmax()), probabilities.argmax(axis=1)
        found = frames_of_each(probabilities, find) | {commonest: np.flatnonzero(likeliest == commonest)}
        # Frames may clearly show something else and yet be torn between two classes, such as two high grades.
        rest = 1 - probabilities[:, commonest]
        if len(others := find(np.where(np.isin(likeliest, list(found)), rest.clip(max=0.5), rest))):
            found[int(np.bincount(likeliest[others]).argmax())] = others
        return {number: rows for number, rows in found.items() if len(rows)}

    def join_frames(
        self, overall: np.ndarray, means: dict[int, np.ndarray], classes: Sequence[str]
    ) -> tuple[np.ndarray, list[int]]:
        """The probabilities (C,) of a case, and the classes that it is given if those are not simply what is `said`.

        `overall` is the mean over all frames. `means` has, for each class that is shown, the mean over its frames.
        """
        if len(means) < 2:
            return overall.copy(), []
        deciding = self.deciding(list(means), classes)
        return np.mean([means[number] for number in deciding], axis=0), deciding

    def deciding(self, shown: Sequence[int], classes: Sequence[str]) -> list[int]:
        """Of the class numbers that different frames show, those that the case as a whole is given.

        A class such as "normal" only says that a frame shows nothing, so it gives way to any other class.
        """
        return [number for number in shown if not means_absence(classes[number], classes)] or list(shown)

    # Metrics and reports.

    @classmethod
    def baselines(cls, class_sizes: Sequence[int]) -> list[Baseline]:
        """What the predictions must beat on classes of these sizes. They are useless unless they beat the first."""
        if len(class_sizes) < 2:
            return []
        commonest = max(class_sizes) / sum(class_sizes)
        return [
            Baseline("balanced_accuracy", 1 / len(class_sizes)),
            Baseline("accuracy", commonest, subject="By plain accuracy, the predictions are", is_unbalanced=True),
        ]

    @classmethod
    def constant_prediction(cls, per_class: Mapping[str, Mapping[str, Any]]) -> str | None:
        """From the metrics of each class to the one label that the model gives to every case, if it does so."""
        always = (name for name, own in per_class.items() if (own.get("sensitivity"), own.get("specificity")) == (1, 0))
        return next(always, None)

    def ranking_metrics(self, measured: Collection[str]) -> list[str]:
        """Of the metrics that a comparison measured, those by which it judges. The first ranks the methods."""
        return [name for name in self.comparison_metrics if name in measured]

    def card_sentences(self) -> list[str]:
        """What a model card says about the labels."""
        return []

    def doubts(
        self, texts: list[str], labels: Labels, classes: list[str], held_out: list[np.ndarray | None]
    ) -> list[tuple[str, float, float]]:
        """For each case of an audit: the suggested label, its probability, and how doubtful the given label is.

        `held_out` has, for each of the `questions`, the held-out probabilities of the cases whose answer is known.
        It has None for a question that these cases cannot decide.
        """
        if (probabilities := held_out[0]) is None:
            return []
        scores = (probabilities * (1 - labels.relevance(self.numbered(classes, classes)))).sum(axis=1).tolist()
        return [
            (classes[own.argmax()], float(own.max()), score) for own, score in zip(probabilities, scores, strict=True)
        ]

    # Filtering and labelling a gallery.

    def passing(self, labels: Sequence[str], sign: str, value: str) -> list[str] | None:
        """The labels that pass a filter such as `>=mild`. None leaves the filter to the rules of any other column."""
        return None

    def filter_choices(self, labels: Iterable[str], by_number: Callable[[list[str]], list[str]]) -> list[str]:
        """The values that a filter offers, in order. `by_number` sorts texts such as "50-59" by their numbers."""
        return by_number(self.in_order({part for label in labels for part in self.parts(label)}))

    def choices_meant(self, value: str, choices: Sequence[str], passing: Collection[str]) -> list[str]:
        """Those of the `filter_choices` that `label=value` names. `passing` are the labels that pass that filter."""
        return [choice for choice in choices if choice in passing]

    def label_choices(self, classes: Iterable[str], labels: Iterable[str]) -> list[str]:
        """What the page offers for labelling a case, given the model's classes and the gallery's labels."""
        return self.in_order({*classes, *self.named(labels)})

    @abstractmethod
    def typed_label(self, text: str, table: TableRules) -> str:
        """The label for a text that a user typed. Raises unless an exported table would give that label back."""

    def check_can_mark(self, finding: str) -> None:
        """Raise unless `marked` can add this name to a label."""
        raise LookalikeError(Message("Each case has one label here, and no findings. Give it a label."))

    def marked(self, label: str, finding: str, present: bool, choices: Sequence[str]) -> str:
        """The label with one finding added or taken away."""
        raise NotImplementedError

    # Segmenting.

    def background_class(self, name: str | None, classes: Sequence[str]) -> str | None:
        """The class of the images without the object to segment, in the model's spelling. `name` is the user's."""
        if name is None:
            return None
        if name.startswith(WITHOUT) and name.removeprefix(WITHOUT) in classes and name not in classes:
            raise LookalikeError(
                "--finding is for images with several. Name a class without the object with --background-class."
            )
        for known in classes:
            if known.casefold() == name.strip().casefold():
                return known
        raise LookalikeError(f"The run has no class {name!r}. Give --background-class one of: {some_of(classes, 20)}.")

    def for_segmenter(
        self, labels: set[str], read_as: "LabelKind", background: str
    ) -> tuple["LabelKind", dict[str, str]]:
        """Convert labels into those that a segmenter learns from. The result has the form of `adopt`'s."""
        return read_as, {}


KINDS: dict[str, type[LabelKind]] = {}
"""The registered kinds, by name."""
K = TypeVar("K", bound=type[LabelKind])


def register_kind(kind: K) -> K:
    """A class decorator that makes a kind known to the code that opens stored models, manifests and metrics."""
    KINDS[kind.name] = kind
    return kind


def read_kind(stored: Any) -> LabelKind:
    """The reverse of `LabelKind.stored`. An empty mapping stands for classes."""
    if isinstance(stored, Mapping):
        for kind in KINDS.values():
            if (found := kind.from_stored(stored)) is not None:
                return found
    raise ValueError(f"{stored!r} is not a known kind of label")


def frames_of_each(probabilities: np.ndarray, find: FindFrames) -> dict[int, np.ndarray]:
    """By class number, the rows of the frames that show the class, with each class judged alone."""
    return {number: rows for number, column in enumerate(probabilities.T) if len(rows := find(column))}
