"""What happened in each round of a training."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lookalike.storage.spreadsheet import write_csv

_STORED_METRICS = "figures"


@dataclass(frozen=True, kw_only=True)
class Round:
    steps: int
    loss: float
    metrics: dict[str, float]
    """On the validation split."""
    sizes: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    """The subspaces as they were validated, before any split that the round led to."""
    phase: str = "training"
    split: bool = False
    kept: bool
    """Whether it became the best so far among the rounds that may be kept."""
    step_seconds: float
    other_seconds: float

    def as_json(self) -> dict[str, Any]:
        return {_STORED_METRICS if key == "metrics" else key: value for key, value in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Round":
        return cls(**{"metrics" if key == _STORED_METRICS else key: value for key, value in stored.items()})


def best_round(history: list[Round]) -> int:
    return max(index for index, past in enumerate(history) if past.kept)


def write_history(path: Path, history: list[Round]) -> None:
    rows, steps = [], 0
    for number, past in enumerate(history, 1):
        steps += past.steps
        row = {"round": number, "step": steps, "phase": past.phase, "loss": past.loss}
        row |= {f"val_{name}": value for name, value in past.metrics.items()}
        row |= {"subspaces": " ".join(map(str, past.sizes)), "split": past.split}
        rows.append(row | {"seconds": round(past.step_seconds + past.other_seconds, 2)})
    write_csv(path, rows)


def steps_of_best(history: list[Round]) -> int:
    return sum(past.steps for past in history[: best_round(history) + 1])
