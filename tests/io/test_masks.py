"""Finding, reading and scoring masks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from sklearn.metrics import f1_score, jaccard_score

from lookalike.io.mask_folders import Masks
from lookalike.io.masks import UnusableMask, read_mask
from lookalike.metrics.overlap import THRESHOLDS, dice, dice_of, overlap_by_threshold, overlap_metrics
from lookalike.segment.simple import best_rules, otsu

SHAPE = np.zeros((40, 60), bool)
SHAPE[8:24, 16:48] = True
GREY = SHAPE * np.uint8(255)


def save(path, pixels=GREY):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def with_palette(palette):
    image = Image.fromarray(SHAPE.astype(np.uint8)).convert("P")
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("255.png", Image.fromarray(GREY)),
        ("one.png", Image.fromarray(SHAPE.astype(np.uint8))),
        ("bits.png", Image.fromarray(SHAPE)),
        ("deep.png", Image.fromarray(SHAPE * np.uint16(65535))),
        ("float.tif", Image.fromarray(SHAPE.astype(np.float32))),
        ("red.png", Image.fromarray(np.dstack([GREY, 0 * GREY, 0 * GREY]))),
        ("alpha.png", Image.fromarray(np.dstack([0 * GREY] * 3 + [GREY]))),
        ("palette.png", with_palette([0, 0, 0, 128, 0, 0])),
        ("black palette.png", with_palette([0] * 6)),
        ("clear edge.png", Image.fromarray(np.dstack([GREY] * 3 + [np.pad(255 + 0 * GREY[:, 1:], [(0, 0), (1, 0)])]))),
        ("lossy.jpg", Image.fromarray(GREY)),
    ],
)
def test_a_mask_reads_alike_however_it_was_saved(name, image, tmp_path):
    image.save(tmp_path / name)
    assert (read_mask(tmp_path / name) == SHAPE).all()


def test_a_soft_edge_is_cut_halfway(tmp_path):
    Image.fromarray(GREY).filter(ImageFilter.BoxBlur(1)).save(tmp_path / "soft.png")
    assert dice(read_mask(tmp_path / "soft.png"), SHAPE) > 0.99


@pytest.mark.parametrize(
    "pixels",
    [
        np.random.default_rng(0).integers(256, size=SHAPE.shape, dtype=np.uint8),
        SHAPE.astype(np.uint8) + np.eye(*SHAPE.shape, dtype=np.uint8),
        SHAPE.astype(np.uint8) + 1,
        np.maximum(SHAPE, np.pad([[255] * 60], [(0, 39), (0, 0)])).astype(np.uint8),
        np.maximum(GREY, np.pad(np.full((4, 4), 100), [(0, 36), (0, 56)])).astype(np.uint8),
        np.dstack([255 + 0 * GREY, 255 - GREY, 255 - GREY]),
    ],
    ids=["a photograph", "three classes", "1 and 2", "1 with 255 to ignore", "a small third class", "red on white"],
)
def test_what_is_no_mask_is_refused(pixels, tmp_path):
    with pytest.raises(UnusableMask, match="two values"):
        read_mask(save(tmp_path / "odd.png", pixels))


@pytest.mark.parametrize("name", ["a 1.png", "a 1_mask.png", "A 1_Segmentation.PNG", "deep/a 1_mask_1.tif"])
def test_a_mask_is_found_by_its_name(name, tmp_path):
    image = save(tmp_path / "images/a 1.png", 255 - GREY)
    save(tmp_path / "masks" / name)
    save(tmp_path / "masks/a 11_mask.png", 255 - GREY)
    for folder in (tmp_path / "masks", tmp_path):
        assert (Masks(folder, [image]).read(image, (60, 40)).union() == SHAPE).all()


def test_several_masks_are_joined_and_the_image_beside_them_is_none(tmp_path):
    image = save(tmp_path / "a.png", 255 + 0 * GREY)
    save(tmp_path / "a_mask.png")
    save(tmp_path / "a_mask_1.png", GREY[::-1])
    assert (Masks(tmp_path, [image]).read(image, (60, 40)).union() == SHAPE | SHAPE[::-1]).all()


def test_repeated_names_are_told_apart_by_their_folders_or_reported(tmp_path):
    cat, dog, fox = (save(tmp_path / f"images/{kind}/1.png") for kind in ("cat", "dog", "fox"))
    wanted = [save(tmp_path / f"masks/{kind}/1.png") for kind in ("cat", "dog")]
    masks = Masks(tmp_path / "masks", [cat, dog, fox])
    assert masks.files_of(cat) + masks.files_of(dog) == [("", file) for file in wanted]
    with pytest.raises(UnusableMask):
        masks.files_of(fox)
    with pytest.raises(UnusableMask, match="no mask"):
        Masks(tmp_path / "masks/cat", [cat, dog]).files_of(dog)
    with pytest.raises(UnusableMask, match="another image"):
        Masks(save(tmp_path / "flat/1.png").parent, [cat, dog]).files_of(cat)
    with pytest.raises(UnusableMask, match="several folders: cat, dog"):
        Masks(tmp_path / "masks", [fox]).files_of(fox)


def test_a_prediction_is_not_joined_to_the_truth(tmp_path):
    save(tmp_path / "masks/a.png"), save(tmp_path / "masks/a_mask.png")
    with pytest.raises(UnusableMask, match="several kinds"):
        Masks(tmp_path / "masks", [tmp_path / "a.png"]).files_of(tmp_path / "a.png")


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}", "test/{kind}/{split}"])
def test_a_missing_mask_is_not_taken_from_another_split(layout, tmp_path):
    def path(kind, split, stem):
        return tmp_path / layout.format(kind=kind, split=split) / f"{stem}.png"

    images = [save(path("images", "test", stem)) for stem in (1, 2)]
    *_, own = (save(path("masks", *which)) for which in (("train", 1), ("train", 2), ("test", 2)))
    masks = Masks(tmp_path, images)
    assert masks.files_of(images[1]) == [("", own)]
    with pytest.raises(UnusableMask, match="no mask"):
        masks.files_of(images[0])


def test_one_name_in_many_studies(tmp_path):
    images = [tmp_path / f"images/patient{number}/study/1.png" for number in range(150)]
    wanted = [[("", save(tmp_path / f"masks/patient{number}/study/1.png"))] for number in range(150)]
    assert list(map(Masks(tmp_path / "masks", images).files_of, images)) == wanted


def test_a_mask_of_another_shape_is_reported(tmp_path):
    save(tmp_path / "a_mask.png")
    with pytest.raises(UnusableMask, match="60×40, the image 40×60"):
        Masks(tmp_path, [tmp_path / "a.png"]).read(tmp_path / "a.png", (40, 60))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0, 0.1, 0.6]))
def test_dice_and_iou_agree_with_scikit_learn(seed, share):
    rng = np.random.default_rng(seed)
    values, truth = rng.integers(45, size=(5, 7)) / 50, rng.random((5, 7)) < share
    expected = [f1_score(truth.ravel(), values.ravel() > level, zero_division=1) for level in THRESHOLDS]
    assert dice_of(overlap_by_threshold(values, truth)) == pytest.approx(expected)
    metrics = overlap_metrics([dice(values > 0.5, truth)], np.zeros(1))
    assert metrics["iou"] == pytest.approx(jaccard_score(truth.ravel(), values.ravel() > 0.5, zero_division=1))


def test_intervals_draw_whole_groups():
    dices = np.repeat(np.random.default_rng(0).random(50), 16)
    grouped, loose = (
        np.ptp(overlap_metrics(dices, groups)["intervals"]["dice"]) for groups in (np.arange(800) // 16, np.arange(800))
    )
    assert grouped == pytest.approx(2 * 1.96 * dices.std() / 50**0.5, rel=0.15)
    assert loose == pytest.approx(grouped / 4, rel=0.15)


def test_otsu_leaves_the_least_variance_within_the_two_sides():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(80, 25, 900), rng.normal(170, 20, 300)]).clip(0, 255).astype(np.uint8)

    def within(level):
        return sum(side.var() * len(side) for side in (values[values <= level], values[values > level]))

    assert otsu(values) == min(range(values.min(), values.max()), key=within)


def test_the_simple_rules_find_their_channel_and_side():
    noise = np.random.default_rng(0).integers(256, size=(*SHAPE.shape, 2), dtype=np.uint8)
    image = Image.fromarray(np.dstack([noise, GREY // 4]))
    rules = best_rules([image], [SHAPE])
    assert (rules.channel, rules.dark) == ("blue", False)
    assert (rules.masks(image, SHAPE.shape)["otsu"] == SHAPE).all()
