"""Files with several frames."""

import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import read, scene, write_dicom
from PIL import GifImagePlugin, Image
from pydicom import dcmread, encaps, uid

import lookalike
from lookalike.api.images import as_case_inputs
from lookalike.cache.images import images_of
from lookalike.data.cases import OWN_FILE, CaseFiles, CaseKind, case_input_of, open_case
from lookalike.data.joining import as_case_input
from lookalike.data.views import Views, ViewSettings
from lookalike.io import frames as frames_module
from lookalike.io.faults import MOST_FRAMES, PastLimit
from lookalike.io.frames import FRAMES, ONE_IMAGE, layout_of
from lookalike.networks.saving import open_encoder
from lookalike.storage.cache import Cache

VIEWS = Views(ViewSettings(image_size=(32, 32)))
SUFFIXES = ["dcm", "gif", "webp", "png", "avif", "tif"]


def pictures(count=5, first=0):
    return [scene(first + seed, (48, 32)) for seed in range(count)]


def write_clip(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".dcm":
        return write_dicom(path, np.stack(frames), "RGB")
    frames[0].save(path, save_all=True, append_images=frames[1:], lossless=True)
    return path


def pixels_of(item):
    return [np.asarray(part.read(None)) for part in open_case(item).parts]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_frame_is_read_from_a_path_from_bytes_and_from_a_pil_image(tmp_path, suffix):
    path = write_clip(tmp_path / f"clip.{suffix}", frames := pictures())
    given = [path, path.read_bytes(), *([] if suffix == "dcm" else [Image.open(io.BytesIO(path.read_bytes()))])]
    for item in as_case_inputs(given, CaseKind()):
        assert [part.place for part in open_case(item).parts] == [0, 1, 2, 3, 4]
        errors = np.abs(np.array(pixels_of(item), float) - np.stack(frames)).mean(axis=(1, 2, 3))
        assert errors.max() <= (12 if suffix in ("gif", "avif") else 0)


def test_a_pil_image_keeps_its_position_and_a_chosen_frame_is_one_image(tmp_path):
    image = Image.open(io.BytesIO(write_clip(tmp_path / "clip.gif", pictures()).read_bytes()))
    assert len(pixels_of(as_case_inputs(image, CaseKind())[0])) == 5 and image.tell() == 0
    image.seek(2)
    assert not isinstance(as_case_inputs(image, CaseKind())[0], CaseFiles)


def test_a_frame_of_a_grey_loop_has_the_pixels_of_a_file_of_its_own(tmp_path):
    values = np.random.default_rng(0).integers(0, 900, (3, 16, 16), np.uint16)
    window = {"WindowCenter": 300, "WindowWidth": 200}
    loop = write_dicom(tmp_path / "loop.dcm", values, **window)
    alone = [lookalike.read_image(write_dicom(tmp_path / "one.dcm", frame, **window)) for frame in values]
    np.testing.assert_array_equal(pixels_of(as_case_input(loop, CaseKind())), alone)


def test_a_compressed_loop_without_offsets_is_walked_once(tmp_path, monkeypatch):
    file = dcmread(write_clip(tmp_path / "loop.dcm", frames := pictures()))
    file.compress(uid.RLELossless, encoding_plugin="pydicom")
    file.PixelData = encaps.encapsulate(list(encaps.generate_frames(file.PixelData, number_of_frames=5)), has_bot=False)
    file.save_as(tmp_path / "loop.dcm")
    walks, walk = [], encaps.parse_fragments
    monkeypatch.setattr(encaps, "parse_fragments", lambda *given, **more: walks.append(1) or walk(*given, **more))
    np.testing.assert_array_equal(pixels_of(as_case_input(tmp_path / "loop.dcm", CaseKind())), np.stack(frames))
    assert not walks


def test_each_frame_of_an_animation_is_decoded_once(tmp_path, monkeypatch):
    stack, decoded = as_case_input(write_clip(tmp_path / "clip.gif", pictures(40)), CaseKind()), []
    finish = GifImagePlugin.GifImageFile.load_end
    monkeypatch.setattr(GifImagePlugin.GifImageFile, "load_end", lambda self: decoded.append(1) or finish(self))
    assert len(list(open_case(stack).reduced(VIEWS))) == len(decoded) == 40


def test_an_imagej_stack_with_one_header_has_all_its_frames(tmp_path):
    values = np.stack([np.asarray(one.convert("L")) for one in pictures(6)])
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(np.array(pixels_of(as_case_input(tmp_path / "a.tif", CaseKind())))[..., 0], values)


def test_further_pictures_that_are_no_frames(tmp_path):
    whole = np.asarray(scene(0, (96, 64)))
    scene(0).save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[scene(1)])
    for name, options in {"flagged": {"subfiletype": 1}, "unflagged": {}, "tiled": {"tile": (16, 16)}}.items():
        with tifffile.TiffWriter(tmp_path / f"{name}.tif") as file:
            file.write(whole, metadata=None, tile=options.get("tile"))
            file.write(whole[::2, ::2], metadata=None, **options)
    tifffile.imwrite(tmp_path / "channels.tif", whole.T.copy(), imagej=True, metadata={"axes": "CYX"})
    assert {layout_of(path) for path in tmp_path.iterdir()} == {ONE_IMAGE}


def test_a_stack_leaves_out_its_thumbnail(tmp_path):
    path = write_clip(tmp_path / "a.tif", [*pictures(3), scene(9, (12, 8))])
    assert len(pixels_of(as_case_input(path, CaseKind()))) == 3


