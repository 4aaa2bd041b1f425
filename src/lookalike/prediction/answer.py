"""A prediction in the form that users get."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any, Protocol

import numpy as np

from lookalike.data.labels.text import folded
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.metrics.operating_points import Decisions

# The level sets only the differential, so any level serves a caller that does not use the differential.
ANY_LEVEL = 0.9


@dataclass(frozen=True)
class Frames:
    """The classes that the frames, slices or tiles of one case show. Frames are numbered from 0 in reading order.

    Attributes:
        count: The number of frames that were scored. Blank and damaged frames are not scored.
        shown_in: For each class that the case shows, the numbers of the frames that show it.
        unfamiliar: The numbers of the frames that are unlike the training images.
        shown_at: For a video, the seconds of the first and the last frame of each run of frames in `shown_in`.
        unfamiliar_at: The same seconds for the `unfamiliar` frames.
    """

    count: int
    shown_in: dict[str, list[int]]
    unfamiliar: list[int]
    shown_at: dict[str, list[list[float]]] | None = None
    unfamiliar_at: list[list[float]] | None = None

    def timed(self, seconds: np.ndarray) -> "Frames":
        """Return a copy with seconds, if the times (P,) of all the case's images are those of a single video."""
        if not (np.diff(seconds) > 0).all():
            return self

        def spans(numbers: list[int]) -> list[list[float]]:
            return [seconds[run[[0, -1]]].tolist() for run in _runs(numbers)]

        shown_at = {name: spans(numbers) for name, numbers in self.shown_in.items()}
        return replace(self, shown_at=shown_at, unfamiliar_at=spans(self.unfamiliar))

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Answer:
    """A model's predictions for N cases, with their uncertainty.

    Attributes:
        probabilities: An (N, C) array of class probabilities, in the order of `classes`. An unfamiliar image gets
            equal probabilities. The probabilities of findings need not sum to 1, and an unfamiliar image gets each
            finding's frequency among the training images.
        predicted: Each image's likeliest class, or `None` for an unfamiliar one. For a model of findings, it lists
            all findings that are likelier than not, joined by `|`, or is `"No Finding"`. If a clip's frames show
            several classes, they are joined by `|` too.
        differential: For each image the classes that cannot be ruled out, the likeliest first.
        unfamiliar: An (N,) array that says whether each image is unlike the model's training images.
        notes: Sentences that say which data the predictions rest on, and what their limits are.
        classes: The names of the model's C classes or findings.
        grade: An (N,) array of expected grades, with NaN for an unfamiliar image. It is `None` unless the model
            learned grades.
        frames: For each case that was scored frame by frame, its `count` of frames, the frames that each class is
            `shown_in`, and the `unfamiliar` frames. Any other case has `None`. The whole attribute is `None` if no
            case was scored frame by frame.
        case: With `per_image`, an (N,) array with the position of each row's case in the list that was given.
        number: With `per_image`, an (N,) array with the number of each row's frame, slice or tile in its case, from 0.
        seconds: With `per_image`, an (N,) array with the time of each row's frame in its video, or else NaN.
        priors: A (C,) array with the share of each class in the population that the probabilities are for.
        decisions: The model's operating point with each case's scores, or `None` if the model has no operating point.
            Read it through `positive`, `positive_score` and `positive_findings`.
        value: For a model that learned a number, an (N,) array of the predicted values. Such a model has no classes,
            probabilities or differential. An unfamiliar image gets the `median`.
        low: An (N,) array with the lower end of each value's interval. It is NaN if the run has too few validation
            images. For an unfamiliar image, the interval spans the middle 98% of the training values.
        high: An (N,) array with the upper end of each value's interval.
        median: The median of the training values, which is the best answer that ignores the image.
    """

    probabilities: np.ndarray
    predicted: list[str | None]
    differential: list[list[str]]
    unfamiliar: np.ndarray
    notes: list[str]
    classes: list[str]
    grade: np.ndarray | None = None
    frames: list[Frames | None] | None = None
    case: np.ndarray | None = None
    number: np.ndarray | None = None
    seconds: np.ndarray | None = None
    priors: np.ndarray | None = None
    decisions: Decisions | None = None
    value: np.ndarray | None = None
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    median: float | None = None

    @property
    def outputs(self) -> np.ndarray:
        """The array that the metrics score: the probabilities, or the columns `value`, `low`, `high` and `median`."""
        if self.value is None:
            return self.probabilities
        return np.column_stack(np.broadcast_arrays(*map(np.asarray, (self.value, self.low, self.high, self.median))))

    @property
    def positive(self) -> np.ndarray | None:
        """An (N,) array that says whether each case is positive at the model's operating point, if it has one.

        An unfamiliar image is positive if the threshold was chosen for a sensitivity, and otherwise negative.
        """
        return None if self.decisions is None else self.decisions.called[:, 0]

    @property
    def positive_score(self) -> np.ndarray | None:
        """An (N,) array with the probability of any positive class, which is compared with the threshold.

        It is NaN for an unfamiliar image, and `priors` do not change it.
        """
        return None if self.decisions is None else np.where(self.unfamiliar, np.nan, self.decisions.scores[:, 0])

    @property
    def positive_findings(self) -> list[list[str]] | None:
        """For each case the findings that reach their separate thresholds, if the operating point has those."""
        if self.decisions is None or not (thresholds := self.decisions.point.thresholds[1:]):
            return None
        findings = [self.classes[threshold.classes[0]] for threshold in thresholds]
        return [list(compress(findings, called)) for called in self.decisions.called[:, 1:]]

    def to_frame(self) -> Any:
        """Return the predictions as a table, in the form that `lookalike predict` writes.

        Returns:
            A pandas DataFrame with the columns `predicted`, any `grade`, `p_<class>`, `differential` and `unfamiliar`.
                Cases of many images add `frames`, and `per_image` adds `case`, `number` and any `seconds`.
                An operating point adds `positive`, `positive_score` and any `positive_findings`. A model that learned a
                number has the columns `value`, `low`, `high` and `unfamiliar`.
        """
        table = data_frame(rows_of(self))
        if self.case is not None:
            table.insert(0, "case", self.case)
        return table


