"""Dividing a data set into train, val and test, or into cross-validation folds, with each group kept whole.

A run can inherit an earlier run's split, so that the test images stay unseen as the data grow.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lookalike.console import note
from lookalike.data.dataset import SPLITS, Case, Dataset
from lookalike.data.leaks import warn_of_leaks
from lookalike.data.nouns import Nouns
from lookalike.data.patients import key_mark, with_known_groups
from lookalike.data.reading import suggest_grades
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.io.files import without_suffix
from lookalike.storage.run_folder import RunFolder

_NEVER_HELD_OUT = -1
_SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
_HELD_OUT_CLASS_SHARE, _ENOUGH_CLASSES = 0.15, 30
_MOST_GROUPS_FOR_FOLDS = 300


def check_classes(dataset: Dataset, source: str) -> None:
    """Raise if the data have too few classes or images to train on, and warn of classes with only one image."""
    counts = Counter(dataset.memberships()[1].tolist())
    suggest_grades(dataset)
    dataset.kind.check_for_training([case.label for case in dataset.cases], source)
    if len(counts) < 2:
        fix = (
            f"if the class folders lie deeper, give {dataset.inner_folder} as DATA."
            if dataset.inner_folder
            else "give a folder with one subfolder per class, or a table and its --label column. "
            "To search without classes, pass --method untrained."
        )
        raise LookalikeError(f"{source} has only one class, {next(iter(counts))!r}. Training needs at least two: {fix}")
    if single := sorted(label for label, count in counts.items() if count == 1):
        if len(counts) - len(single) < 2:
            raise LookalikeError(
                f"In {source} these classes have only one image: {some_of(single)}. "
                "Training needs two classes with several images each. Add images, or check --label."
            )
        dataset.warn(f"A class of only one image cannot be learned or scored: {some_of(single)}. Add images to it.")


def assign_splits(dataset: Dataset, settings: DataSettings) -> None:
    """Assign every case to a split. Given splits are kept, and a missing one is taken from the training cases.

    If there are too few labels for that, no validation split is made, and cross-validation on the training split takes
    its place.
    """
    rng = np.random.default_rng(settings.split_seed)
    splits = np.array([case.split or "train" for case in dataset.cases], dtype="U5")
    if settings.unseen_classes:
        splits = _split_by_class(dataset, rng)
    if settings.split_from:
        splits = _extend_earlier_split(dataset, splits, settings, rng)
    if settings.test_fold:
        splits = _with_test_fold(dataset, settings, *settings.test_fold)
    if "train" not in splits:
        raise LookalikeError(f"The split in {settings.source} has no training images. Mark some as train.")
    given = {"test"} if settings.test_fold else {case.split for case in dataset.cases}
    if missing := [split for split in SPLITS if split not in splits]:
        rows = np.flatnonzero(splits == "train")
        splits[rows] = _deal(dataset, rows, ["train", *reversed(missing)], rng)
    dataset.set_splits(splits)
    may_fold = settings.validation_folds > 1 and "val" not in given and not settings.unseen_classes
    if may_fold and (_has_few_labels(dataset) or not all(_is_usable(dataset, split) for split in SPLITS)):
        keeps_test = "test" in given or bool(
            settings.split_from and "test" not in missing and _is_usable(dataset, "test")
        )
        dataset.set_splits(np.where((splits == "test") & keeps_test, "test", "train"))
        _check_can_fold(dataset, settings.source)
        _check_usable(dataset, settings.source, ["test"] * keeps_test)
        note(
            "The labels are too few for a validation split, so the training images are cross-validated in folds."
            + advice_on_found_groups(dataset)
        )
    else:
        if missing:
            note(f"Making a {' and a '.join(missing)} split, stratified by class, with each group kept whole.")
        _check_usable(dataset, settings.source, SPLITS)
    warn_of_leaks(dataset)
    if len(dataset.rows("test")):
        warn_of_unscored(dataset)


def advice_on_found_groups(dataset: Dataset) -> str:
    """Return advice to append to a message about too little data, if groups that lookalike detected may be the cause.

    Otherwise return an empty string.
    """
    if not dataset.groups_were_found:
        return ""
    return (
        f" The groups were found by {dataset.grouped_by}. If images of one such group may lie in different splits, "
        "pass --group none, or name finer groups with --group."
    )


def _has_few_labels(dataset: Dataset) -> bool:
    """Return whether most images are unlabelled and few groups have a label, so that training needs every label."""
    rows = np.union1d(dataset.rows("train"), dataset.rows("val"))
    return dataset.without_label >= len(rows) and len(np.unique(dataset.groups()[rows])) < _MOST_GROUPS_FOR_FOLDS


def can_hold_out(dataset: Dataset, rows: np.ndarray) -> bool:
    """Return whether these rows can be cross-validated, which needs two classes with two groups each."""
    return sum(count > 1 for count in dataset.groups_of_classes(rows).values()) > 1


def _check_can_fold(dataset: Dataset, source: str) -> None:
    if not can_hold_out(dataset, rows := dataset.rows("train")):
        raise LookalikeError(
            f"The training split of {source} is too small ({counted(len(rows), 'image')}): "
            "it needs two classes with images from two groups each. Duplicates count as one group. Add labels, or "
            f"pass --method untrained.{advice_on_found_groups(dataset)}"
        )


def _with_test_fold(dataset: Dataset, settings: DataSettings, fold: int, count: int) -> np.ndarray:
    """Return each case's split when fold number `fold` of `count`, counted from 1, is the test split."""
    if settings.unseen_classes or settings.split_from:
        raise LookalikeError("Folds make a split of their own. Leave out --unseen-classes and --split-from.")
    if any(case.split for case in dataset.cases):
        note("The folds are made of all images, so the given split is not used.")
    folds = deal_folds(_strata(dataset), dataset.groups(), count, settings.split_seed)
    if fold - 1 not in folds:
        raise LookalikeError(
            f"{settings.source} has no fold {fold} of {count}. Ask for fewer folds.{advice_on_found_groups(dataset)}"
        )
    return np.where(folds == fold - 1, "test", "train")


