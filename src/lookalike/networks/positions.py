"""Splitting a network's raw embedding into the vectors that its positions add.

A transformer's class token is traced back to the patches through the last block's attention. With the attention, the
norms' scales and the activation's gates held fixed, that block is linear in what the token reads from each patch. The
biases, and what the token brought into the block, belong to no position and are called unplaced.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from timm.layers import Mlp, RmsNorm
from timm.models.beit import Block as BeitBlock
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block, ParallelScalingBlock, ParallelThingsBlock
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from lookalike.networks.backbones.timm_models import WithPositions, set_fused_attention
from lookalike.networks.devices import without_tf32
from lookalike.networks.heads import FeatureMap
from lookalike.networks.network import Network
from lookalike.networks.stages import PATCH_SCALE_BESIDE_CLASS_TOKEN

Arm = tuple[Any, Any, Any]
"""A residual branch of a transformer block: its norm, its attention or MLP, and its layer scale."""


def position_vectors(
    network: Network, inputs: Tensor, features: FeatureMap, middle: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each position's vector (B, h, w, D) and the unplaced remainder (B, D), which sum to the raw embedding.

    `inputs` is the frozen stages' output, and `features` and `middle` are what `Network.features` returns for it.
    `weights` are the `Output.position_weights` of those features.
    """
    trainable = network.trainable
    parts = trainable.head.spread(features)
    unplaced = torch.zeros_like(parts[:, 0])
    if trainable.class_projection is not None:
        traced = patches_in_class_token(trainable.branches[0], inputs, parts.shape[1])
        placed = torch.zeros_like(parts) if traced is None else trainable.class_projection(traced)
        parts = PATCH_SCALE_BESIDE_CLASS_TOKEN * parts + placed
        unplaced = trainable.class_projection(features.class_token) - placed.sum(dim=1)
    if trainable.emphasis is not None:
        shares = torch.cat([unplaced[:, None], parts], dim=1).float()
        shares = trainable.emphasis(shares, shares.sum(dim=1))
        unplaced, parts = shares[:, 0], shares[:, 1:]
    if network.appearance is not None:
        appearance = network.appearance.spread(middle, weights)
        parts, unplaced = (
            torch.cat([parts, appearance], dim=2),
            torch.cat([unplaced, torch.zeros_like(appearance[:, 0])], dim=1),
        )
    return parts.unflatten(1, features.shape), unplaced


@torch.no_grad()
@without_tf32()
def position_shares(network: Network, inputs: Tensor) -> Tensor:
    """Return each position's share (B, K, h, w) in each subspace of its image's embedding.

    `inputs` is the frozen stages' output, so added learners are left out. Together with any unplaced remainder, a
    subspace's shares sum to 1.
    """
    (features, middle), sizes = network.features(inputs), network.own_sizes
    weights = network.trainable.pool(features).position_weights if network.appearance else None
    parts, unplaced = position_vectors(network, inputs, features, middle, weights)
    raws = (parts.sum(dim=(1, 2)) + unplaced).split(sizes, dim=1)
    pairs = zip(parts.split(sizes, dim=3), raws, strict=True)
    return torch.stack(
        [torch.einsum("bhwd,bd->bhw", part, raw / raw.square().sum(1, keepdim=True)) for part, raw in pairs], dim=1
    )


def patches_in_class_token(branch: Any, inputs: Tensor, patches: int) -> Tensor | None:
    """Return what each patch adds to the class token in the last transformer block, as (B, patches, C).

    Return None if the last block is frozen, or is of a kind that cannot be traced.
    """
    *earlier, norm = branch.layers
    last: Any = earlier.pop() if earlier else None
    block: Any = last.block if isinstance(last, WithPositions) else last
    (attentions, mlps), is_fused = _arms(block), type(block) is ParallelScalingBlock
    inner_norms = [getattr(attention, "norm", nn.Identity()) for _, attention, _ in attentions]
    norms = [norm, *inner_norms, *(arm[0] for arm in mlps)]
    if not (is_fused or attentions) or not all(
        isinstance(layer, nn.LayerNorm | RmsNorm | nn.Identity) for layer in norms
    ):
        return None

    tokens = nn.Sequential(*earlier)(inputs)
    with _ClassTokenReads() as recorded:
        total = _with_fused_attention(last)(tokens)[:, :1]
    if len(recorded.reads) != (len(attentions) or 1):
        return None

    if is_fused:  # This block's MLP runs in parallel with its attention, so it sees nothing of the patches.
        projection = block.attn_out_proj or block.out_proj
        parts = block.ls(recorded.reads[0] @ projection.weight[:, : tokens.shape[2]].T)
    else:
        read, middle = torch.zeros_like(tokens), tokens[:, :1]
        for (_, attention, scale), inner, token_reads in zip(attentions, inner_norms, recorded.reads, strict=True):
            summed = token_reads.sum(dim=1, keepdim=True)
            read = read + scale(_through_norm(inner, token_reads, summed) @ attention.proj.weight.T)
            middle = middle + scale(attention.proj(inner(summed)))
        parts = read + sum(_through_mlp(arm, read, middle) for arm in mlps if type(arm[1]) is Mlp)
    return _through_norm(norm, parts[:, -patches:], total)


