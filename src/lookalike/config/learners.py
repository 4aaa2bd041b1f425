"""The default rules for added learners: how many there are, and the settings with which each is trained.

An added learner is a second or later network of a model. It has its own backbone, which is tuned deeply on live
augmentation, and it fills its own dimensions of the trained subspace.
"""

import math

from lookalike.config.settings import BudgetSettings, Config, EmbeddingSettings, LearnerSettings
from lookalike.console import warn
from lookalike.data.views import round_size
from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture, BackboneSettings
from lookalike.networks.backbones.family import Stages
from lookalike.networks.backbones.sources import locate
from lookalike.networks.heads import HEADS
from lookalike.schedules import SCHEDULES
from lookalike.settings import updated

DEFAULT_LEARNER = "convnext_tiny.fb_in22k"
CONVOLUTION_STRIDE = 32
"""A convolutional backbone's last feature map has one position for each square of this many pixels."""
LEARNER_BATCH = 32
FEWEST_USEFUL_STEPS = 150
"""With fewer steps, an added learner is worth less than a longer training of the first one."""
_FEWEST_DIMS = 16
# One network that trains for longer than this grows overconfident, and further time is better spent on another learner.
_MOST_EPOCHS, _LEAST_OF_MOST_STEPS = 12, 400
# Validating a deep network is slow, so there is only one round for each of the sizes that its images grow through.
LEARNER_ROUNDS = 3
STEPS_WORTH_A_ROUND = 10
_FROZEN_SHARE, _FIRST_IMAGE_SCALE, _WARM_UP = 0.25, 0.7, 0.08
# The learning rate of the last stage as a share of the head's rate, and of the first trained stage as a share of that.
_CONVOLUTION_RATE_SHARE, _TRANSFORMER_RATE_SHARE, _FIRST_STAGE_RATE_SHARE = 0.4, 0.2, 0.36
# A deep network learns faster from classifying than from comparing the few images of a small batch.
_CLASSIFICATION_FACTOR = 4


def adds_learners_by_default(request: Config) -> bool:
    """Return whether learners may be added although the user named none.

    That is so for the default method, as long as the user has not chosen its backbone, its stages or its parts.
    """
    backbone, parts = request.backbone, (request.head, request.objective, request.schedule)
    return (
        request.learners is None
        and (request.method, request.recipe) == ("auto", "default")
        and [part["name"] for part in parts] == ["gate", "proxy", "fixed"]
        and (backbone.name, backbone.stage, backbone.frozen, request.start_from) == (None,) * 4
        and backbone.pretrained
        and request.embedding.subspaces is None
    )


def is_available(backbone: str, consequence: str) -> bool:
    """Return whether a learner's pretrained backbone can be found or downloaded. If not, warn of the `consequence`."""
    try:
        locate(backbone, pretrained=True)
    except LookalikeError as error:
        warn(f"{consequence} {error}")
        return False
    return True


def most_default_learners(dim: int) -> int:
    """Return how many learners may be added by default to a trained subspace of `dim` dimensions."""
    return max(0, dim // _FEWEST_DIMS - 1)


def learner_dims(request: Config, sizes: list[int], added: int) -> list[int]:
    """Divide the trained subspace among the first learner and `added` more, and return the size of each one's part."""
    if len(sizes) > 1 or SCHEDULES[request.schedule["name"]].adds_subspaces or not request.trains:
        raise LookalikeError(
            "Learners can be added only to a method that trains a single subspace, such as auto or single. Pass "
            "--learners none."
        )
    size, remainder = divmod(sizes[0], 1 + added)
    if size < 2:
        raise LookalikeError(f"{sizes[0]} dimensions are too few for {1 + added} learners. Raise --dim.")
    return [size + (number < remainder) for number in range(1 + added)]


def most_steps(training_images: int) -> int:
    """Return the number of steps beyond which a learner gains nothing, if no time limit ends its training earlier."""
    return max(_LEAST_OF_MOST_STEPS, math.ceil(_MOST_EPOCHS * training_images / LEARNER_BATCH))


def with_length(learner: LearnerSettings, asked: BudgetSettings, training_images: int) -> LearnerSettings:
    """Return the learner's settings with its number of steps filled in, from the budget that the user asked for."""
    asked_steps = asked.asked_steps(training_images, LEARNER_BATCH)
    return updated(learner, steps=learner.steps or asked_steps or most_steps(training_images))


def learner_image_size(config: Config, architecture: Architecture) -> tuple[int, int]:
    """Return the size nearest to the model's image size at which the learner's backbone loses no edge of the image."""
    assert config.views.image_size
    return round_size(
        config.views.image_size, architecture.multiple if architecture.cuts_patches else CONVOLUTION_STRIDE
    )


def learner_config(config: Config, number: int, architecture: Architecture, stages: Stages, dim: int) -> Config:
    """Return the complete settings for training the added learner at index `number` of a planned `config`."""
    assert config.learners
    learner, count = config.learners[number], len(stages.stages)
    assert learner.steps
    frozen = round(_FROZEN_SHARE * count) if stages.divisible and config.backbone.pretrained else 0
    backbone = BackboneSettings(
        name=learner.backbone,
        pretrained=config.backbone.pretrained,
        stage=count,
        frozen=frozen,
        token_share=config.backbone.token_share if stages.tokens and stages.tokens.can_drop and frozen else 1,
        class_token=False,
        freeze_depthwise=config.backbone.pretrained,
        copies=1,
    )
    rate_share = _TRANSFORMER_RATE_SHARE if architecture.cuts_patches else _CONVOLUTION_RATE_SHARE
    optimiser = updated(
        config.optimiser,
        backbone_rate=learner.rate or rate_share * config.optimiser.rate,
        layer_decay=_FIRST_STAGE_RATE_SHARE ** (1 / max(1, count - frozen - 1)),
        warm_up=_WARM_UP,
        max_gradient_norm=1,
    )
    takes_any_size = not (architecture.cuts_patches or "native_size" in architecture.arguments)
    budget = updated(
        config.budget,
        epochs=None,
        steps=learner.steps,
        rounds=len(learner.round_steps or ()) or max(1, min(LEARNER_ROUNDS, learner.steps // STEPS_WORTH_A_ROUND)),
        round_steps=learner.round_steps,
        extra_views=0,
        live_views=True,
        first_image_scale=_FIRST_IMAGE_SCALE if takes_any_size else 1,
    )
    # Upright images, such as radiographs, are framed alike, so the size of a structure is evidence. Crops keep more.
    crop_area = config.views.min_crop_area ** (1 if config.views.vertical_flip else 0.5)
    objective = config.objective
    if objective["name"] == "proxy":
        objective = objective | {"weight": _CLASSIFICATION_FACTOR * objective["weight"]}
    return updated(
        config,
        objective=objective,
        seed=(config.seed + 1 + number) % 2**32,
        fall_back=False,
        learners=(),
        views=updated(config.views, image_size=learner_image_size(config, architecture), min_crop_area=crop_area),
        backbone=backbone,
        embedding=EmbeddingSettings(dim=dim, subspaces=1),
        head=HEADS.complete({"name": "average", "batch_norm": True}),
        batch=updated(config.batch, classes=max(2, LEARNER_BATCH // config.batch.per_class), shuffled=True),
        optimiser=optimiser,
        budget=budget,
    )
