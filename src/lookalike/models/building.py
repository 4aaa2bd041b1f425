"""From a config to its networks, filling in the backbone's and the embedding's open settings on the way."""

import torch

from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import BackboneSettings, build_stages
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.sources import DEFAULT_BACKBONE, locate
from lookalike.models.backbones.stages import Stages
from lookalike.models.heads import HEADS
from lookalike.models.network import Description, Network
from lookalike.models.randomness import reseed
from lookalike.objectives import OBJECTIVES, Objective, Setting
from lookalike.planning.config import Config
from lookalike.schedules import SCHEDULES

_PAPER_BACKBONE, _PAPER_BACKBONE_RETRAINED = "resnet50.tv_in1k", "resnet50.a1_in1k"
_BACKBONE_RATE_SHARE = 0.2
_DIMS, _DIMS_PER_CLASS = (128, 256, 512), 4


def find_backbone(config: Config) -> Source:
    settings = config.backbone
    if settings.name is None and config.recipe == "paper":
        try:
            source, settings.name = locate(_PAPER_BACKBONE, settings.pretrained), _PAPER_BACKBONE
            return source
        except LookalikeError:
            warn(f"The papers' weights, {_PAPER_BACKBONE}, cannot be had. Trying {_PAPER_BACKBONE_RETRAINED} instead.")
            settings.name = _PAPER_BACKBONE_RETRAINED
    settings.name = settings.name or DEFAULT_BACKBONE
    return locate(settings.name, settings.pretrained)


def build_network(config: Config, source: Source, classes: list[str]) -> Network:
    stages = _stages(config, source, own_pooling=False)
    sizes = _first_sizes(config, len(classes))
    _settle_backbone(config, stages, len(sizes))
    description = Description(
        architecture=source.architecture,
        backbone=config.backbone,
        views=config.views,
        head=config.head,
        first_sizes=sizes,
        grows=SCHEDULES[config.schedule["name"]].adds_subspaces,
        emphasises=bool(config.objective.get("emphasis")),
        classes=classes,
        method=config.method,
    )
    network = Network(description, stages)
    network.check_runs()
    return network


def build_untrained(config: Config, source: Source) -> Network:
    """The whole backbone with its own pooling. Where it can, it has the model's front, and so shares its cache."""
    stages = _stages(config, source, own_pooling=True)
    frozen = (config.backbone.frozen or 0) if len(stages.stages) > 1 else 0
    backbone = BackboneSettings(
        name=config.backbone.name,
        pretrained=config.backbone.pretrained,
        stage=len(stages.stages),
        frozen=frozen,
        copies=1,
    )
    description = Description(
        architecture=source.architecture,
        backbone=backbone,
        views=config.views,
        head=None,
        first_sizes=[stages.channels[-1]],
        classes=[],
        method="untrained",
    )
    network = Network(description, stages)
    network.check_runs()
    return network


def build_fallback(config: Config, source: Source, classes: list[str]) -> Network:
    """The untrained backbone in a form that explains its matches: its class token, or else its last map's mean."""
    stages = _stages(config, source, own_pooling=False)
    count, token = len(stages.stages), bool(stages.tokens and stages.tokens.has_class_token)
    backbone = BackboneSettings(
        name=config.backbone.name,
        stage=count,
        # The class token is traced through the last block, so that one cannot be part of the front.
        frozen=min(config.backbone.frozen or 0, count - token),
        class_token=token,
        copies=1,
    )
    description = Description(
        architecture=source.architecture,
        backbone=backbone,
        views=config.views,
        head=HEADS.complete({"name": "average", "bias": False}),
        first_sizes=[stages.channels[-1]],
        classes=classes,
        method="untrained",
    )
    network = Network(description, stages)
    (projection,) = network.trainable.head.row_layers()
    torch.nn.init.zeros_(projection.weight)
    torch.nn.init.eye_((network.trainable.class_projection or projection).weight)
    return network


def build_objective(config: Config, network: Network) -> Objective:
    reseed(config.seed, "objective")
    description = network.description
    setting = Setting(network.trainable, len(description.classes), config.batch, description.grows)
    objective = OBJECTIVES[config.objective["name"]](OBJECTIVES.options(config.objective), setting)
    config.objective |= objective.options.model_dump(mode="json")
    return objective.to(network.device)


def _stages(config: Config, source: Source, own_pooling: bool) -> Stages:
    assert config.views.image_size
    reseed(config.seed, "backbone")
    stages = build_stages(source.architecture, config.views.image_size, source.weights, own_pooling)
    reseed(config.seed, "head")
    return stages


def _first_sizes(config: Config, class_count: int) -> list[int]:
    settings, name = config.embedding, config.objective["name"]
    needed = OBJECTIVES[name].subspace_count(OBJECTIVES.options(config.objective), class_count)
    if needed and settings.subspaces not in (None, needed):
        raise LookalikeError(
            f"The {name} objective needs {needed} subspaces, not {settings.subspaces}. Omit --subspaces."
        )
    count = settings.subspaces = settings.subspaces or needed or 1
    if settings.dim is None:
        # Room for a direction to each class, and for the differences within it.
        wanted = _DIMS_PER_CLASS * class_count if config.recipe == "default" else 0
        settings.dim = next((dim for dim in _DIMS if dim >= wanted), _DIMS[-1])
    size, spare = divmod(settings.dim, count)
    if size < 2:
        raise LookalikeError(f"{settings.dim} dimensions are too few for {count} subspaces. Raise --dim.")
    if HEADS[config.head["name"]].equal_sizes or config.objective.get("diversity"):
        spare = 0
    return [size + (index < spare) for index in range(count)]


def _settle_backbone(config: Config, stages: Stages, subspaces: int) -> None:
    settings, count = config.backbone, len(stages.stages)
    if settings.stage is None:
        # A backbone's last layers are fitted to its own task. They help on new classes, and hinder on trained ones.
        settings.stage = count if config.data.unseen_classes else max(1, round(count * (2 / 3 if count > 5 else 3 / 4)))
    stage = settings.stage if settings.stage > 0 else count + settings.stage
    if not 1 <= stage <= count:
        raise LookalikeError(f"{settings.name} has {count} stages, so --stage cannot be {settings.stage}.")
    settings.stage = stage
    if settings.frozen is None:
        settings.frozen = stage - 1 if settings.pretrained else 0
    if settings.frozen > stage:
        raise LookalikeError(
            f"Only {stage} stages of {settings.name} are used, so --frozen cannot be {settings.frozen}."
        )
    if settings.frozen and not stages.divisible:
        settings.frozen = stage
    if not (stages.tokens and settings.frozen):
        settings.token_share = 1

    settings.copies = settings.copies or (subspaces if HEADS[config.head["name"]].owns_branches else 1)
    can_use_token = bool(stages.tokens and stages.tokens.has_class_token) and settings.copies == 1
    if settings.class_token and not can_use_token:
        raise LookalikeError("backbone.class_token needs a transformer that has one, and a shared backbone. Omit it.")
    if settings.class_token is None:
        settings.class_token = can_use_token and config.data.unseen_classes
    if config.optimiser.backbone_rate is None:
        gentle = settings.pretrained and config.recipe == "default"
        config.optimiser.backbone_rate = config.optimiser.rate * (_BACKBONE_RATE_SHARE if gentle else 1)
