"""The interface of a kind of label, and the labels of some cases as numbers.

Other code calls these methods and never asks which kind it has. The defaults here are right for any kind that gives
each case exactly one label, so a new kind overrides only what differs. It is registered with `register_kind`.
"""

# The checks that most kinds pass are empty methods, and not abstract ones.
# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from pydantic import GetCoreSchemaHandler, PlainSerializer, PlainValidator
from scipy.special import softmax

from lookalike.data.labels.reporting import Baseline, Wording
from lookalike.data.labels.text import folded, means_absence
from lookalike.errors import LookalikeError, Message, some_of

UNKNOWN = -1
"""The value in an array of labels that means that the truth is not known."""
WITHOUT = "no "
"""The prefix that turns a finding's name into the name of the class of images without that finding."""

FindFrames = Callable[[np.ndarray], np.ndarray]
"""A function that takes each frame's probability (N,) of a class, and returns the indices of the frames that show it.
"""


@dataclass(frozen=True)
class Labels:
    """The labels of N cases as numbers."""

    numbers: np.ndarray
    """The class number of each case (N,). Batches, folds and per-class metrics use these numbers."""
    names: list[str]
    """The name of each class, indexed by class number. A model's classes come first."""
    kind: "LabelKind"
    values: np.ndarray
    """Each case's full label (N, ...), encoded as the label kind needs it to compute relevance and targets."""

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, numbers=self.numbers[rows], values=self.values[rows])

    def matches(self, other: Self) -> np.ndarray:
        """Return a boolean matrix (N, M) of whether each case of `other` is a correct neighbour for each case here."""
        return self.kind.matches(self, other)

    def relevance(self, other: Self) -> np.ndarray:
        """Return a matrix (N, M) of how alike each pair of cases should be, from 0 to 1.

        It is NaN where the labels cannot tell.
        """
        return self.kind.relevance(self, other)

    def have(self, number: int) -> np.ndarray:
        """Return a boolean array (N,) of whether each case has the class with this number."""
        return self.kind.have(self, number)

    def truths(self, class_count: int) -> np.ndarray:
        """Return the correct predictions for a model with this many classes, as `LabelKind.questions` takes them."""
        return self.kind.truths(self, class_count)


class TableRules(Protocol):
    """Checks that a label which a user types would be read back unchanged from an exported table.

    The `check_` methods raise if it would not.
    """

    def spelling_of(self, name: str) -> str:
        """Return the spelling that the run already uses for this class name."""

    def check_class(self, name: str) -> None: ...

    def check_findings(self, label: str, names: Iterable[str]) -> None: ...


