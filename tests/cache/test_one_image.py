"""After one image is added to a data set, only that image is decoded and has its features computed."""

import csv
import shutil
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from PIL import Image

import lookalike
from lookalike.cache import records
from lookalike.cache.images import ImageCache
from lookalike.cache.survey import survey
from lookalike.config import effort
from lookalike.data.dataset import Case, Dataset
from lookalike.data.views import Views, ViewSettings
from lookalike.inference.encoder import Encoder
from lookalike.io.pictures import read_picture
from lookalike.networks.feature_cache import FeatureCache
from lookalike.storage.cache import Cache


@dataclass
class Work:
    decoded: Counter = field(default_factory=Counter)
    views: list = field(default_factory=list)
    """The digest and the number of each view whose features were computed."""
    embedded: list = field(default_factory=list)

    def clear(self):
        for part in (self.decoded, self.views, self.embedded):
            part.clear()


@pytest.fixture
def work(monkeypatch):
    done, decode, fresh, encode_rows = Work(), records.decode, FeatureCache._fresh, Encoder.encode_rows

    def decoding(source, path, *more):
        done.decoded[path.name] += 1
        return decode(source, path, *more)

    def computing(self, views):
        done.views += [(self.images.digests[row], number) for row, number in views]
        return fresh(self, views)

    def embedding(self, *given):
        with monkeypatch.context() as patch:
            run = self.backend.run_from_features
            patch.setattr(
                self.backend, "run_from_features", lambda batch: done.embedded.append(len(batch)) or run(batch)
            )
            return encode_rows(self, *given)

    monkeypatch.setattr(records, "decode", decoding)
    monkeypatch.setattr(FeatureCache, "_fresh", computing)
    monkeypatch.setattr(Encoder, "encode_rows", embedding)
    return done


