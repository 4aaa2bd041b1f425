"""The default rules for the embedding, the augmentation and the options of parts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lookalike.checks.inspection import Inspection
from lookalike.config.effort import Effort
from lookalike.config.settings import Config, EmbeddingSettings
from lookalike.data.dataset import SPLITS
from lookalike.data.labels import Classes, LabelKind
from lookalike.data.views import ViewSettings, suitable_flips
from lookalike.errors import LookalikeError
from lookalike.networks.heads import HEADS
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.losses import LOSSES, TripletBasedLoss
from lookalike.objectives.mined_loss import build_own_loss
from lookalike.objectives.supervised import LossOptions
from lookalike.schedules import SCHEDULES
from lookalike.settings import updated

# --- All that the default rules know of the data.


@dataclass(frozen=True)
class DataSummary:
    train: int
    val: int
    test: int
    """Numbers of images."""
    classes: list[str]
    """Those of the training split."""
    sizes: np.ndarray
    """(N, 2): the images' widths and heights."""
    flips: tuple[bool, bool] = True, True
    """Whether horizontal and vertical flips suit the training images."""
    unlabelled: int = 0
    """Further images, which only the gallery gets."""
    label_kind: LabelKind = field(default_factory=Classes)
    largest_case: int = 0
    """The images of the largest case, if there are cases."""

    @classmethod
    def of(cls, inspection: Inspection) -> "DataSummary":
        dataset = inspection.dataset
        train, val, test = (dataset.rows(split) for split in SPLITS)
        flips = suitable_flips(inspection.thumbnails, dataset.groups(), train)
        own = inspection.counts
        counts = int(own[train].sum()), int(own[val].sum()), int(own[test].sum())
        return cls(
            *counts,
            dataset.classes("train"),
            inspection.image_sizes,
            flips,
            round(len(dataset.unlabelled) * own.mean()),
            dataset.kind,
            int(own.max()) if inspection.images_in_cases else 0,
        )

    @property
    def images(self) -> int:
        return self.train + self.val + self.test + self.unlabelled


# --- Which flips, turns and changes of colour the training views get.

_TURN_OF_UPRIGHT_IMAGES, _ANY_TURN, _COLOUR_JITTER = 10, 180, 0.1


def choose_augmentation(request: Config, views: ViewSettings, data: DataSummary, effort: Effort) -> ViewSettings:
    asked = {key: value for key, value in views if value is not None}
    horizontal, vertical = data.flips if request.recipe == "default" else (True, True)
    # Half a turn is both flips at once, which RotNet could not tell apart.
    vertical &= not (request.objective["name"] == "diva" and "rotnet" in (request.objective.get("tasks") or ()))
    has_no_way_up = asked.get("horizontal_flip", horizontal) and asked.get("vertical_flip", vertical)
    turn = _ANY_TURN if has_no_way_up else _TURN_OF_UPRIGHT_IMAGES
    chosen: dict[str, float] = {"horizontal_flip": horizontal, "vertical_flip": vertical}
    chosen |= {"max_turn": turn * effort.live_views, "colour_jitter": _COLOUR_JITTER * effort.live_views}
    return updated(views, **(chosen | asked))


# --- The size of the embedding, and its subspaces at the start.

_DIMS, _DIMS_PER_CLASS = (128, 256, 512), 4
MOST_APPEARANCE_DIMS = 128


def choose_embedding(request: Config, objective_options: Any, class_count: int) -> tuple[EmbeddingSettings, list[int]]:
    """Also returns the size of each trained subspace."""
    asked, name = request.embedding, request.objective["name"]
    needed = OBJECTIVES[name].subspace_count(objective_options, class_count)
    if needed and asked.subspaces not in (None, needed):
        raise LookalikeError(f"The {name} objective needs {needed} subspaces, not {asked.subspaces}. Omit --subspaces.")
    # Room for a direction to each class, and for the differences within it.
    wanted = _DIMS_PER_CLASS * class_count if request.recipe == "default" else 0
    usual = next((dim for dim in _DIMS if dim >= wanted), _DIMS[-1]) + MOST_APPEARANCE_DIMS * bool(asked.appearance)
    dim, count = asked.dim or usual, asked.subspaces or needed or 1
    chosen = EmbeddingSettings(dim=dim, subspaces=count, appearance=asked.appearance if dim >= 4 * count else 0)
    size, spare = divmod(dim - appearance_dim(chosen), count)
    if size < 2:
        raise LookalikeError(f"{dim} dimensions are too few for {count} subspaces. Raise --dim.")
    # A diversity loss compares subspaces, in a user's objective too.
    if HEADS[request.head["name"]].equal_sizes or getattr(objective_options, "diversity", None):
        spare = 0
    return chosen, [size + (index < spare) for index in range(count)]


def appearance_dim(settings: EmbeddingSettings) -> int:
    return min(MOST_APPEARANCE_DIMS, (settings.dim or 0) // 2) if settings.appearance else 0


# --- The options of objectives and schedules that depend on the data or on the length of the training.


def choose_objective_options(request: Config, class_count: int, kind: LabelKind) -> Any:
    options, name = OBJECTIVES.options(request.objective), request.objective["name"]
    kind.check_objective(name, OBJECTIVES[name].takes_findings)
    options = OBJECTIVES[name].options_for_data(options, class_count, kind)
    if isinstance(options, LossOptions) and str(options.loss.get("name")) in LOSSES:
        loss = build_own_loss(options.loss, class_count)
        miner = options.miner or ({"name": "distance-weighted"} if isinstance(loss, TripletBasedLoss) else None)
        options = updated(options, loss=options.loss | loss.options.model_dump(), miner=miner)
    return options


def choose_schedule_options(request: Config, rounds: int) -> Any:
    return SCHEDULES[request.schedule["name"]].options_for_length(SCHEDULES.options(request.schedule), rounds)
