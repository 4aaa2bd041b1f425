"""A run's training images beside another data set that has masks, as ADSL's table VI has them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.console import note
from lookalike.data.checks.inspection import inspect_dataset
from lookalike.data.dataset import SPLITS, Dataset
from lookalike.data.labels.text import folded
from lookalike.data.patients import with_known_groups
from lookalike.data.reading import read_dataset
from lookalike.data.run_data import read_run_split, require_images
from lookalike.data.same_patients import apart_from_strangers
from lookalike.errors import LookalikeError
from lookalike.evaluation.other_data import beside_training
from lookalike.evaluation.run_evaluation import OTHER
from lookalike.evaluation.unseen import trained_samples, warn_of_validation_images
from lookalike.planning.config import Config
from lookalike.planning.options import OtherDataOptions, data_settings
from lookalike.segment.baselines.setup import WITH_MASKS
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

# As the paper divides ISIC 2018. Any five groups in a row reach all splits.
_DEAL = ("train", "val", "test", "train", "test")


def with_other_masks(run: RunFolder, config: Config, data: Path, options: OtherDataOptions, cache: Cache) -> Dataset:
    """`train` is the run's. `val`, `test` and `WITH_MASKS` are the others', less any copy of what the run trained on.

    Those keep a label only if the run has it too, and take the run's spelling. The warnings are about them.
    """
    own = read_run_split(run)
    require_images(run, own)
    given = read_dataset(data_settings(data, options), labelled=False, like=config.data)
    inspect_dataset(given, config.views.window, cache)
    given.check_skipped()
    splits = dict(zip((one.path for one in given.cases), _splits(given, data), strict=True))
    trained = trained_samples(run, config, given)
    learned = {one.digest for one in trained}
    new = [replace(one, split=OTHER) for one in given.cases if one.digest not in learned]
    if len(new) < len(given):
        note(f"Leaving out {len(given) - len(new):,} images that the run trained on.")
    both, _ = beside_training(given, new, trained, config, cache)
    training = [one for one in own.cases if one.split == "train"]
    spellings = {folded(one.label): one.label for one in training}
    others = [
        replace(one, split=splits[one.path], label=spellings.get(folded(one.label), ""))
        for one in both.cases
        if one.split == OTHER
    ]
    if lacking := [split for split in SPLITS[1:] if not any(one.split == split for one in others)]:
        raise LookalikeError(
            f"Apart from images that the run trained on, {data} has none for a {lacking[0]} split. Give other data, "
            "or leave out DATA to use the run's own."
        )
    tested = [one for one in others if one.split == "test"]
    warn_of_validation_images(given, tested, own.cases, "They are in the test split here, which may favour the run.")
    known = apart_from_strangers(with_known_groups(own.cases, given.cases), given)
    training = [one for one in known if one.split == "train"]
    return replace(own, cases=[*training, *others], warnings=given.warnings)


def _splits(given: Dataset, data: Path) -> list[str]:
    splits = [one.split for one in given.cases]
    if not set(SPLITS) <= set(splits):
        note(f"{data} has no three splits, so 40% of its groups train the upper bound, 20% validate and 40% test.")
        groups = given.groups()
        splits = [_DEAL[place % len(_DEAL)] for place in np.random.default_rng(0).permutation(groups.max() + 1)[groups]]
    return [split if split in SPLITS[1:] else WITH_MASKS for split in splits]
