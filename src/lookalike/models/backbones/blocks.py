"""Any of timm's transformers that is a row of blocks as stages, also if it hands them positions, as EVA and BEiT do."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lookalike.models.backbones.stages import AsMap, Stages, TokenLayout


def block_stages(model: Any, size: tuple[int, int], own_pooling: bool) -> Stages:
    handed = _handed_to_blocks(model.eval(), size)
    blocks = [WithPositions(block, own) if own else block for block, own in zip(model.blocks, handed, strict=True)]
    norm, channels = model.norm, [model.embed_dim] * len(blocks)
    # Without them, the model's own code is the stem.
    model.blocks, model.norm = type(model.blocks)(), nn.Identity()
    stem = _Method(model, "forward_features")
    if own_pooling:
        return Stages(
            stem, blocks, channels, nn.Sequential(norm, _Method(copy.deepcopy(model), "forward_head"), AsMap())
        )
    grid = tuple(model.patch_embed.grid_size)
    layout = TokenLayout(model.num_prefix_tokens, model.cls_token is not None, grid, can_drop=not any(handed))
    # Some normalise only after they have pooled.
    return Stages(
        stem, blocks, channels, copy.deepcopy(model.fc_norm) if isinstance(norm, nn.Identity) else norm, layout
    )


@torch.no_grad()
def _handed_to_blocks(model: Any, size: tuple[int, int]) -> list[dict[str, Tensor]]:
    """The tensors that each block gets beside the tokens. At one image size they are the same for all images."""
    handed: list[dict[str, Tensor]] = []

    def record(block: nn.Module, inputs: Any, named: dict[str, Any]) -> None:
        handed.append({name: value for name, value in named.items() if isinstance(value, Tensor)})

    hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in model.blocks]
    model.forward_features(torch.zeros(1, 3, *size))
    for hook in hooks:
        hook.remove()
    return handed


class WithPositions(nn.Module):
    def __init__(self, block: nn.Module, positions: dict[str, Tensor]) -> None:
        super().__init__()
        self.block, self._names = block, list(positions)
        for name, tensor in positions.items():
            # Saved with the weights, from which some are made.
            self.register_buffer(name, tensor.clone())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(tokens, **{name: getattr(self, name) for name in self._names})


class _Method(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self._name = model, name

    def forward(self, inputs: Tensor) -> Tensor:
        return getattr(self.model, self._name)(inputs)
