"""Which images of a long case a training step sees."""

import numpy as np
import pytest
import torch
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.data.cases import CaseFiles
from lookalike.data.views import Views, ViewSettings
from lookalike.storage.cache import Cache
from lookalike.training.case_sampling import CaseSampler, DrawnImages

LENGTH, FINDING, DRAWS = 200, [120, 121, 122], np.zeros(400, int)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """One case of noisy images with an edge that moves through them, and a faint spot in three of them."""
    folder = tmp_path_factory.mktemp("long")
    pixels = np.random.default_rng(0).integers(95, 105, (LENGTH, 16, 16), np.uint8)
    pixels[:, :4] += 100 * (np.arange(16) < np.arange(LENGTH)[:, None, None] / 12).astype(np.uint8)
    pixels[FINDING, 9:11, 9:11] += 30
    files = [folder / f"{number}.png" for number in range(LENGTH)]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    return ImageCache([CaseFiles(folder, tuple(files))], Views(ViewSettings(image_size=16)), Cache(folder / "cache"))


def with_a_high_score(images, number):
    sampler = CaseSampler(images, 8)
    sampler.remember(DrawnImages(np.array([[3, number]]), np.zeros((1, 2))), torch.tensor([[0.0, 9.0]]))
    return sampler


def share_of_steps_with(sampler, numbers):
    return np.isin(sampler.draw(DRAWS, np.random.default_rng(0)).numbers, numbers).any(axis=1).mean()


def test_most_steps_see_a_small_finding_and_every_image_is_seen(images):
    sampler = CaseSampler(images, 8)
    assert share_of_steps_with(sampler, FINDING) > 0.8  # Eight evenly spaced images would give 0.12.
    assert len(np.unique(sampler.draw(DRAWS, np.random.default_rng(0)).numbers)) == LENGTH


def test_the_gates_choice_counts_from_the_next_round_and_survives_a_checkpoint(images):
    sampler, resumed = with_a_high_score(images, 50), CaseSampler(images, 8)
    resumed.load_state_dict(sampler.state_dict())
    assert share_of_steps_with(resumed, [50]) < 0.2
    resumed.start_round(1, 8)
    assert share_of_steps_with(resumed, [50]) == 1


def test_late_in_training_the_weighted_draws_estimate_the_mean_of_all_images(images):
    sampler = with_a_high_score(images, 50)
    sampler.start_round(6, 8)
    drawn = sampler.draw(np.tile(DRAWS, 8), np.random.default_rng(0))
    weights = np.bincount(drawn.numbers.ravel(), np.exp(drawn.log_weights).ravel()) / drawn.numbers.size
    assert weights[[50, *FINDING]] == pytest.approx(1 / LENGTH, rel=0.25)
    assert weights @ np.arange(LENGTH) == pytest.approx((LENGTH - 1) / 2, rel=0.03)
