"""Groups and duplicates that lie in more than one split."""

import numpy as np

from lookalike.data.dataset import Dataset, differing, duplicate_sets, rows_sharing

_SEEN_BEFORE = {"val": ("train",), "test": ("train", "val")}
_NEW_SPLIT = "For a new split, train with --split none, and without --start-from or --split-from."


def leaking_duplicates(dataset: Dataset) -> list[list[int]]:
    return differing(dataset, duplicate_sets(dataset), "split")


def leaking_groups(dataset: Dataset) -> list[list[int]]:
    return differing(dataset, rows_sharing(dataset, "group"), "split")


def leaked_queries(dataset: Dataset, split: str) -> np.ndarray:
    """For each row of the split, whether its group or a duplicate helped to make the model."""
    groups = dataset.groups()
    seen = np.concatenate([groups[dataset.rows(earlier)] for earlier in _SEEN_BEFORE[split]])
    return np.isin(groups[dataset.rows(split)], seen)


def leaked_rows(dataset: Dataset, split: str) -> np.ndarray:
    """The rows of the data set that `leaked_queries` marks."""
    return dataset.rows(split)[leaked_queries(dataset, split)]


def leak_warning(leaked: int, clean: int, split: str) -> str:
    """What stands beside metrics from which `leaked` images were left out, so that `clean` ones remain."""
    is_own = split in _SEEN_BEFORE
    images = f"{leaked + clean:,} {'validation' if split == 'val' else split if is_own else 'given'} images"
    opening = "The split leaks." if is_own else "These data leak."
    seen = "a training image" if split == "val" else "a training or validation image"
    cause = f"share a group or a duplicate with {seen}"
    fix = _NEW_SPLIT if is_own else "If equal ids belong to other patients, pass --no-same-patients."
    apart = "marked as with leaks (`with_leaks` in metrics.json and --json)"
    if not clean:
        return (
            f"{opening} All {images} {cause}, so no honest metric can be given. "
            f"The metrics that include these images are {apart}. {fix}"
        )
    few = " So few remain that the metrics say little about the whole." * (clean < leaked)
    return (
        f"{opening} {leaked:,} of the {images} {cause}. The metrics are those of the other {clean:,}. "
        f"The metrics of all images are {apart}.{few} {fix}"
    )


def warn_of_leaks(dataset: Dataset) -> None:
    cases = dataset.cases
    found = {
        "groups": [cases[rows[0]].group for rows in leaking_groups(dataset)],
        "sets of duplicates": [cases[rows[0]].path.name for rows in leaking_duplicates(dataset)],
    }
    for what, names in found.items():
        if names:
            dataset.warn(
                f"THE SPLIT LEAKS. {len(names):,} {what} lie in more than one split. The metrics leave out the "
                f"images that leak. {_NEW_SPLIT}",
                names,
            )
