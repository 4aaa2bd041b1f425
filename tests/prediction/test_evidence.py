"""The maps of the evidence for each class. Findings, cases, clips and numbers are tested beside their fixtures."""

import pickle
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import Image

import lookalike
from lookalike.api.opening import open_encoder
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.inference.encoder import Encoder
from lookalike.io.pictures import read_picture
from lookalike.prediction.evidence import evidence_of
from lookalike.storage.run_folder import RunFolder


@pytest.fixture(scope="module")
def model(finished_run):
    return lookalike.load(finished_run)


@pytest.fixture(scope="module")
def encoder(finished_run):
    return open_encoder(finished_run, None)


@pytest.fixture(scope="module")
def predictor(finished_run, encoder):
    return RunPredictor(RunFolder(finished_run), encoder)


def against_the_others(values):
    return np.array([value - np.delete(values, place, axis=0).mean(axis=0) for place, value in enumerate(values)])


def mirrored(places, count):
    return np.where(places < 0, -1 - places, np.where(places >= count, 2 * count - 1 - places, places))


def test_the_maps_explain_the_probabilities_of_predict(model, pictures):
    evidence, probabilities = model.evidence(pictures[0]), model.predict(pictures[0]).probabilities[0]
    order = np.argsort(-probabilities)
    assert evidence.classes == [model.classes[number] for number in order] and evidence.maps.shape == (4, 9, 12)
    np.testing.assert_allclose(evidence.probabilities, probabilities[order], atol=1e-3)
    totals = evidence.maps.sum(axis=(1, 2)) + evidence.whole
    np.testing.assert_allclose(totals, against_the_others(np.log(evidence.probabilities)), atol=1e-4)
    assert type(pickle.loads(pickle.dumps(evidence))) is lookalike.Evidence


def test_without_shifts_only_the_bias_and_the_appearance_belong_to_no_region(encoder, predictor, pictures):
    image = read_picture(pictures[0], encoder.views).reduced
    evidence = evidence_of(encoder, predictor, image, fine=False).of_classes(predictor.classes)
    probe, appearance = predictor.load_or_fit().probe, encoder.run([image], positions=True).appearances[0]
    expected = against_the_others(appearance @ probe[encoder.subspaces.dim : -1] + probe[-1])
    assert evidence.maps.shape == (4, 3, 4)
    np.testing.assert_allclose(evidence.whole, expected, atol=0.02 * np.abs(evidence.maps).sum(axis=(1, 2)).max())


def test_the_fine_map_is_the_mean_of_nine_views_painted_where_they_lie(encoder, predictor, pictures):
    pixels = encoder.views.evaluation_view(read_picture(pictures[1], encoder.views).reduced)
    expected = np.zeros((4, 9, 12))
    for down, right in product((-1, 0, 1), repeat=2):
        # A third of a cell of 14 pixels rounds to 5 pixels.
        view = pixels[mirrored(np.arange(42) + 5 * down, 42)][:, mirrored(np.arange(56) + 5 * right, 56)]
        coarse = evidence_of(encoder, predictor, Image.fromarray(view), fine=False).of_classes(predictor.classes).maps
        for row, column in np.ndindex(9, 12):
            place = mirrored(row + down, 9), mirrored(column + right, 12)
            expected[:, place[0], place[1]] += coarse[:, row // 3, column // 3] / 81
    found = evidence_of(encoder, predictor, Image.fromarray(pixels)).of_classes(predictor.classes).maps
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


class Brightness:
    """A backend in which each cell of 14 pixels adds its brightness to the embedding."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, pixels, positions, **_):
        cells = pixels.reshape(-1, 3, 14, 4, 14, 3).mean(axis=(2, 4, 5), dtype=np.float32)
        vectors = np.repeat(cells[..., None], self.subspaces.dim, axis=3)
        outputs = self._backend.run(pixels, positions)
        return replace(outputs, embeddings=vectors.sum(axis=(1, 2)), positions=vectors, unplaced=0 * outputs.unplaced)


@pytest.mark.parametrize(("row", "column"), [(3, 8), (4, 7), (5, 6)])
def test_the_fine_map_tells_apart_places_within_one_cell(encoder, predictor, row, column):
    pixels = np.zeros((42, 56, 3), np.uint8)
    pixels[int((row + 0.5) * 14 / 3), int((column + 0.5) * 14 / 3)] = 255
    strength = np.abs(evidence_of(Encoder(Brightness(encoder.backend)), predictor, Image.fromarray(pixels)).maps[0])
    assert np.unravel_index(strength.argmax(), strength.shape) == (row, column)


def test_the_command_draws_and_prints_the_evidence(model, pictures, tmp_path, command):
    first, second = model.classes[2], model.classes[0]
    arguments = "explain", model.path, pictures[0], "-o", tmp_path / "why.png"
    printed = command(*arguments, "--json", "--classes", first.upper(), second).json()
    expected = model.evidence(pictures[0]).of_classes([first, second])
    assert printed["classes"] == [first, second] and Image.open(tmp_path / "why.png").width > 900
    np.testing.assert_allclose(printed["maps"], expected.maps, atol=1e-5)
    assert f"{expected.probabilities[0]:.1%}" in command(*arguments[:3]).out
    command(*arguments).refused("--overwrite")
    command(*arguments[:3], "-o", tmp_path / "why.nii.gz").refused(".png")
    command(*arguments[:3], "--classes", "other").refused("--classes", first)
    command(*arguments[:3], "--number", "0").refused("from 1 to 1")
    command(*arguments[:3], "--appearance", "0").refused("second image")
    command(*arguments[:3], pictures[1], "--classes", first).refused("only one image")


def test_an_unfamiliar_image_gets_maps_but_no_prediction(model, tmp_path, command):
    Image.fromarray(np.random.default_rng(0).integers(2, size=(42, 56, 3), dtype=np.uint8) * 255).save(
        noise := tmp_path / "noise.png"
    )
    outcome = command("explain", model.path, noise, "--json", "-o", tmp_path / "why.png")
    printed = outcome.json()
    assert printed["unfamiliar"] and "no prediction" in outcome.err and printed["classes"] == model.classes
    assert printed["probabilities"] == printed["log_odds"] == printed["whole"] == [None] * 4
    assert np.isfinite(printed["maps"]).all()


def test_the_report_shows_each_class_with_its_evidence(finished_run):
    assert "Evidence for each class" in (finished_run / "report.html").read_text(encoding="utf-8")
    assert (finished_run / "figures/evidence.png").exists()
