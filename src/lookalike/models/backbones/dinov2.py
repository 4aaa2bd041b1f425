"""DINOv2 in transformers' format, with registers or without."""

from pathlib import Path
from typing import Any

from timm.layers import SwiGLUPacked
from timm.models import VisionTransformer
from torch import nn

from lookalike.inference.description import Architecture
from lookalike.models.backbones.family import FAMILIES, BackboneFamily
from lookalike.models.backbones.published import Published, ratio_for, resized_positions, settings_in
from lookalike.models.backbones.stages import Stages
from lookalike.models.backbones.transformer import transformer_stages

_RENAMED = {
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
_RENAMED_WITH_SWIGLU = {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"}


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
            ratio = ratio_for(2 * hidden, shape["width"])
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
            published = Published(weights, _RENAMED | (_RENAMED_WITH_SWIGLU if shape["swiglu"] else {}))
            positions = resized_positions(published["pos_embed"], model.patch_embed.grid_size, 1, has_registers)
            given = {"pos_embed": positions}
            if has_registers:  # They have no position, and timm gives one to all such tokens or to none.
                given = {"pos_embed": positions[:, 1:], "cls_token": published["cls_token"] + positions[:, :1]}
            model.load_state_dict(published.state_for(model, **given))
        return transformer_stages(model, own_pooling)
