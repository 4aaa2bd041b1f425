"""Dividing any model of the timm library into a list of stages."""

import copy
import re
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import Beit, Eva, FeatureListNet, VisionTransformer
from torch import Tensor, nn

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.networks.backbones.family import FAMILIES, AsMap, BackboneFamily, ChannelsFirst, Stages, TokenLayout
from lookalike.networks.devices import cpu_has

_STEM_REDUCTION = 2
"""Layers whose feature map is smaller than the image by at most this factor count as the stem, not as a stage."""


def architecture_of(
    name: str, model: str, settings: dict[str, Any], model_args: dict[str, Any], by_blocks: bool
) -> Architecture:
    """Describe the timm model `model` under the backbone name `name`. `settings` is timm's `pretrained_cfg`."""
    with torch.device("meta"):
        empty = timm.create_model(model, **model_args)
    patch_size = getattr(patches := getattr(empty, "patch_embed", None), "patch_size", None)
    patch = patch_size[0] if isinstance(patch_size, tuple) and patch_size[0] >= 8 else 0
    arguments = {"model": model, "model_args": model_args}
    if settings.get("fixed_input_size"):
        arguments["native_size"] = list(settings["input_size"][1:])
    is_block_sequence = isinstance(empty, VisionTransformer | Eva | Beit) and hasattr(patches, "grid_size")
    if by_blocks and is_block_sequence:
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
        return bool(re.fullmatch(r"resnet\d+|convnext_tiny|vit_\w+_dinov2", architecture.arguments["model"]))

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        arguments = architecture.arguments
        # The name may come from a stored model, and timm would download a name such as "hf-hub:…", so that is refused.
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
    """Return whether the model is timm's basic vision transformer, with a fixed grid of patches."""
    return type(model) is VisionTransformer and hasattr(model.patch_embed, "grid_size") and not model.dynamic_img_size


def block_stages(model: Any, size: tuple[int, int], own_pooling: bool) -> Stages:
    """Divide any timm transformer that is a sequence of blocks into one stage for each block.

    This also works if the model passes position encodings to each block, as EVA and BEiT do.
    """
    extra_inputs = _extra_block_inputs(model.eval(), size)
    blocks = [
        WithPositions(block, extras) if extras else block
        for block, extras in zip(model.blocks, extra_inputs, strict=True)
    ]
    norm, channels = model.norm, [model.embed_dim] * len(blocks)
    # With its blocks and final norm removed, the model's `forward_features` computes only the stem.
    model.blocks, model.norm = type(model.blocks)(), nn.Identity()
    stem = _Method(model, "forward_features")
    if own_pooling:
        return Stages(
            stem, blocks, channels, nn.Sequential(norm, _Method(copy.deepcopy(model), "forward_head"), AsMap())
        )
    grid = tuple(model.patch_embed.grid_size)
    layout = TokenLayout(model.num_prefix_tokens, model.cls_token is not None, grid, can_drop=not any(extra_inputs))
    # Some models normalise only after pooling. Their `fc_norm` then serves as the final norm.
    return Stages(
        stem, blocks, channels, copy.deepcopy(model.fc_norm) if isinstance(norm, nn.Identity) else norm, layout
    )


@torch.no_grad()
def _extra_block_inputs(model: Any, size: tuple[int, int]) -> list[dict[str, Tensor]]:
    """Return the tensors that the model passes to each block besides the tokens, such as position encodings.

    At a fixed image size, they are the same for all images.
    """
    extra_inputs: list[dict[str, Tensor]] = []

    def record(block: nn.Module, inputs: Any, named: dict[str, Any]) -> None:
        extra_inputs.append({name: value for name, value in named.items() if isinstance(value, Tensor)})

    hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in model.blocks]
    model.forward_features(torch.zeros(1, 3, *size))
    for hook in hooks:
        hook.remove()
    return extra_inputs


