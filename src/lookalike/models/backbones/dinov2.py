"""DINOv2 weights in transformers' format, run by timm's transformer.

The names in the published files never change, while those of transformers' modules do; and it is slow to import.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.layers import SwiGLUPacked
from timm.models import VisionTransformer
from torch import Tensor, nn

from lookalike.models.backbones.stages import Architecture, Stages
from lookalike.models.backbones.transformer import transformer_stages
from lookalike.models.backbones.weights import read_weights

_RENAMED = {
    "attn.proj": "attention.output.dense",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
    "blocks.": "encoder.layer.",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
}
_RENAMED_WITH_SWIGLU = {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"}


def architecture(name: str, config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
    arguments = {
        "width": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio", 4),
        "swiglu": config.get("use_swiglu_ffn", False),
    }
    return Architecture(
        name=name,
        family="dinov2",
        arguments=arguments,
        multiple=config["patch_size"],
        cuts_patches=True,
        **colours(preprocessor),
    )


def colours(preprocessor: dict[str, Any]) -> dict[str, Any]:
    """The mean and deviation that it states, which may be one number for all channels."""
    if preprocessor.get("do_normalize") is False:
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    stated = {key: preprocessor.get(f"image_{key}") for key in ("mean", "std")}
    return {key: np.broadcast_to(value, 3).tolist() for key, value in stated.items() if value is not None}


def build(architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool) -> Stages:
    shape = architecture.arguments
    layers: dict[str, Any] = {"mlp_ratio": shape["mlp_ratio"]}
    if shape["swiglu"]:
        hidden = (int(int(shape["width"] * shape["mlp_ratio"]) * 2 / 3) + 7) // 8 * 8
        layers = {"mlp_ratio": (2 * hidden + 0.5) / shape["width"], "mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    model = VisionTransformer(
        img_size=size,
        patch_size=architecture.multiple,
        embed_dim=shape["width"],
        depth=shape["depth"],
        num_heads=shape["heads"],
        init_values=1.0,
        num_classes=0,
        **layers,
    )
    if weights:
        published = {key.removeprefix("dinov2."): value for key, value in read_weights(weights).items()}
        renamed = _RENAMED | (_RENAMED_WITH_SWIGLU if shape["swiglu"] else {})
        state = {key: _published_tensor(published, key, renamed) for key in model.state_dict()}
        state["pos_embed"] = _resized_positions(state["pos_embed"].float(), model.patch_embed.grid_size)
        model.load_state_dict(state)
    return transformer_stages(model, own_pooling)


def _published_tensor(published: dict[str, Tensor], key: str, renamed: dict[str, str]) -> Tensor:
    key = f"layer{key}" if key.startswith("norm.") else key
    for ours, theirs in renamed.items():
        key = key.replace(ours, theirs)
    if "attn.qkv" in key:
        parts = ("query", "key", "value")
        return torch.cat([published[key.replace("attn.qkv", f"attention.attention.{part}")] for part in parts])
    return published[key]


def _resized_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    side = round((positions.shape[1] - 1) ** 0.5)
    # In float64, so that every processor rounds to the same weights and a run can resume on another.
    patches = positions[:, 1:].double().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    resized = nn.functional.interpolate(patches, grid, mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1], resized.float().flatten(2).transpose(1, 2)], dim=1)
