"""A model's graph: it computes what PyTorch does, needs no PyTorch, and never outlives its weights."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import network_for
from PIL import Image
from safetensors.numpy import load_file, save_file
from torch import nn

import lookalike
from lookalike.api import opening
from lookalike.api.opening import ensure_graph, open_encoder
from lookalike.cache.images import ImageCache
from lookalike.evaluation import precision
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.explain import attribution_of, explain
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.inference.graph import OUTPUT_NAMES, GraphBackend
from lookalike.inference.runtime import Graph, has_bfloat16
from lookalike.networks import feature_cache, saving, tracing
from lookalike.networks.backbones.own_module import remember
from lookalike.networks.devices import choose_runtime
from lookalike.networks.encoder import TorchBackend
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.prediction.predictor import Predictor
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("new_graphs")
needs_bfloat16 = pytest.mark.skipif(not has_bfloat16(), reason="this CPU has no bfloat16")


def saved(folder, backbone, head="gate"):
    settings = {"method": "single", "backbone": backbone, "head": {"name": head}, "views": {"image_size": "42x56"}}
    network = network_for(settings | {"embedding": {"dim": 16, "subspaces": 2}})
    torch.manual_seed(0)
    for parameter in network.trainable.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    saving.save_network(network, folder)
    return network


@pytest.mark.parametrize(
    ("kind", "head"), [("convolutional", "query"), ("convolutional", "channel"), ("class token", "mask")]
)
def test_the_graph_gives_the_outputs_of_pytorch(kind, head, tiny_dinov2, tmp_path):
    convolutional = {"name": "test_resnet", "pretrained": False}
    backbone = convolutional if kind == "convolutional" else {"name": str(tiny_dinov2), "class_token": True}
    reference, backend = (
        TorchBackend(saved(tmp_path / "m", backbone, head)),
        open_encoder(tmp_path / "m", "cpu").backend,
    )
    assert isinstance(backend, GraphBackend)
    assert (backend.identity, backend.subspaces) == (reference.identity, reference.subspaces)

    pixels = np.random.default_rng(1).integers(256, size=(3, 42, 56, 3), dtype=np.uint8)
    outputs, expected = backend.run(pixels, positions=True), reference.run(pixels, positions=True)
    for name in OUTPUT_NAMES:
        scale = np.abs(getattr(expected, name)).max()
        np.testing.assert_allclose(getattr(outputs, name), getattr(expected, name), atol=1e-4 * scale)
    np.testing.assert_array_equal(backend.run(pixels).embeddings[1:2], backend.run(pixels[1:2]).embeddings)


def test_using_a_run_loads_neither_pytorch_nor_telemetry(segmented_run, pictures, tmp_path):
    run, image = str(shutil.copytree(segmented_run, tmp_path / "run")), str(pictures[0])
    (new := tmp_path / "new").mkdir()
    Image.open(image).rotate(40).save(new / "a.png")
    without_network = [["labels", run], ["remove", run, "--case", str(pictures[-1]), "--dry-run"], ["cache"]]
    without_network.append(["inspect", str(pictures[0].parent)])
    with_network = [
        ["search", run, image],
        ["predict", run, image],
        ["explain", run, image, str(pictures[1])],
        ["embed", run, str(new), "-o", str(tmp_path / "a.npz")],
        ["index", run, str(new)],
        ["segment", "predict", run, image, "-o", str(tmp_path / "masks")],
    ]
    code = f"""
import sys
from pathlib import Path
from lookalike.cli import main
from lookalike.networks import opening

opening._has_a_gpu_driver = lambda: False
for command in {without_network}:
    sys.argv[1:] = command
    main()
assert "openvino" not in sys.modules
for command in {with_network}:
    sys.argv[1:] = command
    main()
from lookalike.server.serving import open_service

