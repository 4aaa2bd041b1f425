"""The default rules for the backbone: which network to use, which stages to keep and freeze, and their learning
rates."""

from pathlib import Path

from lookalike.config.settings import Config, OptimiserSettings
from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.inference.description import BackboneSettings
from lookalike.inference.model_folder import model_folder, read_description
from lookalike.networks.backbones.family import Stages
from lookalike.networks.backbones.sources import DEFAULT_BACKBONE, Source, locate
from lookalike.networks.heads import HEADS
from lookalike.settings import updated

_PAPER_BACKBONE, _PAPER_BACKBONE_RETRAINED = "resnet50.tv_in1k", "resnet50.a1_in1k"
_BACKBONE_RATE_SHARE, _LAYER_DECAY = 0.2, 0.8
# The appearance subspace reads its features at this fraction of the backbone's used stages. Earlier features carry too
# little information, and later features are too specialised to the training classes.
APPEARANCE_DEPTH = 0.6


def choose_backbone(request: Config) -> tuple[str, Source]:
    """Return the name of the request's backbone, and the source of its architecture and weights."""
    name, pretrained = request.backbone.name, request.backbone.pretrained
    if request.start_from:
        architecture = read_description(model_folder(Path(request.start_from)))[0].architecture
        return architecture.name, Source(architecture, None)
    if name is None and request.recipe == "paper":
        try:
            return _PAPER_BACKBONE, locate(_PAPER_BACKBONE, pretrained)
        except LookalikeError:
            warn(
                f"The weights that the papers used, {_PAPER_BACKBONE}, are not available. Trying "
                f"{_PAPER_BACKBONE_RETRAINED} instead."
            )
            name = _PAPER_BACKBONE_RETRAINED
    return name or DEFAULT_BACKBONE, locate(name or DEFAULT_BACKBONE, pretrained, request.backbone.by_blocks)


def choose_stages(request: Config, name: str, stages: Stages, subspaces: int, tuned_share: float) -> BackboneSettings:
    """Return the request's backbone settings with every open value filled in, such as the used and frozen stages."""
    asked, unseen_classes = request.backbone, request.data.unseen_classes
    stage = used_stages(request, name, len(stages.stages))
    frozen = frozen_stages(request, stage, tuned_share)
    if frozen > stage:
        raise LookalikeError(f"Only {stage} stages of {name} are used, so --frozen cannot be {frozen}.")

    copies = asked.copies or (subspaces if HEADS[request.head["name"]].owns_branches else 1)
    can_use_token = bool(stages.tokens and stages.tokens.has_class_token) and copies == 1
    if asked.class_token and not can_use_token:
        raise LookalikeError(
            "The setting backbone.class_token needs a transformer with a class token, and one backbone that all "
            "subspaces share. Leave the setting out."
        )
    return updated(
        asked,
        name=name,
        stage=stage,
        frozen=stage if frozen and not stages.divisible else frozen,
        token_share=asked.token_share if stages.tokens and stages.tokens.can_drop and frozen else 1,
        copies=copies,
        class_token=can_use_token and (unseen_classes or not request.trains)
        if asked.class_token is None
        else asked.class_token,
    )


def used_stages(request: Config, name: str, count: int) -> int:
    """Return how many of the backbone's `count` stages the network keeps. The later stages are cut off."""
    if (asked := request.backbone.stage) is None:
        # A backbone's last stages are specialised to its pretraining task. They help on unseen classes, but validate
        # worse on the classes that are trained.
        return count if request.data.unseen_classes else max(1, round(count * (2 / 3 if count > 5 else 3 / 4)))
    if not 1 <= (stage := asked if asked > 0 else count + asked) <= count:
        raise LookalikeError(f"{name} has {count} stages, so --stage cannot be {asked}.")
    return stage


def frozen_stages(request: Config, used: int, tuned_share: float) -> int:
    """Return how many of the `used` stages to freeze, so that about `tuned_share` of them are trained."""
    if request.backbone.frozen is not None:
        return request.backbone.frozen
    if not request.trains:
        # The cached features are then those that the appearance subspace reads.
        return min(round(APPEARANCE_DEPTH * used), used - 1)
    return used - max(1, round(tuned_share * used)) if request.backbone.pretrained else 0


def choose_learning_rates(request: Config, backbone: BackboneSettings) -> OptimiserSettings:
    """Return the request's optimiser settings, with the backbone's learning rate and its decay by stage filled in."""
    asked, lowers_rate = request.optimiser, request.backbone.pretrained and request.recipe == "default"
    trains_several_stages = (backbone.stage or 0) - (backbone.frozen or 0) > 1
    return updated(
        asked,
        backbone_rate=asked.backbone_rate or asked.rate * (_BACKBONE_RATE_SHARE if lowers_rate else 1),
        layer_decay=asked.layer_decay or (_LAYER_DECAY if lowers_rate and trains_several_stages else 1),
    )
