"""What a model takes some images for."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Answer:
    """What a model takes some images for, and how sure it is.

    Attributes:
        probabilities: (N, C), in the order of the model's `classes`. All are equal for an unfamiliar image. Those of
            findings need not sum to 1, and for an unfamiliar image are how common each finding is.
        predicted: Each image's likeliest class, or `None` for an unfamiliar one. With findings it is all that are
            likelier than not, joined by bars, or `"No Finding"`.
        differential: For each image the classes that cannot be ruled out, the likeliest first.
        unfamiliar: (N,) whether the image is unlike those that the model learned from.
        notes: What the answers rest on, and their limits.
        classes: The model's.
        grade: (N,) the expected grade, and NaN for an unfamiliar image. `None` unless the model learned grades.
    """

    probabilities: np.ndarray
    predicted: list[str | None]
    differential: list[list[str]]
    unfamiliar: np.ndarray
    notes: list[str]
    classes: list[str]
    grade: np.ndarray | None = None

    def to_frame(self) -> Any:
        """The answers as `lookalike predict` writes them.

        Returns:
            A pandas DataFrame with the columns `predicted`, any `grade`, `p_<class>`, `differential` and `unfamiliar`.
        """
        import pandas

        return pandas.DataFrame(rows_of(self))


def rows_of(answer: Answer) -> list[dict[str, Any]]:
    return [
        {"predicted": answer.predicted[row]}
        | ({} if answer.grade is None else {"grade": None if answer.unfamiliar[row] else float(answer.grade[row])})
        | {f"p_{name}": float(value) for name, value in zip(answer.classes, own, strict=True)}
        | {"differential": answer.differential[row], "unfamiliar": bool(answer.unfamiliar[row])}
        for row, own in enumerate(answer.probabilities)
    ]
