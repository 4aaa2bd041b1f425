"""DiVA's decorrelation of two subspaces, by gradient reversal."""

from torch import Tensor, nn

_HIDDEN = 512


def reverse_gradient(tensor: Tensor) -> Tensor:
    """The same values, with the gradient's sign turned."""
    return 2 * tensor.detach() - tensor


class Correlation(nn.Module):
    """c of DiVA §3.2. Lowering −c teaches the mapping to raise c and, by the reversal, the subspaces to lower it."""

    def __init__(self, reference_size: int, other_size: int) -> None:
        super().__init__()
        self.mapping = nn.Sequential(nn.Linear(other_size, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, reference_size))

    def forward(self, reference: Tensor, other: Tensor) -> Tensor:
        # A mean over dimensions of a unit mapping, as in the code, which is what the published weights assume.
        mapped = nn.functional.normalize(self.mapping(reverse_gradient(other)))
        return (reverse_gradient(reference) * mapped).square().mean()