def _strata(dataset: Dataset) -> np.ndarray:
    """Return the class by which each case is stratified: its class, or its rarest finding."""
    labels = dataset.numbered()
    return np.array(labels.names)[labels.numbers]


def _extend_earlier_split(
    dataset: Dataset, given: np.ndarray, settings: DataSettings, rng: np.random.Generator
) -> np.ndarray:
    """Return each case's split under --split-from.

    New cases with no tie to the earlier run keep their `given` split, or are divided at random if they have none.
    """
    splits = _inherited_splits(dataset, RunFolder(settings.split_from or ""), settings.unseen_classes)
    new = splits == ""
    splits[new] = given[new]
    missing = [split for split in SPLITS[1:] if split not in given]
    if len(rows := np.flatnonzero(new & (given == "train"))) and not settings.unseen_classes:
        splits[rows] = _deal(dataset, rows, ["train", *reversed(missing)], rng)
    return splits


def _split_by_class(dataset: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Return each case's split under --unseen-classes, where the test classes do not occur in training."""
    dataset.kind.check_can_hold_out_classes()
    labels = dataset.labels()
    classes = np.unique(labels)
    if all(name.isdecimal() for name in classes):
        classes = np.array(sorted(classes, key=int))
    if len(classes) < 4:
        raise LookalikeError(f"--unseen-classes needs at least four classes, and there are {len(classes)}. Omit it.")
    if _tests_other_classes(dataset):
        splits = np.array([case.split for case in dataset.cases], dtype="U5")
        if "val" in splits:
            return splits
        seen = np.unique(labels[splits == "train"])
    else:
        seen = classes[: len(classes) // 2]
        splits = np.where(np.isin(labels, seen), "train", "test")
    if len(seen) < 4:
        dataset.warn("There are too few training classes to hold two out, so validation uses the training classes.")
    else:
        held_out = rng.choice(seen, max(2, round(_HELD_OUT_CLASS_SHARE * len(seen))), replace=False)
        splits[np.isin(labels, held_out)] = "val"
    return splits


def _deal(dataset: Dataset, rows: np.ndarray, splits: list[str], rng: np.random.Generator) -> list[str]:
    """Return one of the `splits` for each row, stratified by class and with each group kept whole.

    The classes are handled from the rarest to the commonest. Each group goes to the split that most lacks its class.
    """
    members: dict[str, Counter[int]] = defaultdict(Counter)
    groups, (cases, labels) = dataset.groups(), dataset.memberships(rows)
    for label, group in zip(labels.tolist(), groups[cases].tolist(), strict=True):
        members[label][group] += 1
    split_of: dict[int, str] = {}
    dealt: Counter[str] = Counter()
    classes_in: Counter[str] = Counter()
    total_share = sum(_SHARES[split] for split in splits)

    for label in sorted(members, key=lambda label: (len(members[label]), label)):
        sizes = members[label]
        # A query needs a case of its class in another group, so a split gets at least two groups of a class or none.
        order = splits if len(sizes) >= 2 * len(splits) or rng.random() < 2 / 3 else ["train", *splits[:0:-1]]
        # With many small classes, putting each into every split would leave far too little for training.
        full = [
            split
            for split in splits[1:]
            if classes_in[split] >= _ENOUGH_CLASSES and dealt[split] > dealt.total() * _SHARES[split] / total_share
        ]
        served = [split for split in order if split not in full][: max(1, len(sizes) // 2)]
        lacking = {split: sizes.total() * _SHARES[split] / total_share for split in splits}
        held: Counter[str] = Counter()
        shuffled, smallest_split = rng.permutation(sorted(sizes)).tolist(), _SHARES["val"] * sizes.total()
        # Groups placed by a rarer class are counted first; groups too large for a small split come next.
        for group in sorted(shuffled, key=lambda group: (group not in split_of, sizes[group] <= smallest_split)):
            if group not in split_of:
                short = [split for split in served if held[split] < 2]
                split_of[group] = short[0] if short else max(served, key=lacking.__getitem__)
            lacking[split_of[group]] -= sizes[group]
            held[split_of[group]] += 1
            dealt[split_of[group]] += sizes[group]
        classes_in.update(held.keys())
    return [split_of[group] for group in groups[rows].tolist()]


def _is_usable(dataset: Dataset, split: str) -> bool:
    """Return whether a split has two classes, one of them with two groups (or, for training, two cases)."""
    rows = dataset.rows(split)
    per_class = Counter(dataset.memberships(rows)[1].tolist()) if split == "train" else dataset.groups_of_classes(rows)
    return len(per_class) > 1 and max(per_class.values()) > 1


def _check_usable(dataset: Dataset, source: str, splits: Sequence[str]) -> None:
    for split in splits:
        if not _is_usable(dataset, split):
            rows = dataset.rows(split)
            raise LookalikeError(
                f"The {split} split of {source} is too small ({counted(len(rows), 'image')}): it needs two classes, "
                "and a class with images from two groups. Duplicates count as one group. Add data: six groups or "
                f"ungrouped images per class are enough.{advice_on_found_groups(dataset)}"
            )


def unscored_classes(dataset: Dataset) -> list[str]:
    """Return the classes that cannot be scored, because they have fewer than two groups in the test split.

    If there is no test split yet, return the classes with too few groups to be sure of two there.
    """
    rows = dataset.rows("test")
    counted, needed = (rows, 2) if len(rows) else (np.arange(len(dataset)), 2 * len(SPLITS))
    groups_of = dataset.groups_of_classes(counted)
    classes = groups_of if _tests_other_classes(dataset) else dataset.classes()
    return sorted(label for label in classes if label and groups_of[label] < needed)


def warn_of_unscored(dataset: Dataset) -> None:
    if unscored := unscored_classes(dataset):
        nouns = Nouns.of(dataset.cases, None, dataset.grouped_by)
        units = nouns.groups if nouns.group != "group" else f"unrelated {nouns.cases}"
        fate = f"two {units} in the test set, and are" if len(dataset.rows("test")) else f"six {units}, and may be"
        dataset.warn(f"{len(unscored):,} {dataset.kind.wording.unscored.format(fate)}: {some_of(unscored)}.")


def _tests_other_classes(dataset: Dataset) -> bool:
    """Return whether the training and test splits both have cases, and have no class in common."""
    train, test = (set(dataset.memberships(dataset.rows(split))[1].tolist()) for split in ("train", "test"))
    return bool(train and test) and not train & test


def deal_folds(labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each case's fold, counted from 0, with each group kept whole and each class spread evenly.

    If a class would lie in a single fold, one of its groups gets the fold -1 and is never held out, so that every
    fold's model can learn the class.
    """
    rng, fold_of, dealt = np.random.default_rng(seed), {}, 0
    sizes = Counter(labels.tolist())
    for label in sorted(sizes, key=lambda name: (sizes[name], name)):
        for group in rng.permutation(np.unique(groups[labels == label])).tolist():
            if group not in fold_of:
                fold_of[group], dealt = dealt % count, dealt + 1
    folds = np.array([fold_of[group] for group in groups.tolist()])
    for label in sizes:
        if len(np.unique(folds[labels == label])) == 1:
            folds[groups == groups[labels == label][0]] = _NEVER_HELD_OUT
    held_out = folds != _NEVER_HELD_OUT
    folds[held_out] = np.unique(folds[held_out], return_inverse=True)[1]
    return folds


def _inherited_splits(dataset: Dataset, run: RunFolder, by_class: bool) -> np.ndarray:
    """Return the split that each case had in an earlier run, or an empty string if it has no tie to that run.

    A new case takes the split of its group or its duplicates, or of its class if `by_class` is true.
    """
    run.read_manifest()
    earlier = with_known_groups(read_split(run.split).cases, dataset.cases)
    new_keys, earlier_keys = ({key_mark(case.group) for case in cases} - {None} for cases in (dataset.cases, earlier))
    if new_keys and earlier_keys and new_keys != earlier_keys:
        dataset.warn(
            "The earlier run's patient ids were hashed with another key, so a patient may now lie in another split. "
            "Set LOOKALIKE_PATIENT_KEY to the text of the patient-key file on the machine that made it."
        )

    def looked_up(field: str) -> list[str]:
        split_of = _split_by_key([getattr(case, field) for case in earlier], [case.split for case in earlier])
        return [split_of.get(getattr(case, field) or None, "") for case in dataset.cases]

    # Identical files may have lain in different splits, so an unchanged path counts before the content.
    split_by_file = {(case.path, case.digest): case.split for case in earlier}
    unchanged = [split_by_file.get((case.path, case.digest), "") for case in dataset.cases]
    by_name = _split_by_key([_path_without_suffix(case) for case in earlier], [case.split for case in earlier])
    splits = _first_non_empty(
        unchanged, looked_up("digest"), [by_name.get(_path_without_suffix(case), "") for case in dataset.cases]
    )
    known = sum(map(bool, splits))
    splits = _first_non_empty(splits, looked_up("label" if by_class else "group"))
    if not any(splits):
        raise LookalikeError(f"None of these images or groups is in {run.path}. Check --split-from.")
    groups = dataset.groups().tolist()
    split_of = _split_by_key(groups, splits)
    splits = _first_non_empty(splits, [split_of.get(group, "") for group in groups])

    joining = sum(map(bool, splits)) - known
    note(
        f"{counted(known, 'image keeps its', 'images keep their')} split from {run.path.name}, "
        f"and {counted(joining, 'new one joins its group', 'new ones join their groups')}."
    )
    present = {key for case in dataset.cases for key in (case.digest, _path_without_suffix(case))}
    if lost := [case.path.name for case in earlier if not present & {case.digest, _path_without_suffix(case)}]:
        dataset.warn(
            f"The data lack {counted(len(lost), 'image')} of the earlier run. An image that was both changed and "
            "renamed may now lie in another split.",
            lost,
        )
    # Validation is often carved from a given training split, which is no disagreement.
    moved = sum(
        bool(case.split and split) and (case.split == "test") != (split == "test")
        for case, split in zip(dataset.cases, splits, strict=True)
    )
    if moved:
        dataset.warn(f"--split-from overrules the given split of {counted(moved, 'image')}.")
    return np.array(splits, dtype="U5")


def _path_without_suffix(case: Case) -> str:
    """Return the case's path without its suffix, which stays equal when the image is converted to another format."""
    return without_suffix(str(case.path))


def _split_by_key(keys: Sequence[object], splits: Sequence[str]) -> dict[object, str]:
    """Return the split of each key. A key that occurs in several splits gets the first of train, val and test."""
    return {key: name for name in reversed(SPLITS) for key, split in zip(keys, splits, strict=True) if split == name}


def _first_non_empty(*choices: list[str]) -> list[str]:
    return [next(filter(None, options), "") for options in zip(*choices, strict=True)]