@dataclass(frozen=True)
class LabelKind(ABC):
    """Everything that depends on the kind of label: relevance, training targets, predictions, metrics and wording."""

    name: ClassVar[str]
    """The kind's name as a plural noun. It is the value of `label_kind` in the metrics and in the server's API."""
    wording: ClassVar[Wording]
    is_graded: ClassVar[bool] = True
    """Whether relevance can lie strictly between 0 and 1. If it cannot, losses and ranking use faster code."""
    predicts_classes: ClassVar[bool] = True
    """Whether a prediction names the model's classes. If it does not, they serve only for training and browsing."""
    loss: ClassVar[str] = "cross_entropy"
    """The name of the loss that compares logits with `targets`, as it is listed in `objectives/base.py`."""
    search_metric: ClassVar[str] = "ndcg_at_10"
    """The key of the main metric of search quality for this kind of label."""
    relevance_metrics: ClassVar[tuple[str, ...]] = ("ndcg_at_10",)
    """The keys of the relevance-based search metrics that validation and reports show in addition to recall."""
    comparison_metrics: ClassVar[tuple[str, ...]] = ("ndcg_at_10", "kappa", "auroc")
    """The keys of the metrics that a comparison tests, where they apply to this kind. The first ranks the rows."""
    subgroup_metrics: ClassVar[tuple[str, ...]]
    """The keys of the metrics that a table of results by subgroup shows as its columns."""
    mean_sensitivity: ClassVar[str | None] = "balanced_accuracy"
    """The key of the metric that averages the classes' sensitivities, or None if the kind has no such metric."""
    plots_left_out: ClassVar[tuple[str, ...]] = ()
    """The names of the report's plots that are omitted, because they make no sense for this kind."""
    opening_templates: ClassVar[tuple[str, str]] = ("opening_accuracy.html", "opening_ndcg.html")
    """The file names of the two templates that open a report: one for the predictions and one for the search."""

    @property
    def class_noun(self) -> str:
        """The plural noun for the classes of this kind, as in "7 classes" or "5 grades"."""
        return self.name

    # The stored form, and the settings that read a table as this kind.

    @classmethod
    @abstractmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        """Rebuild the kind from the result of `stored`. Return None if the mapping describes another kind of label."""

    def stored(self) -> dict[str, Any]:
        """Return the mapping that a model's description and a run's manifest store as `label_kind`.

        Subclasses add their keys.
        """
        return {"findings": False, "grades": []}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """Let a pydantic model have a label kind as a field, which is read and written in its stored form."""
        reader = PlainValidator(lambda value: value if isinstance(value, LabelKind) else read_kind(value))
        return handler.generate_schema(Annotated[Any, reader, PlainSerializer(lambda kind: kind.stored())])

    def cell_settings(self) -> dict[str, Any]:
        """Return the data settings that make another table's label cells be parsed as this kind."""
        return {}

    def data_settings(self) -> dict[str, Any]:
        """Return all the data settings that a new data set needs in order to have this kind of label."""
        return self.cell_settings()

    def flags(self) -> dict[str, str]:
        """Return the command-line flags, with their values, that read an exported table of labels as this kind."""
        return {}

    # Labels as text.

    def parts(self, label: str) -> list[str]:
        """Return the names of the classes that a case with this label belongs to."""
        return [label]

    def shown(self, label: str, name_of: Callable[[str], str] = str) -> str:
        """Return a label as it is shown to users. `name_of` gives the full name of each class."""
        return ", ".join(map(name_of, self.parts(label)))

    def caption(self, label: str) -> str | None:
        """Return a short text for this label under a picture, or None if the names of its classes serve."""
        return None

    def label_of(self, names: Sequence[str]) -> str:
        """Return one label that names all these classes. A case has several if its frames show different classes."""
        return "|".join(names)

    def named(self, labels: Iterable[str]) -> set[str]:
        """Return the names of all classes that these labels mention."""
        return set(labels) - {""}

    def classes(self, labels: Iterable[str]) -> list[str]:
        """Return the classes that a model would learn from these labels, in the model's order."""
        return self.in_order(self.named(labels))

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names)

    def votes(self, labels: Sequence[str]) -> list[tuple[str, float]]:
        """Return each class with the share of these labels that have it, from the commonest to the rarest."""
        return [(name, count / len(labels)) for name, count in Counter(labels).most_common()]

    def can_score(self, label: str) -> bool:
        """Return whether the text is a valid label of this kind. A gallery's cases may have no label, or any text."""
        return bool(label)

    def respelt(self, label: str, spelling_of: Callable[[str], str]) -> str:
        """Return the label with each class name in it replaced by the result of `spelling_of`."""
        return spelling_of(label)

    # Checking a data set, and converting other data.

    def check_for_training(self, labels: Sequence[str], source: str) -> None:
        """Raise if a model cannot learn from these labels."""

    def advice(self, labels: Iterable[str]) -> list[str]:
        """Return sentences for the user if these labels look like another kind, such as grades."""
        return []

    def check_is_meant(self, labels: Iterable[str], column: str) -> None:
        """Raise if the labels in this column were read as this kind by default, and are probably another kind."""

    def check_can_hold_out_classes(self) -> None:
        """Raise unless whole classes can be kept out of training, as --unseen-classes does."""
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
        """Convert the labels of new data for a model that learned this kind and these `classes`.

        `read_as` is the kind that the data were read as, and `columns` are the titles of their columns of findings.
        Return the kind that the data have afterwards, and a mapping from old to new text for the labels that may
        change.
        """

    # Labels as numbers: relevance, and the targets of training.

    def numbered(self, labels: Sequence[str], classes: Sequence[str] = ()) -> Labels:
        """Encode text labels as numbers. A model's `classes`, if given, get the first class numbers."""
        names = [*classes, *self.in_order(set(labels) - set(classes))]
        number_of = {name: number for number, name in enumerate(names)}
        numbers = np.array([number_of[label] for label in labels], np.int64)
        return Labels(numbers, names, self, self.values_of(names)[numbers])

    def from_codes(self, codes: np.ndarray, names: list[str]) -> Labels:
        """Encode labels that are given as indices (N,) into a list of distinct `names`, as `score` receives them."""
        return self.numbered([names[code] for code in codes])

    def values_of(self, names: Sequence[str]) -> np.ndarray:
        """Return the encoding of each of these labels, as it appears in `Labels.values`."""
        return np.arange(len(names))

    @abstractmethod
    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray:
        """Return a matrix (N, M) of how alike each pair of cases should be, from 0 to 1, or NaN if that is unknown."""

    def matches(self, ours: Labels, theirs: Labels) -> np.ndarray:
        return ours.numbers[:, None] == theirs.numbers

    def have(self, labels: Labels, number: int) -> np.ndarray:
        return labels.numbers == number

    def truths(self, labels: Labels, class_count: int) -> np.ndarray:
        return labels.numbers

    def targets(self, labels: Labels, class_count: int) -> np.ndarray:
        """Return the training targets for the logits, in the form that this kind's `loss` takes."""
        return self.truths(labels, class_count)

    def batch_class_count(self, class_count: int) -> int:
        """Return how many different class numbers can occur in batches, for a model with this many classes."""
        return class_count

    def check_objective(self, name: str, takes_findings: bool) -> None:
        """Raise if the training objective with this name cannot learn this kind of label."""

    def usable_emphasis(self, emphasis: float) -> float:
        """Return how much an embedding should emphasise the likeliest class, given the requested `emphasis`."""
        return emphasis

    # The predictor.

    def questions(self, truths: np.ndarray) -> list[np.ndarray]:
        """Divide the prediction task into classification problems, each of which gets a linear probe.

        Each array (N,) holds every case's correct choice in one problem, or `UNKNOWN`. Classes make one problem, and
        findings make one each.
        """
        return [truths]

    def join_probes(self, probes: list[np.ndarray]) -> np.ndarray:
        """Combine the weights of the probes, one for each of the `questions`, into a matrix with a column per class."""
        return probes[0]

    def join_probabilities(self, probabilities: list[np.ndarray]) -> np.ndarray:
        """Combine the probabilities of the probes, one for each of the `questions`, into those of classes (N, C)."""
        return probabilities[0]

    def base_rates(self, truths: np.ndarray) -> np.ndarray | None:
        """Return the probabilities (C,) that an image gets if it is unlike the training images.

        None means that all classes are equally likely.
        """
        return None

    def conformal_pairs(self, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the case indices and class numbers at which conformal scores are taken: one for each class of each
        case.
        """
        return np.arange(len(truths)), truths

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Convert logits (N, C) to class probabilities (N, C)."""
        return softmax(logits, axis=1)

    def contrasts(self, class_count: int) -> np.ndarray:
        """Return the matrix (C, C) that turns a case's logits into the log-odds that evidence maps explain.

        A class's column gives the mean of its log-odds against each other class.
        """
        own = np.eye(class_count)
        return own - (1 - own) / max(class_count - 1, 1)

    def said(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a boolean array (N, C) of the classes that are predicted for each case."""
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])

    def differential(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Return a boolean array (N, C) of the classes that cannot be ruled out for each case."""
        is_likeliest = probabilities == probabilities.max(axis=1, keepdims=True)
        return self.without_gaps((probabilities >= thresholds) | is_likeliest)

    def without_gaps(self, possible: np.ndarray) -> np.ndarray:
        """Add to the differentials (N, C) any classes that the possible classes imply, such as grades in between."""
        return possible

    def expected_grade(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray | None:
        """Return each case's expected grade (N,), or None if the labels do not lie on a scale."""
        return None

    def classes_with_evidence(self, classes: Sequence[str]) -> Sequence[str]:
        """Return the model's classes that a match's explanation has maps of, and that --finding can search by."""
        return []

    # Operating points, priors and recalibration.

    def class_named(self, name: str, classes: Sequence[str], flag: str) -> str:
        """Return the model's spelling of a class that the user gave to `flag`, or raise if the model has none such."""
        spellings = {folded(known): known for known in classes} | {known: known for known in classes}
        if (known := spellings.get(name, spellings.get(folded(name)))) is None:
            raise LookalikeError(
                Message(f"The model has no {self.wording.noun} {name!r}. Give {flag} some of: {some_of(classes, 30)}.")
            )
        return known

    def positive_classes(self, texts: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Return those of the model's `classes` that the texts of --positive select, in the model's order."""
        if not texts:
            raise LookalikeError(Message(f"Say with --positive which of these count as positive: {some_of(classes)}."))
        if len(positive := self._selected(texts, classes)) in (0, len(classes)):
            raise LookalikeError(
                Message(f"--positive must select some of {some_of(classes, 30)}, and leave others as negative.")
            )
        return positive

    def _selected(self, texts: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Return the classes that the texts name. A text is a class, or several classes with commas between them."""
        whole = set(map(folded, classes))
        names = [name for text in texts for name in ([text] if folded(text) in whole else text.split(","))]
        chosen = {self.class_named(name, classes, "--positive") for name in names if name.strip()}
        return [name for name in classes if name in chosen]

    def separate_decisions(self, positive: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the subsets of the positive class numbers that get a threshold besides the one for them all."""
        return []

    def probability_of_any(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability (N,) that a case has any of K classes, from their probabilities (N, K)."""
        return probabilities.sum(axis=1).clip(max=1)

    def indicators(self, truths: np.ndarray, class_count: int) -> np.ndarray:
        """Convert `Labels.truths` to whether each case has each class (N, C), as 1, 0 or `UNKNOWN`."""
        return (truths[:, None] == np.arange(class_count)).astype(np.int8)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert probabilities to logits, which is the inverse of `probabilities`."""
        return np.log(probabilities.clip(1e-300))

    def split_probe(self, probe: np.ndarray) -> list[np.ndarray]:
        """Divide a matrix of weights into one for each of the `questions`, which is the inverse of `join_probes`."""
        return [probe]

    def completed_priors(self, given: Mapping[int, float], usual: np.ndarray) -> np.ndarray:
        """Return the shares (C,) of all classes, from those `given` by class number and the `usual` shares."""
        shares, rest = usual.copy(), 1 - sum(given.values())
        others = np.setdiff1d(np.arange(len(usual)), list(given))
        if rest <= 0 if len(others) else abs(rest) > 0.011:
            raise LookalikeError(
                Message("The shares in --priors must sum to 1, or to less if some classes are left to share the rest.")
            )
        shares[others] = rest * usual[others] / usual[others].sum()
        shares[list(given)] = list(given.values())
        return shares / shares.sum()

    # From the frames of a clip to its prediction.

    def frames_by_class(self, probabilities: np.ndarray, find: FindFrames) -> dict[int, np.ndarray]:
        """Return the indices of a clip's frames that show each class, by class number, from their probabilities (N, C).

        The class that is likeliest on average counts as shown by every frame in which it is likeliest. For the other
        classes, `find` decides.
        """
        commonest, likeliest = int(probabilities.mean(axis=0).argmax()), probabilities.argmax(axis=1)
        frames = frames_of_each(probabilities, find) | {commonest: np.flatnonzero(likeliest == commonest)}
        # Frames may clearly show something else and yet be torn between two classes, such as two high grades.
        not_commonest = 1 - probabilities[:, commonest]
        if len(others := find(np.where(np.isin(likeliest, list(frames)), not_commonest.clip(max=0.5), not_commonest))):
            frames[int(np.bincount(likeliest[others]).argmax())] = others
        return {number: rows for number, rows in frames.items() if len(rows)}

    def join_frames(
        self, overall: np.ndarray, means: dict[int, np.ndarray], classes: Sequence[str]
    ) -> tuple[np.ndarray, list[int]]:
        """Combine the predictions for a clip's frames into one prediction for the case.

        `overall` holds the mean probabilities of all frames. `means` holds, for each class that some frames show, the
        mean probabilities of those frames. Return the case's probabilities (C,) and its predicted class numbers. That
        list is empty if the prediction follows from the probabilities as usual.
        """
        if len(means) < 2:
            return overall.copy(), []
        deciding = self.deciding(list(means), classes)
        return np.mean([means[number] for number in deciding], axis=0), deciding

    def deciding(self, shown: Sequence[int], classes: Sequence[str]) -> list[int]:
        """Return the class numbers to predict for a whole clip, out of those that its frames have `shown`.

        A class such as "normal" only says that a frame shows nothing, so it gives way to any other class.
        """
        return [number for number in shown if not means_absence(classes[number], classes)] or list(shown)

    # Metrics and reports.

    @classmethod
    def baselines(cls, class_sizes: Sequence[int]) -> list[Baseline]:
        """Return the trivial baselines for predictions on classes of these sizes.

        A model that does not beat the first baseline is useless.
        """
        if len(class_sizes) < 2:
            return []
        commonest = max(class_sizes) / sum(class_sizes)
        return [
            Baseline("balanced_accuracy", 1 / len(class_sizes)),
            Baseline("accuracy", commonest, subject="By plain accuracy, the predictions are", is_unbalanced=True),
        ]

    @classmethod
    def constant_prediction(cls, per_class: Mapping[str, Mapping[str, Any]]) -> str | None:
        """Return the label that the model predicts for every case, judged from the per-class metrics.

        Return None if its predictions vary.
        """
        always = (
            name
            for name, metrics in per_class.items()
            if (metrics.get("sensitivity"), metrics.get("specificity")) == (1, 0)
        )
        return next(always, None)

    def card_sentences(self) -> list[str]:
        """Return the sentences that describe this kind of label in a model card."""
        return []

    def doubts(
        self, texts: list[str], labels: Labels, classes: list[str], held_out: list[np.ndarray | None]
    ) -> list[tuple[str, float, float]]:
        """Return, for each case of a label audit, a suggested label, its probability, and a score of doubt about the
        given label.

        `held_out` has an entry for each of the `questions`: the cross-validated probabilities of the cases whose truth
        is known, or None if these cases cannot decide the question.
        """
        if (probabilities := held_out[0]) is None:
            return []
        scores = (probabilities * (1 - labels.relevance(self.numbered(classes, classes)))).sum(axis=1).tolist()
        return [
            (classes[of_case.argmax()], float(of_case.max()), score)
            for of_case, score in zip(probabilities, scores, strict=True)
        ]

    # Filtering and labelling a gallery.

    def passing(self, labels: Sequence[str], sign: str, value: str) -> list[str] | None:
        """Return the labels that pass a filter such as `>=mild`.

        Return None if the label column should be filtered like any other column.
        """
        return None

    def filter_choices(self, labels: Iterable[str], by_number: Callable[[list[str]], list[str]]) -> list[str]:
        """Return the values that the web page's label filter offers, in order.

        `by_number` sorts texts such as "50-59" by their numbers.
        """
        return by_number(self.in_order({part for label in labels for part in self.parts(label)}))

    def choices_meant(self, value: str, choices: Sequence[str], passing: Collection[str]) -> list[str]:
        """Return the filter's `choices` that `label=value` selects. `passing` are the labels that pass that filter."""
        return [choice for choice in choices if choice in passing]

    def label_choices(self, classes: Iterable[str], labels: Iterable[str]) -> list[str]:
        """Return the labels that the web page offers for a case, from the model's classes and the gallery's labels."""
        return self.in_order({*classes, *self.named(labels)})

    @abstractmethod
    def typed_label(self, text: str, table: TableRules) -> str:
        """Return the label for a text that a user typed. Raise if an exported table would not give that label back."""

    def check_can_mark(self, finding: str) -> None:
        """Raise unless this name can be added to a label, or removed from it, as a single finding."""
        raise LookalikeError(Message("Each case has one label here, and no findings. Give it a label."))

    def marked(self, label: str, finding: str, present: bool, choices: Sequence[str]) -> str:
        """Return the label with one finding set to present or absent."""
        raise NotImplementedError

    # Segmenting.

    def background_class(self, name: str | None, classes: Sequence[str]) -> str | None:
        """Return the model's spelling of the class that the user named as having no object to segment."""
        if name is None:
            return None
        if name.startswith(WITHOUT) and name.removeprefix(WITHOUT) in classes and name not in classes:
            raise LookalikeError(
                "--finding needs a run whose images have several findings, and this run has one class for each image. "
                "Pass --background-class with the class of the images that lack the object."
            )
        for known in classes:
            if known.casefold() == name.strip().casefold():
                return known
        raise LookalikeError(f"The run has no class {name!r}. Give --background-class one of: {some_of(classes, 20)}.")

    def for_segmenter(
        self, labels: set[str], read_as: "LabelKind", background: str
    ) -> tuple["LabelKind", dict[str, str]]:
        """Convert labels into those that a segmenter learns from.

        Return the new kind, and a mapping from old to new label text.
        """
        return read_as, {}


KINDS: dict[str, type[LabelKind]] = {}
"""The registered kinds of label, by name."""
K = TypeVar("K", bound=type[LabelKind])


def register_kind(kind: K) -> K:
    """Register a kind of label, so that stored models, manifests and metrics with it can be opened.

    Use this as a class decorator.
    """
    KINDS[kind.name] = kind
    return kind


def read_kind(stored: Any) -> LabelKind:
    """Rebuild a kind of label from the mapping that `LabelKind.stored` gave. An empty mapping means plain classes."""
    if isinstance(stored, Mapping):
        for kind in KINDS.values():
            if (instance := kind.from_stored(stored)) is not None:
                return instance
    raise ValueError(f"{stored!r} is not a known kind of label")


def frames_of_each(probabilities: np.ndarray, find: FindFrames) -> dict[int, np.ndarray]:
    """Return the indices of the frames that show each class, by class number. Each class is judged separately."""
    return {number: rows for number, column in enumerate(probabilities.T) if len(rows := find(column))}
