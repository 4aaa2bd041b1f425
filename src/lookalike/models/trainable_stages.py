"""The trainable stages of a network, with its head: from the frozen stages' output to unit subspaces."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lookalike.models.branch import Branch
from lookalike.models.emphasis import Emphasis
from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads import Head
from lookalike.models.image_gate import ImageGate

# Beside a class token, the patches start as a correction, so that training begins near the pretrained similarity.
PATCH_SCALE_BESIDE_CLASS_TOKEN = 0.25


@dataclass(frozen=True)
class Output:
    """All in float32."""

    raw: Tensor
    """(B, D), before any normalisation."""
    subspaces: list[Tensor]
    """K tensors (B, size), each row of unit length."""
    feature: Tensor
    attention: Tensor | None
    middle_mean: Tensor | None = None
    """(B, C): the plain mean of the features that an appearance subspace reads."""

    @classmethod
    def of(cls, raw: Tensor, sizes: list[int], feature: Tensor, attention: Tensor | None) -> "Output":
        return cls(raw, [normalize(part) for part in raw.split(sizes, dim=1)], feature, attention)

    def joined(self, weights: list[float] | None = None) -> Tensor:
        """Unit vectors (B, D) whose dot product is the weighted mean of the subspaces' similarities."""
        weights = weights or [1 / len(self.subspaces)] * len(self.subspaces)
        return torch.cat([math.sqrt(w) * part for w, part in zip(weights, self.subspaces, strict=True)], dim=1)


class TrainableStages(nn.Module):
    def __init__(
        self, branches: list[Branch], head: Head, class_token_channels: int = 0, emphasis: Emphasis | None = None
    ) -> None:
        super().__init__()
        self.branches, self.head, self.emphasis = nn.ModuleList(branches), head, emphasis
        self.weights = [1 / len(head.sizes)] * len(head.sizes)
        """Each subspace's share of the similarity."""
        self.image_gate: ImageGate | None = None
        self.class_projection = None
        if class_token_channels:
            self.class_projection = nn.Linear(class_token_channels, sum(head.sizes), bias=False)
            nn.init.orthogonal_(self.class_projection.weight)

    @property
    def sizes(self) -> list[int]:
        return self.head.sizes

    def backbone_parameters(self) -> list[nn.Parameter]:
        """Those that were there before any training of ours."""
        return [p for branch in self.branches for p in branch.get_submodule("layers").parameters()]

    def tuned_stages(self) -> list[list[nn.Parameter]]:
        """The same by stage, from the first. A final norm counts as part of the last."""
        copies = [list(branch.get_submodule("layers").children()) for branch in self.branches]
        *stages, final = ([p for layer in own for p in layer.parameters()] for own in zip(*copies, strict=True))
        return [*stages[:-1], [*(stages[-1] if stages else ()), *final]]

    def set_layout(self, sizes: list[int], weights: list[float] | None = None) -> None:
        self.head.sizes = list(sizes)
        self.weights = list(weights or [1 / len(sizes)] * len(sizes))

    def choose_patches(self, images: int) -> Tensor | None:
        first: Branch = self.branches[0]  # type: ignore[assignment]
        return first.choose_patches(images, next(self.parameters()).device)

    def features(self, inputs: Tensor, patches: Tensor | None = None) -> FeatureMap:
        return self._with_frozen(_side_by_side([branch(inputs, patches) for branch in self.branches]), inputs)

    def tapped_features(self, inputs: Tensor, layers: int) -> tuple[FeatureMap, Tensor]:
        """Also returns the first branch's output after that many layers."""
        first: Branch = self.branches[0]  # type: ignore[assignment]
        middle, others = first.layers[:layers](inputs), list(self.branches)[1:]
        last = _side_by_side([first(middle, start=layers), *(branch(inputs) for branch in others)])
        return self._with_frozen(last, inputs), middle

    def _with_frozen(self, last: FeatureMap, inputs: Tensor) -> FeatureMap:
        return replace(last, _frozen=inputs[:, -last.positions.shape[1] :]) if self.head._reads_frozen else last

    def forward(self, inputs: Tensor, patches: Tensor | None = None) -> Output:
        return self.pool(self.features(inputs, patches))

    def pool(self, features: FeatureMap) -> Output:
        pooled = self.head(features)
        raw = pooled.raw.float()
        if self.class_projection is not None:
            raw = PATCH_SCALE_BESIDE_CLASS_TOKEN * raw + self.class_projection(features.class_token).float()
        if self.emphasis is not None and not self.training:
            raw = self.emphasis(raw[:, None], raw)[:, 0]
        attention = None if pooled.attention is None else pooled.attention.float()
        return Output.of(raw, self.sizes, pooled.feature.float(), attention)

    def image_weights(self, features: Tensor) -> Tensor:
        """(B, M), from the pooled features (B, M, C) of each case's images. Without a gate all count alike."""
        return (
            self.image_gate(features)
            if self.image_gate
            else features.new_full(features.shape[:2], 1 / features.shape[1])
        )

    def of_cases(self, images: Output, per_case: int) -> Output:
        """From that of each case's images in turn."""
        raw, feature = (part.unflatten(0, (-1, per_case)) for part in (images.raw, images.feature))
        weights, sizes = self.image_weights(feature)[..., None], [part.shape[1] for part in images.subspaces]
        return Output.of((weights * raw).sum(dim=1), sizes, (weights * feature).sum(dim=1), None)

    @torch.no_grad()
    def split_remainder(self, kept: Tensor, optimiser: torch.optim.Optimizer) -> None:
        """Divide the last subspace. Its rows `kept` move to its front and stay; the others start a new subspace."""
        start, fresh_count = sum(self.sizes[:-1]), self.sizes[-1] - len(kept)
        fresh = slice(start + len(kept), None)
        extra = [] if self.class_projection is None else [self.class_projection]
        for layer in [*self.head.row_layers(), *extra]:
            for parameter in layer.parameters():
                moments = [state for state in optimiser.state[parameter].values() if state.shape == parameter.shape]
                for tensor in [parameter, *moments]:
                    # Indexing copies first, so no row is overwritten before it is read.
                    tensor[start : start + len(kept)] = tensor[start + kept.to(tensor.device)]
                    tensor[fresh] = 0
            layer.weight[fresh].normal_(0, math.sqrt(2 / (layer.in_features + fresh_count)))
            if layer.bias is not None:
                layer.bias[fresh].uniform_(-(layer.in_features**-0.5), layer.in_features**-0.5)
        self.set_layout([*self.sizes[:-1], len(kept), fresh_count])


def _side_by_side(maps: list[FeatureMap]) -> FeatureMap:
    if len(maps) == 1:
        return maps[0]
    return FeatureMap(torch.cat([one.positions for one in maps], dim=2), maps[0].shape, maps[0].kept)
