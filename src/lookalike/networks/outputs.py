"""The tensors of `ImageOutputs`, computed in one place for both the PyTorch backend and a model's graph."""

import torch
from torch import Tensor, nn

from lookalike.networks.network import Network
from lookalike.networks.pixels import resizing_matrix
from lookalike.networks.positions import position_vectors
from lookalike.networks.stages import Output


class NetworkOutputs(nn.Module):
    """A network as a module that returns one tensor for each field of `ImageOutputs`, in the order of the fields.

    A model's graph is a trace of `forward`, and the graph must take any number of images. Code that `forward` reaches
    must therefore write `tensor.shape[0]` instead of `len(tensor)`, and must not branch on the values in a tensor.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor, positions: bool = False) -> tuple[Tensor, ...]:
        """Run the network on uint8 pixels (B, H, W, 3). The last two fields are computed only with `positions`."""
        return self.from_features(self.network.frozen(pixels), pixels, positions)

    def from_features(
        self, frozen_features: Tensor, pixels: Tensor | None = None, positions: bool = False
    ) -> tuple[Tensor, ...]:
        """Run the rest of the network on the frozen stages' output. Only added learners need the `pixels`."""
        network, own = self.network, self._of_the_first(frozen_features, positions)
        if not network.description.learners:
            return own
        assert pixels is not None
        added = [NetworkOutputs(learner.network)(learner.resized(pixels), positions) for learner in network.learners]
        raws = [outputs[0] for outputs in (own, *added)]
        joined = network.join(raws, raws), *own[1:3]
        if not positions:
            return joined
        on_one_grid = [own[3], *(_regridded(outputs[3], own[3]) for outputs in added)]
        unplaced = [outputs[4] for outputs in (own, *added)]
        return *joined, network.join(on_one_grid, raws), network.join(unplaced, raws)

    def _of_the_first(self, frozen_features: Tensor, positions: bool) -> tuple[Tensor, ...]:
        network, position_outputs = self.network, tuple[Tensor, ...]()
        if positions:
            features = network.features(frozen_features)
            output = network.pool(*features)
            position_outputs = position_vectors(network, frozen_features, *features, output.position_weights)
        else:
            output = network.output(frozen_features)
        return output.raw, self.appearances(output, frozen_features), self.gate_scores(output), *position_outputs

    def gate_scores(self, output: Output) -> Tensor:
        gate = self.network.trainable.image_gate
        return gate.scores(output.feature) if gate else output.raw.new_zeros(output.raw.shape[0])

    def appearances(self, output: Output, frozen_features: Tensor) -> Tensor:
        """Return each image's mean frozen or middle features (B, C), which become `ImageOutputs.appearances`."""
        network = self.network
        if output.middle_mean is not None and (network.frozen.is_empty or network.has_channels_last):
            return output.middle_mean
        if network.frozen.is_empty:
            return output.feature
        if network.has_channels_last and network.description.backbone.by_blocks:
            return frozen_features.float().mean(dim=(1, 2))
        # A model of release 0.1.0 is never `by_blocks`. Even with the channels last it must average these axes, as it
        # did for the appearances in its gallery.
        return frozen_features.float().mean(dim=(2, 3) if frozen_features.ndim == 4 else 1)


def _regridded(positions: Tensor, like: Tensor) -> Tensor:
    """Share each position's vector (B, h, w, D) smoothly among the nearby cells of the grid of `like`.

    The sum over all positions stays the same.
    """
    down, across = (resizing_matrix(int(positions.shape[axis]), int(like.shape[axis])) for axis in (1, 2))
    down, across = ((matrix / matrix.sum(dim=0)).to(positions.device) for matrix in (down, across))
    with torch.autocast(positions.device.type, enabled=False):
        return (down @ positions.permute(0, 3, 1, 2).float() @ across.T).permute(0, 2, 3, 1)
