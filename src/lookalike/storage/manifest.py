"""The manifest: what a run records about itself in `lookalike-run.json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lookalike.errors import Message, without_names

_REASON_KINDS = (
    "damaged or truncated",
    "unsupported",
    "too large",
    "not found",
    "no such file",
    "permission denied",
    "no images in it",
    "no mask",
    "no usable mask",
)


Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Round:
    """One round of a training: some steps, followed by a validation."""

    steps: int
    loss: float
    metrics: dict[str, float]
    """The metrics on the validation split after this round."""
    sizes: list[int] = field(default_factory=list)
    """The number of dimensions of each subspace when this round was validated, before any was split in this round."""
    weights: list[float] = field(default_factory=list)
    """The weight of each subspace when this round was validated, before any subspace was split in this round."""
    phase: str = "training"
    split: bool = False
    """Whether the schedule split a subspace in two after this round."""
    undone: bool = False
    """Whether the schedule undid the latest split after this round."""
    kept: bool
    """Whether this round's weights became the best so far. A schedule may exclude some rounds from that choice."""
    step_seconds: float
    other_seconds: float


@dataclass(frozen=True)
class Withdrawal:
    """The images that `remove` erases from a run."""

    paths: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    """The paths that the user did not name, but that show the same picture as an image that the user named."""
    splits: dict[str, str] = field(default_factory=dict)
    """The split of each path that the run's `split.csv` lists."""
    shared_as: list[str] = field(default_factory=list)
    """The numbers that the images have in shared copies of the run."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A run's record of its request, its data and its training. Change one with `dataclasses.replace`."""

    asked: Json = field(default_factory=dict)
    """The settings as the user requested them, before the default rules filled in the open values."""
    warnings: list[Message] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """A map from each file that could not be read to the reason why."""
    label_kind: Json = field(default_factory=dict)
    """The kind of the data's labels, in the form that `LabelKind.stored` gives."""
    grouped_by: str = ""
    """Where the groups came from, such as "the column lesion_id". It is empty if there are no groups."""
    without_label: int = 0
    """The number of images that had no label, and so are in no split."""
    history: list[Round] = field(default_factory=list)
    """The rounds of the training. The list is empty until the training has finished, and for an untrained model."""
    learner_histories: list[list[Round]] = field(default_factory=list)
    """The rounds of each added learner that was trained. `history` holds those of the first learner."""
    joined: Json | None = None
    """The validation metrics of all learners together, if any were added."""
    untrained: Json | None = None
    """The untrained backbone's validation metrics, if the training was checked against them."""
    folds: Json | None = None
    """The cross-validated metrics of a run whose labels were too few for a validation split."""
    seconds: float | None = None
    """The duration of the training command in seconds."""
    hide_names: bool = False
    withdrawn: int = 0
    """The number of images that `lookalike remove` has erased from the run's split."""
    withdrawing: Withdrawal | None = None
    """A removal that has begun but not finished, if any. Readers of the split and the gallery leave its images out."""
    whitened_on: int | None = None
    """For the gallery of `serve DATA`, how many images the model's whitening was fitted to."""
    begun_by: str | None = None
    """The release that began the run, if that release found images, groups or duplicates differently from today."""
    partly_hidden: bool = False
    """Whether names are hidden, but pages that release 0.1.0 wrote may still show some."""
    is_shared_copy: bool = False
    """Whether `share` wrote this run. Its `warnings` are then the cautions that go with every prediction."""

    @property
    def histories(self) -> list[list[Round]]:
        """The rounds of each learner that was trained, beginning with the first. It is empty if none was."""
        return [self.history, *self.learner_histories] if self.history else []

    def to_json(self) -> Json:
        """Return the manifest as JSON data.

        If the run hides names, the result holds no file names and no data settings, which are then only in
        `config.toml`.
        """
        manifest = self
        if self.hide_names:
            manifest = replace(
                self,
                asked={key: value for key, value in self.asked.items() if key != "data"},
                warnings=list(dict.fromkeys(map(without_names, self.warnings))),
                skipped=numbered(self.skipped),
            )
        return asdict(manifest) | {"without_names": {text: without_names(text) for text in manifest.warnings}}

    @classmethod
    def from_json(cls, content: Json) -> "Manifest":
        """Build a manifest from JSON data, and raise TypeError or KeyError if the data are not a valid manifest."""
        nameless, withdrawing = content["without_names"], content.get("withdrawing")
        parsed: Json = {
            "warnings": [Message.worded(text, nameless[text]) for text in content["warnings"]],
            "history": [Round(**past) for past in content.get("history", [])],
            "learner_histories": [
                [Round(**past) for past in rounds] for rounds in content.get("learner_histories", [])
            ],
            "withdrawing": Withdrawal(**withdrawing) if withdrawing else None,
        }
        return cls(**{key: value for key, value in content.items() if key != "without_names"} | parsed)


def reason_without_names(reason: str, otherwise: str = "unreadable") -> str:
    """Reduce the reason why a file was skipped to a fixed phrase such as "too large", or to `otherwise`.

    The full reason may quote a path, a file's tags or a decoder's message, so it cannot be shown where names are
    hidden.
    """
    opening = "too large" if reason.endswith("megapixels") else reason
    return next((kind for kind in _REASON_KINDS if opening.startswith(kind)), otherwise)


def numbered(reasons: Mapping[str, str], otherwise: str = "unreadable") -> dict[str, str]:
    """Anonymise a map from skipped files to reasons: number the files, and reduce each reason to a fixed phrase."""
    return {
        f"file {number}": reason_without_names(reason, otherwise) for number, reason in enumerate(reasons.values(), 1)
    }
