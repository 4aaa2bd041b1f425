from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image

import lookalike
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.reading import read_dataset
from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.data.settings import DataSettings
from lookalike.data.splits import assign_splits
from lookalike.data.views import Views, ViewSettings

CLEAN = "path,label,group\nscans/007.png,NA,p1\nscans/8.png,None,p2\n"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read(source, **options):
    return read_dataset(DataSettings(source=str(source), **options))


def listing(dataset):
    return [(sample.path.name, sample.label, sample.group or sample.split) for sample in dataset.samples]


def test_class_folders_leave_out_masks_and_hidden_files(tmp_path):
    touch(tmp_path, "a/x (1).PNG", "a/x (1)_mask.png", "a/x (1)_mask_1.png", "a/._x.png", "b/deep/y.jpg", "b/Thumbs.db")
    touch(tmp_path, "c/with_mask.jpg")
    assert listing(read(tmp_path)) == [("x (1).PNG", "a", ""), ("y.jpg", "b", ""), ("with_mask.jpg", "c", "")]


def test_split_folders(tmp_path):
    touch(tmp_path, "Train/a/1.png", "valid/a/2.png", "test/b/3.png")
    assert sorted(listing(read(tmp_path))) == [("1.png", "a", "train"), ("2.png", "a", "val"), ("3.png", "b", "test")]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace("path,label,group", " Path , LABEL,Group"),
        "Study of 2024\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("path", "image_id").replace("scans/", "").replace(".png", ""),
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    touch(tmp_path, "scans/007.png", "scans/8.png", "scans/8_mask.png")
    (tmp_path / "cases.csv").write_bytes(text.encode())
    assert listing(read(tmp_path / "cases.csv")) == [("007.png", "NA", "p1"), ("8.png", "None", "p2")]


def test_a_workbook_with_ids_under_another_folder(tmp_path):
    touch(tmp_path, "elsewhere/part1/17.jpg")
    (tmp_path / "tables").mkdir()
    book = Workbook()
    for row in (["id", "dx"], [17, "mel"]):
        book.active.append(row)
    book.save(tmp_path / "tables/cases.xlsx")
    dataset = read(tmp_path / "tables/cases.xlsx", label="dx", images=str(tmp_path / "elsewhere"))
    assert listing(dataset) == [("17.jpg", "mel", "")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,label\n1,a\n", "matches"),
        ("path,label\nx/1.png,a\nx/1.png,b\n", "disagree"),
        ("path,label\nx/1.png,Mel\ny/1.png,mel\n", "case or spacing"),
        ("path,label,split\nx/1.png,a,holdout\n", "holdout"),
        ("path,label\nx/1.png,a,b\n", "more cells"),
    ],
)
def test_an_ambiguous_table_is_refused(text, cause, tmp_path):
    touch(tmp_path, "x/1.png", "y/1.png")
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(lookalike.LookalikeError, match=cause):
        read(tmp_path / "cases.csv")


def grouped(sizes, seed=0, split=""):
    rng = np.random.default_rng(seed)
    groups = [(f"class{label:02d}", f"{label}-{group}") for label, size in enumerate(sizes) for group in range(size)]
    return Dataset(
        [
            Sample(Path(f"{group}-{n}"), label, group, split)
            for label, group in groups
            for n in range(rng.integers(1, 4))
        ]
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(6, 80), min_size=2, max_size=5), st.integers(0, 1000))
def test_a_made_split_is_stratified_and_keeps_groups_whole(sizes, seed):
    dataset = grouped(sizes, seed)
    assign_splits(dataset, DataSettings(source=".", split_seed=seed))
    assert len({(s.group, s.split) for s in dataset.samples}) == sum(sizes)
    for label in set(dataset.labels()):
        counts = Counter(s.split for s in dataset.samples if s.label == label)
        assert set(counts) == {"train", "val", "test"}
        assert abs(counts["test"] - 0.2 * counts.total()) <= 6


def test_a_given_test_split_stays_and_validation_is_carved_from_training():
    test = [Sample(Path(f"t{n}"), f"class0{n % 2}", f"t{n}", "test") for n in range(8)]
    dataset = Dataset(grouped([30, 30], split="train").samples + test)
    assign_splits(dataset, DataSettings(source="."))
    assert [sample for sample in dataset.samples if sample.split == "test"] == test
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


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.array([[0, 1000, 4000]], np.uint16)).save(tmp_path / "deep.png")
    assert lookalike.read_image(tmp_path / "deep.png")[0, :, 0].tolist() == [0, 64, 255]
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    assert lookalike.read_image(tmp_path / "turned.jpg").shape == (8, 4, 3)


def test_the_real_data_sets(real_data):
    ham = read(real_data / "ham10000/metadata.csv", label="dx", group="lesion_id")
    assert Counter(sample.split for sample in ham.samples) == {"train": 7011, "val": 1002, "test": 2002}
    assert len(set(ham.groups())) == 7470
    assert Counter(read(real_data / "busi").labels().tolist()) == {"benign": 437, "malignant": 210, "normal": 133}


def test_loosely_named_split_and_mask_folders(tmp_path):
    touch(tmp_path, "seg_train/a/image/1.png", "seg_train/a/mask/1.png", "TestSet/b/2.png")
    assert sorted(listing(read(tmp_path))) == [("1.png", "a", "train"), ("2.png", "b", "test")]


def test_a_table_with_untitled_row_numbers_lists_its_real_columns(tmp_path):
    (tmp_path / "cases.csv").write_text(",image,dx\n0,1.png,a\n")
    with pytest.raises(lookalike.LookalikeError, match="columns are: image, dx"):
        read(tmp_path / "cases.csv")


def test_byte_copies_are_one_group():
    rows = [("p", "x"), ("", "x"), ("p", "y"), ("", "z")]
    assert Dataset([Sample(Path(), group=group, digest=digest) for group, digest in rows]).groups().tolist() == [
        0,
        0,
        0,
        1,
    ]


def test_many_small_classes_keep_the_shares_and_those_left_unscored_are_named():
    dataset = grouped([5] * 400)
    assign_splits(dataset, DataSettings(source="."))
    assert [len(dataset.rows(split)) / len(dataset) for split in ("val", "test")] == pytest.approx([0.1, 0.2], abs=0.02)
    assert "in no test figure" in dataset.warnings[0]


def test_numbered_classes_are_halved_by_number():
    dataset = Dataset([Sample(Path(f"{label}-{n}"), str(label)) for label in range(1, 13) for n in range(3)])
    assign_splits(dataset, DataSettings(source=".", unseen_classes=True))
    assert set(map(int, dataset.labels()[dataset.rows("test")])) == set(range(7, 13))
