"""Any model of timm as a list of stages."""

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

# --- Any of timm's transformers that is a row of blocks as stages, also if it hands them positions, as EVA and BEiT do.


def block_stages(model: Any, size: tuple[int, int], own_pooling: bool) -> Stages:
    handed = _handed_to_blocks(model.eval(), size)
    blocks = [WithPositions(block, own) if own else block for block, own in zip(model.blocks, handed, strict=True)]
    norm, channels = model.norm, [model.embed_dim] * len(blocks)
    # Without them, the model's own code is the stem.
    model.blocks, model.norm = type(model.blocks)(), nn.Identity()
    stem = _Method(model, "forward_features")
    if own_pooling:
        return Stages(
            stem, blocks, channels, nn.Sequential(norm, _Method(copy.deepcopy(model), "forward_head"), AsMap())
        )
    grid = tuple(model.patch_embed.grid_size)
    layout = TokenLayout(model.num_prefix_tokens, model.cls_token is not None, grid, can_drop=not any(handed))
    # Some normalise only after they have pooled.
    return Stages(
        stem, blocks, channels, copy.deepcopy(model.fc_norm) if isinstance(norm, nn.Identity) else norm, layout
    )


@torch.no_grad()
def _handed_to_blocks(model: Any, size: tuple[int, int]) -> list[dict[str, Tensor]]:
    """The tensors that each block gets beside the tokens. At one image size they are the same for all images."""
    handed: list[dict[str, Tensor]] = []

    def record(block: nn.Module, inputs: Any, named: dict[str, Any]) -> None:
        handed.append({name: value for name, value in named.items() if isinstance(value, Tensor)})

    hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in model.blocks]
    model.forward_features(torch.zeros(1, 3, *size))
    for hook in hooks:
        hook.remove()
    return handed


class WithPositions(nn.Module):
    def __init__(self, block: nn.Module, positions: dict[str, Tensor]) -> None:
        super().__init__()
        self.block, self._names = block, list(positions)
        for name, tensor in positions.items():
            # Saved with the weights, from which some are made.
            self.register_buffer(name, tensor.clone())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(tokens, **{name: getattr(self, name) for name in self._names})


class _Method(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self._name = model, name

    def forward(self, inputs: Tensor) -> Tensor:
        return getattr(self.model, self._name)(inputs)


# --- timm's plain vision transformer as stages, one per block.


def transformer_stages(model: VisionTransformer, own_pooling: bool) -> Stages:
    blocks: list[Any] = list(model.blocks)
    # In bfloat16 on a CPU the fused kernel is slower at these few tokens, by a third in training.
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
    """A parallel block has several attention layers, or is one itself."""
    for module in block.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = is_fused


class _Tokens(nn.Module):
    """Pixels (B, 3, H, W) to tokens (B, prefix + patches, C)."""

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
    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.attention = model.attn_pool
        self._kind, self._prefix = model.global_pool, model.num_prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        if self.attention is not None:
            return self.attention(tokens[:, self._prefix :])
        return tokens[:, 0] if self._kind == "token" else tokens[:, self._prefix :].mean(dim=1)


# --- Any timm model as stages.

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
