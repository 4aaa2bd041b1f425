"""Any timm model as stages."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import Beit, Eva, FeatureListNet, VisionTransformer
from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.models.backbones.blocks import block_stages
from lookalike.models.backbones.family import FAMILIES, BackboneFamily
from lookalike.models.backbones.stages import AsMap, ChannelsFirst, Stages
from lookalike.models.backbones.transformer import transformer_stages

_STEM_REDUCTION = 2


def architecture_of(
    name: str, model: str, settings: dict[str, Any], model_args: dict[str, Any], by_blocks: bool
) -> Architecture:
    """`settings` are timm's `pretrained_cfg`."""
    with torch.device("meta"):
        empty = timm.create_model(model, **model_args)
    patch_size = getattr(patches := getattr(empty, "patch_embed", None), "patch_size", None)
    patch = patch_size[0] if isinstance(patch_size, tuple) and patch_size[0] >= 8 else 0
    arguments = {"model": model, "model_args": model_args}
    if settings.get("fixed_input_size"):
        arguments["native_size"] = list(settings["input_size"][1:])
    is_row = isinstance(empty, VisionTransformer | Eva | Beit) and hasattr(patches, "grid_size")
    if by_blocks and is_row:
        arguments["blocks"] = {"dynamic_img_size": False} if getattr(empty, "dynamic_img_size", False) else {}
    colours = {key: settings[key] for key in ("mean", "std") if len(settings.get(key, ())) == 3}
    return Architecture(
        name=name,
        family="timm",
        arguments=arguments,
        multiple=patch or 16,
        cuts_patches=bool(patch),
        licence=settings.get("license"),
        **colours,
    )


@FAMILIES.register("timm")
class Timm(BackboneFamily):
    def fits_float16(self, architecture: Architecture) -> bool:
        return bool(re.fullmatch(r"resnet\d+|vit_\w+_dinov2", architecture.arguments["model"]))

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        arguments = architecture.arguments
        # timm would fetch a name such as "hf-hub:…", and the name may come from a stored model.
        if ":" in (name := arguments["model"]) or not timm.is_model(name):
            raise LookalikeError(f"This version of timm has no model {name!r}. Upgrade timm.")

        def create(**options: Any) -> Any:
            if "native_size" in arguments and tuple(arguments["native_size"]) != size:
                options["img_size"] = size
            if weights:
                options["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
            return timm.create_model(name, pretrained=bool(weights), **arguments["model_args"] | options)

        if "blocks" in arguments:
            whole = create(num_classes=0, img_size=size, **arguments["blocks"])
            return (
                transformer_stages(whole, own_pooling) if _is_plain(whole) else block_stages(whole, size, own_pooling)
            )
        if _is_plain(whole := create(num_classes=0)):
            return transformer_stages(whole, own_pooling)
        if own_pooling:
            return Stages(nn.Identity(), [whole], [getattr(whole, "head_hidden_size", whole.num_features)], AsMap())
        return _feature_stages(create(features_only=True))


def _is_plain(model: Any) -> bool:
    return type(model) is VisionTransformer and hasattr(model.patch_embed, "grid_size") and not model.dynamic_img_size


def _feature_stages(features: Any) -> Stages:
    info = features.feature_info
    finish = ChannelsFirst() if str(getattr(features, "output_fmt", "")).endswith("NHWC") else nn.Identity()
    parts = _parts_between_features(features)
    first = sum(reduction <= _STEM_REDUCTION for reduction in info.reduction()[:-1])
    channels = info.channels()[first:]
    if parts is None:
        picks = [_Pick(index) for index in range(first, len(info.channels()))]
        return Stages(_AllFeatures(features), list(picks), channels, nn.Sequential(_Picked(), finish), divisible=False)
    return Stages(nn.Sequential(*parts[:first]), parts[first:], channels, finish)


def _parts_between_features(features: Any) -> list[nn.Module] | None:
    """The layers from each feature map to the next, if the model is a plain chain."""
    if isinstance(features, FeatureListNet) and not features.concat:
        chain = [(layer, name in features.return_layers) for name, layer in features.items()]
    elif hasattr(features, "_stage_out_idx") and features.feature_hooks is None:
        stem = nn.Sequential(features.conv_stem, features.bn1, getattr(features, "act1", nn.Identity()))
        chain = [(layer, index in features._stage_out_idx) for index, layer in enumerate([stem, *features.blocks])]
    else:
        return None
    parts: list[nn.Module] = []
    layers = []
    for layer, gives_feature in chain:
        layers.append(layer)
        if gives_feature:
            parts.append(nn.Sequential(*layers))
            layers = []
    return parts


class _AllFeatures(nn.Module):
    """A model that cannot be taken apart runs whole; each "stage" then only picks one of its feature maps."""

    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features

    def forward(self, pixels: Tensor) -> tuple[list[Tensor], int]:
        return self.features(pixels), -1


class _Pick(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index

    def forward(self, choice: tuple[list[Tensor], int]) -> tuple[list[Tensor], int]:
        return choice[0], self._index


class _Picked(nn.Module):
    def forward(self, choice: tuple[list[Tensor], int]) -> Tensor:
        return choice[0][choice[1]]
