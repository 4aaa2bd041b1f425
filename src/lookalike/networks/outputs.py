"""The tensors of `ImageOutputs`, computed in one place for both the PyTorch backend and a model's graph."""

from torch import Tensor, nn

from lookalike.networks.network import Network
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
        return self.from_features(self.network.frozen(pixels), positions)

    def from_features(self, frozen_features: Tensor, positions: bool = False) -> tuple[Tensor, ...]:
        """Run the rest of the network on the frozen stages' output."""
        network, position_outputs = self.network, tuple[Tensor, ...]()
        if positions:
            features = network.features(frozen_features)
            output, position_outputs = network.pool(*features), position_vectors(network, frozen_features, *features)
        else:
            output = network.output(frozen_features)
        gate = network.trainable.image_gate
        scores = gate.scores(output.feature) if gate else output.raw.new_zeros(output.raw.shape[0])
        return output.raw, self.appearances(output, frozen_features), scores, *position_outputs

    def appearances(self, output: Output, frozen_features: Tensor) -> Tensor:
        """Return each image's mean frozen or middle features (B, C), which become `ImageOutputs.appearances`."""
        network = self.network
        if output.middle_mean is not None and (network.frozen.is_empty or network.has_channels_last):
            return output.middle_mean
        if network.frozen.is_empty:
            return output.feature
        if network.has_channels_last and network.description.backbone.by_blocks:
            # A model of release 0.1.0 is never `by_blocks`. It takes the last line, whose axes its galleries used.
            return frozen_features.float().mean(dim=(1, 2))
        return frozen_features.float().mean(dim=(2, 3) if frozen_features.ndim == 4 else 1)
