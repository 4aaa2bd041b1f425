"""Which backbone, where it is cut and frozen, and how fast it learns."""

from pathlib import Path

from lookalike.config.settings import Config, OptimiserSettings
from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.inference.description import BackboneSettings
from lookalike.networks.backbones.family import Stages
from lookalike.networks.backbones.sources import DEFAULT_BACKBONE, Source, locate
from lookalike.networks.heads import HEADS
from lookalike.networks.saving import model_folder, read_description
from lookalike.settings import updated

_PAPER_BACKBONE, _PAPER_BACKBONE_RETRAINED = "resnet50.tv_in1k", "resnet50.a1_in1k"
_BACKBONE_RATE_SHARE, _LAYER_DECAY = 0.2, 0.8
# Without training, the frozen stages end where the appearance subspace reads its features.
_DEPTH_OF_APPEARANCE = 0.6


def choose_backbone(request: Config) -> tuple[str, Source]:
    name, pretrained = request.backbone.name, request.backbone.pretrained
    if request.start_from:
        architecture = read_description(model_folder(Path(request.start_from)))[0].architecture
        return architecture.name, Source(architecture, None)
    if name is None and request.recipe == "paper":
        try:
            return _PAPER_BACKBONE, locate(_PAPER_BACKBONE, pretrained)
        except LookalikeError:
            warn(f"The papers' weights, {_PAPER_BACKBONE}, cannot be had. Trying {_PAPER_BACKBONE_RETRAINED} instead.")
            name = _PAPER_BACKBONE_RETRAINED
    return name or DEFAULT_BACKBONE, locate(name or DEFAULT_BACKBONE, pretrained, request.backbone.by_blocks)


def choose_stages(request: Config, name: str, stages: Stages, subspaces: int, tuned_share: float) -> BackboneSettings:
    asked, unseen_classes = request.backbone, request.data.unseen_classes
    stage = used_stages(request, name, len(stages.stages))
    frozen = frozen_stages(request, stage, tuned_share)
    if frozen > stage:
        raise LookalikeError(f"Only {stage} stages of {name} are used, so --frozen cannot be {frozen}.")

    copies = asked.copies or (subspaces if HEADS[request.head["name"]].owns_branches else 1)
    can_use_token = bool(stages.tokens and stages.tokens.has_class_token) and copies == 1
    if asked.class_token and not can_use_token:
        raise LookalikeError("backbone.class_token needs a transformer that has one, and a shared backbone. Omit it.")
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
    if (asked := request.backbone.stage) is None:
        # A backbone's last layers are fitted to its own task. They help on new classes, and hinder on trained ones.
        return count if request.data.unseen_classes else max(1, round(count * (2 / 3 if count > 5 else 3 / 4)))
    if not 1 <= (stage := asked if asked > 0 else count + asked) <= count:
        raise LookalikeError(f"{name} has {count} stages, so --stage cannot be {asked}.")
    return stage


def frozen_stages(request: Config, used: int, tuned_share: float) -> int:
    if request.backbone.frozen is not None:
        return request.backbone.frozen
    if not request.trains:
        return min(round(_DEPTH_OF_APPEARANCE * used), used - 1)
    return used - max(1, round(tuned_share * used)) if request.backbone.pretrained else 0


def choose_learning_rates(request: Config, backbone: BackboneSettings) -> OptimiserSettings:
    asked, gentle = request.optimiser, request.backbone.pretrained and request.recipe == "default"
    is_deep = (backbone.stage or 0) - (backbone.frozen or 0) > 1
    return updated(
        asked,
        backbone_rate=asked.backbone_rate or asked.rate * (_BACKBONE_RATE_SHARE if gentle else 1),
        layer_decay=asked.layer_decay or (_LAYER_DECAY if gentle and is_deep else 1),
    )
