"""Taking over an earlier run's split, so that its test images stay unseen as the data grow."""

from collections.abc import Sequence

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import SPLITS, Case, Dataset
from lookalike.data.images.files import without_suffix
from lookalike.data.patients import key_mark, with_known_groups
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.storage.run_folder import RunFolder


def inherited_splits(dataset: Dataset, run: RunFolder, by_class: bool) -> np.ndarray:
    """Each image's earlier split, or that of its group, its duplicates or, `by_class`, its class. Else empty."""
    run.read_manifest()
    earlier = with_known_groups(read_split(run.split).cases, dataset.cases)
    ours, theirs = ({key_mark(one.group) for one in cases} - {None} for cases in (dataset.cases, earlier))
    if ours and theirs and ours != theirs:
        dataset.warn(
            "The earlier run's patient ids were hashed with another key, so a patient may now lie in another split. "
            "Set LOOKALIKE_PATIENT_KEY to the text of the patient-key file on the machine that made it."
        )

    def looked_up(field: str) -> list[str]:
        homes = _homes([getattr(one, field) for one in earlier], [one.split for one in earlier])
        return [homes.get(getattr(one, field) or None, "") for one in dataset.cases]

    # Identical files may have lain in different splits, so an unchanged path counts before the content.
    own = {(one.path, one.digest): one.split for one in earlier}
    unchanged = [own.get((one.path, one.digest), "") for one in dataset.cases]
    by_name = _homes([_name(one) for one in earlier], [one.split for one in earlier])
    splits = _first_of(unchanged, looked_up("digest"), [by_name.get(_name(one), "") for one in dataset.cases])
    known = sum(map(bool, splits))
    splits = _first_of(splits, looked_up("label" if by_class else "group"))
    if not any(splits):
        raise LookalikeError(f"None of these images or groups is in {run.path}. Check --split-from.")
    groups = dataset.groups().tolist()
    homes = _homes(groups, splits)
    splits = _first_of(splits, [homes.get(group, "") for group in groups])

    joining = sum(map(bool, splits)) - known
    note(f"{known:,} images keep their split of {run.path.name}, and {joining:,} new ones join their groups.")
    present = {key for one in dataset.cases for key in (one.digest, _name(one))}
    if lost := [one.path.name for one in earlier if not present & {one.digest, _name(one)}]:
        dataset.warn(
            f"{len(lost):,} images of the earlier run are gone. If they were both changed and renamed, "
            "they may now lie in another split.",
            lost,
        )
    # Validation is often carved from a given training split, which is no disagreement.
    moved = sum(
        bool(one.split and split) and (one.split == "test") != (split == "test")
        for one, split in zip(dataset.cases, splits, strict=True)
    )
    if moved:
        dataset.warn(f"--split-from overrules the given split of {moved:,} images.")
    return np.array(splits, dtype="U5")


def _name(case: Case) -> str:
    """It outlasts a conversion to another format."""
    return without_suffix(str(case.path))


def _homes(keys: Sequence[object], splits: Sequence[str]) -> dict[object, str]:
    """A key that lies in several splits has the first of train, val and test."""
    return {key: one for one in reversed(SPLITS) for key, split in zip(keys, splits, strict=True) if split == one}


def _first_of(*choices: list[str]) -> list[str]:
    return [next(filter(None, own), "") for own in zip(*choices, strict=True)]
