"""Images that share a layout are no duplicates, and copies of such images still are."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

import lookalike
from lookalike.cache import records
from lookalike.checks import duplicates
from lookalike.checks.fine_detail import agreement_margin
from lookalike.checks.inspection import inspect_dataset, problems_of
from lookalike.data.dataset import Case, Dataset
from lookalike.storage.cache import Cache


def eye(seed, side=192):
    """A disc on black, with the same bright spot and lettering for every seed. Only faint texture is its own."""
    down, across = np.indices((side, side)) / side - 0.5
    layout = 110 + 90 * np.exp(-((across - 0.22) ** 2 + (down - 0.05) ** 2) / 0.004)
    layout += 150 * gaussian_filter(np.random.default_rng(1000).normal(size=(side, side)), side / 32)
    noise = np.random.default_rng(seed).normal(size=(side, side))
    texture = 30 * (gaussian_filter(noise, 1.3) - gaussian_filter(noise, 2)) + 20 * gaussian_filter(noise, 4)
    grey = (layout + texture) * (np.hypot(down, across) < 0.47)
    image = Image.fromarray((grey[..., None] * [1, 0.7, 0.4]).clip(0, 255).astype(np.uint8))
    ImageDraw.Draw(image).text((2, 2), "CAMERA 3000", font_size=14)
    return image


def compressed(image, quality):
    image.save(stream := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(stream)


def annotated(image):
    ImageDraw.Draw(image).text((70, 110), "+", font_size=14)
    return image


COPIES = {
    "halved": lambda image: image.resize((96, 96)),
    "enlarged": lambda image: image.resize((500, 400)),
    "compressed": lambda image: compressed(image, 50),
    "cropped": lambda image: image.crop((1, 0, 192, 190)),
    "annotated": annotated,
    **{turn.name: lambda image, turn=turn: image.transpose(turn) for turn in Image.Transpose},
}


def sets_in(source, **options):
    found = lookalike.inspect(source, **options)["duplicates"]
    return sorted(sorted(Path(path).stem for path in paths) for paths in found)


@pytest.fixture
def eyes(tmp_path):
    (folder := tmp_path / "eyes").mkdir()
    for seed in range(6):
        eye(seed).save(folder / f"{seed}.png")
    return folder


def test_a_common_layout_makes_candidates_but_no_duplicates(eyes, monkeypatch):
    assert sets_in(eyes) == []
    monkeypatch.setattr(duplicates, "agreement_margin", lambda *images: 1)
    assert sets_in(eyes) == [list("012345")]


@pytest.mark.parametrize("change", COPIES)
def test_a_copy_joins_its_original_alone(eyes, change):
    COPIES[change](eye(3)).save(eyes / "copy.png")
    assert sets_in(eyes) == [["3", "copy"]]


def test_cases_are_confirmed_too(tmp_path):
    lines = ["path,label,series"]
    for name, first_seed in {"one": 0, "other": 10, "copy": 0}.items():
        (tmp_path / name).mkdir()
        for number in range(4):
            image = eye(first_seed + number)
            (COPIES["enlarged"](image) if name == "copy" else image).save(tmp_path / name / f"{number}.png")
            lines.append(f"{name}/{number}.png,a,{name}")
    (tmp_path / "cases.csv").write_text("\n".join(lines))
    assert sets_in(tmp_path / "cases.csv", case="series") == [["copy", "one"]]


def inspected(folder, cache):
    samples = [Case(path, label=path.stem) for path in sorted(folder.iterdir())]
    return inspect_dataset(Dataset(samples), None, Cache(cache))


def test_the_larger_thumbnails_are_cached_until_their_image_is_forgotten(eyes, tmp_path, monkeypatch):
    inspected(eyes, tmp_path / "cache")
    decoded, decode = [], records.decode
    monkeypatch.setattr(records, "decode", lambda path, *more: decoded.append(path.name) or decode(path, *more))
    inspected(eyes, tmp_path / "cache")
    assert decoded == []

    Cache(tmp_path / "cache").forget([], [eyes / "2.png"])
    inspected(eyes, tmp_path / "cache")
    assert decoded == ["2.png", "2.png"]


def test_no_remedy_advises_deleting_a_near_duplicate(eyes, tmp_path):
    COPIES["halved"](eye(3)).save(eyes / "copy.png")
    problems = problems_of(inspected(eyes, tmp_path / "cache"))
    (remedy,) = (problem.remedy for problem in problems if problem.kind == "Duplicates with different labels")
    assert "correct the wrong label" in remedy
    assert not {"delete", "remove", "out"} & set(remedy.lower().split())


def test_slices_of_different_patients_are_no_duplicates(real_data, tmp_path):
    # The tops of heads are most alike: a bright ring with little inside.
    for patient in (real_data / "brain").glob("TCGA_*"):
        slices = [path for path in patient.glob("*.jpg") if "mask" not in path.name]
        top = sorted(slices, key=lambda path: int(path.stem.rpartition("_")[2]))[-3]
        (tmp_path / top.name).symlink_to(top)
    assert sets_in(tmp_path) == []


def test_neighbouring_slices_of_one_patient_are_no_copies():
    volume = gaussian_filter(np.random.default_rng(0).normal(size=(3, 128, 128)), (0, 1.5, 1.5))
    first, second = (Image.fromarray((128 + 100 * (1.2 * volume[0] + own)).astype(np.float32)) for own in volume[1:])
    assert agreement_margin(first, second) > 0 > agreement_margin(first, second, same_group=True)
    copy = first.convert("L").resize((200, 200), Image.Resampling.BICUBIC)
    assert agreement_margin(first, copy, same_group=True) > 0
