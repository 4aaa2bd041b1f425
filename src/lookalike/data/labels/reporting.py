"""What reports need from a kind of label: its trivial baselines and its wording."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Baseline:
    """The value that a prediction metric reaches under a trivial rule that ignores the image."""

    metric: str
    value: float
    rule: str | None = None
    """The trivial rule in words, such as "guessing". None means always predicting the commonest class."""
    subject: str = "The predictions are"
    """The opening words of the warning that the predictions are no better than this baseline."""
    is_unbalanced: bool = False
    """Whether the metric favours common classes. If so, a lead that is within noise raises no alarm."""


@dataclass(frozen=True, kw_only=True)
class Wording:
    """The words and sentences that reports and messages use for one kind of label."""

    noun: str
    """The word for one label of this kind, such as "class" or "finding"."""
    near_neighbours: str = ""
    """The words that complete the report's sentence "The ten most similar cases ..."."""
    match: str
    """The words that complete the caption "A tick marks ...", and so say which neighbours count as correct."""
    relevance: str = ""
    """The sentence that defines relevance in the report's paragraph on methods."""
    unknown_classes: str
    """The note under the report's table of classes that the model never learned."""
    unscored: str = "classes have fewer than {} in no test metric"
    """The warning about classes with too few test groups, without its leading count.

    The braces take the number of groups that are needed, and a verb.
    """
    unfamiliar: str = "no prediction, and counted as wrong and as negative for every class"
    """The words that complete the report's sentence "Images unlike the training images got ..."."""
    reliability_axes: tuple[str, str] = ("Probability of the likeliest class, %", "Right predictions, %")
    counting: str = ""
    """The note under a table that counts the images of each class."""
    map_colour: str = ""
    """The sentence that says which class gives an image its colour on the t-SNE map."""
    unrelated_case: str = ""
    """The sentence that gives the similarity of a case that has the same class but looks unrelated.

    The braces take that similarity.
    """
    doubt: str = "The score is reduced if the labels that fit better lie close to the given one."
    """The sentence that says how the audit's score differs from that of plain classes."""
    misleading_metrics: tuple[str, ...] = ()
    """The keys of the metrics that tables leave out, because any model scores well on them with this kind of label."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """Explanations of metrics that replace the report's usual ones, by metric key.

    In each, `{usual}` stands for the usual explanation.
    """
