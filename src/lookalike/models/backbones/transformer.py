"""timm's plain vision transformer as stages, one per block."""

from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from lookalike.models.backbones.stages import AsMap, Stages, TokenLayout
from lookalike.models.devices import cpu_has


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
