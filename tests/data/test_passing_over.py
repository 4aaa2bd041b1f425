"""Which files of a folder count as its images, and what is said of the others."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read, scene, touch, write_dicom
from PIL import Image, ImageDraw

import lookalike
from lookalike.data.dataset import NO_PIXELS, NOT_AN_IMAGE, Case, Dataset
from lookalike.errors import LookalikeError


def outline(seed, value=255):
    image = Image.new("L", (96, 72))
    ImageDraw.Draw(image).ellipse((10 + 3 * seed, 8 + seed, 50 + 4 * seed, 60 - seed), fill=value)
    return image


def save(root, pattern, draw=lambda seed: scene(seed + 100)):
    """Four files in each of two classes."""
    for number in range(8):
        path = root / pattern.format(c="ab"[number % 2], n=f"case{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(number).save(path)


def said(warnings, words):
    return [warning for warning in warnings if words in warning]


@pytest.mark.parametrize(
    ("images", "others", "draw", "kind"),
    [
        ("{c}/{n}.png", "{c}/{n}_superpixels.png", scene, "side file"),
        ("{c}/{n}.png", "{c}/{n}.thumb.jpg", scene, "side file"),
        ("{c}/{n}.png", "{c}/thumb_{n}.jpg", scene, "side file"),
        ("{c}/{n}.png", "{c}/{n}_Overlay.png", scene, "side file"),
        ("{c}/{n}.png", "thumbnails/{c}/{n}.png", scene, "side file"),
        ("{c}/{n}_img.png", "{c}/{n}_mask.png", outline, "mask"),
        ("{c}/image_{n}.png", "{c}/mask_{n}.png", outline, "mask"),
        ("{c}/{n}.bmp", "{c}/{n}_lesion.bmp", outline, "mask"),
        ("{c}/{n}.png", "{c}/{n}-label.png", lambda seed: outline(seed, 1), "mask"),
        ("{c}/{n}.jpg", "{c}/{n}_roi_2.png", outline, "mask"),
        ("{c}/{n}.jpg", "{c}/{n}.png", outline, "mask"),
        ("{c}/{n}.tif", "{c}/{n}.png", outline, "mask"),
        ("{c}/images/{n}.png", "{c}/drawn/{n}.png", outline, "mask"),
        ("{c}/{n}/{n}_Dermoscopic_Image/{n}.png", "{c}/{n}/{n}_lesion/{n}_lesion.png", outline, "mask"),
    ],
)
def test_side_files_are_passed_over_and_counted(images, others, draw, kind, tmp_path):
    save(tmp_path, images, scene)
    expected = sorted(tmp_path.rglob("*.*"))
    save(tmp_path, others, draw)
    dataset = read(tmp_path)
    assert sorted(sample.path for sample in dataset.cases) == expected
    assert (dataset.passed_over, dataset.warnings) == ({kind: 8}, [])


@pytest.mark.parametrize(
    ("first", "second", "doubtful"),
    [
        ("{c}/{n}_L.png", "{c}/{n}_R.png", False),
        ("{c}/{n}.png", "{c}/{n}_2.png", False),
        ("{c}/{n}.png", "{c}/{n} (1).png", False),
        ("{c}/{n}.png", "{c}/{n}_lateral.png", False),
        ("{c}/{n}.png", "{c}/aug_{n}.png", False),
        ("{c}/{n}.png", "{c}/{n}_rot90_flipped.png", False),
        ("{c}/frontal/{n}.png", "{c}/lateral/{n}.png", False),
        ("a/{n}.png", "b/{n}.jpg", False),
        ("finger/{n}.png", "thumb/{n}.png", False),
        ("{c}/{n}.png", "{c}/{n}_thumb.png", True),
        ("{c}/{n}.png", "{c}/{n}_lesion.jpg", True),
        ("{c}/{n}.png", "{c}/{n}_heatmap.png", True),
        ("{c}/images/{n}.png", "{c}/depth/{n}.png", True),
    ],
)
def test_a_second_photograph_always_stays(first, second, doubtful, tmp_path):
    save(tmp_path, first, scene)
    save(tmp_path, second)
    dataset = read(tmp_path)
    assert (len(dataset), dataset.passed_over) == (16, {})
    of_files = [one for one in dataset.warnings if "--group-pattern" not in one]
    assert len(of_files) == len(said(dataset.warnings, "two kinds of file")) == doubtful


def test_unpaired_masks_among_photographs_are_named(tmp_path):
    save(tmp_path, "{c}/{n}.png", scene)
    assert not said(lookalike.inspect(tmp_path)["warnings"], "two kinds")
    save(tmp_path, "{c}/x{n}.jpg", outline)
    save(tmp_path, "{c}/y{n}.png", lambda seed: outline(seed, 128))
    facts = lookalike.inspect(tmp_path)
    assert facts["images"] == 24
    assert said(facts["warnings"], "two kinds of file, since at least 16 of 24")


def test_a_row_that_names_a_folder_is_accounted_for(tmp_path):
    save(tmp_path, "{n}/view.png", scene)
    save(tmp_path, "{n}/view_roi.png", outline)
    save(tmp_path, "{n}/view_overlay.png")
    touch(tmp_path, "case3/second.heic", "case3/notes.txt")
    (tmp_path / "t.csv").write_text("path,label\n" + "".join(f"case{n},{n % 2}\n" for n in range(8)))
    facts = lookalike.inspect(tmp_path / "t.csv")
    assert (facts["images"], facts["passed_over"]) == (8, {"mask": 8, "side file": 8, "file of an unread type": 1})
    assert said(facts["warnings"], "second.heic")


def test_derived_objects_are_no_fault_however_many():
    skipped = {f"{n}.dcm": NOT_AN_IMAGE + "a segmentation" for n in range(30)} | {"DICOMDIR": NO_PIXELS}
    dataset = Dataset([Case(Path("0.dcm"), "seg"), Case(Path("x.dcm"), "a")], dict(skipped))
    dataset.drop_skipped()
    assert (dataset.labels().tolist(), dataset.skipped, dataset.warnings) == (["a"], {}, [])
    assert (dataset.without_pixels, dataset.passed_over["segmentation"]) == (1, 30)
    with pytest.raises(LookalikeError, match="segmentation 30"):
        Dataset([], skipped).check_skipped()


@pytest.mark.parametrize("split", ["", "train/"])
def test_what_vanishes_is_named_everywhere_but_paperwork_is_not(split, tmp_path, command):
    data = tmp_path / "data"
    save(data, split + "{c}/{n}.png", scene)
    touch(data, "README", "LICENSE.txt", "labels.csv", "paper.pdf", "docs/x.md", "annotations/1.xml")
    touch(data, f"{split}a/case0.json", f"{split}a/Thumbs.db", f"{split}a/.DS_Store")
    assert read(data).warnings == []
    touch(data, *(f"{split}SECRETc/{n}.xyz" for n in range(20)), f"{split}b/SECRET.pdf", f"{split}SECRETd/1.txt")
    (data / split / "SECRETe").mkdir()
    files, folders = warnings = read(data).warnings
    assert "21 files" in files and "SECRET.pdf" in files and ".xyz" in files
    assert all(f"{split}SECRET{name}/" in folders for name in "cde")
    assert not any("SECRET" in warning.without_names for warning in warnings)
    facts = command("inspect", data, "--json").json()
    page = Path(facts["page"]).read_text(encoding="utf-8")
    assert all(warning in facts["warnings"] and warning in page for warning in warnings)
    assert "Skipped: 21 files" in page


def test_only_unread_files_are_named_in_the_error(tmp_path, command):
    touch(tmp_path, "a/1.xyz")
    command("inspect", tmp_path).refused("1.xyz", "convert")


def test_a_class_of_damaged_files_is_named(tmp_path):
    save(tmp_path, "{c}/{n}.png", scene)
    touch(tmp_path, "rare/1.png")
    assert said(lookalike.inspect(tmp_path)["warnings"], "class is left out")[0].endswith(": rare.")


@pytest.mark.parametrize(("inner", "rest"), [("scans", ""), ("x/y/scans", ""), ("scans", "train/"), ("scans", None)])
def test_a_wrapping_folder_is_pointed_past(inner, rest, tmp_path, command):
    data = tmp_path / "data"
    for split in ("train/", "test/") if rest is None else (rest,):
        save(data / inner, split + "{c}/{n}.png")
    meant = Path(inner, rest or "")
    assert said(lookalike.inspect(data)["warnings"], f"data/{meant.as_posix()}/.")
    command("train", data, "-o", tmp_path / "run").refused(f"give {data / meant} as DATA")
    assert not said(read(data / meant).warnings, "one folder")


def test_a_wrapping_folder_in_each_split(tmp_path):
    touch(tmp_path, *(f"seg_{split}/seg_{split}/{c}/1.png" for split in ("train", "test") for c in "ab"))
    assert said(read(tmp_path).warnings, "seg_train/seg_train/")


def test_images_of_one_tone_are_named_with_the_remedy(tmp_path, command):
    def slice_of(seed):
        return np.array(scene(seed).convert("L"), "u2") + 32768

    def warning(folder, **options):
        return "".join(said(lookalike.inspect(tmp_path / folder, **options)["warnings"], "one grey level"))

    save(tmp_path, "offset/{c}/{n}.png", lambda seed: Image.fromarray(slice_of(seed)))
    save(tmp_path, "body/{c}/{n}.png", lambda seed: Image.fromarray(slice_of(seed) * (np.array(outline(seed)) > 0)))
    for number in range(8):
        write_dicom(tmp_path / f"own/{number % 2}/{number}.dcm", slice_of(number), WindowCenter=40, WindowWidth=400)
    assert "8 of 8" in warning("own") and "--window CENTRE,WIDTH" in warning("own")
    assert "32768" in warning("offset", window="40,400")
    assert "8 of 8" in warning("body", window="40,400")
    assert warning("offset") == warning("own", window="32900,400") == ""
    flags = "--backbone", "test_resnet", "--no-pretrained", "--image-size", 32, "--steps", 1
    assert "one grey level" in command("train", tmp_path / "own", "-o", tmp_path / "run", *flags).err


@pytest.mark.parametrize("other", ["mask/{}.png", "labels/{}.png", "thumbs/{}.png", "overlays/{}.jpg", "a/mask_{}.png"])
def test_numbered_photographs_are_no_side_files_of_each_other(other, tmp_path):
    for folder in (tmp_path / "a", (tmp_path / other).parent):
        folder.mkdir(exist_ok=True)
    for number in range(6):
        scene(number).save(tmp_path / f"a/{number}.png")
        scene(number + 100).save(tmp_path / other.format(number))
    assert len(read(tmp_path)) == 12
    for number in range(6):
        side_file = outline(number) if "mask" in other or "labels" in other else scene(number).reduce(2)
        side_file.save(tmp_path / other.format(number))
    assert len(read(tmp_path)) == 6


@pytest.mark.parametrize("split", ["", "train/"])
def test_icons_and_animations_that_lie_around_are_no_images(split, tmp_path):
    touch(tmp_path, *(f"{split}{c}/{n}" for c in "ab" for n in ("1.png", "2.gif", "3.ico")), f"{split}c/1.gif")
    touch(tmp_path, "favicon.ico", "demo.gif", "docs/img/demo.gif", f"{split}a/folder.ico")
    dataset = read(tmp_path)
    assert ("".join(dataset.labels()), dataset.passed_over, dataset.warnings) == ("aaabbbc", {"side file": 4}, [])


def test_saved_screens_among_scans_are_named(tmp_path):
    def write(name, seed, **tags):
        write_dicom(tmp_path / f"{seed % 2}/{name}.dcm", np.array(scene(seed).convert("L")), **tags)
        return said(lookalike.inspect(tmp_path)["warnings"], "two kinds")

    assert not write("report", 0, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    assert write("scan", 1, ImageType=["ORIGINAL", "PRIMARY"])[0].endswith(": report.dcm.")


@pytest.mark.parametrize(("images", "others"), [("{c}", "thumbnails/{c}"), ("{c}/images", "{c}/overlays")])
def test_numbered_side_files_where_no_class_would_lie(images, others, tmp_path):
    for seed, name in enumerate(f"{home.format(c=c)}/{n}.png" for home in (images, others) for c in "ab" for n in "12"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        scene(seed).save(tmp_path / name)
    assert read(tmp_path).passed_over == {"side file": 4}
