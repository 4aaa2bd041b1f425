"""A probability for each class, and the classes that cannot be ruled out."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy.special import softmax

from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.familiarity import FEWEST_IMAGES, Familiarity
from lookalike.metrics.calibration import conformal_thresholds, fewest_cases, fit_scales, held_out_probabilities
from lookalike.metrics.probes import fit_probe, logits_of
from lookalike.models.encoder import Encoded
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import FORMAT_VERSIONS, check_version

# Fewer than a search warns of, since each of these loses its answer.
_SHARE_UNFAMILIAR = 0.01


@dataclass(frozen=True)
class Answer:
    """What a model takes some images for, and how sure it is.

    Attributes:
        probabilities: (N, C), in the order of the model's `classes`. All are equal for an unfamiliar image.
        predicted: Each image's likeliest class, or `None` for an unfamiliar one.
        differential: For each image the classes that cannot be ruled out, the likeliest first.
        unfamiliar: (N,) whether the image is unlike those that the model learned from.
        notes: What the answers rest on, and their limits.
        classes: The model's.
    """

    probabilities: np.ndarray
    predicted: list[str | None]
    differential: list[list[str]]
    unfamiliar: np.ndarray
    notes: list[str]
    classes: list[str]

    def to_frame(self) -> Any:
        """The answers as `lookalike predict` writes them.

        Returns:
            A pandas DataFrame with the columns `predicted`, `p_<class>`, `differential` and `unfamiliar`.
        """
        import pandas

        return pandas.DataFrame(rows_of(self))


def rows_of(answer: Answer) -> list[dict[str, Any]]:
    return [
        {"predicted": answer.predicted[row]}
        | {f"p_{name}": float(value) for name, value in zip(answer.classes, own, strict=True)}
        | {"differential": answer.differential[row], "unfamiliar": bool(answer.unfamiliar[row])}
        for row, own in enumerate(answer.probabilities)
    ]


@dataclass(frozen=True)
class Predictor:
    probe: np.ndarray
    """(D + A + 1, C): from a vector, an appearance and a 1 to calibrated logits."""
    scores: np.ndarray
    score_labels: np.ndarray
    """(V,): each validation image's held-out probability for its class, and that class."""
    training_images: int
    familiarity: Familiarity | None

    @classmethod
    def fit(
        cls,
        train: Encoded,
        labels: np.ndarray,
        val: Encoded,
        val_labels: np.ndarray,
        val_groups: np.ndarray,
        ordinary: tuple[Encoded, Encoded] | None = None,
    ) -> "Predictor":
        """The model has fitted its training images, so a probe on its vectors alone is too sure, and knows only
        what training kept. Validation weighs it against a probe on the frozen features.

        `ordinary` are two sets of images that tell what is familiar, if not `train` and `val`.
        """
        probes = _fit_probes(train, labels, val, val_labels)
        return cls._calibrated(
            probes, len(labels), _logits(probes, val), val_labels, val_groups, ordinary or (train, val)
        )

    @classmethod
    def fit_by_folds(
        cls,
        train: Encoded,
        labels: np.ndarray,
        groups: np.ndarray,
        folds: np.ndarray,
        by_fold: list[Encoded],
        ordinary: tuple[Encoded, Encoded],
    ) -> tuple["Predictor", np.ndarray]:
        """`by_fold` are the same images under each fold's model. Also returns the held-out images' probabilities."""
        logits, held_out = np.empty((2, len(labels), labels.max() + 1)), folds >= 0
        for fold, encoded in enumerate(by_fold):
            probes = _fit_probes(encoded[folds != fold], labels[folds != fold], encoded[:0], labels[:0])
            logits[:, folds == fold] = _logits(probes, encoded[folds == fold])
        probes, val = (
            _fit_probes(train, labels, train[:0], labels[:0]),
            (logits[:, held_out], labels[held_out], groups[held_out]),
        )
        return cls._calibrated(probes, len(labels), *val, ordinary), held_out_probabilities(*val)

    @classmethod
    def _calibrated(
        cls,
        probes: list[np.ndarray],
        training_images: int,
        logits: np.ndarray,
        val_labels: np.ndarray,
        val_groups: np.ndarray,
        ordinary: tuple[Encoded, Encoded],
    ) -> "Predictor":
        scales, bias = fit_scales(logits, val_labels)
        first, second = (scale * probe for scale, probe in zip(scales, probes, strict=True))
        scores = held_out_probabilities(logits, val_labels, val_groups)[np.arange(len(val_labels)), val_labels]
        known, new = (part.appearances for part in ordinary)
        can_tell = min(len(known), len(new)) >= FEWEST_IMAGES
        familiarity = Familiarity.fit(known, new, _SHARE_UNFAMILIAR) if can_tell else None
        probe = np.vstack([first[:-1], second[:-1], first[-1] + second[-1] + bias])
        return cls(probe, scores, val_labels, training_images, familiarity)

    def answer(self, encoded: Encoded, classes: list[str], level: float) -> Answer:
        if not 0.5 <= level < 1:
            raise LookalikeError(Message(f"The level must be at least 0.5 and below 1, such as 0.9, not {level:g}."))
        probabilities = softmax(logits_of(self.probe, np.hstack([encoded.vectors, encoded.appearances])), axis=1)
        unfamiliar = np.zeros(len(probabilities), bool)
        if self.familiarity:
            unfamiliar = self.familiarity.is_unfamiliar(encoded.appearances)
        probabilities[unfamiliar] = 1 / len(classes)
        thresholds = conformal_thresholds(self.scores, self.score_labels, len(classes), level)
        possible = (probabilities >= thresholds) | (probabilities == probabilities.max(axis=1, keepdims=True))
        orders = np.argsort(-probabilities, axis=1, kind="stable")
        differential = [
            [classes[one] for one in order[own[order]]] for order, own in zip(orders, possible, strict=True)
        ]
        predicted = [None if odd else names[0] for names, odd in zip(differential, unfamiliar, strict=True)]
        return Answer(probabilities, predicted, differential, unfamiliar, self._notes(classes, level), list(classes))

    def _notes(self, classes: list[str], level: float) -> list[str]:
        basis = f"The answer rests on {self.training_images:,} training images of the model's {len(classes):,} classes"
        blind = ["There are too few images to tell which are unfamiliar."] * (self.familiarity is None)
        if not len(self.scores):
            return [
                f"{basis}. No validation image of those classes was kept from the training, so the probabilities are "
                "not calibrated, and no class is ruled out.",
                *blind,
            ]
        notes = [f"{basis}, and is calibrated on {len(self.scores):,} validation images."]
        counts, needed = np.bincount(self.score_labels, minlength=len(classes)), fewest_cases(level)
        if rare := [name for name, count in zip(classes, counts, strict=True) if count < needed]:
            notes.append(
                f"Ruling a class out at {100 * level:g}% takes {needed} validation images of it, so these are in "
                f"every differential: {some_of(rare)}."
            )
        return notes + blind

    def write(self, path: Path, model: str) -> None:
        """`model` is the identity of the encoder."""
        arrays = {name: np.ascontiguousarray(getattr(self, name)) for name in ("probe", "scores", "score_labels")}
        facts = {"format_version": FORMAT_VERSIONS["model"], "model": model, "training_images": self.training_images}
        arrays |= asdict(self.familiarity) if self.familiarity else {}
        write_bytes(path, save(arrays, {key: str(value) for key, value in facts.items()}))

    @classmethod
    def read(cls, path: Path, model: str) -> "Predictor | None":
        """None unless one is stored for this model."""
        if not path.exists():
            return None
        try:
            with safe_open(path, "np") as file:
                facts, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            check_version("model", int(facts["format_version"]), path)
            own = [arrays.pop(name) for name in ("probe", "scores", "score_labels")]
            predictor = cls(
                own[0], own[1], own[2], int(facts["training_images"]), Familiarity(**arrays) if arrays else None
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise LookalikeError(
                f"{path} is damaged. Delete it, and it is made again from the run's images."
            ) from error
        return predictor if facts["model"] == model else None


def _fit_probes(train: Encoded, labels: np.ndarray, val: Encoded, val_labels: np.ndarray) -> list[np.ndarray]:
    pairs = (train.vectors, val.vectors), (train.appearances, val.appearances)
    return [fit_probe(fitted, labels, held_out, val_labels) for fitted, held_out in pairs]


def _logits(probes: list[np.ndarray], encoded: Encoded) -> np.ndarray:
    """(2, N, C)."""
    return np.stack(list(map(logits_of, probes, (encoded.vectors, encoded.appearances))))
