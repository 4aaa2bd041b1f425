"""A passing fault stops the command and marks no file as damaged, and files past a limit are refused."""

import errno
import gzip
import io
import os
import subprocess
import sys
import tempfile
import zipfile

import nibabel
import numpy as np
import pytest
from helpers import scene
from volumes import as_nifti, body

from lookalike.io import reader


class FullFile(io.BytesIO):
    def write(self, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def write_volumes(folder):
    for seed in range(3):
        as_nifti(body(seed)).to_filename(folder / f"{seed}.nii.gz")
    return folder


def write_volumes_to_cut_across(folder):
    for seed in range(3):
        as_nifti(body(seed), "SPL").to_filename(folder / f"{seed}.nii")
    return folder


def write_archive(folder):
    images = np.stack([scene(seed, (28, 28)) for seed in range(3)])
    np.savez_compressed(folder / "a.npz", train_images=images, train_labels=np.arange(3))
    return folder / "a.npz"


@pytest.mark.parametrize("write", [write_volumes, write_volumes_to_cut_across, write_archive])
def test_a_full_temporary_folder_stops_the_command_and_is_forgotten(tmp_path, monkeypatch, command, write):
    data = write(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", FullFile)
        command("inspect", data, "--json").refused("temporary folder", "No space left", "TMPDIR")
    facts = command("inspect", data, "--json").json()
    assert (facts["images"], facts["unreadable"]) == (3, [])


def wrapped(error):
    outer = ValueError("decoding failed")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize("options", [[], ["--case", "folder"]])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.EMFILE, "Too many open files"), "ulimit"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "quota"),
        (wrapped(OSError(errno.EIO, "Input/output error")), "Check the disk"),
        (MemoryError(), "out of memory"),
        (OSError("out of memory when reading image file"), "out of memory"),
        (wrapped(ImportError("No module named 'codec'")), "codec"),
    ],
)
def test_a_passing_fault_in_a_decoder_is_not_taken_for_damage(tmp_path, monkeypatch, command, error, cause, options):
    for seed in range(3):
        scene(seed).save(tmp_path / f"{seed}.png")

    def fail(stream):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(reader, "open_picture", fail)
        command("inspect", tmp_path, "--json", *options).refused(cause, "try again")
    assert command("inspect", tmp_path, "--json", *options).json()["unreadable"] == []


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("train_images", (10**11, 28, 28), "the limit"),
        ("train_images", (10**6, 28, 28), "not as long"),
        ("train_labels", (10**11, 1), "the limit"),
        ("train_labels", (2, 10**11), "not as long"),
    ],
)
def test_an_archive_that_claims_more_than_it_holds_is_refused(tmp_path, command, name, shape, words):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        with archive.open(f"{name}.npy", "w") as array:
            np.lib.format.write_array_header_1_0(array, {"shape": shape, "fortran_order": False, "descr": "|u1"})
        if name == "train_labels":
            with archive.open("train_images.npy", "w") as array:
                np.save(array, np.zeros((2, 28, 28), np.uint8))
    command("inspect", tmp_path / "a.npz").refused(words)


def test_a_volume_with_too_many_slices_is_refused_by_its_header(tmp_path, command):
    header = nibabel.Nifti1Header()
    header.set_data_shape((8, 8, 30_000, 30_000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    command("inspect", tmp_path).refused("100,000 slices")


@pytest.mark.parametrize(
    ("flag", "value", "ends"), [("--tile-size", 4096, ("16", "2048")), ("--microns-per-pixel", 0, ("0.01", "100"))]
)
def test_tile_options_are_refused_with_their_range(tmp_path, command, flag, value, ends):
    scene(0).save(tmp_path / "a.png")
    command("inspect", tmp_path, flag, value).refused(*ends)


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    scene(0).save(tmp_path / "a.png")
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    arguments = [sys.executable, "-c", "from lookalike.cli import main; main()", "inspect", tmp_path, "--json"]
    ended = subprocess.run(arguments, stdout=writing_end, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writing_end)
    assert ended.returncode == 141 and "Error" not in ended.stderr and "Traceback" not in ended.stderr
