"""ViT, and the image towers of CLIP and SigLIP, in transformers' format."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.layers import get_act_layer
from timm.models import VisionTransformer
from torch import Tensor, nn

from lookalike.inference.description import Architecture
from lookalike.models.backbones.family import FAMILIES, BackboneFamily
from lookalike.models.backbones.published import Published, ratio_for, resized_positions, settings_in
from lookalike.models.backbones.stages import Stages
from lookalike.models.backbones.transformer import transformer_stages

_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_RENAMED_IN_A_TOWER = {
    r"^norm\.": "post_layernorm.",
    "^blocks": "encoder.layers",
    r"\.norm(\d)": r".layer_norm\1",
    r"attn\.qkv": "self_attn.{q,k,v}_proj",
    r"attn\.proj": "self_attn.out_proj",
    "patch_embed.proj": "embeddings.patch_embedding",
    "pos_embed": "embeddings.position_embedding.weight",
}


@FAMILIES.register("vit")
class Vit(BackboneFamily):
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
        # Old files of CLIP have both, and then the second counts.
        tower = config.get("vision_config_dict") or config.get("vision_config", config)
        shape = settings_in(tower, _BASE | self._defaults | {"qkv_bias": True}, num_channels=3, vision_use_head=True)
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
            mlp_ratio=ratio_for(shape["intermediate_size"], shape["hidden_size"]),
            qkv_bias=shape["qkv_bias"],
            num_classes=0,
            **layers | self._layout,
        )
        if weights:
            published = Published(weights, self._renamed)
            positions = resized_positions(published["pos_embed"], model.patch_embed.grid_size, model.num_prefix_tokens)
            model.load_state_dict(published.state_for(model, pos_embed=positions, **self._reshaped(published)))
        return transformer_stages(model, own_pooling)

    def _reshaped(self, published: Published) -> dict[str, Tensor]:
        """The tensors that need more than a new name."""
        return {}


@FAMILIES.register("clip")
class Clip(Vit):
    model_types, colours = ("clip", "clip_vision_model"), (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
    _defaults: ClassVar = {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    _layout: ClassVar = {"pre_norm": True}
    _renamed: ClassVar = _RENAMED_IN_A_TOWER | {"norm_pre": "pre_layrnorm", "cls_token": "embeddings.class_embedding"}

    def _reshaped(self, published: Published) -> dict[str, Tensor]:
        return {"cls_token": published["cls_token"][None, None]}


@FAMILIES.register("siglip")
class Siglip(Vit):
    model_types = ("siglip", "siglip_vision_model")
    _defaults: ClassVar = {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    _layout: ClassVar = {"class_token": False, "global_pool": "map"}
    _renamed: ClassVar = _RENAMED_IN_A_TOWER | {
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
