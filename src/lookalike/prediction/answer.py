"""A prediction as users get it, and the maps of its evidence."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from lookalike.data.labels.text import folded
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.explain import raw_attributions
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder

# --- What a model takes some images for.


@dataclass(frozen=True)
class Frames:
    """What the frames, slices or tiles of one case show. They are numbered from 0, in the order in which they are read.

    Attributes:
        count: How many were scored. Blank and damaged ones are not.
        shown_in: For each class that the case shows, the numbers of the frames that show it.
        unfamiliar: The numbers of the frames that are unlike the training images.
    """

    count: int
    shown_in: dict[str, list[int]]
    unfamiliar: list[int]


@dataclass(frozen=True)
class Answer:
    """What a model takes some images for, and how sure it is.

    Attributes:
        probabilities: (N, C), in the order of the model's `classes`. All are equal for an unfamiliar image. Those of
            findings need not sum to 1, and for an unfamiliar image are how common each finding is.
        predicted: Each image's likeliest class, or `None` for an unfamiliar one. With findings it is all that are
            likelier than not, joined by bars, or `"No Finding"`. If a clip's frames show several classes, they are
            joined by bars too.
        differential: For each image the classes that cannot be ruled out, the likeliest first.
        unfamiliar: (N,) whether the image is unlike those that the model learned from.
        notes: What the answers rest on, and their limits.
        classes: The model's.
        grade: (N,) the expected grade, and NaN for an unfamiliar image. `None` unless the model learned grades.
        frames: For each case that was scored frame by frame, its `count` of frames, the frames that each class is
            `shown_in`, and the `unfamiliar` frames. `None` for any other case, and `None` as a whole if there is none.
        case: With `per_image`, (N,) the place of each row's case among those that were given.
        number: With `per_image`, (N,) the number of each row's frame, slice or tile in its case, from 0.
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

    def to_frame(self) -> Any:
        """The answers as `lookalike predict` writes them.

        Returns:
            A pandas DataFrame with the columns `predicted`, any `grade`, `p_<class>`, `differential` and `unfamiliar`.
                Cases of many images add `frames`, and `per_image` adds `case` and `number`.
        """
        import pandas

        table = pandas.DataFrame(rows_of(self))
        if self.case is not None:
            table.insert(0, "case", self.case)
        return table


def joined_answers(answers: Sequence[Answer]) -> Answer:
    """The rows of one model's answers, of which there is at least one."""

    def joined(name: str) -> Any:
        arrays = [getattr(answer, name) for answer in answers]
        return None if arrays[0] is None else np.concatenate(arrays)

    frames = [one for answer in answers for one in answer.frames or [None] * len(answer.predicted)]
    return Answer(
        probabilities=joined("probabilities"),
        predicted=[one for answer in answers for one in answer.predicted],
        differential=[one for answer in answers for one in answer.differential],
        unfamiliar=joined("unfamiliar"),
        notes=list(dict.fromkeys(note for answer in answers for note in answer.notes)),
        classes=answers[0].classes,
        grade=joined("grade"),
        frames=frames if any(frames) else None,
        case=joined("case"),
        number=joined("number"),
    )


def rows_of(answer: Answer) -> list[dict[str, Any]]:
    return [
        ({} if answer.number is None else {"number": int(answer.number[row])})
        | {"predicted": answer.predicted[row]}
        | ({} if answer.grade is None else {"grade": None if answer.unfamiliar[row] else float(answer.grade[row])})
        | {f"p_{name}": float(value) for name, value in zip(answer.classes, own, strict=True)}
        | {"differential": answer.differential[row], "unfamiliar": bool(answer.unfamiliar[row])}
        | ({} if answer.frames is None else {"frames": (frames := answer.frames[row]) and asdict(frames)})
        for row, own in enumerate(answer.probabilities)
    ]


def number_ranges(numbers: Sequence[int]) -> list[str]:
    """Rising numbers as ranges: 3, 4, 5 and 9 give `3-5` and `9`."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1) if numbers else []
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


# --- Where an image speaks for each finding. The predictor is linear in the embedding, so the shares are exact.

# The level sets only the differential, so any level serves a caller that does not use the differential.
ANY_LEVEL = 0.9


class Answering(Protocol):
    def answer(self, encoded: Encoded, level: float) -> Answer: ...

    def directions(self) -> np.ndarray: ...


def direction_of(finding: str, encoder: Encoder, predictor: Answering) -> np.ndarray:
    """(D,)."""
    model = encoder.description
    if not model.label_kind.classes_with_evidence(model.classes):
        raise LookalikeError(Message("This model learned no findings. To allow only one class, filter by label=NAME."))
    if folded(finding) not in (known := list(map(folded, model.classes))):
        raise LookalikeError(Message(f"The model knows no such finding. Choose from: {some_of(model.classes, 30)}."))
    return predictor.directions()[:, known.index(folded(finding))]


def evidence_in(
    pair: Sequence[Image.Image], encoder: Encoder, predictor: Answering | None
) -> dict[str, dict[str, Any]]:
    """As `Explanation.findings`, for two reduced images."""
    model = encoder.description
    if not (predictor and model.label_kind.classes_with_evidence(model.classes)):
        return {}
    outputs, directions, weights = encoder.run(pair, positions=True), predictor.directions(), encoder.subspaces.weights
    answer = predictor.answer(encoder.encode_outputs(outputs), ANY_LEVEL)
    maps = [one.weighted(weights).positions @ directions for one in raw_attributions(encoder, pair, outputs)]
    return {
        model.classes[number]: {
            f"probability_{side}": None if odd else float(own[number])
            for side, own, odd in zip("ab", answer.probabilities, answer.unfamiliar, strict=True)
        }
        | {f"map_{side}": own[:, :, number] for side, own in zip("ab", maps, strict=True)}
        for number in np.argsort(-answer.probabilities.sum(axis=0), kind="stable")
    }