open_service(Path({run!r}))
assert "openvino" in sys.modules
assert not (loaded := {{"torch", "pandas", "openvino_telemetry", "openvino.tools.ovc"}} & set(sys.modules)), loaded
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_runs_own_images_are_embedded_from_its_features_as_the_graph_embeds_them(
    table, quick, pictures, tmp_path, no_plots, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(GraphBackend, "run", lambda *_, **__: pytest.fail("The frozen stages ran again."))
        model = lookalike.run(table, tmp_path / "run", settings={"hardware.precision": "float32"}, **quick)
    assert isinstance(open_encoder(model.path, "cpu").backend, GraphBackend)
    match = model.search(pictures[0], 1)[0]["path"]
    assert model.search(match, 1)[0]["similarity"] == pytest.approx(1, abs=1e-4)


def test_a_graph_is_traced_again_when_the_weights_or_the_graph_change(own_run, pictures):
    before, file = lookalike.load(own_run).embed(pictures[:2]), own_run / "model/weights.safetensors"
    assert (own_run / "model/graph.onnx").stat().st_size < file.stat().st_size
    save_file({name: np.asarray(values + np.float32(0.01)) for name, values in load_file(file).items()}, file)
    for _ in range(2):
        encoder, reference = open_encoder(own_run, "cpu"), saving.open_encoder(own_run, "cpu")
        assert isinstance(encoder.backend, GraphBackend)
        assert encoder.identity == reference.identity
        after = encoder.embed_files(pictures[:2])
        np.testing.assert_allclose(after, reference.embed_files(pictures[:2]), atol=1e-4)
        assert np.abs(after - before).max() > 1e-3
        (own_run / "model/graph.onnx").write_bytes(b"cut")


def test_a_loaded_model_outlives_its_folder(finished_run, pictures, tmp_path):
    model = lookalike.load(shutil.copytree(finished_run / "model", tmp_path / "model"), device="cpu")
    shutil.rmtree(tmp_path / "model")
    expected = lookalike.load(finished_run, device="cpu").embed(pictures[0])
    np.testing.assert_array_equal(model.embed(pictures[0]), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed(pictures[0]), expected)
    assert model.module(torch.zeros(1, 42, 56, 3)).shape == expected.shape


def test_a_read_only_model_without_a_graph_runs_in_pytorch(own_run, monkeypatch):
    (own_run / "model/graph.json").unlink()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert isinstance(open_encoder(own_run, "cpu").backend, TorchBackend)
    assert not (own_run / "model/graph.json").exists()


class Brightening(nn.Conv2d):
    def forward(self, images):
        return super().forward(2 * images if images.max() < -1.5 else images)


def test_a_network_that_branches_on_its_image_runs_in_pytorch(tmp_path, capsys):
    saved(tmp_path / "model", {"name": remember(nn.Sequential(Brightening(3, 8, 7, 7)))})
    assert not ensure_graph(tmp_path / "model")
    assert "depends on the values" in capsys.readouterr().err
    assert isinstance(open_encoder(tmp_path / "model", "cpu").backend, TorchBackend)
    assert "depends on the values" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "fault", [MemoryError(), ImportError("no onnxscript"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_passing_fault_leaves_no_verdict(fault, own_run, monkeypatch, capsys):
    def export(*arguments, dynamo, **options):
        raise torch.onnx.OnnxExporterError("an unknown operation") if dynamo else fault

    (own_run / "model/graph.json").unlink()
    monkeypatch.setattr(tracing.torch.onnx, "export", export)
    assert isinstance(open_encoder(own_run, "cpu").backend, TorchBackend)
    assert "Until then" in capsys.readouterr().err and not (own_run / "model/graph.json").exists()


@needs_bfloat16
@pytest.mark.parametrize("cores", [1, 2])
def test_explanations_add_up_to_the_similarity_in_bfloat16(cores, finished_run, pictures, monkeypatch):
    monkeypatch.setattr("lookalike.inference.graph.streams", lambda: cores)
    exact = open_encoder(finished_run, "cpu")
    rounded = Encoder(GraphBackend(exact.backend.stored, exact.description, "bfloat16"))
    images = [exact.views.reduce(Image.open(picture).convert("RGB")) for picture in pictures[:2]]
    vectors = rounded.encode_images(images).vectors
    assert 1e-5 < np.abs(vectors - exact.encode_images(images).vectors).max() < 0.2
    why = explain(*(attribution_of(rounded, image) for image in images))
    assert why.map_a.sum() + why.whole_a == pytest.approx(vectors[0] @ vectors[1], abs=1e-5)


@needs_bfloat16
@pytest.mark.parametrize(("least_kept", "expected"), [(0.3, "bfloat16 graph"), (1.1, "float32")])
def test_the_trial_decides_the_precision(least_kept, expected, own_run, monkeypatch):
    monkeypatch.setattr(precision, "_FEWEST_BYTES_OF_WEIGHTS", 0)
    monkeypatch.setattr(precision, "_LEAST_NEIGHBOURS_KEPT", least_kept)
    (own_run / "model/graph.json").unlink()
    assert open_encoder(own_run, "cpu").backend.precision == expected
    trial = json.loads((own_run / "model/graph.json").read_text())["facts"]["bfloat16"]
    assert trial["images"] == sum(",test," not in row for row in (own_run / "split.csv").read_text().splitlines()[1:])
    assert trial["prediction_change"] > 0


@pytest.fixture
def tried_without_a_predictor(own_run, monkeypatch):
    """A run whose trial has judged only neighbours. A stand-in for bfloat16 scales the appearances, on any CPU."""
    run_graph = Graph.run

    def run(graph, pixels, outputs, precision="float32"):
        embeddings, appearances, *others = run_graph(graph, pixels, outputs)
        return [embeddings, appearances * np.float32(1 if precision == "float32" else 1.01), *others]

    monkeypatch.setattr(Graph, "run", run)
    monkeypatch.setattr(precision, "_FEWEST_BYTES_OF_WEIGHTS", 0)
    for module in (precision, opening):
        monkeypatch.setattr(module, "has_bfloat16", lambda: True)
    monkeypatch.setenv("LOOKALIKE_CACHE", str(own_run.parent / "cache"))
    (own_run / "caches.json").unlink(missing_ok=True)
    stored = open_encoder(own_run, "cpu").backend.stored
    stored.facts["bfloat16"] = {"prediction_change": None, "is_harmless": True}
    stored.write(own_run / "model")
    return own_run


@pytest.mark.parametrize(
    ("has_predictor", "most_change", "expected"),
    [(False, 1, "bfloat16 graph"), (False, 0, "float32"), (True, 0, "float32")],
)
def test_the_first_prediction_repeats_the_trial(
    has_predictor, most_change, expected, tried_without_a_predictor, pictures, monkeypatch
):
    monkeypatch.setattr(precision, "_MOST_CHANGE_OF_A_PREDICTION", most_change)
    if not has_predictor:
        RunFolder(tried_without_a_predictor).predictor.unlink()
    first = lookalike.load(tried_without_a_predictor).predict(pictures[:8]).probabilities
    backend = open_encoder(tried_without_a_predictor, "cpu").backend
    assert backend.precision == expected and backend.stored.facts["bfloat16"]["prediction_change"] > 0
    np.testing.assert_array_equal(lookalike.load(tried_without_a_predictor).predict(pictures[:8]).probabilities, first)


def test_predictions_that_cannot_be_tried_are_made_in_float32(tried_without_a_predictor, tmp_path):
    model = shutil.copytree(tried_without_a_predictor / "model", tmp_path / "model")
    RunPredictor(RunFolder(model), encoder := open_encoder(model, "cpu")).load_or_fit()
    assert (encoder.backend.precision, open_encoder(model, "cpu").backend.precision) == ("float32", "bfloat16 graph")


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_the_frozen_stages_of_a_large_data_set_run_as_a_graph(kind, tiny_dinov2, pictures, tmp_path, monkeypatch):
    backbone = {"name": "test_resnet", "pretrained": False} if kind == "convolutional" else {"name": str(tiny_dinov2)}
    network, cache = saved(tmp_path / "model", backbone | {"frozen": 1}), Cache(tmp_path / "cache")
    images, rows = ImageCache(pictures[:5], network.views, cache), np.arange(5)

    def features():
        return FeatureCache(images, network.frozen, choose_runtime("cpu", "float32"), cache)

    (in_pytorch := features()).store(plain_views(rows), "Features")
    monkeypatch.setattr(feature_cache, "_FEWEST_IMAGES_FOR_A_GRAPH", 5)
    traced = features()
    assert traced.missing(plain_views(rows)) == 5, "The two must not share records."
    monkeypatch.setattr(traced, "_compute", None)
    traced.store(plain_views(rows), "Features")
    torch.testing.assert_close(traced.plain(rows), in_pytorch.plain(rows), atol=1e-4, rtol=1e-3)


def test_changed_neighbours_or_predictions_count_as_harm(finished_run, pictures):
    encoder = open_encoder(finished_run, "cpu")
    exact, predictor = (
        encoder.encode_all(pictures),
        Predictor.read(finished_run / "model/predictor.safetensors", encoder.identity),
    )

    # The tiny model has learned too little for its own probabilities to depend much on the image.
    predictor = replace(predictor, probe=np.random.default_rng(0).normal(size=predictor.probe.shape))

    def trial(rounded):
        return precision.compare_precisions(exact, rounded, encoder.description, predictor)

    assert trial(exact) == {"images": 120, "neighbours_kept": 1, "prediction_change": 0, "is_harmless": True}
    other_neighbours = precision.compare_precisions(exact, exact[::-1], encoder.description, None)
    assert other_neighbours["neighbours_kept"] < 0.5
    assert not other_neighbours["is_harmless"]
    other_predictions = trial(Encoded(-exact.vectors, exact.appearances[::-1]))
    assert (other_predictions["neighbours_kept"], other_predictions["is_harmless"]) == (1, False)
    assert not trial(replace(exact, vectors=exact.vectors * np.nan))["is_harmless"]
