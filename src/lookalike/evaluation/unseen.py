"""Keeping what a model has seen out of its evaluation."""

import numpy as np

from lookalike.console import muted, note
from lookalike.data.cases.stack import files_of
from lookalike.data.dataset import Case, Dataset
from lookalike.data.patients import with_known_groups
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.planning.config import Config
from lookalike.planning.options import Split
from lookalike.storage.run_folder import RunFolder


def unseen_rows(run: RunFolder, config: Config, dataset: Dataset, on: Split | None) -> tuple[np.ndarray, int]:
    """The rows of other data that the run did not train on, and how many it did."""
    own = _own_samples(run, dataset)
    if not own:
        dataset.warn("This model came without the list of its training images. If some are among these, they leak.")
    trained = _trained(own, config)
    split_of, digests = {one.digest: one.split for one in own}, [one.digest for one in dataset.cases]
    chosen = [row for row, one in enumerate(dataset.cases) if on in (None, one.split or split_of.get(one.digest))]
    learned = {one.digest for one in trained}
    # A case's images may come alone, or joined in another way.
    files = {file for one in trained if one.images for file in files_of(one.input)}
    rows = np.array([row for row in chosen if digests[row] not in learned], dtype=int)
    if files:
        rows = rows[[files.isdisjoint(files_of(dataset.cases[row].input)) for row in rows]]
    if left_out := len(chosen) - len(rows):
        note(f"Leaving out {left_out:,} images that the run trained on.")
    scored = [dataset.cases[row] for row in rows]
    if on is None:
        warn_of_validation_images(dataset, scored, own, "To leave them out, pass --on test.")
    return rows, left_out


def warn_of_validation_images(dataset: Dataset, scored: list[Case], own: list[Case], advice: str) -> None:
    digests = {one.digest for one in own if one.split == "val"}
    if validated := sum(one.digest in digests for one in scored):
        dataset.warn(f"{validated:,} of these images chose the model as its validation split. {advice}")


def trained_samples(run: RunFolder, config: Config, other: Dataset) -> list[Case]:
    """With their groups in the form that the `other` data give them."""
    with muted():
        return _trained(_own_samples(run, other), config)


def _own_samples(run: RunFolder, other: Dataset) -> list[Case]:
    return with_known_groups(read_split(run.split).cases, other.cases) if run.marker.exists() else []


def _trained(cases: list[Case], config: Config) -> list[Case]:
    return [one for one in cases if one.split == "train" or (one.split == "val" and config.budget.refit)]


def check_split_is_unseen(config: Config, on: Split) -> None:
    if on == "val" and config.budget.refit:
        raise LookalikeError(
            "A refitted model has trained on the validation split, so it can only be scored --on test."
        )