class WithPositions(nn.Module):
    """A transformer block together with the position encodings that it needs besides the tokens."""

    def __init__(self, block: nn.Module, positions: dict[str, Tensor]) -> None:
        super().__init__()
        self.block, self._names = block, list(positions)
        for name, tensor in positions.items():
            # The encodings are saved with the weights, because some of them are computed from pretrained weights.
            self.register_buffer(name, tensor.clone())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(tokens, **{name: getattr(self, name) for name in self._names})


class _Method(nn.Module):
    """A module that calls one named method of a model."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self._name = model, name

    def forward(self, inputs: Tensor) -> Tensor:
        return getattr(self.model, self._name)(inputs)


def transformer_stages(model: VisionTransformer, own_pooling: bool) -> Stages:
    """Divide timm's plain vision transformer into one stage for each block."""
    blocks: list[Any] = list(model.blocks)
    # In bfloat16 on a CPU, fused attention is slower for so few tokens, by a third in training.
    if not torch.cuda.is_available() and cpu_has("avx512_bf16"):
        for block in blocks:
            set_fused_attention(block, False)
    del model.blocks
    channels = [model.embed_dim] * len(blocks)
    stem = _Tokens(model)
    if own_pooling:
        pooling = _OwnPooling(model)
        return Stages(stem, blocks, channels, nn.Sequential(model.norm, pooling, model.fc_norm, AsMap()))
    layout = TokenLayout(model.num_prefix_tokens, model.has_class_token, tuple(model.patch_embed.grid_size))
    return Stages(stem, blocks, channels, model.norm, layout)


def set_fused_attention(block: Any, is_fused: bool) -> None:
    """Turn PyTorch's fused attention on or off throughout a block.

    All submodules are visited, because a parallel block has several attention layers, or is itself the attention layer.
    """
    for module in block.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = is_fused


class _Tokens(nn.Module):
    """The stem of a vision transformer, which turns pixels (B, 3, H, W) into tokens (B, prefix + patches, C)."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.patches, self.norm = model.patch_embed, model.norm_pre
        self.positions, self.class_token, self.registers = model.pos_embed, model.cls_token, model.reg_token
        self._positions_cover_prefix = not model.no_embed_class

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels)
        prefix = [
            part.expand(pixels.shape[0], -1, -1) for part in (self.class_token, self.registers) if part is not None
        ]
        positions = 0 if self.positions is None else self.positions
        if self._positions_cover_prefix:
            return self.norm(torch.cat([*prefix, patches], dim=1) + positions)
        return self.norm(torch.cat([*prefix, patches + positions], dim=1))


class _OwnPooling(nn.Module):
    """Pools a transformer's tokens as the published model does: by attention, by the class token or by the mean."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.attention = model.attn_pool
        self._kind, self._prefix = model.global_pool, model.num_prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        if self.attention is not None:
            return self.attention(tokens[:, self._prefix :])
        return tokens[:, 0] if self._kind == "token" else tokens[:, self._prefix :].mean(dim=1)


def _feature_stages(features: Any) -> Stages:
    """Divide a timm model that was created with `features_only` into one stage for each of its feature maps."""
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
    """Return the layers that lead from each feature map to the next, or None if the model is not a simple chain."""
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
    """Runs a whole model that cannot be divided, and returns all its feature maps with the index of the chosen map.

    Each stage of such a backbone is a `_Pick`, which only changes that index.
    """

    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features

    def forward(self, pixels: Tensor) -> tuple[list[Tensor], int]:
        return self.features(pixels), -1


class _Pick(nn.Module):
    """A stage that computes nothing, and marks one of the feature maps from `_AllFeatures` as the chosen map."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index

    def forward(self, choice: tuple[list[Tensor], int]) -> tuple[list[Tensor], int]:
        return choice[0], self._index


class _Picked(nn.Module):
    """Returns the feature map that the last `_Pick` chose."""

    def forward(self, choice: tuple[list[Tensor], int]) -> Tensor:
        return choice[0][choice[1]]
