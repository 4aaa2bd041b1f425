"""A finished network as a module for other people's PyTorch code."""

from torch import Tensor, nn
from torch.nn.functional import interpolate

from lookalike.errors import LookalikeError
from lookalike.models.network import Network


class EmbeddingModule(nn.Module):
    """From pixels (B, H, W, 3), from 0 to 255, to embeddings (B, D). Other sizes than `image_size` are resampled."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.image_size = network, (network.views.height, network.views.width)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.ndim != 4 or pixels.shape[3] != 3:
            raise LookalikeError(f"The module takes pixels (B, H, W, 3) from 0 to 255, not {tuple(pixels.shape)}.")
        network = self.network
        if pixels.shape[1:3] != self.image_size:
            left, top, right, bottom = map(round, network.views.evaluation_box(pixels.shape[2], pixels.shape[1]))
            shown = pixels[:, top:bottom, left:right].permute(0, 3, 1, 2).float()
            pixels = interpolate(shown, self.image_size, mode="bicubic", antialias=True).clamp(0, 255).movedim(1, 3)
        return network(pixels).joined(network.subspaces.weights)