def _with_fused_attention(block: nn.Module) -> nn.Module:
    """Return a copy of the block that shares its weights and calls PyTorch's `scaled_dot_product_attention`.

    `_ClassTokenReads` can observe only that function. The block itself is not changed, because threads share it.
    """
    twin = copy.deepcopy(block, {id(tensor): tensor for tensor in (*block.parameters(), *block.buffers())})
    set_fused_attention(twin, True)
    return twin


class _ClassTokenReads(TorchFunctionMode):
    """A context that records what the class token reads from each token in every call of PyTorch's attention.

    By that call, every kind of block has already applied its position encodings and biases.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reads: list[Tensor] = []
        """One tensor (B, tokens, C) for each call: each token's values times the class token's attention to it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            queries, keys, values = args
            logits = queries[:, :, :1] @ keys.mT * queries.shape[3] ** -0.5
            if (bias := kwargs.get("attn_mask")) is not None:
                logits = logits + bias[..., :1, :]
            self.reads.append((logits.softmax(dim=3).mT * values).transpose(1, 2).flatten(2))
        return func(*args, **kwargs)


def _arms(block: Any) -> tuple[list[Arm], list[Arm]]:
    """Return the block's attention branches, which run in parallel, and its MLP branches.

    Both lists are empty for an unknown kind of block.
    """
    if type(block) is Block:
        return [(block.norm1, block.attn, block.ls1)], [(block.norm2, block.mlp, block.ls2)]
    if type(block) in (EvaBlock, BeitBlock):
        first, second = _scaling(block.gamma_1), _scaling(block.gamma_2)
        return [(block.norm1, block.attn, first)], [(block.norm2, block.mlp, second)]
    if type(block) is ParallelThingsBlock:
        attentions: Any = block.attns
        mlps: Any = block.ffns
        return [(arm.norm, arm.attn, arm.ls) for arm in attentions], [(arm.norm, arm.mlp, arm.ls) for arm in mlps]
    return [], []


def _scaling(gamma: Tensor | None) -> Callable[[Tensor], Tensor]:
    return lambda values: values if gamma is None else gamma * values


def _through_mlp(arm: Arm, read: Tensor, middle: Tensor) -> Tensor:
    """Return what each token's contribution `read` (B, tokens, C) adds to the output of an MLP branch.

    `middle` (B, 1, C) is the class token as it enters the branch. It fixes the norm's scale and the activation's gates.
    """
    norm, mlp, scale = arm
    hidden = mlp.fc1(norm(middle))
    # `nan_to_num` would be simpler, but OpenVINO 2026.5 computes it wrongly on a CPU without AVX-512.
    gates = mlp.act(hidden) / (hidden + (hidden == 0).to(hidden.dtype))
    return scale((gates * (_through_norm(norm, read, middle) @ mlp.fc1.weight.T)) @ mlp.fc2.weight.T)


def _through_norm(norm: Any, parts: Tensor, total: Tensor) -> Tensor:
    """Apply a norm, without its bias, to the `parts` of a vector. The whole vector `total` sets the scale."""
    if isinstance(norm, nn.Identity):
        return parts
    if isinstance(norm, nn.LayerNorm):
        parts, total = (values - values.mean(dim=2, keepdim=True) for values in (parts, total))
    return parts * (total.square().mean(dim=2, keepdim=True) + norm.eps).rsqrt() * norm.weight
