"""Which backbone, where it is cut and frozen, and how fast it learns."""

import torch

from lookalike.console import warn
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import BackboneSettings, build_stages
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.sources import DEFAULT_BACKBONE, locate
from lookalike.models.backbones.stages import Architecture
from lookalike.models.heads import HEADS
from lookalike.planning.config import Config, OptimiserSettings
from lookalike.settings import updated

_PAPER_BACKBONE, _PAPER_BACKBONE_RETRAINED = "resnet50.tv_in1k", "resnet50.a1_in1k"
_BACKBONE_RATE_SHARE = 0.2


def choose_backbone(request: Config) -> tuple[str, Source]:
    name, pretrained = request.backbone.name, request.backbone.pretrained
    if name is None and request.recipe == "paper":
        try:
            return _PAPER_BACKBONE, locate(_PAPER_BACKBONE, pretrained)
        except LookalikeError:
            warn(f"The papers' weights, {_PAPER_BACKBONE}, cannot be had. Trying {_PAPER_BACKBONE_RETRAINED} instead.")
            name = _PAPER_BACKBONE_RETRAINED
    return name or DEFAULT_BACKBONE, locate(name or DEFAULT_BACKBONE, pretrained)


def choose_stages(
    request: Config, name: str, architecture: Architecture, views: ViewSettings, subspaces: int
) -> BackboneSettings:
    assert views.image_size
    with torch.device("meta"):
        stages = build_stages(architecture, views.image_size, None)
    asked, count, unseen_classes = request.backbone, len(stages.stages), request.data.unseen_classes

    if asked.stage is None:
        # A backbone's last layers are fitted to its own task. They help on new classes, and hinder on trained ones.
        stage = count if unseen_classes else max(1, round(count * (2 / 3 if count > 5 else 3 / 4)))
    elif not 1 <= (stage := asked.stage if asked.stage > 0 else count + asked.stage) <= count:
        raise LookalikeError(f"{name} has {count} stages, so --stage cannot be {asked.stage}.")

    frozen = (stage - 1 if asked.pretrained else 0) if asked.frozen is None else asked.frozen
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
        token_share=asked.token_share if stages.tokens and frozen else 1,
        copies=copies,
        class_token=can_use_token and unseen_classes if asked.class_token is None else asked.class_token,
    )


def choose_learning_rates(request: Config) -> OptimiserSettings:
    asked, gentle = request.optimiser, request.backbone.pretrained and request.recipe == "default"
    return updated(asked, backbone_rate=asked.backbone_rate or asked.rate * (_BACKBONE_RATE_SHARE if gentle else 1))
