"""DINOv3's transformers in transformers' format."""

from functools import partial
from pathlib import Path
from typing import Any

from timm.models import Eva
from torch import nn

from lookalike.inference.description import Architecture
from lookalike.models.backbones.blocks import block_stages
from lookalike.models.backbones.family import FAMILIES, BackboneFamily
from lookalike.models.backbones.published import Published, ratio_for, settings_in
from lookalike.models.backbones.stages import Stages

_DEFAULTS = {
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
_RENAMED = {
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


@FAMILIES.register("dinov3")
class Dinov3(BackboneFamily):
    model_types = ("dinov3_vit",)

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], int]:
        biases = {"key_bias": False, "value_bias": config.get("query_bias", True), "proj_bias": True, "mlp_bias": True}
        activation = "silu" if config.get("use_gated_mlp") else "gelu"
        return settings_in(config, _DEFAULTS, hidden_act=activation, **biases), config.get("patch_size", 16)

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
            mlp_ratio=ratio_for(shape["intermediate_size"], shape["hidden_size"]),
            swiglu_mlp=shape["use_gated_mlp"],
            swiglu_align_to=1,  # Any alignment keeps the gate's weights apart from the values'.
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
            model.load_state_dict(Published(weights, _RENAMED).state_for(model))
        return block_stages(model, size, own_pooling)
