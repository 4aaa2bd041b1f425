"""Training, searching and explaining with studies of two co-registered sequences."""

import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image
from volumes import as_nifti, body, write_series

import lookalike
from lookalike.config.settings import read_config
from lookalike.data.joining import as_case_input
from lookalike.prediction.evidence import _directions


@pytest.fixture(scope="module")
def model(studies_run):
    return lookalike.load(studies_run)


@pytest.fixture(scope="module")
def studies(studies_run):
    return sorted((studies_run.parent / "studies").glob("*/*"))


def test_the_gallery_and_a_fresh_embedding_see_the_same_planes_and_sequences(model, studies):
    views = read_config(model.path / "config.toml").views
    assert (views.sections, views.sequences) == (2, ("t1", "t2"))
    best = model.search(studies[0], 3)[-1]
    assert best["similarity"] == pytest.approx(np.prod(model.embed([studies[0], best["path"]]), axis=0).sum(), abs=1e-3)
    assert not any("plane" in part for part in best["parts"])
    assert len(model.predict(studies[0], per_image=True).probabilities) == 2 * 18


def test_swapped_sequences_differ_and_a_missing_one_is_reported(model, studies, tmp_path, capfd):
    for old, new in (("t1", "t2"), ("t2", "t1")):
        shutil.copy(studies[0] / f"scan_{old}.nii", tmp_path / f"scan_{new}.nii")
    assert np.prod(model.embed([studies[0], tmp_path]), axis=0).sum() < 0.99
    capfd.readouterr()
    model.embed(studies[0] / "scan_t2.nii")
    assert "missing (t1)" in capfd.readouterr().err


def test_the_map_lies_on_the_volume_and_adds_up(model, studies, tmp_path, command):
    why = command("explain", model.path, *studies[:2], "-o", tmp_path / "why.nii.gz", "--json").json()
    written, source = nibabel.load(tmp_path / "why.nii.gz"), nibabel.load(studies[0] / "scan_t1.nii")
    values = written.get_fdata()
    assert values.shape == source.shape and np.allclose(written.affine, source.affine)
    assert values.sum() == pytest.approx(why["similarity"], abs=1e-4) == sum(why["parts_a"])
    assert values[tuple(why["peak_a"]["voxel"])] == values.max()
    assert why["images_a"][why["peak_a"]["number"]]["slice"] == why["peak_a"]["voxel"][2]
    assert why["images_a"][-1] | {"title": "t2 sagittal section 2", "plane": "sagittal"} == why["images_a"][-1]
    command("explain", model.path, *studies[:2], "-o", tmp_path / "why.nii.gz").refused("--overwrite")
    command("explain", model.path, *studies[:2], "-o", studies[0] / "scan_t1.nii", "--overwrite").refused("one of")


def test_the_map_of_an_uneven_series_adds_up_too(model, studies, pictures, tmp_path):
    write_series(tmp_path / "series", body(), heights=[0, 2, 4, 6, 12, 18])
    why = model.explain(pictures[0], tmp_path / "series", out=tmp_path / "why.nii")
    values = nibabel.load(tmp_path / "why.nii").get_fdata()
    assert values.shape[2] > 6 and values.sum() == pytest.approx(why.similarity, abs=1e-4)
    with pytest.raises(lookalike.LookalikeError, match="not one volume"):
        model.explain(pictures[0], pictures[1], out=tmp_path / "other.nii")


@pytest.mark.parametrize("threshold", [0, 2])
def test_the_terminal_and_the_picture_name_the_same_slice(
    model, studies, pictures, threshold, tmp_path, command, monkeypatch
):
    monkeypatch.setattr("lookalike.inference.volume_maps._SHARE_THAT_STANDS_OUT", threshold)
    monkeypatch.setattr("lookalike.api.explanation.write_picture", lambda plot, _: figures.append(plot()))
    figures, other = [], pictures[0] if threshold else studies[1]
    printed = command("explain", model.path, studies[0], other, "-o", tmp_path / "why.png").out
    peak, row = model.explain(studies[0], other).peak_a, figures[0].subfigs[0]
    assert peak["title"].endswith(f"image {peak['number'] % 18 + 1}")
    assert [axes.get_title() for axes in row.axes[:3]] == [f"Axial: {peak['title']}", "Coronal", "Sagittal"]
    words = "No region stands out" if threshold else f"lies in {peak['title']}."
    assert words in printed and words in row.get_suptitle()


def test_the_evidence_for_a_volume_is_a_map_that_adds_up(model, studies, tmp_path, command):
    why = command("explain", model.path, studies[0], "--classes", "b", "-o", tmp_path / "why.nii", "--json").json()
    written, (peak,) = nibabel.load(tmp_path / "why.nii"), why["peaks"]
    assert np.allclose(written.affine, nibabel.load(studies[0] / "scan_t1.nii").affine)
    assert (values := written.get_fdata())[tuple(peak["voxel"])] == values.max()
    assert values.sum() == pytest.approx(peak["total"], abs=1e-4)
    direction = _directions(model._encoder, model._predictor)[:, model.classes.index("b")]
    embedding = model._encoder.encode_case(as_case_input(studies[0], model._case_kind)).encoded.vectors[0]
    assert peak["total"] == pytest.approx(embedding @ direction, rel=1e-3)
    command("explain", model.path, studies[0], "--number", 3, "-o", tmp_path / "one.nii").refused("--number")
    assert "t1 image 3 (--number 3)" in command("explain", model.path, studies[0], "--number", 3).out


def test_the_evidence_is_drawn_in_three_planes(model, studies, tmp_path, command, monkeypatch):
    monkeypatch.setattr("lookalike.inference.volume_maps._SHARE_THAT_STANDS_OUT", 0)
    monkeypatch.setattr("lookalike.api.explanation.write_picture", lambda plot, _: figures.append(plot()))
    figures, peaks = [], model.evidence(studies[0]).peaks
    assert f"lies in {peaks[0]['title']}." in command("explain", model.path, studies[0], "-o", tmp_path / "a.png").out
    for row, peak in zip(figures[0].subfigs, peaks, strict=True):
        assert [axes.get_title() for axes in row.axes[:3]] == [f"Axial: {peak['title']}", "Coronal", "Sagittal"]


def test_a_model_of_single_images_maps_the_mean_evidence_of_the_slices(finished_run, tmp_path):
    as_nifti(body(slices=3)).to_filename(file := tmp_path / "a.nii")
    evidence = (model := lookalike.load(finished_run)).evidence(file, classes=model.classes[0])
    slices = [model._encoder.views.reduce(Image.fromarray(pixels)) for pixels in lookalike.read_case(file)]
    vectors = model._encoder.encode_outputs(model._encoder.run(slices)).vectors
    expected = vectors.mean(axis=0) @ _directions(model._encoder, model._predictor)[:, 0]
    assert evidence.peaks[0]["total"] == pytest.approx(expected, rel=1e-3)
