"""The cases that shaped a model before its own run did, which are those of the runs behind `--start-from`."""

from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.config.request import method_of, run_of
from lookalike.config.settings import read_config
from lookalike.data.dataset import Case
from lookalike.data.split_file import read_split
from lookalike.inference.model_folder import DESCRIPTION_FILE

UNKNOWN_ANCESTOR = (
    "An earlier model that was given to --start-from has no run folder where it was then, so its training images are "
    "unknown. If any of them are scored here, the metrics are too high."
)


@dataclass(frozen=True)
class Ancestors:
    """The run that a model started from, the run that this one started from, and so on."""

    cases: list[list[Case]]
    """For each of these runs, the cases that it learned, in the split `train`, and those that chose it, in `val`."""
    is_complete: bool
    """Whether all of these runs could be found."""

    @classmethod
    def of(cls, start_from: str | None) -> "Ancestors":
        cases: list[list[Case]] = []
        visited: set[Path] = set()  # A run that was overwritten can seem to descend from itself.
        while start_from and (run := run_of(start_from)).path not in visited:
            visited.add(run.path)
            if not (run.marker.exists() and run.model.exists()):
                return cls(cases, is_complete=(run.path / DESCRIPTION_FILE).exists() and not method_of(start_from))
            config = read_config(run.config)
            if method_of(start_from):
                if not (of_run := [case for case in read_split(run.split).cases if case.split in ("train", "val")]):
                    return cls(cases, is_complete=False)
                cases.append([replace(case, split="train") for case in of_run] if config.budget.refit else of_run)
            start_from = config.start_from
        return cls(cases, is_complete=True)
