"""One cache serves image files and cases of many images: its rows are cases, and their images are numbered in turn."""

import numpy as np
import pytest
import torch
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.data.cases import CaseFiles
from lookalike.data.views import Views, ViewSettings
from lookalike.networks.devices import choose_runtime
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.storage.cache import Cache
from lookalike.training.case_sampling import CaseSampler

VIEWS = Views(ViewSettings(image_size=16))


@pytest.fixture
def files(tmp_path):
    """The first pixel of each image holds the number of its file."""
    paths = [tmp_path / f"{number}.png" for number in range(6)]
    for number, path in enumerate(paths):
        pixels = np.full((16, 16), 200, np.uint8)
        pixels[0, 0] = number
        Image.fromarray(pixels).save(path)
    return paths


def number_of(image):
    return image.getpixel((0, 0))[0]


def test_an_image_file_is_a_case_of_one(files, tmp_path):
    files[2].write_bytes(b"damaged")
    images, rng = ImageCache(files, VIEWS, Cache(tmp_path / "cache")), np.random.default_rng(0)
    assert list(images.unreadable) == [str(files[2])] and images.starts.tolist() == [0, 1, 2, 3, 4, 5]
    assert [number_of(images[row]) for row in range(5)] == [0, 1, 3, 4, 5]
    assert [images.case_digest(number) for number in range(5)] == images.digests == images.image_digests
    assert CaseSampler(images, 8).draw(np.array([4, 0]), rng).numbers.tolist() == [[4], [0]]
    assert rng.random() == np.random.default_rng(0).random()


def test_cases_share_the_numbers_of_their_images(files, tmp_path):
    cases = [CaseFiles(members[0], tuple(members)) for members in (files[:3], files[3:4], files[4:])]
    images = ImageCache(cases, VIEWS, Cache(tmp_path / "cache"))
    assert images.starts.tolist() == [0, 3, 4, 6]
    assert [number_of(images[row]) for row in range(3)] == [1, 3, 5]
    numbers = images.numbers(np.array([2, 0])).tolist()
    assert list(map(number_of, images.read_several(numbers))) == numbers == [4, 5, 0, 1, 2]
    assert [images.case_digest(number) for number in range(6)] == [cases[row].digest() for row in (0, 0, 0, 1, 2, 2)]
    drawn = CaseSampler(images, 3).draw(np.array([0, 1]), np.random.default_rng(0))
    assert drawn.numbers.tolist() == [[0, 1, 2], [3, 3, 3]]


class FirstPixel(torch.nn.Module):
    is_empty = False

    def fingerprint(self):
        return "first pixel"

    def forward(self, pixels):
        return pixels[:, :1, 0].float()


def test_forgetting_a_case_removes_the_features_of_all_its_images(files, tmp_path):
    cases = [CaseFiles(members[0], tuple(members)) for members in (files[:2], files[2:])]

    def features():
        cache = Cache(tmp_path / "cache")
        return FeatureCache(ImageCache(cases, VIEWS, cache), FirstPixel(), choose_runtime("cpu", "float32"), cache)

    views = plain_views(np.arange(2))
    features().store(views, "Features")
    assert torch.cat(list(features().image_batches(np.array([1, 0]))))[:, 0, 0].tolist() == [2, 3, 4, 5, 0, 1]
    assert features().missing(views) == 0
    Cache(tmp_path / "cache").forget([cases[1].digest()], [])
    assert [features().missing(views[[row]]) for row in range(2)] == [0, 1]
    assert features().missing(views[[1] * 4]) == 4
