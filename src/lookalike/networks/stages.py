"""The two halves of a network: frozen stages whose output is cached, and trainable stages that end in a head."""

import hashlib
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lookalike.inference.description import Architecture, BackboneSettings
from lookalike.networks.backbones.family import TokenLayout
from lookalike.networks.heads import FeatureMap, Head

# If the embedding uses a class token, the head's output is scaled down by this factor. The patches then start as a
# small correction to the class token, and training begins near the pretrained similarity.
PATCH_SCALE_BESIDE_CLASS_TOKEN = 0.25
_IMAGE_GATE_WIDTH = 64


class FrozenStages(nn.Module):
    """The first part of a network. It normalises the pixels and is never trained, so its output can be cached."""

    def __init__(self, architecture: Architecture, layers: list[nn.Module]) -> None:
        super().__init__()
        self.architecture = architecture
        self.layers = nn.Sequential(*layers).requires_grad_(False).eval()
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", 255 * torch.tensor(architecture.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(architecture.std), persistent=False)

    @property
    def is_empty(self) -> bool:
        return len(self.layers) == 0

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalise uint8 pixels (B, H, W, 3) and run the frozen layers.

        The pixels already have a channels-last layout.
        """
        return self.layers(((pixels - self.mean) / self.std).permute(0, 3, 1, 2))

    def train(self, mode: bool = True) -> "FrozenStages":
        return super().train(False)

    def fingerprint(self) -> str:
        """Return a hash that is equal for two sets of frozen stages that compute the same function."""
        return fingerprint(
            self.layers, self.architecture.model_dump_json(exclude={"name", "licence"}), len(self.layers)
        )


class Branch(nn.Module):
    """One copy of the backbone's trainable stages, followed by the optional neck."""

    def __init__(
        self, layers: list[nn.Module], channels: int, tokens: TokenLayout | None, settings: BackboneSettings
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.neck = nn.Sequential(nn.Linear(channels, settings.neck), nn.GELU()) if settings.neck else nn.Identity()
        self._tokens, self._settings = tokens, settings
        for module in self.layers.modules() if settings.freeze_depthwise else ():
            if isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1:
                module.requires_grad_(False)

    def train(self, mode: bool = True) -> "Branch":
        super().train(mode)
        if self._settings.freeze_batch_norm:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def choose_patches(self, images: int, device: torch.device) -> Tensor | None:
        """Return the indices (B, kept) of a random choice of patches to train on, or None if all patches are used."""
        if self._tokens is None or self._settings.token_share == 1:
            return None
        count = math.prod(self._tokens.grid)
        order = torch.rand(images, count, device=device).argsort(dim=1)
        return order[:, : max(1, round(self._settings.token_share * count))]

    def forward(self, inputs: Tensor, patches: Tensor | None = None, start: int = 0) -> FeatureMap:
        """Run the layers from number `start` on. If `patches` is given, a transformer sees only those patches."""
        if self._tokens is None:
            grid = self.layers[start:](inputs)
            return FeatureMap(self.neck(grid.flatten(2).transpose(1, 2)), (grid.shape[2], grid.shape[3]))

        prefix, count = self._tokens.prefix, inputs.shape[1] - self._tokens.prefix
        images = torch.arange(inputs.shape[0], device=inputs.device)[:, None]
        if patches is not None:
            inputs = torch.cat([inputs[:, :prefix], inputs[images, patches + prefix]], dim=1)
        tokens = self.layers[start:](inputs)
        positions, kept = self.neck(tokens[:, prefix:]), None
        if patches is not None:
            scaled = positions * (count / patches.shape[1])
            positions = scaled.new_zeros(len(inputs), count, scaled.shape[2]).index_put((images, patches), scaled)
            kept = torch.zeros(len(inputs), count, dtype=torch.bool, device=inputs.device).scatter(1, patches, True)
        return FeatureMap(positions, self._tokens.grid, kept, tokens[:, 0] if self._settings.class_token else None)


class Emphasis(nn.Module):
    """Stretches an embedding along the directions of its likely classes.

    Cases with the same likely class move closer together, and keep their order within that class. The class
    probabilities act as gates. With the gates held fixed the mapping is linear, so explanations stay exact.
    """

    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.directions: Tensor
        self.strength: Tensor
        self.sharpness: Tensor
        self.register_buffer("directions", torch.zeros(classes, dim))
        self.register_buffer("strength", torch.tensor(0.0))
        self.register_buffer("sharpness", torch.tensor(1.0))

    def forward(self, parts: Tensor, raw: Tensor) -> Tensor:
        """Stretch `parts` (B, N, D), which are any summands of the embeddings `raw` (B, D). `raw` sets the gates."""
        with torch.autocast(raw.device.type, enabled=False):
            gates = self.strength * (self.sharpness * normalize(raw) @ self.directions.T).softmax(dim=1)
            return parts + (gates[:, None] * (parts @ self.directions.T)) @ self.directions


class ImageGate(nn.Module):
    """Weights the images of a case, by the attention for multiple-instance learning of Ilse et al. (2018), eq. 8.

    Before training, all images get the same weight. With the weights held fixed, a case's embedding is a sum over its
    images, just as an image's embedding is a sum over its positions.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden, self.score = nn.Linear(channels, _IMAGE_GATE_WIDTH), nn.Linear(_IMAGE_GATE_WIDTH, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def scores(self, features: Tensor) -> Tensor:
        """Return each image's score (...) from its pooled features (..., C). It does not depend on the other images."""
        with torch.autocast(features.device.type, enabled=False):
            hidden = self.hidden(nn.functional.layer_norm(features.float(), features.shape[-1:])).tanh()
            return self.score(hidden)[..., 0]


@dataclass(frozen=True)
class Output:
    """A network's output for a batch of images or cases. All tensors are float32."""

    raw: Tensor
    """(B, D): the embeddings, with their subspaces side by side and not yet normalised."""
    subspaces: list[Tensor]
    """One tensor (B, size) for each subspace, with every row normalised to unit length."""
    feature: Tensor
    """(B, C): the pooled features before the head's last layer."""
    attention: Tensor | None
    """(B, 1 or K, h, w): the head's attention maps, or None if it has none."""
    middle_mean: Tensor | None = None
    """(B, C): the unweighted mean of the middle features, if the network has an appearance subspace."""
    position_weights: Tensor | None = None
    """(B, 1 or K, h, w): the weights by which the head pooled the positions. The appearance subspace uses them too."""

    @classmethod
    def of(cls, raw: Tensor, sizes: list[int], feature: Tensor, attention: Tensor | None) -> "Output":
        """Make an output by splitting the raw embeddings into subspaces of these sizes and normalising each."""
        return cls(raw, [normalize(part) for part in raw.split(sizes, dim=1)], feature, attention)

    def joined(self, weights: list[float] | None = None) -> Tensor:
        """Return unit vectors (B, D) whose dot product is the weighted mean of the subspaces' similarities."""
        weights = weights or [1 / len(self.subspaces)] * len(self.subspaces)
        return torch.cat([math.sqrt(w) * part for w, part in zip(weights, self.subspaces, strict=True)], dim=1)


class TrainableStages(nn.Module):
    """The trained part of a network, which turns the frozen stages' output into normalised subspaces."""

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
        """Return the trainable parameters that belong to the backbone, which excludes the neck and the head."""
        return [p for branch in self.branches for p in branch.get_submodule("layers").parameters()]

    def tuned_stages(self) -> list[list[nn.Parameter]]:
        """Return the backbone's trainable parameters as one list for each stage, from the first stage to the last.

        A final norm counts as part of the last stage.
        """
        copies = [list(branch.get_submodule("layers").children()) for branch in self.branches]
        *stages, final = (
            [p for layer in stage_copies for p in layer.parameters()] for stage_copies in zip(*copies, strict=True)
        )
        return [*stages[:-1], [*(stages[-1] if stages else ()), *final]]

    def set_layout(self, sizes: list[int], weights: list[float] | None = None) -> None:
        """Set the sizes of the subspaces and their shares of the similarity. By default the shares are equal."""
        self.head.sizes = list(sizes)
        self.weights = list(weights or [1 / len(sizes)] * len(sizes))

    def choose_patches(self, images: int) -> Tensor | None:
        first: Branch = self.branches[0]  # type: ignore[assignment]
        return first.choose_patches(images, next(self.parameters()).device)

    def features(self, inputs: Tensor, patches: Tensor | None = None) -> FeatureMap:
        """Run every branch on the frozen stages' output, and return one feature map with all their channels."""
        return self._with_frozen(_side_by_side([branch(inputs, patches) for branch in self.branches]), inputs)

    def features_with_middle(self, inputs: Tensor, layers: int) -> tuple[FeatureMap, Tensor]:
        """Return the last feature map, and also the first branch's output after its first `layers` layers."""
        first: Branch = self.branches[0]  # type: ignore[assignment]
        middle, others = first.layers[:layers](inputs), list(self.branches)[1:]
        last = _side_by_side([first(middle, start=layers), *(branch(inputs) for branch in others)])
        return self._with_frozen(last, inputs), middle

    def frozen_only(self, inputs: Tensor) -> FeatureMap:
        """Return a transformer's frozen features as a feature map, without running the trainable stages."""
        first: Branch = self.branches[0]  # type: ignore[assignment]
        assert first._tokens
        patches = inputs[:, first._tokens.prefix :]
        return FeatureMap(patches, first._tokens.grid, _frozen=patches)

    def _with_frozen(self, last: FeatureMap, inputs: Tensor) -> FeatureMap:
        """Attach the frozen features to the last feature map, if the head reads them."""
        return replace(last, _frozen=inputs[:, -last.positions.shape[1] :]) if self.head._reads_frozen else last

    def forward(self, inputs: Tensor, patches: Tensor | None = None) -> Output:
        return self.pool(self.features(inputs, patches))

    def pool(self, features: FeatureMap) -> Output:
        """Apply the head, add any class token, and apply any emphasis unless the network is training."""
        pooled = self.head(features)
        raw = pooled.raw.float()
        if self.class_projection is not None:
            raw = PATCH_SCALE_BESIDE_CLASS_TOKEN * raw + self.class_projection(features.class_token).float()
        if self.emphasis is not None and not self.training:
            raw = self.emphasis(raw[:, None], raw)[:, 0]
        attention, weights = (
            None if part is None else part.float() for part in (pooled.attention, pooled._position_weights)
        )
        return replace(Output.of(raw, self.sizes, pooled.feature.float(), attention), position_weights=weights)

    def image_scores(self, features: Tensor) -> Tensor:
        """Return the gate's score (...) of each image from its pooled features (..., C), or zeros without a gate."""
        return self.image_gate.scores(features) if self.image_gate else torch.zeros_like(features[..., 0])

    def of_cases(self, images: Output, log_weights: Tensor) -> Output:
        """Pool the outputs of B × M images into the outputs of B cases, each of which has M consecutive images.

        An image's weight in its case is the softmax of the gate's scores plus `log_weights` (B, M).
        """
        raw, feature = (part.unflatten(0, log_weights.shape) for part in (images.raw, images.feature))
        weights = (self.image_scores(feature) + log_weights).softmax(dim=1)[..., None]
        sizes = [part.shape[1] for part in images.subspaces]
        return Output.of((weights * raw).sum(dim=1), sizes, (weights * feature).sum(dim=1), None)

    @torch.no_grad()
    def split_remainder(self, kept: Tensor, optimiser: torch.optim.Optimizer) -> None:
        """Split the last subspace in two, in the weights and in the optimiser's state.

        The dimensions with the indices `kept` move to the front of that subspace and keep their weights. The other
        dimensions are initialised anew, and form a new subspace.
        """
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
    """Concatenate the channels of several feature maps that have the same grid."""
    if len(maps) == 1:
        return maps[0]
    return FeatureMap(torch.cat([feature_map.positions for feature_map in maps], dim=2), maps[0].shape, maps[0].kept)


def fingerprint(module: nn.Module, *settings: object) -> str:
    """Return a SHA-256 hash of the module's weights and of the `repr` of the settings."""
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
