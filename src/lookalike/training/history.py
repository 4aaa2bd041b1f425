"""What happened in each round of a training."""

from pathlib import Path

from lookalike.storage.manifest import Round
from lookalike.storage.spreadsheet import write_csv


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
