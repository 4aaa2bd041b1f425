"""The settings and the data of a comparison of map sources, as in table VI of the ADSL paper."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lookalike.data.cache.images import decode_dataset
from lookalike.data.dataset import Dataset
from lookalike.data.images.masks import Masks
from lookalike.planning.segmenter import LENGTHS, SegmentSettings, segment_settings
from lookalike.segment.setup import SegmenterSetup, plan_segmenter, prepare, set_up
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

DEFAULT_CLASSIFIER = "resnet50"
WITH_MASKS = "with masks"
"""The training split of another data set, from which only the supervised upper bound learns."""
# So that the rows of a comparison differ only in their source: one look at the image, and a hard threshold.
_PLAIN_MAPS = {"flips": False, "spread": False, "uncertain": 0}
_MINUTES_OF_A_ROW = 3


@dataclass(frozen=True)
class ComparisonSetup(SegmenterSetup):
    has_other_masks: bool
    """Whether all but the training split come from another data set."""


def comparison_settings(overrides: Mapping[str, Any]) -> SegmentSettings:
    has_length = overrides.get("recipe") == "paper" or overrides.keys() & LENGTHS
    return segment_settings({**_PLAIN_MAPS, **({} if has_length else {"minutes": _MINUTES_OF_A_ROW}), **overrides})


def prepare_comparison(
    run: RunFolder, request: SegmentSettings, masks: Path, cache: Cache, device: str | None, mixed: Dataset | None
) -> ComparisonSetup:
    """`mixed` replaces the run's data. It holds the run's training split, and other images that have the masks."""
    if mixed is None:
        setup = prepare(run, request, masks, cache, device)
    else:
        plan = plan_segmenter(run, request, device)
        images = decode_dataset(mixed, plan.cached_views, cache)
        outlined = [case.path for case in mixed.cases if case.split != "train"]
        setup = set_up(plan, mixed, images, Masks(masks, outlined))
    return ComparisonSetup(**vars(setup), has_other_masks=mixed is not None)
