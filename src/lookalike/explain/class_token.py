"""Tracing a transformer's class token back to the patches through the last block's attention.

With the attention, the norms' scales and the activation's gates held fixed, that block is linear in what the token
reads from each patch. What the token brought into the block, and the biases, have no place and are left over.
"""

from typing import Any

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

_TRACED_BLOCKS = {Block}


def patches_in_class_token(branch: Any, inputs: Tensor, patches: int) -> Tensor:
    """(B, patches, C). All zero if the last block is frozen or of an unknown kind."""
    *earlier, norm = branch.layers
    block: Any = earlier.pop() if earlier else None
    if type(block) not in _TRACED_BLOCKS or not all(isinstance(one, nn.LayerNorm) for one in (norm, block.norm2)):
        return torch.zeros_like(inputs[:, -patches:])
    tokens, attention = nn.Sequential(*earlier)(inputs), block.attn
    normed = block.norm1(tokens)
    queries, keys, values = attention.qkv(normed).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    logits = (attention.q_norm(queries[:, :1]) * attention.k_norm(keys)).sum(dim=3, keepdim=True) * attention.scale
    parts = block.ls1((logits.softmax(dim=1) * values).flatten(2) @ attention.proj.weight.T)[:, -patches:]

    middle = (tokens + block.ls1(attention(normed)))[:, :1]
    if type(block.mlp) is Mlp:
        hidden = block.mlp.fc1(block.norm2(middle))
        gates = (block.mlp.act(hidden) / hidden).nan_to_num(0, 0, 0)
        gated = gates * (_through_norm(block.norm2, parts, middle) @ block.mlp.fc1.weight.T)
        parts = parts + block.ls2(gated @ block.mlp.fc2.weight.T)
    return _through_norm(norm, parts, middle + block.ls2(block.mlp(block.norm2(middle))))


def _through_norm(norm: nn.LayerNorm, parts: Tensor, total: Tensor) -> Tensor:
    scale = (total.var(dim=2, correction=0, keepdim=True) + norm.eps).rsqrt()
    return (parts - parts.mean(dim=2, keepdim=True)) * scale * norm.weight
