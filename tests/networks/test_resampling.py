"""The pooling and warping that GPUs use give what PyTorch's own operations give on a CPU."""

import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, grid_sample

from lookalike.networks.pixels import pooled_by_products, warped_by_bilinear_samples


@pytest.mark.parametrize("size", [(3, 4), (11, 14), (5, 1), (16, 31)])
def test_pooling_by_matrix_products_is_adaptive_average_pooling(size):
    maps = torch.rand(2, 3, 11, 14, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(pooled_by_products(maps, size), adaptive_avg_pool2d(maps, size))


def test_nine_bilinear_samples_are_a_bicubic_one_also_beyond_the_edges():
    generator = torch.Generator().manual_seed(0)
    images, theta = torch.rand(4, 3, 9, 13, generator=generator), torch.randn(4, 2, 3, generator=generator)
    theta[0] = torch.eye(2, 3)
    grid = affine_grid(theta, list(images.shape), align_corners=False)
    expected = grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    torch.testing.assert_close(warped_by_bilinear_samples(images, grid), expected, rtol=0, atol=1e-4)