def test_a_truncated_stack_is_not_taken_for_a_shorter_one(tmp_path):
    path = write_clip(tmp_path / "a.tif", pictures(6))
    with tifffile.TiffFile(path) as file:
        end = file.pages[3].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(lookalike.LookalikeError, match="truncated after 3 frames"):
        open_case(as_case_input(path, CaseKind()))


def test_an_animation_is_found_under_another_suffix(tmp_path):
    assert layout_of(write_clip(tmp_path / "a.gif", pictures()).rename(tmp_path / "a.jpg")) == FRAMES


def test_plain_files_are_told_without_parsing_them(tmp_path, monkeypatch):
    for name in ("a.jpg", "b.png"):
        scene(0).save(tmp_path / name)
    write_dicom(tmp_path / "c.dcm", np.asarray(scene(0)), "RGB", NumberOfFrames=1)
    parsed = []
    monkeypatch.setattr(frames_module, "open_header", lambda *given: parsed.append(given))
    monkeypatch.setattr("lookalike.io.dicom.file.read_tags", parsed.append)
    assert {layout_of(path) for path in tmp_path.iterdir()} == {ONE_IMAGE} and not parsed


@pytest.fixture
def with_a_stray(tmp_path):
    write_clip(tmp_path / "data" / "a" / "0.dcm", pictures())
    for number, image in enumerate(pictures(3, first=10), 1):
        image.save(tmp_path / "data" / "a" / f"{number}.png")
    return tmp_path / "data"


def test_a_stray_clip_leaves_the_other_files_single_images(with_a_stray, tmp_path):
    dataset = read(with_a_stray)
    assert not dataset.has_cases and [isinstance(item, Path) for item in dataset.inputs()] == [False, True, True, True]
    assert any("several frames" in warning for warning in dataset.warnings)
    images = images_of(dataset.cases, VIEWS, Cache(tmp_path / "cache"))
    assert not images.has_cases and list(images.clips) == [0] and len(pixels_of(images.clips[0])) == 5


def test_case_none_says_that_it_reads_one_frame(with_a_stray):
    dataset = read(with_a_stray, case="none")
    assert all(isinstance(item, Path) for item in dataset.inputs())
    assert any("only one frame" in warning for warning in dataset.warnings)


@pytest.mark.parametrize(("options", "cases"), [({}, 2), ({"case": "folder"}, 1)])
def test_a_folder_of_stacks_holds_cases(tmp_path, options, cases):
    for number in range(2):
        write_clip(tmp_path / "a" / f"{number}.tif", pictures(4, first=4 * number))
    dataset = read(tmp_path, **options)
    assert dataset.has_cases and [len(pixels_of(item)) for item in dataset.inputs()] == [8 // cases] * cases


def test_a_case_that_an_older_release_stored_keeps_its_first_frame(tmp_path):
    path = write_clip(tmp_path / "a.tif", frames := pictures())
    np.testing.assert_array_equal(pixels_of(case_input_of(path, OWN_FILE)), [np.asarray(frames[0])])


def test_read_image_says_that_there_are_more_frames(tmp_path, capfd):
    assert lookalike.read_image(write_clip(tmp_path / "a.gif", pictures())).shape == (32, 48, 3)
    assert "several frames" in capfd.readouterr().err


def test_too_many_frames_are_refused_by_the_header(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", np.zeros((2, 8, 8), np.uint8), NumberOfFrames=10**9)
    with pytest.raises(PastLimit, match=f"{MOST_FRAMES:,} frames"):
        open_case(as_case_input(path, CaseKind()))
    with pytest.raises(PastLimit, match="slices"):
        open_case(as_case_input(path, CaseKind(whole=True)))


def test_cases_in_memory_have_digests_of_their_own(tmp_path):
    paths = [write_clip(tmp_path / f"{first}.png", [scene(0, (48, 32)), *pictures(2, first)]) for first in (1, 5)]
    contents = [path.read_bytes() for path in paths]
    lists = [pictures(2, first) for first in (1, 5)]
    given = [*contents, *(Image.open(io.BytesIO(one)) for one in contents), *lists]
    given += [list(map(np.asarray, images)) for images in lists]
    digests = [item.digest() for item in as_case_inputs(given, CaseKind())]
    assert len(set(digests)) == len(given)
    assert digests[:2] == [as_case_input(path, CaseKind()).digest() for path in paths]


def test_segment_predict_writes_a_mask_for_each_frame(segmented_run, with_a_stray, tmp_path, command):
    for number in range(4, 8):
        write_clip(with_a_stray / "a" / f"{number}.gif", pictures(2))
    rows = command("segment", "predict", segmented_run, with_a_stray, "-o", tmp_path / "out", "--json").json()
    assert len(rows) == 3 + 5 + 4 * 2
    of_loop = [row for row in rows if row["path"].endswith("0.dcm")]
    assert [row["frame"] for row in of_loop] == [0, 1, 2, 3, 4]
    assert Image.open(tmp_path / "out" / "a" / "0" / "frame_00004.png").size == (48, 32)


def test_a_run_with_a_stray_clip_learns_single_images_and_keeps_every_frame(tmp_path, command, quick_flags, no_plots):
    for number, image in enumerate(pictures(40)):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
    clip = write_clip(tmp_path / "data" / "a" / "clip.tif", pictures(first=100))
    assert command("run", tmp_path / "data", "-o", tmp_path / "run", *quick_flags).code == 0
    assert not open_encoder(tmp_path / "run", "cpu").network.description.cases.whole
    model = lookalike.load(tmp_path / "run")
    best = model.search(pictures(first=100)[3], k=41)
    assert next(row for row in best if row["path"] == str(clip))["parts"][0]["slice"] == 3
