"""Finding leaks, which are groups and sets of duplicates that lie in more than one split."""

import numpy as np

from lookalike.data.dataset import Dataset, differing, duplicate_sets, rows_sharing

SPLIT_LEAKS = "The split leaks."
_SEEN_BEFORE = {"val": ("train",), "test": ("train", "val")}
_NEW_SPLIT = "For a new split, train with --split none, and without --start-from or --split-from."


def leaking_duplicates(dataset: Dataset) -> list[list[int]]:
    """Return the row indices of each set of duplicates that lies in more than one split."""
    return differing(dataset, duplicate_sets(dataset), "split")


def leaking_groups(dataset: Dataset) -> list[list[int]]:
    """Return the row indices of each group that lies in more than one split."""
    return differing(dataset, rows_sharing(dataset, "group"), "split")


def leaked_queries(dataset: Dataset, split: str) -> np.ndarray:
    """Return, for each case of the split, whether it shares a group or a duplicate with a case that shaped the model.

    For the validation split those are the training cases, and for the test split the validation cases too.
    """
    groups = dataset.groups()
    seen = np.concatenate([groups[dataset.rows(earlier)] for earlier in _SEEN_BEFORE[split]])
    return np.isin(groups[dataset.rows(split)], seen)


def leaked_rows(dataset: Dataset, split: str) -> np.ndarray:
    """Return the row indices of the split's cases that share a group or a duplicate with an earlier split."""
    return dataset.rows(split)[leaked_queries(dataset, split)]


def leak_warning(leaked: int, clean: int, split: str) -> str:
    """Return the warning for metrics that leave out `leaked` images and are computed on the `clean` remainder."""
    is_runs_split = split in _SEEN_BEFORE
    images = f"{leaked + clean:,} {'validation' if split == 'val' else split if is_runs_split else 'given'} images"
    opening = SPLIT_LEAKS if is_runs_split else "These data leak."
    seen = "a training image" if split == "val" else "a training or validation image"
    cause = f"are copies or near copies of {seen}, or share a known id with one, such as a patient's"
    fix = _NEW_SPLIT if is_runs_split else "If equal ids belong to other patients, pass --no-same-patients."
    where = "given separately, as the results with leaks"
    if not clean:
        return (
            f"{opening} All {images} {cause}, so no honest metric can be given. "
            f"The metrics that include these images are {where}. {fix}"
        )
    too_few = " So few remain that the metrics say little about the whole." * (clean < leaked)
    return (
        f"{opening} {leaked:,} of the {images} {cause}. The metrics are those of the other {clean:,}. "
        f"The metrics of all images are {where}.{too_few} {fix}"
    )


def is_leak_warning(text: str) -> bool:
    """Return whether a warning says that the split leaks. Older runs have stored that warning in capitals."""
    return text.casefold().startswith(SPLIT_LEAKS.casefold())


def warn_of_leaks(dataset: Dataset) -> None:
    cases = dataset.cases
    leaks = {
        "groups": [cases[rows[0]].group for rows in leaking_groups(dataset)],
        "sets of duplicates": [cases[rows[0]].path.name for rows in leaking_duplicates(dataset)],
    }
    for what, names in leaks.items():
        if names:
            dataset.warn(
                f"{SPLIT_LEAKS} {len(names):,} {what} lie in more than one split. The metrics leave out the "
                f"images that leak. {_NEW_SPLIT}",
                names,
            )
