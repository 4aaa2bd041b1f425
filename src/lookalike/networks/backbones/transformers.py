"""Vision transformers in the file format of the transformers library: DINOv2, DINOv3, ViT, CLIP and SigLIP.

The weights are loaded into timm's modules. The tensor names in the published files never change, whereas the names in
the transformers library's modules do, and that library is slow to import.
"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.layers import SwiGLUPacked, get_act_layer
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn

from lookalike.inference.description import Architecture
from lookalike.networks.backbones.family import FAMILIES, BackboneFamily, Stages, read_weights
from lookalike.networks.backbones.timm_models import block_stages, transformer_stages

# A model that also has a classifier or a text tower puts one of these prefixes before the backbone's tensor names.
_PREFIX = re.compile(r"^(dinov2|dinov2_with_registers|vit|vision_model|model|resnet|convnext|swin)\.")
_DINOV2_RENAMED = {
    r"^norm\.": "layernorm.",
    "attn.qkv": "attention.attention.{query,key,value}",
    "attn.proj": "attention.output.dense",
    r"ls(\d).gamma": r"layer_scale\1.lambda1",
    "^blocks": "encoder.layer",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
}
_DINOV2_SWIGLU_RENAMED = {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"}
_DINOV3_DEFAULTS = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "query_bias": True,
    "use_gated_mlp": False,
    "num_register_tokens": 0,
}
_DINOV3_RENAMED = {
    "^blocks": "layer",
    r"attn\.proj": "attention.o_proj",
    r"attn\.": "attention.",
    r"gamma_(\d)": r"layer_scale\1.lambda1",
    "fc1_g": "gate_proj",
    "fc1(_x)?": "up_proj",
    "fc2": "down_proj",
    "patch_embed.proj": "embeddings.patch_embeddings",
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
}
_VIT_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_IMAGE_TOWER_RENAMED = {
    r"^norm\.": "post_layernorm.",
    "^blocks": "encoder.layers",
    r"\.norm(\d)": r".layer_norm\1",
    r"attn\.qkv": "self_attn.{q,k,v}_proj",
    r"attn\.proj": "self_attn.out_proj",
    "patch_embed.proj": "embeddings.patch_embedding",
    "pos_embed": "embeddings.position_embedding.weight",
}


class Published:
    """The tensors of a published weights file, which can be looked up by the names that timm gives them."""

    def __init__(self, weights: Path, renamed: Mapping[str, str]) -> None:
        """Read the weights file.

        `renamed` maps regular expressions in timm's names to their replacements, which are applied in order. A
        replacement with `{a,b}` stands for several published tensors, which are concatenated.
        """
        self.tensors = {_PREFIX.sub("", name): tensor for name, tensor in read_weights(weights).items()}
        self._renamed = renamed

    def state_for(self, model: nn.Module, **given: Tensor) -> dict[str, Tensor]:
        """Return a state dict for the timm model, with the `given` tensors in place of the published tensors.

        A tensor that the file lacks raises `KeyError`.
        """
        return {name: given[name] if name in given else self[name] for name in model.state_dict()}

    def __getitem__(self, name: str) -> Tensor:
        for pattern, replacement in self._renamed.items():
            name = re.sub(pattern, replacement, name)
        if several := re.fullmatch(r"(.*)\{(.*)\}(.*)", name):
            return torch.cat([self.tensors[several[1] + option + several[3]] for option in several[2].split(",")])
        return self.tensors[name]


def stated_colours(preprocessor: dict[str, Any]) -> dict[str, Any]:
    """Return the `mean` and `std` of the three colour channels, as far as a preprocessor's configuration states them.

    The configuration may give one number for all three channels.
    """
    if preprocessor.get("do_normalize") is False:
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    stated = {key: preprocessor.get(f"image_{key}") for key in ("mean", "std")}
    return {key: np.broadcast_to(value, 3).tolist() for key, value in stated.items() if value is not None}


def settings_in(config: dict[str, Any], defaults: dict[str, Any], **fixed: Any) -> dict[str, Any]:
    """Return the configuration's value for each key of `defaults`, or the default where it has no value.

    `fixed` gives settings for which only one value can be built. Any other value raises `ValueError`.
    """
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config[key]!r}, and only {value!r} is supported")
    return {key: config.get(key, value) for key, value in defaults.items()}


@FAMILIES.register("dinov2")
class Dinov2(BackboneFamily):
    model_types = ("dinov2", "dinov2_with_registers")

    def fits_float16(self, architecture: Architecture) -> bool:
        return True

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], int]:
        settings_in(config, {}, hidden_act="gelu", layer_norm_eps=1e-6)
        arguments = {
            "width": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_attention_heads"],
            "mlp_ratio": config.get("mlp_ratio", 4),
            "swiglu": config.get("use_swiglu_ffn", False),
        }
        if config["model_type"] == "dinov2_with_registers":
            arguments["registers"] = config.get("num_register_tokens", 4)
        return arguments, config["patch_size"]

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        shape = architecture.arguments
        layers: dict[str, Any] = {"mlp_ratio": shape["mlp_ratio"]}
        if shape["swiglu"]:
            hidden = (int(int(shape["width"] * shape["mlp_ratio"]) * 2 / 3) + 7) // 8 * 8
            ratio = _mlp_ratio(2 * hidden, shape["width"])
            layers = {"mlp_ratio": ratio, "mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
        has_registers = "registers" in shape
        model = VisionTransformer(
            img_size=size,
            patch_size=architecture.multiple,
            embed_dim=shape["width"],
            depth=shape["depth"],
            num_heads=shape["heads"],
            init_values=1.0,
            num_classes=0,
            reg_tokens=shape.get("registers", 0),
            no_embed_class=has_registers,
            **layers,
        )
        if weights:
            published = Published(weights, _DINOV2_RENAMED | (_DINOV2_SWIGLU_RENAMED if shape["swiglu"] else {}))
            positions = _resized_positions(published["pos_embed"], model.patch_embed.grid_size, 1, has_registers)
            given = {"pos_embed": positions}
            if has_registers:
                # Registers have no position embedding, and timm gives one to all special tokens or to none. The class
                # token's position embedding is therefore added to the token itself.
                given = {"pos_embed": positions[:, 1:], "cls_token": published["cls_token"] + positions[:, :1]}
            model.load_state_dict(published.state_for(model, **given))
        return transformer_stages(model, own_pooling)


@FAMILIES.register("dinov3")
class Dinov3(BackboneFamily):
    model_types = ("dinov3_vit",)

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], int]:
        biases = {"key_bias": False, "value_bias": config.get("query_bias", True), "proj_bias": True, "mlp_bias": True}
        activation = "silu" if config.get("use_gated_mlp") else "gelu"
        return settings_in(config, _DINOV3_DEFAULTS, hidden_act=activation, **biases), config.get("patch_size", 16)

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        shape = architecture.arguments
        model = Eva(
            img_size=size,
            patch_size=architecture.multiple,
            num_classes=0,
            global_pool="token",
            embed_dim=shape["hidden_size"],
            depth=shape["num_hidden_layers"],
            num_heads=shape["num_attention_heads"],
            qkv_bias=shape["query_bias"],
            qkv_fused=False,
            mlp_ratio=_mlp_ratio(shape["intermediate_size"], shape["hidden_size"]),
            swiglu_mlp=shape["use_gated_mlp"],
            swiglu_align_to=1,  # With any alignment, timm keeps separate weights for the gate and the values.
            norm_layer=partial(nn.LayerNorm, eps=shape["layer_norm_eps"]),
            init_values=1.0,
            num_reg_tokens=shape["num_register_tokens"],
            use_abs_pos_emb=False,
            use_rot_pos_emb=True,
            rope_type="dinov3",
            rope_temperature=shape["rope_theta"],
            rope_rotate_half=True,
        )
        if weights:
            model.load_state_dict(Published(weights, _DINOV3_RENAMED).state_for(model))
        return block_stages(model, size, own_pooling)


@FAMILIES.register("vit")
class Vit(BackboneFamily):
    """The original vision transformer. The image towers of CLIP and SigLIP are variants of it."""

    model_types: tuple[str, ...] = ("vit",)
    colours: tuple[Any, Any] = 0.5, 0.5
    _defaults: ClassVar[dict[str, Any]] = {"patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-12}
    _layout: ClassVar[dict[str, Any]] = {}
    _renamed: ClassVar[dict[str, str]] = {
        r"^norm\.": "layernorm.",
        "^blocks": "encoder.layer",
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.qkv": "attention.attention.{query,key,value}",
        "attn.proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
    }

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], int]:
        # Old CLIP files have both keys, and then `vision_config_dict` takes precedence.
        tower = config.get("vision_config_dict") or config.get("vision_config", config)
        shape = settings_in(
            tower, _VIT_DEFAULTS | self._defaults | {"qkv_bias": True}, num_channels=3, vision_use_head=True
        )
        if shape["hidden_act"] not in _ACTIVATIONS:
            raise ValueError(f"the activation {shape['hidden_act']!r} is not supported")
        return shape, shape["patch_size"]

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        shape = architecture.arguments
        layers: dict[str, Any] = {
            "act_layer": get_act_layer(_ACTIVATIONS[shape["hidden_act"]]),
            "norm_layer": partial(nn.LayerNorm, eps=shape["layer_norm_eps"]),
        }
        model = VisionTransformer(
            img_size=size,
            patch_size=architecture.multiple,
            embed_dim=shape["hidden_size"],
            depth=shape["num_hidden_layers"],
            num_heads=shape["num_attention_heads"],
            mlp_ratio=_mlp_ratio(shape["intermediate_size"], shape["hidden_size"]),
            qkv_bias=shape["qkv_bias"],
            num_classes=0,
            **layers | self._layout,
        )
        if weights:
            published = Published(weights, self._renamed)
            positions = _resized_positions(published["pos_embed"], model.patch_embed.grid_size, model.num_prefix_tokens)
            model.load_state_dict(published.state_for(model, pos_embed=positions, **self._reshaped(published)))
        return transformer_stages(model, own_pooling)

    def _reshaped(self, published: Published) -> dict[str, Tensor]:
        """Return the tensors that must be reshaped or split for timm, and not only renamed."""
        return {}


@FAMILIES.register("clip")
class Clip(Vit):
    model_types, colours = ("clip", "clip_vision_model"), (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
    _defaults: ClassVar = {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    _layout: ClassVar = {"pre_norm": True}
    _renamed: ClassVar = _IMAGE_TOWER_RENAMED | {"norm_pre": "pre_layrnorm", "cls_token": "embeddings.class_embedding"}

    def _reshaped(self, published: Published) -> dict[str, Tensor]:
        return {"cls_token": published["cls_token"][None, None]}


@FAMILIES.register("siglip")
class Siglip(Vit):
    model_types = ("siglip", "siglip_vision_model")
    _defaults: ClassVar = {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    _layout: ClassVar = {"class_token": False, "global_pool": "map"}
    _renamed: ClassVar = _IMAGE_TOWER_RENAMED | {
        "attn_pool.latent": "head.probe",
        "attn_pool.proj": "head.attention.out_proj",
        "attn_pool.norm": "head.layernorm",
        "attn_pool": "head",
    }

    def _reshaped(self, published: Published) -> dict[str, Tensor]:
        parts = {}
        for kind in ("weight", "bias"):
            joined = published.tensors[f"head.attention.in_proj_{kind}"]
            parts[f"attn_pool.q.{kind}"], parts[f"attn_pool.kv.{kind}"] = joined.tensor_split([len(joined) // 3])
        return parts


def _resized_positions(positions: Tensor, grid: tuple[int, int], prefix: int, antialias: bool = False) -> Tensor:
    """Resize the position embeddings of a square grid to `grid`, and return them as (1, prefix + patches, C)."""
    positions = positions.float().reshape(1, -1, positions.shape[-1])
    side = round((positions.shape[1] - prefix) ** 0.5)
    # With float64, every processor rounds to the same weights, so a run can resume on another machine.
    patches = positions[:, prefix:].double().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    resized = nn.functional.interpolate(patches, grid, mode="bicubic", align_corners=False, antialias=antialias)
    return torch.cat([positions[:, :prefix], resized.float().flatten(2).transpose(1, 2)], dim=1)


def _mlp_ratio(hidden: int, width: int) -> float:
    """Return the `mlp_ratio` that gives an MLP `hidden` units. Half a unit is added, because timm rounds down."""
    return (hidden + 0.5) / width
