"""Galleries that an older reader filled."""

import json
import shutil

import numpy as np
import pytest
from helpers import scene, write_dicom
from pydicom.uid import SegmentationStorage

import lookalike
from lookalike.gallery import stale
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.io.pictures import digest_of
from lookalike.io.reader import READER_VERSION
from lookalike.networks.saving import open_encoder
from lookalike.storage.run_folder import locked

pytestmark = pytest.mark.usefixtures("no_plots")


def gallery_of(run):
    return Gallery(run / "gallery", open_encoder(run, "cpu").identity)


def misread(run, files):
    """Add the files with another image's vector and preview, and store the gallery as 0.2.0 did."""
    gallery = gallery_of(run)
    cases = [GalleryCase(str(file), "old", "patient", digest_of(file)) for file in files]
    gallery.put(cases, *gallery.contents([case.id for case in gallery.cases()[: len(cases)]]))
    gallery.table.drop_columns(["reader"])
    notes = {key: value for key, value in gallery.notes.items() if "reader" not in key and "stale" not in key}
    (run / "gallery/gallery.json").write_text(json.dumps(notes | {"format_version": 1}))


def case_of(run, file):
    return next((case for case in gallery_of(run).cases() if case.path == str(file)), None)


@pytest.fixture
def scan(tmp_path):
    return write_dicom(tmp_path / "old/scan.dcm", np.array(scene(1).convert("L")))


@pytest.mark.parametrize("way", ["search", "index", "resume"])
def test_a_misread_case_is_embedded_again_once(way, own_run, scan, pictures, command):
    misread(own_run, [scan])
    arguments = {
        "search": ["search", own_run, pictures[0]],
        "index": ["index", own_run, scan.parent],
        "resume": ["run", "-o", own_run, "--resume"],
    }[way]
    assert "Embedding 1 case again" in command(*arguments).err
    case = case_of(own_run, scan)
    assert (case.label, case.group, case.reader) == ("old", "patient", READER_VERSION)
    vector = gallery_of(own_run).contents([case.id])[0].vectors
    np.testing.assert_allclose(vector, lookalike.load(own_run).embed([scan]), atol=1e-4)
    assert "older release" not in command(*arguments).err


def test_loops_and_animations_get_all_their_frames(own_run, tmp_path):
    frames = [scene(seed) for seed in range(3)]
    files = [write_dicom(tmp_path / "loop.dcm", np.stack([np.array(frame.convert("L")) for frame in frames]))]
    for name in ("moving.png", "moving.gif"):
        frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:])
        files.append(tmp_path / name)
    misread(own_run, files)
    lookalike.load(own_run).search(files[0])
    parts = gallery_of(own_run).parts([case_of(own_run, file).id for file in files])
    assert [len(one.images) for one in parts.values()] == [3, 3, 3]


def test_a_slides_label_and_a_segmentation_leave_the_gallery(own_run, tmp_path, pictures):
    slide = {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.77.1.6", "ImageType": ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]}
    files = [
        write_dicom(tmp_path / "label.dcm", np.array(scene(1)), "RGB", Modality="SM", **slide),
        write_dicom(tmp_path / "mask.dcm", np.array(scene(2).convert("L")), SOPClassUID=SegmentationStorage),
    ]
    count = len(gallery_of(own_run))
    misread(own_run, files)
    found = {row["path"] for row in lookalike.load(own_run).search(pictures[0], 1000)}
    assert len(found) == count and not found & set(map(str, files))
    stored = b"".join(path.read_bytes() for path in (own_run / "gallery").rglob("*") if path.is_file())
    assert b"label.dcm" not in stored


def test_what_cannot_be_renewed_now_is_said_and_renewed_later(own_run, scan, pictures, tmp_path, command, monkeypatch):
    monkeypatch.setattr(stale, "_FEWEST_CASES_TO_NOTE", 1)
    misread(own_run, [scan])
    with locked(own_run):
        assert "cannot be embedded again now" in command("search", own_run, pictures[0]).err
    shutil.move(scan, tmp_path / "away")
    for _ in range(2):
        assert "may have misread 1 of" in command("search", own_run, pictures[0]).err
    shutil.move(tmp_path / "away", scan)
    assert "Embedding 1 case again" in command("search", own_run, pictures[0]).err
    assert not gallery_of(own_run).notes["has_stale_cases"]


def test_still_pictures_are_not_embedded_again_and_are_looked_at_once(own_run, tmp_path, pictures, monkeypatch):
    monkeypatch.setattr(stale, "_FEWEST_CASES_TO_NOTE", 1)
    scene(1).save(photograph := tmp_path / "photograph.JPG")
    misread(own_run, [photograph])
    version, looked_at = gallery_of(own_run).version, []
    monkeypatch.setattr(stale, "_is_still", lambda path: not looked_at.append(path))
    for _ in range(2):
        lookalike.load(own_run).search(pictures[0])
    assert gallery_of(own_run).version == version
    assert len(looked_at) == len(gallery_of(own_run)) - 1 and photograph not in looked_at
