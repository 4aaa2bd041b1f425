"""A volume in three planes, and the 3-D map that joins the planes again."""

import nibabel
import numpy as np
import pytest
from volumes import body, write_series

from lookalike.cache.images import ImageCache
from lookalike.data.cases import CaseKind, as_case_files
from lookalike.data.joining import as_case_input
from lookalike.data.planes import choose_planes_and_sequences, open_as_seen
from lookalike.data.views import Views, ViewSettings
from lookalike.inference.volume_maps import VolumeMap
from lookalike.storage.cache import Cache

SEEN = ViewSettings(image_size=32, sections=4, window=(128, 256))
WHOLE = 0, 0, 1, 1
VALUES = np.random.default_rng(0).integers(256, size=(16, 20, 24)).astype(np.uint8)
"""The axes point to the right, the front and the head."""


def opened(path, values=VALUES, codes="RAS", spacing=(1, 1, 1), settings=SEEN):
    image = nibabel.Nifti1Image(values, np.diag([*spacing, 1]))
    turn = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", codes)))
    image.as_reoriented(turn).to_filename(path)
    return open_as_seen(as_case_files(path), settings)


def pixels(case, title):
    (part,) = [part for number, part in enumerate(case.parts) if case.stacks.title(number) == title]
    return np.asarray(part.read(SEEN.window))[..., 0].astype(float)


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SLA", "PIR"])
def test_sections_are_means_of_slabs_as_radiologists_view_them(codes, tmp_path):
    case = opened(tmp_path / "a.nii", codes=codes)
    assert case.stacks.runs == [["", "", 24], ["", "coronal", 4], ["", "sagittal", 4]] and not case.faults
    # The head is at the top. The patient's right is on the left of a coronal image, and the front on the left of a
    # sagittal image.
    assert pixels(case, "coronal section 2") == pytest.approx(VALUES[::-1, 5:10, ::-1].mean(axis=1).T, abs=1.5)
    assert pixels(case, "sagittal section 4") == pytest.approx(VALUES[12:, ::-1, ::-1].mean(axis=0).T, abs=1.5)


def test_thick_sagittal_slices_give_axial_and_coronal_sections_with_square_pixels(tmp_path):
    values = np.broadcast_to(VALUES[:1], VALUES.shape).copy()
    case = opened(tmp_path / "a.nii", values, "PIR", spacing=(2, 1, 1))
    assert case.stacks.runs == [["", "", 16], ["", "axial", 4], ["", "coronal", 4]]
    expected = np.repeat(values[0, ::-1, :6].mean(axis=1)[:, None], 32, axis=1)
    assert pixels(case, "axial section 1") == pytest.approx(expected, abs=1.5)


def test_a_thin_slab_and_a_stored_model_keep_one_plane(tmp_path):
    thin = opened(tmp_path / "thin.nii", VALUES[:, :, :5])
    assert len(thin.parts) == 5 and "too thin" in thin.faults[0]
    stored = opened(tmp_path / "a.nii", settings=ViewSettings(image_size=32))
    assert len(stored.parts) == 24 and not stored.faults and not stored.stacks.log_priors(range(24)).any()


def test_each_stack_starts_with_the_same_weight(tmp_path):
    used = [*range(2, 27), 29]
    weights = np.exp(opened(tmp_path / "a.nii").stacks.log_priors(used))
    assert weights[:22].sum() == pytest.approx(weights[22:25].sum()) == weights[25]


def test_the_rule_follows_most_cases_and_the_user():
    study, slab = [["t2", True], ["t1", True]], [["scout", False]]
    assert choose_planes_and_sequences([study, study, slab], ViewSettings()) == {
        "sections": 16,
        "sequences": ("t1", "t2"),
    }
    assert choose_planes_and_sequences([study[:1], study[1:], slab, slab], ViewSettings()) == {
        "sections": 0,
        "sequences": (),
    }
    assert not any(choose_planes_and_sequences([study], ViewSettings(sections=0, sequences=())).values())


@pytest.mark.parametrize(("codes", "box"), [("RAS", WHOLE), ("SLA", WHOLE), ("PIR", (0.1, 0.2, 0.9, 0.8))])
def test_a_map_keeps_the_sum_of_its_images(codes, box, tmp_path):
    case, rng = opened(tmp_path / "a.nii", codes=codes), np.random.default_rng(0)
    shares = rng.normal(size=32)
    volume_map = VolumeMap.of(case, rng.normal(size=(32, 3, 21)), shares, box)
    stored = np.stack([volume_map.frame(number) for number in range(volume_map.volume.shape[2])], axis=2)
    assert stored.shape == volume_map.volume.shape and stored.sum() == pytest.approx(shares.sum())
    assert volume_map.by_slice == pytest.approx(
        np.moveaxis(stored, volume_map.volume.axis, 0).sum(axis=(1, 2))[:: -1 if "I" in codes else 1]
    )


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SLA", "PIR"])
@pytest.mark.parametrize("plane", ["", "coronal", "sagittal"])
def test_each_plane_puts_its_evidence_where_the_voxels_are(codes, plane, tmp_path):
    values = np.ones_like(VALUES)
    values[0:4, 10:15, 18:24] = 250
    case = opened(tmp_path / "a.nii", values, codes)
    # Brightness stands in for a network's evidence.
    maps = np.array([np.asarray(part.read(SEEN.window).convert("L").resize((4, 4), 4), float) for part in case.parts])
    maps *= np.array([case.stacks.name(number)[1] == plane for number in range(32)])[:, None, None]
    volume_map = VolumeMap.of(case, maps, maps.sum(axis=(1, 2)), WHOLE)
    peak, image = volume_map.described_peak(), nibabel.load(tmp_path / "a.nii")
    assert image.get_fdata()[tuple(peak["voxel"])] == 250 and peak["stands_out"]
    assert volume_map.frame(peak["voxel"][2])[tuple(peak["voxel"][:2])] == pytest.approx(
        volume_map.through_peak("coronal").max()
    )
    assert peak["position"] == pytest.approx(nibabel.affines.apply_affine(image.affine, peak["voxel"]))


@pytest.mark.parametrize(("spot", "stands_out"), [(3, False), (300, True)])
def test_a_spot_stands_out_only_if_it_weighs_against_the_rest(tmp_path, spot, stands_out):
    maps = np.full((32, 4, 4), -1.0)
    maps[5, 1, 1] = spot
    assert VolumeMap.of(opened(tmp_path / "a.nii"), maps, maps.sum(axis=(1, 2)), WHOLE).stands_out == stands_out


def test_an_even_map_has_no_region_that_stands_out(tmp_path):
    maps = np.random.default_rng(0).uniform(0.5, 1.5, (32, 4, 4))
    assert not VolumeMap.of(opened(tmp_path / "a.nii"), maps, maps.sum(axis=(1, 2)), WHOLE).stands_out


def test_a_series_and_its_cached_images_agree_in_every_plane(tmp_path):
    files = as_case_input(write_series(tmp_path, body(slices=16)), CaseKind())
    case, views = open_as_seen(files, SEEN), Views(SEEN)
    images = list(case.reduced(views))
    assert len(images) == 24 and [case.parts[number].read(None).size for number in (16, 23)] == [(32, 96), (40, 96)]
    assert all(image == case.reduced_image(number, views) for number, image in enumerate(images))
    cached = ImageCache([files], views, Cache(tmp_path / "cache"))
    assert (cached.counts(np.array([0])), cached.total_as_read(np.array([0]))) == (24, 16)
