"""The kind of label that gives each case any number of findings, each present, absent or unknown."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from lookalike.console import note, warn
from lookalike.data.labels.classes import Classes
from lookalike.data.labels.kind import (
    UNKNOWN,
    WITHOUT,
    FindFrames,
    LabelKind,
    Labels,
    TableRules,
    frames_of_each,
    register_kind,
)
from lookalike.data.labels.reporting import Baseline, Wording
from lookalike.data.labels.text import (
    NO_FINDING,
    NO_KNOWN_FINDING,
    as_text,
    findings_in,
    folded,
    means_none,
)
from lookalike.data.quantities import ORDERINGS
from lookalike.errors import LookalikeError, Message, counted, some_of

_TERMS = {
    "unfamiliar_share": "Unfamiliar: the share of images that get no prediction, because they are unlike the training "
    "images. About 1% is normal even for images from the same source. Such an image counts as negative "
    "for every finding, and its differential holds every finding.",
    "balanced_accuracy": "Balanced accuracy: the mean of each finding's sensitivity and specificity. A model that "
    "never reports a finding scores 50%.",
    "auroc": "Macro AUROC: how often an image with a finding gets a higher probability for it than an image "
    "without it, averaged over the findings. Guessing scores 50%. An image is left out for any finding "
    "that its label marks as uncertain or unknown.",
    "calibration_error": "Calibration error: how far a finding's probability lies, on average, from how often the "
    "finding is present.",
    "differential_coverage": "Differential: the list of findings that the model cannot rule out for an image. It is "
    "meant to hold each finding for 90% of the images that have that finding. A shorter list is more useful.",
    "sensitivity": "Sensitivity: the share of the images with a finding for which its probability is above 50%. A "
    "rare finding seldom reaches 50%, so read the AUROC and the differential too.",
    "specificity": "Specificity: the share of the images without a finding for which its probability is at most 50%.",
    "ndcg_at_10": "{usual} Two images match by the share of their findings that both have. Two images without "
    "findings match fully.",
    "recall_at_1": "R@1 (recall): how often the nearest image shares a finding with the query. If the query has no "
    "finding, a neighbour with no finding is right.",
    "balanced_recall_at_1": "Balanced R@1: the mean R@1 over categories of queries. Each finding is a category, and "
    "the images without a finding form one more. A query counts under its rarest finding, but a neighbour that shares "
    "any of its findings is right.",
    "map_at_r": "{usual} Here an image is right if it shares a finding with the query.",
    "nmi": "{usual} Here the class of an image is its rarest finding.",
    "per_class": "In this table, a query with several findings counts only for the rarest of them. The counts "
    "are therefore smaller than in the table of predictions. A neighbour is right if it shares any finding with the "
    "query, even one that is not named in the row.",
}


@register_kind
@dataclass(frozen=True)
class Findings(LabelKind):
    """Labels that are sets of findings. Relevance is the overlap (Jaccard) of the findings known for both cases.

    `Labels.values` is a matrix with a column for each name, which holds 1 for present, 0 for absent, or `UNKNOWN`. One
    of the columns stands for having no finding. `Labels.numbers` holds each case's rarest finding.
    """

    name = "findings"
    loss = "binary_cross_entropy"
    subgroup_metrics = ("auroc", "balanced_accuracy", "differential_coverage", "ndcg_at_10", "recall_at_1")
    mean_sensitivity = None
    plots_left_out = ("mistakes", "answered", "confusion")
    opening_templates = ("opening_auroc.html", "opening_ndcg.html")
    wording = Wording(
        noun="finding",
        near_neighbours="share the query's findings",
        match="the neighbours that share a finding with the query, or that have no finding when the query has none",
        relevance="For nDCG@10, the relevance of one image to another was graded: it was the number of findings that "
        "both had, divided by the number that either had (the Jaccard index), and 1 if neither had a finding. For "
        "R@1 to R@10 and MAP@R, a neighbour was right if it shared any finding with the query or if neither had one, "
        "and was otherwise wrong. Findings that were unknown for either image were ignored.",
        unknown_classes="The model cannot name these findings. Such an image still counts for its other findings.",
        unscored="findings have fewer than {} too rare to score reliably",
        unfamiliar="no prediction, and counted as negative for every finding",
        doubt="The other labels are those with one finding more or one fewer.",
        misleading_metrics=("accuracy",),
        reliability_axes=("Probability of a finding, %", "Images with it, %"),
        counting="An image counts for each of its findings.",
        map_colour=" An image has the colour of its rarest finding.",
        terms=_TERMS,
    )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        return cls() if stored.get("findings") is True else None

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"findings": True}

    def cell_settings(self) -> dict[str, Any]:
        """Return the setting that reads a table as findings, even if each of its rows has only one finding."""
        return {"findings": True}

    def flags(self) -> dict[str, str]:
        return {"--label-separator": "|"}

    def parts(self, label: str) -> list[str]:
        """Return the label's present findings.

        A case with none gets the class "No Finding", or "No known finding" if some findings are unknown.
        """
        if not label:
            return [label]
        present, unknown = findings_in(label)
        return present or [NO_KNOWN_FINDING if unknown else NO_FINDING]

    def label_of(self, names: Sequence[str]) -> str:
        return as_text(names)

    def named(self, labels: Iterable[str]) -> set[str]:
        return {name for label in set(labels) for names in findings_in(label) for name in names}

    def classes(self, labels: Iterable[str]) -> list[str]:
        present = {part for label in set(labels) - {""} for part in self.parts(label)}
        return self.in_order(present - {NO_FINDING, NO_KNOWN_FINDING})

    def votes(self, labels: Sequence[str]) -> list[tuple[str, float]]:
        """Return each finding with its share of the labels, among the labels for which the finding is known."""
        counts = Counter(part for label in labels for part in self.parts(label))
        unknown = Counter(name for label in labels for name in findings_in(label)[1])
        return [(name, count / (len(labels) - unknown[name])) for name, count in counts.most_common()]

    def respelt(self, label: str, spelling_of: Callable[[str], str]) -> str:
        return as_text(*(map(spelling_of, names) for names in findings_in(label))) if label else spelling_of(label)

    def check_for_training(self, labels: Sequence[str], source: str) -> None:
        counts, unknown = Counter[str](), Counter[str]()
        for label, count in Counter(labels).items():
            for tally, names in zip((counts, unknown), findings_in(label), strict=True):
                tally.update(dict.fromkeys(names, count))
        never_absent = sorted(name for name, count in counts.items() if count + unknown[name] == len(labels))
        if not counts or len(never_absent) == len(counts) or any(unknown[name] for name in never_absent):
            raise LookalikeError(
                f"A finding is learned from images with it and images without, but {source} has none "
                f"{f'without {some_of(never_absent)}' if counts else 'with a finding'}. If a blank cell means "
                "that a finding is absent, pass --blank absent. Or leave its column out of --label."
            )
        if unknown:
            note(
                f"Training and metrics ignore {counted(unknown.total(), 'uncertain or blank finding')}. "
                "To count such findings as present or absent, pass --uncertain or --blank."
            )

    def check_can_be_ordered(self, source: str) -> None:
        raise LookalikeError(f"--grades orders one class for each image, but {source} has several findings.")

    def check_can_score(self, model_kind: LabelKind) -> None:
        if model_kind != self:
            raise LookalikeError(
                "These data have several findings for each image, but the model learned one class for each image."
            )

    def warn_if_misread(self, model_kind: LabelKind) -> None:
        if model_kind != self:
            warn(
                "The model learned one class for each image, so each mixture of findings counts as a class of its own."
            )

    def adopt(
        self, labels: set[str], read_as: LabelKind, classes: Sequence[str], columns: Sequence[str]
    ) -> tuple[LabelKind, dict[str, str]]:
        """Respell the findings as the model spells them.

        If the data have a column for each finding, a model's finding without a column becomes unknown.
        """
        spellings = {folded(name): name for name in classes}
        without_column = [name for name in classes if columns and folded(name) not in map(folded, columns)]

        def converted(label: str) -> str:
            present, unknown = findings_in(self.respelt(label, lambda name: spellings.get(folded(name), name)))
            return as_text(present, [*unknown, *without_column])

        return self, {label: converted(label) for label in labels if label}

    def numbered(self, labels: Sequence[str], classes: Sequence[str] = ()) -> Labels:
        names = [*classes, NO_FINDING, *sorted(self.named(labels) - set(classes))]
        column_of = {name: number for number, name in enumerate(names)}
        distinct, rows = np.unique(labels, return_inverse=True)
        indicators = np.zeros((len(distinct), len(names)), np.int8)
        for row, label in zip(indicators, distinct.tolist(), strict=True):
            present, unknown = findings_in(label)
            row[[column_of[name] for name in present]] = 1
            row[len(classes)] = 0 if present else UNKNOWN if unknown else 1
            row[[column_of[name] for name in unknown] if label else slice(None)] = UNKNOWN
        counts = np.bincount(rows, minlength=len(distinct)) @ (indicators == 1)
        rarest = np.where(indicators == 1, counts, np.inf).argmin(axis=1)
        return Labels(
            np.where((indicators == 1).any(axis=1), rarest, len(classes))[rows], names, self, indicators[rows]
        )

    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray:
        both = _indicators(ours, 1) @ _indicators(theirs, 1).T
        either = both + _indicators(ours, 1, with_none=False) @ _indicators(theirs, 0, with_none=False).T
        either += _indicators(ours, 0, with_none=False) @ _indicators(theirs, 1, with_none=False).T
        return np.divide(both, either, out=np.full_like(both, np.nan), where=either > 0)

    def matches(self, ours: Labels, theirs: Labels) -> np.ndarray:
        return _indicators(ours, 1) @ _indicators(theirs, 1).T > 0

    def have(self, labels: Labels, number: int) -> np.ndarray:
        return labels.values[:, number] == 1

    def truths(self, labels: Labels, class_count: int) -> np.ndarray:
        return labels.values[:, :class_count]

    def batch_class_count(self, class_count: int) -> int:
        """Return one more than the number of findings, since having no finding has a class number too."""
        return class_count + 1

    def check_objective(self, name: str, takes_findings: bool) -> None:
        if not takes_findings:
            raise LookalikeError(
                f"The objective {name} takes one class for each image, but these data have several findings."
            )

    def usable_emphasis(self, emphasis: float) -> float:
        """Return 0, since emphasising the likeliest finding would suppress an image's other findings."""
        return 0

    def questions(self, truths: np.ndarray) -> list[np.ndarray]:
        """Return one classification problem for each finding, with the choices absent (0) and present (1)."""
        return list(truths.T.astype(np.int64))

    def join_probes(self, probes: list[np.ndarray]) -> np.ndarray:
        return np.column_stack([probe[:, 1] - probe[:, 0] for probe in probes])

    def join_probabilities(self, probabilities: list[np.ndarray]) -> np.ndarray:
        return np.column_stack([of_finding[:, 1] for of_finding in probabilities])

    def base_rates(self, truths: np.ndarray) -> np.ndarray:
        return (truths == 1).sum(axis=0) / (truths != UNKNOWN).sum(axis=0).clip(1)

    def conformal_pairs(self, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, findings = np.nonzero(truths == 1)
        return rows, findings

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return an independent probability for each finding. A case's probabilities need not sum to 1."""
        return expit(logits)

    def contrasts(self, class_count: int) -> np.ndarray:
        """Return the identity, since a finding's logit is already its log-odds against its absence."""
        return np.eye(class_count)

    def said(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities > 0.5

    def differential(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return (probabilities >= thresholds) | self.said(probabilities)

    def classes_with_evidence(self, classes: Sequence[str]) -> Sequence[str]:
        return classes

    def positive_classes(self, texts: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Return the named findings, or all findings if none is named."""
        return self._selected(texts, classes) or list(classes)

    def separate_decisions(self, positive: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(number,) for number in positive] if len(positive) > 1 else []

    def probability_of_any(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability of at least one of the findings, taking them to be independent."""
        return probabilities[:, 0] if probabilities.shape[1] == 1 else 1 - (1 - probabilities).prod(axis=1)

    def indicators(self, truths: np.ndarray, class_count: int) -> np.ndarray:
        return truths.astype(np.int8)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return logit(probabilities.astype(float).clip(1e-300, 1 - 1e-16))

    def split_probe(self, probe: np.ndarray) -> list[np.ndarray]:
        return [np.column_stack([-weights, weights]) / 2 for weights in probe.T]

    def completed_priors(self, given: Mapping[int, float], usual: np.ndarray) -> np.ndarray:
        return np.array([given.get(number, share) for number, share in enumerate(usual)])

    def frames_by_class(self, probabilities: np.ndarray, find: FindFrames) -> dict[int, np.ndarray]:
        return frames_of_each(probabilities, find)

    def join_frames(
        self, overall: np.ndarray, means: dict[int, np.ndarray], classes: Sequence[str]
    ) -> tuple[np.ndarray, list[int]]:
        """Give each finding that some frames show its mean probability over those frames.

        Other findings keep their mean over all frames.
        """
        case = overall.copy()
        case[list(means)] = [mean[number] for number, mean in means.items()]
        return case, []

    @classmethod
    def baselines(cls, class_sizes: Sequence[int]) -> list[Baseline]:
        rule, subject = "always giving each finding's commonest answer", "At a threshold of 50%, the predictions are"
        return [Baseline("auroc", 0.5, "guessing"), Baseline("balanced_accuracy", 0.5, rule, subject)]

    @classmethod
    def constant_prediction(cls, per_class: Mapping[str, Mapping[str, Any]]) -> None:
        """Return None, since a model that predicts one finding for every case may still predict the others well."""

    def card_sentences(self) -> list[str]:
        return ["An image can have several findings, and each gets a probability of its own."]

    def doubts(
        self, texts: list[str], labels: Labels, classes: list[str], held_out: list[np.ndarray | None]
    ) -> list[tuple[str, float, float]]:
        """Weigh each case's label against all labels that differ from it in one finding, and suggest the likeliest.

        As with classes, those labels together start with the same odds as the given label, and the commoner ones get
        more of that share. If each finding had even odds for itself, one of many rare findings would fit most cases.
        """
        ratios, weights = np.zeros((2, len(texts), len(classes)))
        for column, (truths, probabilities) in enumerate(
            zip(self.questions(labels.truths(len(classes))), held_out, strict=True)
        ):
            if probabilities is not None:
                given = truths[known := truths != UNKNOWN]
                rows, counts = np.arange(len(given)), np.bincount(given)
                ratios[known, column] = probabilities[rows, 1 - given] / probabilities[rows, given].clip(1e-12)
                # Without the limit, doubt about a rare finding that is present would drown out all other findings.
                weights[known, column] = np.minimum(1, counts[1 - given] / counts[given])
        odds = ratios * weights / weights.sum(axis=1, keepdims=True).clip(1e-12)
        doubts = []
        for text, of_case in zip(texts, odds, strict=True):
            (present, unknown), best, total = findings_in(text), float(of_case.max()), float(of_case.sum())
            suggested = as_text(set(present) ^ {classes[of_case.argmax()]}, unknown) if best > 1 else text
            doubts.append((suggested, max(best, 1) / (1 + total), total / (1 + total)))
        return doubts

    def passing(self, labels: Sequence[str], sign: str, value: str) -> list[str] | None:
        if not value:
            return None
        if sign in ORDERINGS:
            raise LookalikeError(Message("Findings have no order. Filter them with label=NAME or label!=NAME."))
        wanted = {folded(name) for name in self.parts(value)}
        if sign == "=":
            return [label for label in labels if label and wanted <= set(map(folded, self.parts(label)))]
        return [
            label
            for label in labels
            if label and not wanted & set(map(folded, self.parts(label) + findings_in(label)[1]))
        ]

    def choices_meant(self, value: str, choices: Sequence[str], passing: Collection[str]) -> list[str]:
        return [choice for choice in choices if folded(choice) == folded(value)]

    def typed_label(self, text: str, table: TableRules) -> str:
        if not text.strip("|? "):
            raise LookalikeError(Message(f"Name the findings, or say {NO_FINDING}."))
        label = self.respelt(text, table.spelling_of)
        table.check_findings(label, self.named([label]))
        return label

    def check_can_mark(self, finding: str) -> None:
        if "|" in finding or finding.strip()[-1:] in ("", "?") or means_none(finding):
            raise LookalikeError(Message("Name one finding."))

    def marked(self, label: str, finding: str, present: bool, choices: Sequence[str]) -> str:
        """Return the label with one finding set to present or absent, and the other findings unchanged.

        If the case had no label, all other `choices` become unknown for it.
        """
        others, unknown = (set(names) - {finding} for names in (findings_in(label) if label else ([], choices)))
        return as_text(others | {finding} if present else others, unknown)

    def background_class(self, name: str | None, classes: Sequence[str]) -> str:
        backgrounds = {folded(WITHOUT + finding): WITHOUT + finding for finding in classes}
        if folded(name or "") not in backgrounds:
            raise LookalikeError(f"Choose what to segment with --finding, from: {some_of(classes, 30)}.")
        return backgrounds[folded(name or "")]

    def for_segmenter(self, labels: set[str], read_as: LabelKind, background: str) -> tuple[LabelKind, dict[str, str]]:
        """Convert the labels to two classes: with the finding to segment, and without it.

        A case for which the finding is unknown gets no label.
        """
        finding = background.removeprefix(WITHOUT)

        def class_of(label: str) -> str:
            present, unknown = (list(map(folded, names)) for names in findings_in(label))
            return finding if folded(finding) in present else "" if folded(finding) in unknown else background

        return Classes(), {label: class_of(label) for label in labels if label}


def _indicators(labels: Labels, value: int, with_none: bool = True) -> np.ndarray:
    """Return a matrix (N, names) that is 1 where a case's label indicator has this value, and otherwise 0.

    `with_none` keeps the column that stands for having no finding.
    """
    indicators = (labels.values == value).astype(np.float32)
    return indicators if with_none else np.delete(indicators, labels.names.index(NO_FINDING), axis=1)