class Listing:
    """A copy of the table's images, with a split column."""

    def __init__(self, pictures, folder):
        self.folder, self.table = folder, folder / "list.csv"
        folder.mkdir()
        self.rows = [
            [shutil.copy(path, folder), "ab"[number // 4 % 2], ("train", "train", "val", "test")[number % 4]]
            for number, path in enumerate(pictures[:48])
        ]

    def add(self, picture, split):
        self.rows.insert(0, [shutil.copyfile(picture, self.folder / f"a new {split}.png"), "a", split])

    def written(self):
        with self.table.open("w", newline="") as file:
            csv.writer(file).writerows([["image", "label", "split"], *self.rows])
        return self.table


@pytest.fixture
def listing(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKALIKE_CACHE", str(tmp_path / "cache"))
    return Listing(pictures, tmp_path / "data")


def test_run_and_evaluate_do_only_the_new_work(listing, pictures, work, quick_flags, command, tmp_path, no_plots):
    def run(name):
        work.clear()
        settings = "--set", "budget.extra_views=2", "--set", "hardware.precision=float32", "--set", "fall_back=false"
        return command("run", listing.written(), "-o", tmp_path / name, *quick_flags, *settings, "--json").json()

    run("first")
    assert set(work.decoded.values()) == {1} and len(work.decoded) == 48
    known = set(work.views)

    listing.add(pictures[100], "train")
    run("added")
    new = read_picture(pictures[100], Views(ViewSettings(image_size=32))).digest
    assert work.decoded == {"a new train.png": 1}
    assert {digest for digest, number in work.views if number == 0} == {new}
    assert len(set(work.views)) == len(work.views) and not known & set(work.views)
    # The trained model is another one now, so it embeds all 49. The untrained baseline embeds one.
    assert sum(work.embedded) == 49 + 1

    listing.add(pictures[101], "test")
    work.clear()
    command("evaluate", tmp_path / "added", listing.written(), "--on", "test", "--json").json()
    assert (work.decoded, len(work.views), work.embedded) == ({"a new test.png": 1}, 1, [1, 1])


def test_changed_renamed_and_removed_images(listing, pictures, work, quick, tmp_path):
    def train(name):
        work.clear()
        settings = {"budget.extra_views": 0, "fall_back": False}
        lookalike.train(listing.written(), tmp_path / name, settings=settings, **quick | {"steps": 2})
        return dict(work.decoded), len(work.views)

    train("first")
    shutil.copyfile(pictures[100], listing.rows[5][0])
    assert train("changed") == ({pictures[5].name: 1}, 1)
    listing.rows[9][0] = shutil.move(listing.rows[9][0], listing.folder / "renamed.png")
    assert train("renamed") == ({"renamed.png": 1}, 0)
    listing.rows = listing.rows[:11:-1]
    assert train("subset") == ({}, 0)
    listing.add(pictures[101], "val")
    assert lookalike.inspect(listing.written())["images"] == 37
    assert work.decoded == {"a new val.png": 1}


def test_a_size_that_is_not_given_is_guessed(listing, pictures, work, tiny_dinov2, tmp_path, monkeypatch):
    measured, measure = [], effort.operations_by_layer
    monkeypatch.setattr(effort, "operations_by_layer", lambda *given: measured.append(1) or measure(*given))
    monkeypatch.setattr("lookalike.cache.survey._IMAGES_TO_PROBE", 4)
    options = {"backbone": str(tiny_dinov2), "steps": 2, "minutes": 60, "dim": 32}
    options["settings"] = {"budget.extra_views": 0, "fall_back": False}
    lookalike.train(listing.written(), tmp_path / "first", **options)
    assert Counter(work.decoded.values()) == {1: 44, 2: 4}
    assert len(measured) == 1
    listing.add(pictures[100], "train")
    work.clear()
    lookalike.train(listing.written(), tmp_path / "added", **options)
    assert work.decoded == {"a new train.png": 1}


# A JPEG is decoded at 1, 1/2, 1/4 or 1/8, whichever is the least to keep 160 pixels for the thumbnail, or 1.25 times
# the reduced image's side. `twice` are the heights for which those differ.
@pytest.mark.parametrize(
    ("side", "twice"), [(32, {150, 331, 700, 1279}), (112, set()), (224, {331, 700, 1279, 1283, 1700})]
)
def test_one_decoding_gives_the_pixels_of_two(work, tmp_path, side, twice):
    rng, paths, views = np.random.default_rng(0), [], Views(ViewSettings(image_size=side))
    for height in (40, 150, 331, 700, 1279, 1283, 1700, 2700):
        image = Image.fromarray(rng.integers(0, 256, (90, 90, 3), np.uint8)).resize((height * 5 // 4, height))
        tags = Image.Exif()
        tags[274] = 6 if height % 2 else 1
        paths.append(tmp_path / f"{height}.jpg")
        image.save(paths[-1], exif=tags)

    def surveyed(cache, views):
        return survey(Dataset(list(map(Case, paths))), None, cache, views)

    cache = Cache(tmp_path / "together")
    together, images = surveyed(cache, views), ImageCache(paths, views, cache)
    assert {int(name[:-4]) for name, count in work.decoded.items() if count > 1} == twice
    alone = surveyed(Cache(tmp_path / "alone"), None)
    np.testing.assert_equal(together.thumbnails.grey, alone.thumbnails.grey)
    np.testing.assert_equal(together.thumbnails.colours, alone.thumbnails.colours)
    np.testing.assert_equal(together.sizes, alone.sizes)
    for row, path in enumerate(paths):
        np.testing.assert_array_equal(np.asarray(images[row]), read_picture(path, views).reduced)


def test_a_wrong_guess_changes_no_pixel(pictures, tmp_path):
    guessed, views, cache = Views(ViewSettings(image_size=16)), Views(ViewSettings(image_size=48)), Cache(tmp_path)
    survey(Dataset(list(map(Case, pictures))), None, cache, lambda sizes: guessed)
    images = ImageCache(pictures, views, cache)
    for row, path in enumerate(pictures):
        np.testing.assert_array_equal(np.asarray(images[row]), read_picture(path, views).reduced)
