"""ResNet, ConvNeXt and Swin in the transformers library's format. Their feature maps shrink from stage to stage."""

from pathlib import Path
from typing import Any

from timm.layers import LayerNorm2d
from timm.models import ConvNeXt, ResNet, SwinTransformer, resnet, swin_transformer
from torch import nn

from lookalike.inference.description import Architecture
from lookalike.networks.backbones.family import FAMILIES, BackboneFamily, ChannelsFirst, Stages
from lookalike.networks.backbones.transformers import Published, settings_in

# Each table maps patterns in timm's tensor names to the names in the published files. See `Published`.
_RESNET_RENAMED = {
    "^conv1": "embedder.embedder.convolution",
    "^bn1": "embedder.embedder.normalization",
    **{f"^layer{stage + 1}": f"encoder.stages.{stage}.layers" for stage in range(4)},
    **{f"conv{layer + 1}": f"layer.{layer}.convolution" for layer in range(3)},
    **{f"bn{layer + 1}": f"layer.{layer}.normalization" for layer in range(3)},
    "downsample.0": "shortcut.convolution",
    "downsample.1": "shortcut.normalization",
}
_CONVNEXT_RENAMED = {
    "^stem.0": "embeddings.patch_embeddings",
    "^stem.1": "embeddings.layernorm",
    "^head.norm": "layernorm",
    "^stages": "encoder.stages",
    "downsample": "downsampling_layer",
    "blocks": "layers",
    "gamma": "layer_scale_parameter",
    "conv_dw": "dwconv",
    r"\.norm\.": ".layernorm.",
    "mlp.fc": "pwconv",
}
_SWIN_RENAMED = {
    r"^norm\.": "layernorm.",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "patch_embed.norm": "embeddings.norm",
    # timm merges patches at the start of a stage, whereas transformers does so at the end of the previous stage.
    **{f"^layers.{stage + 1}.downsample": f"layers.{stage}.downsample" for stage in range(3)},
    "^layers": "encoder.layers",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.qkv": "attention.self.{query,key,value}",
    "attn.proj": "attention.output.dense",
    "attn.relative": "attention.self.relative",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


@FAMILIES.register("resnet")
class Resnet(BackboneFamily):
    model_types = ("resnet",)

    def fits_float16(self, architecture: Architecture) -> bool:
        return True

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], None]:
        defaults = {"hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3], "layer_type": "bottleneck"}
        strides = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
        return settings_in(config, defaults, embedding_size=64, hidden_act="relu", **strides), None

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        shape = architecture.arguments
        block: Any = resnet.Bottleneck if shape["layer_type"] == "bottleneck" else resnet.BasicBlock
        widths = tuple(channels // block.expansion for channels in shape["hidden_sizes"])
        model: Any = ResNet(block, shape["depths"], num_classes=0, channels=widths)
        if weights:
            model.load_state_dict(Published(weights, _RESNET_RENAMED).state_for(model))
        stages = [nn.Sequential(model.maxpool, model.layer1), model.layer2, model.layer3, model.layer4]
        finish = nn.AdaptiveAvgPool2d(1) if own_pooling else nn.Identity()
        return Stages(nn.Sequential(model.conv1, model.bn1, model.act1), stages, list(shape["hidden_sizes"]), finish)


@FAMILIES.register("convnext")
class Convnext(BackboneFamily):
    model_types = ("convnext",)

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], None]:
        defaults = {"hidden_sizes": [96, 192, 384, 768], "depths": [3, 3, 9, 3], "layer_norm_eps": 1e-12}
        defaults |= {"layer_scale_init_value": 1e-6}
        return settings_in(config, defaults, patch_size=4, num_stages=4, hidden_act="gelu"), None

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        shape = architecture.arguments
        channels, scale = list(shape["hidden_sizes"]), shape["layer_scale_init_value"] or None
        model = ConvNeXt(num_classes=0, depths=shape["depths"], dims=tuple(channels), ls_init_value=scale)
        model.head.norm = LayerNorm2d(channels[-1], eps=shape["layer_norm_eps"])
        if weights:
            model.load_state_dict(Published(weights, _CONVNEXT_RENAMED).state_for(model))
        finish = nn.Sequential(nn.AdaptiveAvgPool2d(1), model.head.norm) if own_pooling else nn.Identity()
        return Stages(model.stem, list(model.stages), channels, finish)


@FAMILIES.register("swin")
class Swin(BackboneFamily):
    model_types = ("swin",)

    def describe(self, config: dict[str, Any]) -> tuple[dict[str, Any], None]:
        defaults = {"embed_dim": 96, "depths": [2, 2, 6, 2], "num_heads": [3, 6, 12, 24], "window_size": 7}
        defaults |= {"patch_size": 4, "mlp_ratio": 4.0, "qkv_bias": True}
        return settings_in(
            config, defaults, hidden_act="gelu", use_absolute_embeddings=False, layer_norm_eps=1e-5
        ), None

    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        model = SwinTransformer(img_size=size, num_classes=0, drop_path_rate=0, **architecture.arguments)
        if weights:
            # Where a feature map is smaller than the attention window, this shrinks the table of relative positions.
            state = swin_transformer.checkpoint_filter_fn(Published(weights, _SWIN_RENAMED).state_for(model), model)
            model.load_state_dict(state)
        pooling = nn.Sequential(model.norm, ChannelsFirst(), nn.AdaptiveAvgPool2d(1))
        channels = [model.embed_dim * 2**stage for stage in range(len(model.layers))]
        return Stages(model.patch_embed, list(model.layers), channels, pooling if own_pooling else ChannelsFirst())
