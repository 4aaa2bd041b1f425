import numpy as np
import pytest
import torch

from lookalike.segment.batches import Windows, favouring_objects


def squares(side, count=10, empty=0):
    masks = torch.zeros(count, 112, 144)
    masks[empty:, 2 : 2 + side, 144 - side :] = 1
    return masks


def test_rare_objects_are_drawn_more_often_and_common_ones_as_before():
    chances = np.array([0.1, 0.2, 0.3, 0.4])
    assert favouring_objects(chances, np.array([1, 1, 0, 0], bool)) == pytest.approx([0.2, 0.4, 1.2 / 7, 1.6 / 7])
    for has_object in ([0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]):
        assert (favouring_objects(chances, np.array(has_object, bool)) == chances).all()


def test_a_window_holds_the_usual_object_with_its_surroundings():
    assert Windows.for_masks(squares(5)) == Windows((64, 64), 0.6)
    assert Windows.for_masks(squares(38, empty=4)) == Windows((96, 96), 1)
    assert Windows.for_masks(squares(50)) is None
    assert Windows.for_masks(squares(5, empty=10)) is None


@pytest.mark.parametrize(("share", "least", "most"), [(1, 40, 40), (0.6, 16, 32)])
def test_windows_lie_on_the_object_and_cut_the_mask_like_the_image(share, least, most):
    masks = squares(5, count=40)
    pixels = torch.stack([masks, torch.rand_like(masks), torch.arange(144.0).expand_as(masks)], dim=3)
    images, targets = Windows((64, 64), share).cut(pixels, masks[:, None], np.random.default_rng(0))
    assert images.shape == (40, 64, 64, 3)
    assert (images[..., 0] == targets[:, 0]).all()
    assert least <= targets.flatten(1).any(dim=1).sum() <= most
    assert (images[..., 2].min() < 32) == (share < 1)
