"""What a kind of label gives to reports: its trivial baselines and its words."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Baseline:
    """The value that a metric of the predictions has under a rule that ignores the image."""

    metric: str
    value: float
    rule: str | None = None
    """The rule in words, unless it is to always answer the commonest class."""
    subject: str = "The predictions are"
    is_unbalanced: bool = False
    """Whether the metric favours common classes. If so, a lead that is within noise raises no alarm."""


@dataclass(frozen=True, kw_only=True)
class Wording:
    """What reports and messages say about one kind of label."""

    noun: str
    """The singular of the kind's name."""
    near_neighbours: str = ""
    """Completes "The ten most similar cases ..."."""
    match: str
    """Completes "A tick marks ..."."""
    relevance: str = ""
    """The sentence of the methods paragraph that defines relevance."""
    unknown_classes: str
    """Stands under the table of the classes that the model never learned."""
    unscored: str = "classes have fewer than {} in no test metric"
    unfamiliar: str = "equal probabilities and no answer, which counted as wrong,"
    """Completes "Images unlike the training images got ..."."""
    overconfident: str = "sure"
    """Completes "Points below the dotted line are too ..."."""
    reliability_axes: tuple[str, str] = ("Probability of the likeliest class, %", "Right answers, %")
    counting: str = ""
    """Stands under a table that counts the images of each class."""
    map_colour: str = ""
    """Says which class gives an image its colour on the t-SNE map."""
    unrelated_case: str = ""
    """Says what an unrelated-looking case of the same class scores. The braces take that similarity."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """By metric, an explanation that replaces the usual one. `{usual}` stands for the usual explanation."""
