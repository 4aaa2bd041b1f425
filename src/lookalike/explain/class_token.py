"""Tracing a transformer's class token back to the patches through the last block's attention.

With the attention, the norms' scales and the activation's gates held fixed, that block is linear in what the token
reads from each patch. What the token brought into the block, and the biases, have no place and are left over.
"""

from typing import Any

import torch
from timm.layers import Attention, Mlp, RmsNorm
from timm.models.vision_transformer import Block, ParallelScalingBlock, ParallelThingsBlock
from torch import Tensor, nn

Arm = tuple[Any, Any, Any]
"""One of a block's residual branches: its norm, its attention or MLP, and its layer scale."""


def patches_in_class_token(branch: Any, inputs: Tensor, patches: int) -> Tensor:
    """(B, patches, C). All zero if the last block is frozen or of an unknown kind."""
    *earlier, norm = branch.layers
    block: Any = earlier.pop() if earlier else None
    attentions, mlps = _arms(block)
    is_fused = type(block) is ParallelScalingBlock
    is_known = is_fused or (attentions and all(type(attention) is Attention for _, attention, _ in attentions))
    norms = [norm, *(arm[0] for arm in mlps)]
    if not is_known or not all(isinstance(one, nn.LayerNorm | RmsNorm | nn.Identity) for one in norms):
        return torch.zeros_like(inputs[:, -patches:])
    tokens = nn.Sequential(*earlier)(inputs)
    parts, total = _through_fused(block, tokens) if is_fused else _through_arms(attentions, mlps, tokens)
    return _through_norm(norm, parts[:, -patches:], total)


def _arms(block: Any) -> tuple[list[Arm], list[Arm]]:
    """Those with attention, which run side by side, and then those with an MLP."""
    if type(block) is Block:
        return [(block.norm1, block.attn, block.ls1)], [(block.norm2, block.mlp, block.ls2)]
    if type(block) is ParallelThingsBlock:
        attentions: Any = block.attns
        mlps: Any = block.ffns
        return [(arm.norm, arm.attn, arm.ls) for arm in attentions], [(arm.norm, arm.mlp, arm.ls) for arm in mlps]
    return [], []


def _through_arms(attentions: list[Arm], mlps: list[Arm], tokens: Tensor) -> tuple[Tensor, Tensor]:
    """What each token adds to the class token (B, T, C), and the class token after the block (B, 1, C)."""
    read, middle = torch.zeros_like(tokens), tokens[:, :1]
    for norm, attention, scale in attentions:
        normed = norm(tokens)
        read = read + scale(_read(attention, attention.qkv(normed)) @ attention.proj.weight.T)
        middle = middle + scale(attention(normed))[:, :1]
    parts, total = read, middle
    for norm, mlp, scale in mlps:
        total = total + scale(mlp(norm(middle)))
        if type(mlp) is Mlp:
            hidden = mlp.fc1(norm(middle))
            gates = (mlp.act(hidden) / hidden).nan_to_num(0, 0, 0)
            parts = parts + scale((gates * (_through_norm(norm, read, middle) @ mlp.fc1.weight.T)) @ mlp.fc2.weight.T)
    return parts, total


def _through_fused(block: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a block whose MLP runs beside its attention, and so sees nothing of the patches."""
    width = tokens.shape[2]
    projection = block.attn_out_proj or block.out_proj
    read = _read(block, block.in_proj(block.in_norm(tokens))[..., -3 * width :])
    return block.ls(read @ projection.weight[:, :width].T), block(tokens)[:, :1]


def _read(attention: Any, projected: Tensor) -> Tensor:
    """Each token's values, weighted by the class token's attention: from (B, T, 3C) to (B, T, C)."""
    queries, keys, values = projected.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    logits = (attention.q_norm(queries[:, :1]) * attention.k_norm(keys)).sum(dim=3, keepdim=True) * attention.scale
    return (logits.softmax(dim=1) * values).flatten(2)


def _through_norm(norm: Any, parts: Tensor, total: Tensor) -> Tensor:
    if isinstance(norm, nn.Identity):
        return parts
    if isinstance(norm, nn.LayerNorm):
        parts, total = (one - one.mean(dim=2, keepdim=True) for one in (parts, total))
    return parts * (total.square().mean(dim=2, keepdim=True) + norm.eps).rsqrt() * norm.weight