def data_frame(rows: list[dict[str, Any]]) -> Any:
    """Return the rows as a pandas DataFrame, for the `to_frame` method of a result."""
    try:
        import pandas
    except ImportError as error:
        raise LookalikeError("to_frame() needs pandas. Install it with: pip install pandas") from error
    return pandas.DataFrame(rows)


def joined_answers(answers: Sequence[Answer]) -> Answer:
    """Concatenate one model's predictions into a single `Answer`. The list must not be empty."""

    def joined(name: str) -> Any:
        arrays = [getattr(answer, name) for answer in answers]
        return None if arrays[0] is None else np.concatenate(arrays)

    frames = [of_case for answer in answers for of_case in answer.frames or [None] * len(answer.predicted)]
    decided = [answer.decisions for answer in answers if answer.decisions]
    return Answer(
        probabilities=joined("probabilities"),
        predicted=[label for answer in answers for label in answer.predicted],
        differential=[names for answer in answers for names in answer.differential],
        unfamiliar=joined("unfamiliar"),
        notes=list(dict.fromkeys(note for answer in answers for note in answer.notes)),
        classes=answers[0].classes,
        grade=joined("grade"),
        frames=frames if any(frames) else None,
        case=joined("case"),
        number=joined("number"),
        seconds=joined("seconds"),
        priors=answers[0].priors,
        value=joined("value"),
        low=joined("low"),
        high=joined("high"),
        median=answers[0].median,
        decisions=Decisions(decided[0].point, np.vstack([part.scores for part in decided])) if decided else None,
    )


def rows_of(answer: Answer) -> list[dict[str, Any]]:
    """Return one dict for each predicted case, with the columns that `lookalike predict` writes."""
    if answer.value is not None:
        return [
            _place_of(answer, row)
            | {name: None if np.isnan(x) else x for name, x in zip(("value", "low", "high"), outputs, strict=False)}
            | {"unfamiliar": bool(answer.unfamiliar[row])}
            for row, outputs in enumerate(answer.outputs.tolist())
        ]
    decided = _decision_columns(answer)
    return [
        _place_of(answer, row)
        | {"predicted": answer.predicted[row]}
        | ({} if answer.grade is None else {"grade": None if answer.unfamiliar[row] else float(answer.grade[row])})
        | {name: column[row] for name, column in decided.items()}
        | {f"p_{name}": float(value) for name, value in zip(answer.classes, probabilities, strict=True)}
        | {"differential": answer.differential[row], "unfamiliar": bool(answer.unfamiliar[row])}
        | ({} if answer.frames is None else {"frames": (frames := answer.frames[row]) and frames.as_json()})
        for row, probabilities in enumerate(answer.probabilities)
    ]


def _place_of(answer: Answer, row: int) -> dict[str, Any]:
    """Return the columns that say which image of its case a row is for, if the rows are for single images."""
    number = {} if answer.number is None else {"number": int(answer.number[row])}
    seconds = np.nan if answer.seconds is None else float(answer.seconds[row])
    return number | ({} if np.isnan(seconds) else {"seconds": seconds})


def _decision_columns(answer: Answer) -> dict[str, list[Any]]:
    positive, scores, findings = answer.positive, answer.positive_score, answer.positive_findings
    if positive is None or scores is None:
        return {}
    columns = {"positive": positive.tolist(), "positive_score": [None if np.isnan(x) else x for x in scores.tolist()]}
    return columns | ({} if findings is None else {"positive_findings": findings})


def with_joined_lists(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of `rows_of` for a CSV file, with each list of classes joined by `|`."""
    return {name: "|".join(cell) if isinstance(cell, list) else cell for name, cell in row.items()}


def number_ranges(numbers: Sequence[int], first: int = 0) -> list[str]:
    """Abbreviate ascending numbers as ranges, so that 3, 4, 5 and 9 give `3-5` and `9`. People count with `first=1`."""
    return [f"{run[0] + first}-{run[-1] + first}" if len(run) > 1 else str(run[0] + first) for run in _runs(numbers)]


def time_ranges(spans: Sequence[Sequence[float]]) -> list[str]:
    """Write the spans of `Frames.shown_at` as ranges, such as `2-4.8` and `9`."""
    return ["-".join(f"{seconds:.10g}" for seconds in dict.fromkeys(span)) for span in spans]


def _runs(numbers: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1) if numbers else []


class Answering(Protocol):
    """What the gallery and the explanations need from a predictor."""

    def answer(self, encoded: Encoded, level: float) -> Answer: ...

    def logits(self, encoded: Encoded) -> np.ndarray: ...

    def directions(self) -> np.ndarray: ...


def direction_of(finding: str, encoder: Encoder, predictor: Answering) -> np.ndarray:
    """Return the direction (D,) in the embedding along which the predictor's logit for this finding rises."""
    model = encoder.description
    if not model.label_kind.classes_with_evidence(model.classes):
        raise LookalikeError(Message("This model learned no findings. To allow only one class, filter by label=NAME."))
    if folded(finding) not in (known := list(map(folded, model.classes))):
        raise LookalikeError(Message(f"The model knows no such finding. Choose from: {some_of(model.classes, 30)}."))
    return predictor.directions()[:, known.index(folded(finding))]
