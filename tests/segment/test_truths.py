"""Assigning true masks to structures, and keeping them for a training."""

import pickle

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import label
from volumes import as_nifti

from lookalike.config.settings import DataSettings
from lookalike.data.cases import CaseKind
from lookalike.data.dataset import Case, Dataset
from lookalike.data.reading import read_image_or_dataset
from lookalike.data.views import Views, ViewSettings
from lookalike.io.masks import Regions, at_size, mask_at_size
from lookalike.io.structures import masks_of, parse_structures
from lookalike.segment.packed import PackedRegions
from lookalike.segment.truths import GroundTruth, TrueMasks

VIEWS = Views(ViewSettings(image_size=(16, 16)))


def test_small_and_thin_pieces_survive_beside_a_large_one():
    mask = np.zeros((1000, 1000), bool)
    mask[:300, :300] = mask[500, 500] = mask[700:703, 900:903] = mask[900, 100:800] = True
    pieces, count = label(small := mask_at_size(mask, (112, 112)))
    assert count == 4 and small[99:102, 12:89].any(axis=0).all()
    assert ((pieces == 1) == (at_size(mask, (112, 112)) > 0.5)).all()


def test_many_structures_take_little_memory_and_come_back_exactly():
    labels = np.kron(np.arange(100).reshape(10, 10), np.ones((11, 11), int))[:109, :107]
    regions = Regions(labels.shape, {value: labels == value for value in range(1, 100)})
    structures = parse_structures(f"s{value}={value}" for value in range(1, 121))
    packed = [PackedRegions.at_size(one, labels.shape) for one in (regions, Regions(labels.shape, {}))]
    masks = TrueMasks([0] * 10, [*range(10)], packed * 5, [1] * 10, structures)
    assert (masks.truth(0) == masks_of(regions, structures)).all() and not masks.truth(1).any()
    assert (masks.present == masks.stacked().any(axis=(2, 3))).all()
    assert b"".join(masks.bits()) == np.packbits(masks.stacked()).tobytes()
    assert len(pickle.dumps(packed)) < masks.truth(0).nbytes / 100


def test_a_slice_with_only_white_is_not_taken_for_a_binary_mask(tmp_path):
    labels = np.zeros((6, 16, 32), np.uint8)
    labels[1, 2:8, 2:8], labels[4, 2:8, 2:8] = 1, 255
    (tmp_path / "masks").mkdir()
    as_nifti(np.random.default_rng(0).normal(0, 100, labels.shape).astype(np.int16)).to_filename(tmp_path / "a.nii")
    as_nifti(labels).to_filename(tmp_path / "masks/a.nii")
    dataset = read_image_or_dataset(DataSettings(source=str(tmp_path / "a.nii")), CaseKind())
    structures = parse_structures(["cup=1"])
    slices = GroundTruth(dataset, tmp_path / "masks", VIEWS, structures).each([0])
    assert sum(masks_of(one.regions, structures).any() for one in slices) == 1


@pytest.mark.parametrize("chosen", [False, True])
def test_a_misspelt_structure_is_not_scored_as_absent_in_silence(chosen, tmp_path):
    (tmp_path / "masks").mkdir()
    spot = Image.fromarray(np.pad(np.full((8, 8), 255, np.uint8), 4))
    for name in ("a", "b", "masks/a_liver", "masks/a_tumor", "masks/b_liver"):
        spot.save(tmp_path / f"{name}.png")
    dataset = Dataset([Case(tmp_path / f"{name}.png") for name in "ab"])
    truths = GroundTruth(dataset, tmp_path / "masks", VIEWS, parse_structures(["liver", "tumour"]), chosen=chosen)
    assert [one.row for one in truths.each([0, 1])] == ([0, 1] if chosen else [1])
    assert "tumor" in (truths.unassigned if chosen else truths.unusable[str(tmp_path / "a.png")])
