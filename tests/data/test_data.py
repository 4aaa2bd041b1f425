from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import listing, read, touch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lookalike.data.dataset import Case, Dataset
from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.data.settings import DataSettings
from lookalike.data.splits import assign_splits
from lookalike.data.views import Views, ViewSettings


def test_class_folders_leave_out_masks_and_hidden_files(tmp_path):
    touch(tmp_path, "a/x (1).PNG", "a/x (1)_mask.png", "a/x (1)_mask_1.png", "a/._x.png", "b/deep/y.jpg", "b/Thumbs.db")
    touch(tmp_path, "c/with_mask.jpg")
    assert listing(read(tmp_path)) == [("x (1).PNG", "a", ""), ("y.jpg", "b", ""), ("with_mask.jpg", "c", "")]


def test_split_folders(tmp_path):
    touch(tmp_path, "Train/a/1.png", "valid/a/2.png", "test/b/3.png")
    assert sorted(listing(read(tmp_path))) == [("1.png", "a", "train"), ("2.png", "a", "val"), ("3.png", "b", "test")]


def grouped(sizes, seed=0, split=""):
    rng = np.random.default_rng(seed)
    groups = [(f"class{label:02d}", f"{label}-{group}") for label, size in enumerate(sizes) for group in range(size)]
    return Dataset(
        [Case(Path(f"{group}-{n}"), label, group, split) for label, group in groups for n in range(rng.integers(1, 4))]
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(6, 80), min_size=2, max_size=5), st.integers(0, 1000))
def test_a_made_split_is_stratified_and_keeps_groups_whole(sizes, seed):
    dataset = grouped(sizes, seed)
    assign_splits(dataset, DataSettings(source=".", split_seed=seed))
    assert len({(s.group, s.split) for s in dataset.cases}) == sum(sizes)
    for label in set(dataset.labels()):
        counts = Counter(s.split for s in dataset.cases if s.label == label)
        assert set(counts) == {"train", "val", "test"}
        assert abs(counts["test"] - 0.2 * counts.total()) <= 6


def test_a_given_test_split_stays_and_validation_is_carved_from_training():
    test = [Case(Path(f"t{n}"), f"class0{n % 2}", f"t{n}", "test") for n in range(8)]
    dataset = Dataset(grouped([30, 30], split="train").cases + test)
    assign_splits(dataset, DataSettings(source="."))
    assert [sample for sample in dataset.cases if sample.split == "test"] == test
    assert 0.08 < len(dataset.rows("val")) / len(dataset.rows("train")) < 0.2


def test_unseen_classes_test_on_the_second_half_and_validate_on_held_out_classes():
    dataset = grouped([4] * 20)
    assign_splits(dataset, DataSettings(source=".", unseen_classes=True))
    train, val, test = (set(dataset.labels()[dataset.rows(split)]) for split in ("train", "val", "test"))
    assert test == {f"class{n}" for n in range(10, 20)}
    assert (len(train), len(val), len(train | val | test)) == (8, 2, 20)


def test_batches_follow_the_square_root_of_the_class_sizes_and_cope_with_rare_ones():
    labels = np.repeat([0, 1, 2, 3], [400, 100, 4, 1])
    sampler, rng = BalancedSampler(np.arange(505), labels, BatchSettings()), np.random.default_rng(0)
    batches = [sampler.draw(rng) for _ in range(300)]
    assert {len(batch) for batch in batches} == {64}
    assert all(len(set(batch[labels[batch] == 0])) == (labels[batch] == 0).sum() for batch in batches)
    shares = np.bincount(labels[np.concatenate(batches)], minlength=4) / (64 * 300)
    assert shares == pytest.approx(np.array([20, 10, 2, 0]) / 32, abs=0.01)


@pytest.mark.parametrize(("evaluation", "sees_corner"), [("whole", True), ("centre-crop", False)])
def test_the_default_view_keeps_the_corner(evaluation, sees_corner):
    image = Image.new("RGB", (400, 200))
    image.paste("white", (380, 0, 400, 20))
    views = Views(ViewSettings(image_size="48x64", evaluation=evaluation))
    view = views.evaluation_view(views.reduce(image))
    assert view.shape == (48, 64, 3)
    assert (view.max() > 200) == sees_corner


def test_training_views_are_cropped_and_flipped_both_ways():
    ramp = np.linspace(0, 255, 80).astype(np.uint8)
    image = Image.fromarray(np.dstack([*np.meshgrid(ramp, ramp), np.zeros((80, 80), np.uint8)]))
    views, rng = Views(ViewSettings(image_size=32)), np.random.default_rng(0)
    drawn = [views.training_view(image, rng).astype(int) for _ in range(60)]
    spans = np.array([view[-1, -1, :2] - view[0, 0, :2] for view in drawn]) / 255
    assert len({tuple(np.sign(span)) for span in spans}) == 4
    areas = np.abs(spans.prod(axis=1))
    assert 0.06 < areas.min() < 0.2 < 0.7 < areas.max()


def test_the_real_data_sets(real_data):
    ham = read(real_data / "ham10000/metadata.csv", label="dx", group="lesion_id")
    assert Counter(sample.split for sample in ham.cases) == {"train": 7011, "val": 1002, "test": 2002}
    assert len(set(ham.groups())) == 7470
    assert Counter(read(real_data / "busi").labels().tolist()) == {"benign": 437, "malignant": 210, "normal": 133}


def test_loosely_named_split_and_mask_folders(tmp_path):
    touch(tmp_path, "seg_train/a/image/1.png", "seg_train/a/mask/1.png", "TestSet/b/2.png")
    assert sorted(listing(read(tmp_path))) == [("1.png", "a", "train"), ("2.png", "b", "test")]


def test_byte_copies_are_one_group():
    rows = [("p", "x"), ("", "x"), ("p", "y"), ("", "z")]
    assert Dataset([Case(Path(), group=group, digest=digest) for group, digest in rows]).groups().tolist() == [
        0,
        0,
        0,
        1,
    ]


def test_many_small_classes_keep_the_shares_and_those_left_unscored_are_named():
    dataset = grouped([5] * 400)
    assign_splits(dataset, DataSettings(source="."))
    assert [len(dataset.rows(split)) / len(dataset) for split in ("val", "test")] == pytest.approx([0.1, 0.2], abs=0.02)
    assert "in no test metric" in dataset.warnings[0]


def test_numbered_classes_are_halved_by_number():
    dataset = Dataset([Case(Path(f"{label}-{n}"), str(label)) for label in range(1, 13) for n in range(3)])
    assign_splits(dataset, DataSettings(source=".", unseen_classes=True))
    assert set(map(int, dataset.labels()[dataset.rows("test")])) == set(range(7, 13))


def test_system_folders_and_symlink_loops_do_no_harm(tmp_path):
    touch(tmp_path, "data/a/1.png", "data/b/2.png", "data/__MACOSX/a/1.png", "data/.Trash/3.png", "outside/4.png")
    for name, target in {"self": "self", "up": "..", "above": "../..", "here": ".", "across": "../b"}.items():
        (tmp_path / "data/a" / name).symlink_to(target)
    assert listing(read(tmp_path / "data")) == [("1.png", "a", ""), ("2.png", "b", "")]


def test_a_folder_from_macos_gives_the_label_that_a_table_would(tmp_path):
    touch(tmp_path, "ne\u0301vus/a.png", "other/b.png")
    assert [sample.label for sample in read(tmp_path).cases] == ["n\u00e9vus", "other"]
