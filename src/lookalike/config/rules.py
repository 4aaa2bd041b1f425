"""The default rules for the embedding, the augmentation, and the options of objectives and schedules."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lookalike.checks.inspection import Inspection
from lookalike.config.effort import Effort
from lookalike.config.settings import MOST_APPEARANCE_DIMS, Config, EmbeddingSettings
from lookalike.data.dataset import SPLITS
from lookalike.data.labels import Classes, LabelKind
from lookalike.data.planes import choose_planes_and_sequences, most_sections
from lookalike.data.views import ViewSettings, suitable_flips
from lookalike.errors import LookalikeError
from lookalike.networks.heads import HEADS
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.losses import LOSSES, TripletBasedLoss
from lookalike.objectives.mined_loss import build_own_loss
from lookalike.objectives.supervised import LossOptions
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, updated

# Live augmentation rotates by up to 10 degrees if the images have a fixed orientation, and otherwise by any angle.
_TURN_OF_UPRIGHT_IMAGES, _ANY_TURN, _COLOUR_JITTER = 10, 180, 0.1
_DIMS, _DIMS_PER_CLASS = (128, 256, 512), 4
_GATE_SHARPNESS, _MOST_DETECTORS = 1.5, 20


@dataclass(frozen=True)
class DataSummary:
    """The properties of a data set on which the default settings may depend.

    `train`, `val` and `test` are the numbers of images in the three splits.
    """

    train: int
    val: int
    test: int
    classes: list[str]
    """The names of the classes in the training split."""
    sizes: np.ndarray
    """The width and height of each image in pixels, with shape (N, 2)."""
    flips: tuple[bool, bool] = True, True
    """Whether horizontal and vertical flips suit the training images."""
    unlabelled: int = 0
    """The number of images without a label, which are added to the gallery but are not trained on."""
    label_kind: LabelKind = field(default_factory=Classes)
    largest_case: int = 0
    """The number of images in the largest case, or 0 if the data set consists of single images."""
    views_of_volumes: dict[str, Any] = field(default_factory=dict)
    """The view settings `sections` and `sequences`. The numbers of images above include those sections."""

    @classmethod
    def of(cls, inspection: Inspection, asked: ViewSettings) -> "DataSummary":
        dataset = inspection.dataset
        train, val, test = (dataset.rows(split) for split in SPLITS)
        flips = suitable_flips(inspection.thumbnails, dataset.groups(), train)
        views_of_volumes = choose_planes_and_sequences(inspection.volumes, asked) if inspection.volumes else {}
        sections = [most_sections(volumes, views_of_volumes["sections"]) for volumes in inspection.volumes]
        images_per_case = inspection.counts + np.array(sections or 0)
        counts = int(images_per_case[train].sum()), int(images_per_case[val].sum()), int(images_per_case[test].sum())
        return cls(
            *counts,
            dataset.classes("train"),
            np.repeat(inspection.sizes, images_per_case, axis=0),
            flips,
            round(len(dataset.unlabelled) * images_per_case.mean()),
            dataset.kind,
            int(images_per_case.max()) if inspection.images_in_cases else 0,
            views_of_volumes,
        )

    @property
    def images(self) -> int:
        return self.train + self.val + self.test + self.unlabelled


def choose_augmentation(request: Config, views: ViewSettings, data: DataSummary, effort: Effort) -> ViewSettings:
    """Return the view settings with the flips, rotation and colour jitter filled in, where the user left them open."""
    asked = {key: value for key, value in views if value is not None}
    horizontal, vertical = data.flips if request.recipe == "default" else (True, True)
    # Flipping along both axes equals a rotation by 180 degrees, which would make RotNet's target ambiguous.
    vertical &= not (request.objective["name"] == "diva" and "rotnet" in (request.objective.get("tasks") or ()))
    has_no_way_up = asked.get("horizontal_flip", horizontal) and asked.get("vertical_flip", vertical)
    turn = _ANY_TURN if has_no_way_up else _TURN_OF_UPRIGHT_IMAGES
    chosen: dict[str, float] = {"horizontal_flip": horizontal, "vertical_flip": vertical}
    is_live = effort.live_views or bool(effort.learners)
    chosen |= {"max_turn": turn * is_live, "colour_jitter": _COLOUR_JITTER * is_live}
    return updated(views, **(chosen | data.views_of_volumes | asked))


def choose_head(request: Config, data: DataSummary) -> Table:
    """Return the head's settings with the sharpness and the detectors of a gate filled in.

    A sharpened gate looks at one spot, and would miss a second finding or the extent of a disease. It is therefore used
    only for plain classes of single images, and only if the labels are enough for a validation split.
    """
    head = request.head
    if head["name"] != "gate":
        return head
    has_classes = not (data.largest_case or data.label_kind.is_graded)
    sharpness, detectors = head.get("sharpness"), head.get("detectors")
    if sharpness is None:
        sharpness = _GATE_SHARPNESS if head["settles_after"] and data.val and has_classes else 0.0
        detectors = len(data.classes) <= _MOST_DETECTORS if detectors is None else detectors
    # A stored config may be used on other data, so any number of detectors stands for one for each class.
    return head | {
        "sharpness": sharpness,
        "detectors": len(data.classes) * bool(detectors and sharpness and has_classes),
    }


def choose_embedding(request: Config, objective_options: Any, class_count: int) -> tuple[EmbeddingSettings, list[int]]:
    """Choose the size of the embedding and its initial number of subspaces.

    Return these settings, and the size of each trained subspace.
    """
    asked, name = request.embedding, request.objective["name"]
    needed = OBJECTIVES[name].subspace_count(objective_options, class_count)
    if needed and asked.subspaces not in (None, needed):
        raise LookalikeError(f"The {name} objective needs {needed} subspaces, not {asked.subspaces}. Omit --subspaces.")
    # The embedding needs one direction for each class, and further directions for the differences within a class.
    wanted = _DIMS_PER_CLASS * class_count if request.recipe == "default" else 0
    default_dim = next((dim for dim in _DIMS if dim >= wanted), _DIMS[-1]) + MOST_APPEARANCE_DIMS * bool(
        asked.appearance
    )
    dim, count = asked.dim or default_dim, asked.subspaces or needed or 1
    chosen = EmbeddingSettings(dim=dim, subspaces=count, appearance=asked.appearance if dim >= 4 * count else 0)
    size, remainder = divmod(dim - appearance_dim(chosen), count)
    if size < 2:
        raise LookalikeError(f"{dim} dimensions are too few for {count} subspaces. Raise --dim.")
    # A diversity loss needs subspaces of equal size. This also applies to a custom objective with that option.
    if HEADS[request.head["name"]].equal_sizes or getattr(objective_options, "diversity", None):
        remainder = 0
    return chosen, [size + (index < remainder) for index in range(count)]


def appearance_dim(settings: EmbeddingSettings) -> int:
    """Return how many of the embedding's dimensions belong to the appearance subspace, or 0 if there is none."""
    return min(MOST_APPEARANCE_DIMS, (settings.dim or 0) // 2) if settings.appearance else 0


def choose_objective_options(request: Config, class_count: int, kind: LabelKind) -> Any:
    """Return the objective's options, with the defaults filled in that depend on the labels and on the loss."""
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
